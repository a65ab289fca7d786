"""TensorBoard event files: the scalars of torch, TensorFlow 1 and TensorFlow 2."""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

from ckptd.metrics.names import role_of
from ckptd.metrics.reader import Head, LogReader
from ckptd.metrics.row import LogRow

EVENT_FILE = "tfevents"
# A larger record holds a graph or an image, and is stepped over unread.
MAX_RECORD_BYTES = 1 << 20
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
# By TensorFlow's number for the type: the layout of its bytes, and the field that may hold it instead.
_TYPES = {1: ("<f", "float_val"), 2: ("<d", "double_val"), 3: ("<i", "int_val"), 9: ("<q", "int64_val")}
_KERAS_EPOCH = "epoch_"


def recognise(head: Head) -> LogReader | None:
    return EventFile(head) if EVENT_FILE in head.path.name else None


class EventFile(LogReader):
    averages = True
    mixed_units = True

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
                if tag.startswith(_KERAS_EPOCH) and value.HasField("tensor"):
                    name = tag.removeprefix(_KERAS_EPOCH)
                    yield LogRow({name: scalar}, epoch=float(event.step), time=event.wall_time)
                elif role_of(tag)[0] == "score":
                    yield LogRow({tag: scalar}, step=float(event.step), time=event.wall_time)

    def _records(self, file: BinaryIO, size: int) -> Iterator[bytes]:
        file.seek(self.offset)
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            length, checksum = _HEADER.unpack(header)
            if checksum != _masked_crc(header[:8]):
                self.problem = f"it is damaged at byte {self.offset}, and the rest cannot be read"
                return
            end = self.offset + _HEADER.size + length + _FOOTER.size
            if end > size:
                return
            if length > MAX_RECORD_BYTES:
                file.seek(end)
            elif (record := file.read(length)) and file.read(4) == _FOOTER.pack(_masked_crc(record)):
                yield record
            else:
                self.problem = f"the record at byte {self.offset} is damaged"
                file.seek(end)
            self.offset = end


def _masked_crc(data: bytes) -> int:
    import google_crc32c

    crc: int = google_crc32c.value(data)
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
