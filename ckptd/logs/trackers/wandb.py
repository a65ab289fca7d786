"""The `run-ID.wandb` file in which Weights & Biases records a run: protobuf messages in a LevelDB log."""

import json
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO

from ckptd.logs.json_lines import row_of_object
from ckptd.logs.reader import MAX_LINE_BYTES, Head, LogReader, decoded
from ckptd.logs.row import LogRow

_MAGIC = b":W&B\xe1\xbe\x00"
_BLOCK, _HEADER = 32768, struct.Struct("<IHB")
# A message is one chunk, or else a first, any middle ones and a last.
_WHOLE, _FIRST, _LAST = 1, 2, 4
# The numbers of the fields that matter, from `wandb_internal.proto`.
_HISTORY, _CONFIG, _RUN = 2, 5, 17
_RUN_CONFIG, _RUN_NAME = 4, 8
_ITEMS, _KEY, _NESTED_KEY, _JSON = 1, 1, 2, 16
# A run is configured before it trains, and a long one has millions of records after that.
_RECORDS_WITH_CONFIG = 2000


def recognise(head: Head) -> LogReader | None:
    return WandbRun(head) if head.data.startswith(_MAGIC) else None


class WandbRun(LogReader):
    def rows(self, file: BinaryIO, size: int) -> Iterator[LogRow]:
        for message in self._messages(file, size):
            record = _fields(message)
            for history in record.get(_HISTORY, ()):
                if row := self._row(_items(history)):
                    yield row
            runs = [_fields(each) for each in record.get(_RUN, ())]
            self.mentions.update(decoded(name) for run in runs for name in run.get(_RUN_NAME, ()))
            for config in _configs(record):
                self.mentions.update(_texts(config, depth=4))

    def config(self, file: BinaryIO, size: int) -> dict[str, Any]:
        """The settings that the run was given as it began."""
        records = map(_fields, islice(self._messages(file, size), _RECORDS_WITH_CONFIG))
        return {key: value for each in records for config in _configs(each) for key, value in config.items()}

    def _row(self, items: dict[str, Any]) -> LogRow | None:
        # `_step` counts the calls of `log` unless it is given, so a step that the user logs goes before it.
        if "step" in items and self._step_column != "_step":
            items.pop("_step", None)
        # Images and tables are logged as objects with a `_type`.
        scalars = {
            key: each for key, each in items.items() if not (isinstance(each, dict) and "_type" in each)
        }
        return row_of_object(scalars, self._step_column)

    def _messages(self, file: BinaryIO, size: int) -> Iterator[bytes]:
        """Each whole message. One that is too large to be a row of scores is passed over."""
        position, message = self.offset or len(_MAGIC), b""
        while True:
            if (left := -position % _BLOCK) < _HEADER.size:
                position += left
            file.seek(position)
            if len(header := file.read(_HEADER.size)) < _HEADER.size:
                return
            checksum, length, kind = _HEADER.unpack(header)
            chunk = file.read(length)
            position += _HEADER.size + length
            if position > size or not kind:
                return
            if checksum != zlib.crc32(chunk, zlib.crc32(bytes([kind]))):
                self.problem = f"it is damaged before byte {position}, and the rest cannot be read"
                return
            message = chunk if kind in (_WHOLE, _FIRST) else (message + chunk)[: MAX_LINE_BYTES + 1]
            if kind in (_WHOLE, _LAST):
                self.offset = position
                if len(message) <= MAX_LINE_BYTES:
                    yield message


def _fields(message: bytes) -> dict[int, list[bytes]]:
    """The texts and the inner messages of a message, by their field's number. It needs no schema."""
    from google.protobuf.empty_pb2 import Empty  # type: ignore[import-untyped]
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from google.protobuf.unknown_fields import UnknownFieldSet  # type: ignore[import-untyped]

    fields: dict[int, list[bytes]] = {}
    with suppress(DecodeError):
        for field in UnknownFieldSet(Empty.FromString(message)):
            if isinstance(field.data, bytes):
                fields.setdefault(field.field_number, []).append(field.data)
    return fields


def _configs(record: dict[int, list[bytes]]) -> Iterator[dict[str, Any]]:
    of_runs = (each for run in record.get(_RUN, ()) for each in _fields(run).get(_RUN_CONFIG, ()))
    return map(_items, (*record.get(_CONFIG, ()), *of_runs))


def _items(message: bytes) -> dict[str, Any]:
    """The values of a row or a config, nested as they were logged."""
    items: dict[str, Any] = {}
    for item in map(_fields, _fields(message).get(_ITEMS, ())):
        *parents, key = map(decoded, item.get(_NESTED_KEY) or item.get(_KEY) or [b""])
        with suppress(ValueError, RecursionError, KeyError, AttributeError, TypeError):
            table = items
            for parent in parents:
                table = table.setdefault(parent, {})
            table[key] = json.loads(item[_JSON][0])
    return items


def _texts(value: object, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict) and depth:
        for each in value.values():
            yield from _texts(each, depth - 1)
