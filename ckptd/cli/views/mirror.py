"""A mirror's copies, its plan and how far behind it is, for a person."""

from collections import defaultdict
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from ckptd.api.fetch.listing import ListedRun, Listing
from ckptd.cli.views.screen import table, text, warning
from ckptd.cli.views.words import moment, span
from ckptd.model.report import MirrorReport
from ckptd.model.text import counted, listed, score_text, size_text
from ckptd.policy.ranking import likely_metric

_ACTION_STYLES = {"keep": "green", "upload": "cyan", "remove": "red"}
# Of a plan with more rows than this, only the last are shown.
_FOLD_ABOVE = 20


def lag_words(mirror: MirrorReport) -> Text:
    newest = "" if mirror.newest_step is None else f"; resumes from step {mirror.newest_step}"
    if mirror.lacking and not mirror.waiting:
        return text(f"lacks {listed(mirror.lacking, 3)}{newest}", "red")
    if not mirror.waiting:
        return text(
            f"{'unreachable' if mirror.error else 'up to date'}{newest}", "red" if mirror.error else "green"
        )
    since = f" and {span(mirror.behind_seconds)}" if mirror.behind_seconds else ""
    behind = (
        f"behind by {counted(mirror.waiting, 'upload')} ({size_text(mirror.waiting_bytes)}){since}{newest}"
    )
    return text(behind, "red" if mirror.error else "yellow")


def plan_rows(mirror: MirrorReport, unfold: bool) -> Iterator[RenderableType]:
    yield text(f"Mirror {mirror.url}: ", "italic") + lag_words(mirror)
    shown = mirror.copies if unfold else mirror.copies[-_FOLD_ABOVE:]
    rows = table("copy", "step", "size", "action", "why", right=("step", "size"), wrap=("copy", "why"))
    if hidden := mirror.copies[: len(mirror.copies) - len(shown)]:
        going = sum(each.action == "remove" for each in hidden)
        more = f"{len(hidden)} more, {going} of them to be removed (--all shows them)"
        rows.add_row(
            *map(text, ("...", "", size_text(sum(each.size for each in hidden)), "", more)), style="dim"
        )
    for each in shown:
        cells = map(text, (each.name, each.step, size_text(each.size)))
        rows.add_row(*cells, text(each.action, _ACTION_STYLES[each.action]), text("; ".join(each.reasons)))
    yield from [rows] if shown else ()
    if unfold:
        yield from (text(f"also copied: {path}") for path in mirror.files)
    by_reason = defaultdict(list)
    for path, why in mirror.left_out.items():
        by_reason[why].append(path)
    for why, paths in by_reason.items():
        yield text(f"not copied: {listed(paths, len(paths) if unfold else 3)}, since {why}", "dim")


def _run(run: ListedRun) -> Iterator[RenderableType]:
    yield text(run.url, "bold cyan") + text(f"  run {run.id}, from {run.origin}")
    metric = likely_metric(name for each in run.checkpoints for name in each.metrics)
    numbers = ("step", *([metric.name] if metric else ()), "size")
    rows = table("copy", *numbers, "saved", "notes", right=numbers, wrap=("copy", "notes"))
    for each in (*run.checkpoints, *run.averages):
        is_checkpoint = bool(each.series)
        notes = {
            "fetched by default": is_checkpoint
            and each.step == run.resume_step
            and not (each.superseded or each.damage),
            "pinned": each.pinned,
            "not resumable": is_checkpoint and not each.resumable,
            "left behind by a rewind": each.superseded,
            f"damaged: {each.damage}": each.damage,
        }
        scores = [score_text(metric.score(each.metrics))] if metric else []
        cells = each.name, each.step, *scores, size_text(each.size), moment(each.time)
        rows.add_row(*map(text, cells), text("; ".join(words for words, holds in notes.items() if holds)))
    yield rows


def listing_view(listing: Listing) -> Iterator[RenderableType]:
    for place, run in enumerate(listing.runs):
        yield from [text("")] if place else ()
        yield from _run(run)
    yield from map(warning, listing.warnings)
