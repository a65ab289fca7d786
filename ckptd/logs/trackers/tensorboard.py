"""TensorBoard event files: the scalars of torch, TensorFlow 1 and TensorFlow 2."""

import re
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache, partial
from itertools import islice
from typing import Any, BinaryIO

from ckptd.logs.batch import Stretches
from ckptd.logs.names import role_of
from ckptd.logs.reader import Head, LogReader
from ckptd.logs.row import LogRow
from ckptd.logs.trackers.event_batches import MASK_DELTA, batches_of

EVENT_FILE = "tfevents"
# A larger record holds a graph or an image. Only its small fields are read.
MAX_RECORD_BYTES = 1 << 20
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
# By TensorFlow's number for the type: the layout of its bytes, and the field that may hold it instead.
_TYPES = {1: ("<f", "float_val"), 2: ("<d", "double_val"), 3: ("<i", "int_val"), 9: ("<q", "int64_val")}
_KERAS_EPOCH = "epoch_"
# In a large record, a field over this size is no scalar. The scalars are in the event's field `summary`.
_MAX_FIELD_BYTES, _SUMMARY = 4096, 5
# A time and a step, with no value, take fewer bytes than this.
_BARE_EVENT_BYTES = 20
_BLOCK_BYTES = 1 << 19
_MAX_SCALAR_RECORD_BYTES = 200


def recognise(head: Head) -> LogReader | None:
    return EventFile(head) if EVENT_FILE in head.path.name else None


class EventFile(LogReader):
    averages = True
    mixed_units = True

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._may_be_keras = head.path.parent.name in ("train", "validation")
        self._is_tensorflow = head.suffix == ".v2"

    def rows(self, file: BinaryIO, size: int) -> Iterator[LogRow]:
        stretches = Stretches()
        while True:
            start = self.offset
            file.seek(start)
            block = _whole_records(file.read(max(0, min(_BLOCK_BYTES, size - start))))
            # With none, the next record is large, damaged or unfinished.
            for left in stretches.left_over(len(block) or 1, partial(self._offer, block)):
                for record in islice(self._records(file, size), len(left)):
                    yield from self._parse(record)[1]
            if self.offset == start:
                return

    def _offer(self, block: list[bytes], start: int, end: int) -> int | None:
        if self.take is None:
            return None
        records = block[start:end]
        batches = batches_of(records, self._parse)
        if batches is None or not self.take(batches):
            return 0
        self.offset += sum(map(len, records))
        return len(records)

    def _parse(self, record: bytes) -> tuple[list[float], list[LogRow]]:
        """The scalars in an event, and the rows that those of them give which are scores."""
        scalars: list[float] = []
        rows: list[LogRow] = []
        parse, error = _event_parser()
        try:
            event = parse(record)
        except error:
            return scalars, rows
        for value in event.summary.value:
            tag, scalar = value.tag, _scalar(value)
            if scalar is None:
                continue
            scalars.append(scalar)
            if not isinstance(tag, str) or tag == "hp_metric":
                continue
            is_tensorflow = self._is_tensorflow or bool(value.tensor.tensor_content)
            if tag.startswith(_KERAS_EPOCH) and self._may_be_keras and is_tensorflow:
                name = tag.removeprefix(_KERAS_EPOCH)
                rows.append(LogRow({name: scalar}, epoch=float(event.step), time=event.wall_time))
            elif role_of(tag)[0] == "score":
                rows.append(LogRow({tag: scalar}, step=float(event.step), time=event.wall_time))
        return scalars, rows

    def _records(self, file: BinaryIO, size: int) -> Iterator[bytes]:
        """The events from `offset` on. A damaged one is empty."""
        file.seek(self.offset)
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            length, checksum = _HEADER.unpack(header)
            if checksum != masked_crc((header[:8],)):
                self.problem = f"it is damaged at byte {self.offset}, and the rest cannot be read"
                return
            end = self.offset + _HEADER.size + length + _FOOTER.size
            if end > size:
                return
            if length > MAX_RECORD_BYTES:
                record = _small_fields(file, end - _FOOTER.size, _SUMMARY)
                file.seek(self.offset + _HEADER.size)
                blocks = (
                    file.read(min(MAX_RECORD_BYTES, length - at)) for at in range(0, length, MAX_RECORD_BYTES)
                )
                # Reading an image only to check it is worth the time only if something came with it.
                is_sound = len(record) < _BARE_EVENT_BYTES or _is_sound(file, blocks)
            else:
                record = file.read(length)
                is_sound = _is_sound(file, (record,))
            if not is_sound:
                self.problem = f"the record at byte {self.offset} is damaged"
            file.seek(end)
            self.offset = end
            yield record if is_sound else b""


