"""Paths, commands and times, as they are shown to a person."""

import os
import shlex
import time
from collections.abc import Sequence
from itertools import accumulate, takewhile
from pathlib import Path

from ckptd.model.layout import home_beside
from ckptd.model.text import printable, short


def below(path: Path, run: Path) -> str:
    is_near = path.is_relative_to(run) or path.is_relative_to(home_beside(run))
    return os.path.relpath(path, run) if is_near else short(path)


def telling(path: Path) -> Path:
    """Without the directories that every Lightning run has."""
    parts = [part for part in path.parts if part not in ("lightning_logs", "checkpoints")]
    return Path(*parts) if parts else path


def run_name(run: Path, roots: Sequence[Path]) -> str:
    """For a narrow column: without the one root."""
    inside = len(roots) == 1 and roots[0] in run.parents
    path = run.relative_to(roots[0]) if inside else Path(run.name if [run] == roots else short(run))
    return str(telling(path))


def _quoted(word: str | Path) -> str:
    if isinstance(word, Path):
        word = f"./{short(word)}" if short(word).startswith("-") else short(word)
    if word.isprintable():
        return shlex.quote(word)
    # Bash and zsh turn these escapes back into the name's bytes.
    spelt = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in os.fsencode(word))
    return f"$'{''.join(spelt)}'"


def command(*words: str | Path) -> str:
    """A ckptd command that can be pasted into a shell."""
    return " ".join(("ckptd", *map(_quoted, words)))


def moment(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(when))


def span(seconds: float) -> str:
    """Short enough for a column."""
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length or (unit == "min" and seconds >= length):
            return f"{seconds / length:.0f} {unit}"
    return "<1 min"


def tail(text: str, width: int) -> str:
    """The end of a path, which is what tells it from its neighbours."""
    # Imported here, since `--help` loads this module and has to start quickly.
    from rich.cells import cell_len

    text = printable(text)
    if cell_len(text) <= width:
        return text
    # Some characters take two columns.
    fitting = takewhile(lambda used: used < width, accumulate(map(cell_len, reversed(text))))
    return f"…{text[len(text) - len(list(fitting)) :]}"
