"""TensorBoard event files: the scalars of torch, TensorFlow 1 and TensorFlow 2."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from ckptd.metrics.names import role_of
from ckptd.metrics.reader import Head, LogReader
from ckptd.metrics.row import LogRow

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
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]

        for record in self._records(file, size):
            try:
                event = Event.FromString(record)
            except DecodeError:
                continue
            for value in event.summary.value:
                tag, scalar = value.tag, _scalar(value)
                if scalar is None or not isinstance(tag, str) or tag == "hp_metric":
                    continue
                is_tensorflow = self._is_tensorflow or bool(value.tensor.tensor_content)
                if tag.startswith(_KERAS_EPOCH) and self._may_be_keras and is_tensorflow:
                    name = tag.removeprefix(_KERAS_EPOCH)
                    yield LogRow({name: scalar}, epoch=float(event.step), time=event.wall_time)
                elif role_of(tag)[0] == "score":
                    yield LogRow({tag: scalar}, step=float(event.step), time=event.wall_time)

    def _records(self, file: BinaryIO, size: int) -> Iterator[bytes]:
        file.seek(self.offset)
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            length, checksum = _HEADER.unpack(header)
            if checksum != _masked_crc((header[:8],)):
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
            if is_sound:
                yield record
            else:
                self.problem = f"the record at byte {self.offset} is damaged"
            file.seek(end)
            self.offset = end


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
    return _FOOTER.pack(_masked_crc(blocks)) == file.read(_FOOTER.size)


def _masked_crc(blocks: Iterable[bytes]) -> int:
    import google_crc32c

    crc = 0
    for block in blocks:
        crc = google_crc32c.extend(crc, block)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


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