@cache
def _event_parser() -> tuple[Callable[[bytes], Any], type[Exception]]:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]

    return Event.FromString, DecodeError


def _whole_records(data: bytes) -> list[bytes]:
    """The records that the data starts with, each with its header and its checksum."""
    records: list[bytes] = []
    at, sizes = 0, {}
    while len(header := data[at : at + _HEADER.size]) == _HEADER.size:
        length, checksum = _HEADER.unpack(header)
        size = _HEADER.size + length + _FOOTER.size
        if checksum != masked_crc((header[:8],)) or at + size > len(data):
            break
        found = [data[at : at + size]]
        if size <= _MAX_SCALAR_RECORD_BYTES:
            sizes[header] = size
            found = _splitter(tuple(sorted(sizes.items()))).findall(data, at)
            if not found[-1]:
                found.pop()
        records += found
        at += sum(map(len, found))
    return records


@lru_cache(maxsize=256)
def _splitter(sizes: tuple[tuple[bytes, int], ...]) -> re.Pattern[bytes]:
    """Finds the records that have one of these headers. The first other one ends the search."""
    kinds = (b"%b.{%d}" % (re.escape(header), size - len(header)) for header, size in sizes)
    return re.compile(b"(%b)|.+" % b"|".join(kinds), re.DOTALL)


def _small_fields(file: BinaryIO, end: int, descend: int | None) -> bytes:
    """A protobuf message without its large fields. Within the field `descend`, the same is done."""
    kept = bytearray()
    while file.tell() < end and len(kept) < MAX_RECORD_BYTES:
        key, raw = _varint(file)
        kind = key & 7
        if kind == 0:
            kept += raw + _varint(file)[1]
        elif kind in (1, 5):
            kept += raw + file.read(8 if kind == 1 else 4)
        elif kind == 2:
            length, raw_length = _varint(file)
            stop = min(file.tell() + length, end)
            if length <= _MAX_FIELD_BYTES:
                kept += raw + raw_length + file.read(length)
            elif key >> 3 == descend and (inner := _small_fields(file, stop, None)):
                size = len(inner)
                kept += raw + bytes([size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + inner
            file.seek(stop)
        else:
            break
    return bytes(kept)


def _varint(file: BinaryIO) -> tuple[int, bytes]:
    raw = file.read(1)
    while raw and raw[-1] & 128 and len(raw) < 10 and (more := file.read(1)):
        raw += more
    return sum((byte & 127) << 7 * index for index, byte in enumerate(raw)) if raw else 7, raw


def _is_sound(file: BinaryIO, blocks: Iterable[bytes]) -> bool:
    return _FOOTER.pack(masked_crc(blocks)) == file.read(_FOOTER.size)


def masked_crc(blocks: Iterable[bytes]) -> int:
    import google_crc32c

    crc = 0
    for block in blocks:
        crc = google_crc32c.extend(crc, block)
    return ((crc >> 15 | crc << 17) + MASK_DELTA) & 0xFFFFFFFF


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    if tensor.dtype not in _TYPES or tensor.tensor_shape.dim:
        return None
    layout, field = _TYPES[tensor.dtype]
    if len(tensor.tensor_content) == struct.calcsize(layout):
        return float(struct.unpack(layout, tensor.tensor_content)[0])
    listed = getattr(tensor, field)
    return float(listed[0]) if len(listed) == 1 else None
