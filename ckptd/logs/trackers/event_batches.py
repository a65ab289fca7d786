"""Reads many records of an event file at once, where each holds one scalar.

The records of one tag have the same bytes but for the time, the step, the value and the checksum. Laid end to
end they are a table with rows of one width, so a slice with a stride takes one byte from each.
"""

import struct
from array import array
from collections.abc import Callable, Sequence
from operator import itemgetter

from ckptd.logs.batch import RowBatch, grouped, picked
from ckptd.logs.row import LogRow

# Where a record's event starts, and its time and step, each of which has one byte before it that names it.
_EVENT, _TIME, _STEP = 12, 13, 22
_TIME_FIELD, _STEP_FIELD = 0x09, 0x10
_CHECKSUM_BYTES = 4
_MAX_STEP_BYTES = 7
_FLOAT = struct.Struct("<f")
# No other field has the bytes of this value, so finding it again proves where the value is.
_PROBE = _FLOAT.unpack(b"\xa5\x5a\xc3\x3c")[0]
_EVENT_OF = itemgetter(slice(_EVENT, -_CHECKSUM_BYTES))
_TOP_BIT = bytes(byte >> 7 for byte in range(256))
_LOW_BITS = bytes(byte & 127 for byte in range(256))
MASK_DELTA = 0xA282EAD8

# Gives the scalars in an event, and its rows.
Parse = Callable[[bytes], tuple[list[float], list[LogRow]]]


def batches_of(records: Sequence[bytes], parse: Parse) -> list[RowBatch] | None:
    """`records` are whole, with sound headers. Returns None if they must be read one by one."""
    batches: list[RowBatch] = []
    if not (lengths := grouped(list(map(len, records)))):
        return None
    for places in lengths:
        alike = picked(records, places)
        if (found := _of_one_length(alike, places, parse)) is None:
            return None
        batches += found
    return batches


def _of_one_length(records: Sequence[bytes], places: Sequence[int], parse: Parse) -> list[RowBatch] | None:
    table, width = b"".join(records), len(records[0])
    if (layout := _layout(records[0], parse)) is None:
        # Histograms and the like give no rows.
        has_rows = any(parse(_EVENT_OF(each))[1] for each in records)
        return [] if _are_sound(table, width) and not has_rows else None
    if _share_layout(table, width, layout):
        rows = parse(_EVENT_OF(records[-1]))[1]
        return (
            [_batch(row, places, table, width, layout) for row in rows] if _are_sound(table, width) else None
        )
    tags = grouped(list(map(itemgetter(slice(*layout)), records)))
    if len(tags) < 2:
        return None
    batches: list[RowBatch] = []
    for part in tags:
        if (found := _of_one_length(picked(records, part), picked(places, part), parse)) is None:
            return None
        batches += found
    return batches


def _layout(record: bytes, parse: Parse) -> tuple[int, int] | None:
    """Where the step ends and where the value starts, in a record that is a time, a step and one float32."""
    scalars = parse(_EVENT_OF(record))[0]
    if (
        len(scalars) != 1
        or len(record) <= _STEP
        or (record[_EVENT], record[_STEP - 1]) != (_TIME_FIELD, _STEP_FIELD)
    ):
        return None
    step_end = _STEP + 1 + record[_STEP:].translate(_TOP_BIT).find(0)
    at = record.rfind(array("f", scalars).tobytes(), step_end, -_CHECKSUM_BYTES)
    if at < 0 or step_end - _STEP > _MAX_STEP_BYTES:
        return None
    probe = record[:at] + _FLOAT.pack(_PROBE) + record[at + _FLOAT.size :]
    return (step_end, at) if parse(_EVENT_OF(probe))[0] == [_PROBE] else None


def _share_layout(table: bytes, width: int, layout: tuple[int, int]) -> bool:
    """Whether all records are like the first but for the time, the step, the value and the checksum."""
    (step_end, value), count = layout, len(table) // width
    fixed = (*range(step_end, value), _EVENT, _STEP - 1, *range(value + _FLOAT.size, width - _CHECKSUM_BYTES))
    return all(table[at::width] == table[at : at + 1] * count for at in fixed) and all(
        table[at::width].translate(_TOP_BIT).count(table[at] >> 7) == count for at in range(_STEP, step_end)
    )


def _field(table: bytes, width: int, start: int, size: int, room: int) -> bytearray:
    """The same `size` bytes of each record, each padded to `room` bytes."""
    field = bytearray(len(table) // width * room)
    for at in range(size):
        field[at::room] = table[start + at :: width]
    return field


def _are_sound(table: bytes, width: int) -> bool:
    """Checks all the records with one checksum.

    Bytes that are followed by their own CRC change a running CRC alike, whatever they are. So with its
    checksums unmasked, a sound table has the same CRC as one that repeats a single sound record.
    """
    import google_crc32c

    count, start = len(table) // width, width - _CHECKSUM_BYTES

    def in_each(value: int) -> int:
        return int.from_bytes(value.to_bytes(8, "little") * count, "little")

    # They are unmasked all at once, as 64-bit parts of one long integer.
    low, masked = (
        in_each(0xFFFFFFFF),
        int.from_bytes(_field(table, width, start, _CHECKSUM_BYTES, 8), "little"),
    )
    rotated = (masked + in_each((1 << 32) - MASK_DELTA)) & low
    crcs = ((rotated >> 17 | rotated << 15) & low).to_bytes(8 * count, "little")
    plain = bytearray(table)
    for at in range(_CHECKSUM_BYTES):
        plain[start + at :: width] = crcs[at::8]
    sound = table[:start] + google_crc32c.value(table[_EVENT:start]).to_bytes(_CHECKSUM_BYTES, "little")
    return bool(google_crc32c.value(bytes(plain)) == google_crc32c.value(sound * count))


def _batch(
    last: LogRow, places: Sequence[int], table: bytes, width: int, layout: tuple[int, int]
) -> RowBatch:
    step_end, value = layout
    # Each byte of a step holds seven of its bits.
    packed = sum(
        int.from_bytes(_field(table, width, at, 1, 8).translate(_LOW_BITS), "little") << 7 * (at - _STEP)
        for at in range(_STEP, step_end)
    )
    steps = array("d", array("Q", packed.to_bytes(8 * len(places), "little")).tolist())
    values = array("d", array("f", _field(table, width, value, 4, 4)).tolist())
    zeros = array("d", [0]) * len(places)
    return RowBatch(
        last,
        places,
        steps=zeros if last.step is None else steps,
        epochs=steps if last.step is None else zeros,
        counters={},
        times=array("d", _field(table, width, _TIME, 8, 8)),
        values=dict.fromkeys(last.values, values),
        lines=array("q"),
    )
