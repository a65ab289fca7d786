"""What lets the output of a command read well over many runs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.console import RenderableType

from ckptd.cli.views.screen import prose, text, warning
from ckptd.cli.views.words import run_name

# More runs than this get one line each.
FEW = 4
# What differs between messages of one kind: details in brackets, and words that are names or figures.
_PARTICULARS = re.compile(r"\(.*\)|\S*(?:\d|[/_{=]|[.:]\w)\S*")
_TELLING_WORDS = 8


def once_each(messages: Iterable[tuple[str, str]], unfold: bool) -> list[str]:
    """The first message of each kind with its count, the most frequent first. Each comes with its subject."""
    kinds = defaultdict(list)
    for place, (subject, words) in enumerate(messages):
        # In a message of a few words, as in "auto stands for val_loss", the name is all that it tells.
        telling = _PARTICULARS.sub("", words) if len(words.split()) > _TELLING_WORDS // 2 else words
        kind = place if unfold else tuple(telling.split()[:_TELLING_WORDS])
        kinds[kind].append(f"{subject}: {words}" if subject else words)
    return [
        like[0] + f" ({len(like)} like this: -v shows each)" * (len(like) > 1)
        for like in sorted(kinds.values(), key=len, reverse=True)
    ]


def warnings_view(
    by_run: Iterable[tuple[Path, Iterable[str]]], roots: Sequence[Path], unfold: bool = False
) -> Iterator[RenderableType]:
    messages = (
        (run_name(run, roots) if run.name else "", words) for run, warnings in by_run for words in warnings
    )
    return map(warning, once_each(messages, unfold))


def errors_view(errors: Iterable[str], unfold: bool) -> Iterator[RenderableType]:
    for words in once_each((("", each) for each in errors), unfold):
        yield prose(text("ckptd: ", "bold red") + text(words))
