"""Turn a TOML file into a model, and pydantic's errors into messages that name the key and the fix."""

import os
import stat
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from ckptd.model.errors import SettingsError, UsageError

MAX_CONFIG_BYTES = 1_000_000

Model = TypeVar("Model", bound=BaseModel)


def read_toml(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_CONFIG_BYTES:
            raise UsageError(f"{path}: a config must be a regular file of at most 1 MB")
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise UsageError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # Text that is pasted from a web page brings spaces and quotes that look right and are not.
        pasted = [c for c in text if not c.isascii() and unicodedata.category(c) in ("Zs", "Pi", "Pf", "Cf")]
        hint = f"; it holds the character {unicodedata.name(pasted[0])}" if pasted else ""
        raise UsageError(f"{path} is not valid TOML: {error}{hint}") from None


def validate(
    model: type[Model], table: Mapping[str, Any], origin: object, directory: Path | None = None
) -> Model:
    """`origin` starts each message. It is None for flags. Relative paths count from `directory`."""
    try:
        return model.model_validate(table, context={"directory": directory or ""})
    except ValidationError as failure:
        problems: dict[str, str] = {}
        for error in failure.errors():
            # A union reports once for each of its branches, under the branch's name.
            keys = [key for key in error["loc"] if isinstance(key, str)]
            if error["type"] == "extra_forbidden":
                text = f"unknown key{_suggestion(model, keys)}"
            else:
                known = {path[-1] for path in key_paths(model)}
                keys = [key for key in keys if key in known]
                text = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
                if error["type"] not in ("value_error", "missing"):
                    text += f", not {error['input']!r}"
            if origin is not None:
                problems.setdefault(": ".join(filter(None, (str(origin), ".".join(keys)))), text)
            elif isinstance(cause := error.get("ctx", {}).get("error"), SettingsError):
                raise cause from None
            else:
                problems.setdefault(f"--{keys[-1].replace('_', '-')}" if keys else "", text)
        lines = [f"{where}: {text}" if where else text for where, text in problems.items()]
        raise UsageError("\n".join(lines)) from None


def _suggestion(model: type[BaseModel], keys: list[str]) -> str:
    from difflib import get_close_matches

    *table, key = keys
    paths = sorted(key_paths(model), key=len)
    for path in paths:
        if path[-1] == key:
            return f"; it belongs in [{'.'.join(path[:-1])}]" if path[1:] else "; it belongs at the top level"
    siblings = [path[-1] for path in paths if list(path[:-1]) == table]
    if close := get_close_matches(key, siblings, n=1, cutoff=0.5):
        return f"; did you mean {close[0]}?"
    return f"; the keys here are {', '.join(siblings)}"


def key_paths(annotation: Any) -> Iterator[tuple[str, ...]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield (name,)
            yield from ((name, *path) for path in key_paths(field.annotation))
    for argument in get_args(annotation):
        yield from key_paths(argument)
