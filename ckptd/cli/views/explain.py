"""How a directory was understood, for a person."""

import re
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table

from ckptd.cli.views.screen import table, text
from ckptd.model.explanation import EntryVerdict, Explanation, LogVerdict, ScoreOrigin
from ckptd.model.text import listed, score_text

# Of more entries than this with like names and one reason, only the first and the last are shown.
_FOLD_ABOVE = 12


def _in_number_order(name: str) -> list[tuple[int, str]]:
    return [(len(part) * (place % 2), part) for place, part in enumerate(re.split(r"([0-9]+)", name))]


def _entries(entries: Sequence[EntryVerdict], unfold: bool) -> Table:
    alike: dict[tuple[object, ...], list[EntryVerdict]] = {}
    for each in sorted(entries, key=lambda each: (not each.is_checkpoint, _in_number_order(each.path))):
        key = (each.is_checkpoint, *(re.sub(r"[0-9]+", "", words) for words in (each.path, each.why)))
        alike.setdefault(key, []).append(each)
    rows = table("entry", "checkpoint", "why", wrap=("entry", "why"))
    for like in alike.values():
        is_folded = len(like) > _FOLD_ABOVE and not unfold
        for each in (like[0], like[-1]) if is_folded else like:
            if is_folded and each is like[-1]:
                more = text(f"{len(like) - 2} more like these (--all shows them)", "italic")
                rows.add_row(text("..."), text(""), more, style="dim")
            answer = text("yes", "green") if each.is_checkpoint else text("no")
            rows.add_row(text(each.path), answer, text(each.why))
    return rows


def _logs(logs: Sequence[LogVerdict], unfold: bool) -> Table:
    rows = table("log", "read", "what it has", wrap=("log", "what it has"))
    for each in logs:
        metrics = listed(each.metrics, len(each.metrics) if unfold else _FOLD_ABOVE) if each.metrics else ""
        found = "; ".join(filter(None, (metrics, each.note))) or "no scores"
        rows.add_row(text(each.path), text("yes" if each.is_read else "no"), text(found))
    return rows


def _scores(scores: Sequence[ScoreOrigin]) -> Table:
    rows = table(
        "metric", "checkpoint", "score", "from", right=("score",), wrap=("metric", "checkpoint", "from")
    )
    for each in sorted(scores, key=lambda each: (each.metric, _in_number_order(each.checkpoint))):
        rows.add_row(*map(text, (each.metric, each.checkpoint, score_text(each.score), each.origin)))
    return rows


def explain_view(explanation: Explanation, unfold: bool) -> Iterator[RenderableType]:
    yield text("")
    yield _entries(explanation.entries, unfold) if explanation.entries else text("It is empty.")
    if explanation.logs:
        yield text("")
        yield _logs(explanation.logs, unfold)
    elif any(each.is_checkpoint for each in explanation.entries):
        yield text("No log was found.")
    if explanation.scores:
        yield text("")
        yield _scores(explanation.scores)
