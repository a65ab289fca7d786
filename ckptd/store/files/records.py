"""Versioned records as JSON files."""

import json
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec

from ckptd.model.errors import CkptdError, NewerStateError
from ckptd.model.stored import Stored
from ckptd.store.files.directory import Directory

MAX_RECORD_BYTES = 1_000_000_000

Record = TypeVar("Record", bound=Stored)


def encode(record: object, indent: int | None = None) -> bytes:
    # The standard encoder, since a score may be NaN and a file name may not be valid Unicode.
    return json.dumps(msgspec.to_builtins(record), indent=indent).encode() + b"\n"


@cache
def version_of(kind: type[Stored]) -> int:
    return int(next(each.default for each in msgspec.structs.fields(kind) if each.name == "version"))


def decode(data: bytes, kind: type[Record], origin: Path | str) -> Record:
    try:
        table = json.loads(data)
        if table["version"] > version_of(kind):
            raise NewerStateError(f"{origin} was written by a newer ckptd: upgrade this one")
        return msgspec.convert(table, kind)
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise CkptdError(f"{origin} is damaged ({error}): repair it, or delete it to start afresh") from None


def read(directory: Directory, relative: str, kind: type[Record]) -> Record | None:
    data = directory.read(relative, MAX_RECORD_BYTES)
    return None if data is None else decode(data, kind, f"{directory.path}/{relative}")


def write(directory: Directory, relative: str, record: Stored) -> None:
    directory.write(relative, encode(record))
