"""Words for messages."""

import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

_MOST_STEPS = 6


def printable(text: object) -> str:
    """Text from a file name or a log with every control character spelt out, so it is safe to print."""
    plain = str(text)
    if plain.isprintable():
        return plain
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in plain)


def for_json(value: Any) -> Any:
    """What strict JSON lacks is replaced: NaN and infinity by None, and a name's stray byte by its escape."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {for_json(key): for_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(for_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def listed(items: Iterable[object], most: int = 12) -> str:
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def size_text(size: float) -> str:
    from humanfriendly import format_size

    return format_size(round(size))


def duration_text(seconds: float) -> str:
    from humanfriendly import format_timespan

    return format_timespan(round(seconds) if seconds >= 1 else seconds, max_units=2)


def score_text(score: float | None) -> str:
    return "-" if score is None else f"{score:.5g}"


def metrics_text(names: Sequence[str]) -> str:
    return f"Metrics found: {listed(names, 40)}" if names else "No metrics were found"


def better_average_text(name: object) -> str:
    return f"the average {name} has a better score: --include-averages takes it"


def steps_text(steps: Sequence[int | None]) -> str:
    if len(steps) > _MOST_STEPS:
        return f"{len(steps)} steps from {steps[0]} to {steps[-1]}"
    return f"step{'s' * (len(steps) > 1)} {listed(steps)}" if steps else ""


def short(path: str | os.PathLike[str]) -> str:
    """Relative to the working directory, if it is below it."""
    try:
        here = os.getcwd()
    except FileNotFoundError:
        return str(path)
    return "." if str(path) == here else str(path).removeprefix(f"{here}/")


def install_hint(extra: str) -> str:
    return f"install the '{extra}' extra: pip install 'ckptd[{extra}]', or '.[{extra}]' in a checkout"
