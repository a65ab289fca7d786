"""Durations, sizes, metrics and paths as people type them."""

import math
import os
import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ValidationInfo,
    model_validator,
)

from ckptd.model.metric import Metric


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        # Before 2.14, pydantic cannot write out a default whose class it has not built yet.
        for field in cls.model_fields.values():
            if isinstance(field.default, Table):
                field.default.model_rebuild()
        return handler(core)

    @model_validator(mode="before")
    @classmethod
    def _any_spelling(cls, table: Any) -> Any:
        """`Max-Save` is `max_save`."""
        if not isinstance(table, dict):
            return table
        plain = {str(key).lower().replace("-", "_"): value for key, value in table.items()}
        if len(plain) < len(table):
            raise ValueError("one key is given twice, in two spellings")
        return plain


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    from humanfriendly import InvalidTimespan, parse_timespan

    parts = re.split(r"(?<=[a-z])[ ,]*(?=\d)", value.strip().lower())
    try:
        return sum(parse_timespan(part) for part in parts)
    except InvalidTimespan:
        raise ValueError(f'{value!r} is not a duration; write it like "90s", "1h30m" or "2 days"') from None


def _bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    from humanfriendly import InvalidSize, parse_size

    try:
        return parse_size(value)
    except InvalidSize:
        raise ValueError(f'{value!r} is not a size; write it like "500GB" or "1.5 TiB"') from None


def _bytes_or_percent(value: Any) -> Any:
    if isinstance(value, str) and value.strip().endswith("%"):
        number = value.strip()[:-1].strip()
        if not re.fullmatch(r"\d{1,2}(\.\d+)?", number):
            raise ValueError(f'{value!r} is not a share of the disk; write it like "10%"')
        return f"{number}%"
    return _bytes(value)


def _several(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _command(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError('must be a list of arguments, since no shell is used: ["python", "script.py"]')
    return value


def _expand(text: str) -> str:
    if "$USER" in text or "${USER}" in text:
        import getpass

        text = re.sub(r"\$USER\b|\$\{USER\}", lambda _: getpass.getuser(), text)
    return os.path.expanduser(os.path.expandvars(text))


def _from_config_file(path: Path, info: ValidationInfo) -> Path:
    base = (info.context or {}).get("directory", "")
    return Path(os.path.abspath(os.path.join(base, _expand(str(path)))))


def _inside(text: str) -> str:
    path = PurePosixPath(text)
    if not path.parts or path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{text!r} must be a path inside the run")
    return str(path)


def _output_directory(text: str) -> str:
    expanded = _expand(text)
    if os.path.isabs(expanded):
        return os.path.normpath(expanded)
    if not PurePosixPath(expanded).parts or ".." in PurePosixPath(expanded).parts:
        raise ValueError(f"{text!r} must be a directory inside the run, or an absolute path")
    return os.path.normpath(expanded)


AnyCase = BeforeValidator(_lower)
# A user who writes `[watch]` in place of `[[watch]]` means a list of one.
OneOrMore = BeforeValidator(_several)
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
Duration = Annotated[
    float, Field(ge=0, lt=math.inf), BeforeValidator(_seconds, json_schema_input_type=str | float)
]
Size = Annotated[int, Field(gt=0), BeforeValidator(_bytes, json_schema_input_type=str | int)]
SizeOrPercent = Annotated[int | str, BeforeValidator(_bytes_or_percent)]
MetricName = Annotated[str, AfterValidator(lambda text: str(Metric.parse(text)))]
MetricNames = Annotated[
    tuple[MetricName, ...], BeforeValidator(_several, json_schema_input_type=str | list[str])
]
Texts = Annotated[tuple[str, ...], BeforeValidator(_several, json_schema_input_type=str | list[str])]
Command = Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(_command)]
ConfigPath = Annotated[Path, AfterValidator(_from_config_file)]
RunPath = Annotated[str, AfterValidator(_inside)]
OutputDirectory = Annotated[str, AfterValidator(_output_directory)]
