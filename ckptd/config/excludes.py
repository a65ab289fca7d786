"""Joins the `exclude` lists of several files into one policy's, so that each holds for all that is below it.

The lists stay apart, since a `!` in one must not take back what another excludes. Between two of them
stands a comment in .gitignore's syntax, which says how many levels above the root the next counts from.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

_BORDER = re.compile(r"# levels up: ([0-9]{1,4})")


def with_layer(joined: Sequence[str], globs: Sequence[str], levels_up: int = 0) -> tuple[str, ...]:
    border = (f"# levels up: {levels_up}",) if globs and (joined or levels_up) else ()
    return (*joined, *border, *globs)


@lru_cache(maxsize=64)
def exclude_layers(joined: tuple[str, ...]) -> list[tuple[int, tuple[str, ...]]]:
    layers: list[tuple[int, list[str]]] = [(0, [])]
    for line in joined:
        if border := _BORDER.fullmatch(line):
            layers.append((int(border[1]), []))
        else:
            layers[-1][1].append(line)
    return [(levels, tuple(globs)) for levels, globs in layers if globs]
