"""Durations, sizes, metrics and paths as people type them."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from ckptd.config.location import local_path
from ckptd.config.remote import location_of
from ckptd.model.copies import is_url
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
        return _not_boolean(value)
    from humanfriendly import InvalidTimespan, parse_timespan

    if re.search(r"\d\s*M(?![A-Za-z])", value):
        raise ValueError(f'{value!r} could mean minutes or months; write it like "1m" or "30 days"')
    parts = re.split(r"(?<=[a-z])[\s,]*(?=\d)", value.strip().lower())
    with suppress(InvalidTimespan):
        # Only a number that stands alone is seconds: the 30 of "1h30" is not.
        if len(parts) == 1 or parts[-1][-1].isalpha():
            return sum(map(parse_timespan, parts))
    raise ValueError(f'{value!r} is not a duration; write it like "90s", "1h30m" or "2 days"')


class _WholeSize(ByteSize):
    """pydantic's own pattern stops at the first thing it cannot read, so it takes "1,5GB" for one byte."""

    byte_string_re = re.compile(rf"{ByteSize.byte_string_pattern}\s*$")


def _bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return _not_boolean(value)
    try:
        return int(TypeAdapter(_WholeSize).validate_python(value))
    except ValidationError:
        raise ValueError(f'{value!r} is not a size; write it like "500GB" or "1.5 TiB"') from None


def _bytes_or_percent(value: Any) -> Any:
    if share := re.fullmatch(r"\s*(\d{1,2}(\.\d+)?)\s*(%|per ?cent)\s*", str(value).lower()):
        return f"{share[1]}%"
    with suppress(ValueError, TypeError, OverflowError):
        if (size := _bytes(value)) >= 0 and size == int(size):
            return size
    raise ValueError(f'{value!r} is not a size or a share of the disk; write it like "50GB" or "10%"')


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


def _filled_in(given: Any, info: ValidationInfo) -> Any:
    """Fill in `~` and variables. A path that was stored, and so has no config file, was expanded before."""
    if not isinstance(given, str | Path):
        return given
    if not (text := str(given)).strip():
        raise ValueError('is empty: write a path, or "." for this directory')
    if (info.context or {}).get("directory"):
        text = os.path.expanduser(re.sub(r"\$(?:(\w+)|\{(\w+)\})", _variable, text))
    return text


def _expand(given: Any, info: ValidationInfo) -> Any:
    if isinstance(text := _filled_in(given, info), str):
        local_path(text)
    return text


def _location(text: str, info: ValidationInfo) -> str:
    return location_of(text) if is_url(text) else str(_from_config_file(local_path(text), info))


def _variable(found: re.Match[str]) -> str:
    name = found[1] or found[2]
    if name == "USER":
        import getpass

        return getpass.getuser()
    # An empty one would turn "$SCRATCH/exp" into "/exp".
    if not os.environ.get(name):
        raise ValueError(f"the variable {name} is not set here: set it, or write the path out")
    return os.environ[name]


def _from_config_file(path: Path, info: ValidationInfo) -> Path:
    return Path(os.path.abspath(os.path.join((info.context or {}).get("directory", ""), path)))


def _inside(text: str) -> str:
    path = local_path(text)
    if not path.parts or path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{text!r} must be a path inside the run")
    return str(path)


def _output_directory(text: str) -> str:
    if not (path := Path(text)).is_absolute() and (not path.parts or ".." in path.parts):
        raise ValueError(f"{text!r} must be a directory inside the run, or an absolute path")
    return os.path.normpath(text)


AnyCase = BeforeValidator(_lower)
# A user who writes `[watch]` in place of `[[watch]]` means a list of one.
OneOrMore = BeforeValidator(_several)
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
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
ConfigPath = Annotated[Path, BeforeValidator(_expand), AfterValidator(_from_config_file)]
# A directory, or the URL of an object store.
Location = Annotated[str, BeforeValidator(_filled_in), AfterValidator(_location)]
RunPath = Annotated[str, AfterValidator(_inside)]
OutputDirectory = Annotated[str, BeforeValidator(_expand), AfterValidator(_output_directory)]
