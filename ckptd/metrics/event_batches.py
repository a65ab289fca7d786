"""Reads many records of an event file at once, where each holds one scalar.

The records of one tag have the same bytes but for the time, the step, the value and the checksum. Laid end to
end they are a table with rows of one width, so a slice with a stride takes one byte from each.
"""

import struct
from array import array
from collections.abc import Callable, Sequence
from operator import itemgetter

from ckptd.metrics.batch import RowBatch, grouped, picked
from ckptd.metrics.row import LogRow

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
        if not _are_sound(alike):
            return None
        if (layout := _layout(alike[0], parse)) is None:
            # Histograms and the like give no rows.
            if any(parse(_EVENT_OF(each))[1] for each in alike):
                return None
            continue
        if not (tags := grouped(list(map(itemgetter(slice(*layout)), alike)))):
            return None
        for part in tags:
            same = picked(alike, part)
            if not _share_layout(same, layout) or _layout(same[0], parse) != layout:
                return None
            batches += (
                _batch(row, picked(places, part), same, layout) for row in parse(_EVENT_OF(same[-1]))[1]
            )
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


def _share_layout(records: Sequence[bytes], layout: tuple[int, int]) -> bool:
    (step_end, value), table, first = layout, b"".join(records), records[0]
    width, count = len(first), len(records)
    fixed = (_EVENT, _STEP - 1, *range(value + _FLOAT.size, width - _CHECKSUM_BYTES))
    return all(table[at::width].count(first[at]) == count for at in fixed) and all(
        table[at::width].translate(_TOP_BIT).count(first[at] >> 7) == count for at in range(_STEP, step_end)
    )


def _field(table: bytes, width: int, start: int, size: int, room: int) -> bytearray:
    """The same `size` bytes of each record, each padded to `room` bytes."""
    field = bytearray(len(table) // width * room)
    for at in range(size):
        field[at::room] = table[start + at :: width]
    return field


def _are_sound(records: Sequence[bytes]) -> bool:
    """The checksums are masked all at once, as 64-bit parts of one long integer."""
    import google_crc32c

    def in_each(value: int) -> int:
        return int.from_bytes(value.to_bytes(8, "little") * len(records), "little")

    width, low = len(records[0]), in_each(0xFFFFFFFF)
    crcs = int.from_bytes(array("Q", list(map(google_crc32c.value, map(_EVENT_OF, records)))), "little")
    stored = _field(b"".join(records), width, width - _CHECKSUM_BYTES, _CHECKSUM_BYTES, 8)
    return (((crcs >> 15 | crcs << 17) & low) + in_each(MASK_DELTA)) & low == int.from_bytes(stored, "little")


def _batch(
    last: LogRow, places: Sequence[int], records: Sequence[bytes], layout: tuple[int, int]
) -> RowBatch:
    (step_end, value), table, width = layout, b"".join(records), len(records[0])
    # Each byte of a step holds seven of its bits.
    packed = sum(
        int.from_bytes(_field(table, width, at, 1, 8).translate(_LOW_BITS), "little") << 7 * (at - _STEP)
        for at in range(_STEP, step_end)
    )
    steps = array("d", array("Q", packed.to_bytes(8 * len(records), "little")).tolist())
    values = array("d", array("f", _field(table, width, value, 4, 4)).tolist())
    zeros = array("d", [0]) * len(records)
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
