"""What `watch --once` says at its end, and over many runs in place of its log."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from ckptd.cli.views.many import FEW, warnings_view
from ckptd.cli.views.screen import prose, show, table, text
from ckptd.cli.views.words import command, run_name
from ckptd.config.roots import Root
from ckptd.daemon.logs import sentence
from ckptd.daemon.supervisor import Supervisor
from ckptd.discovery.runs.finder import find_runs, is_run
from ckptd.model.text import counted, size_text
from ckptd.survey.survey import Survey

# The events that are counted, each with its column.
_DONE = {"remove": "removed", "slim": "slimmed", "average": "averaged"}
_WOULD = {"would remove": "would remove", "would average": "would average"}


def _has_many_runs(roots: Sequence[Root]) -> bool:
    found = (run for root in roots for run in find_runs(root.path, root.policy_at, below=root.below))
    return len(list(islice((run for run in found if is_run(run)), FEW + 1))) > FEW


class Summary:
    """A monitor that counts each run's events, and collects its warnings."""

    def __init__(self, supervisor: Supervisor, *, may_fold: bool) -> None:
        self._supervisor = supervisor
        self.is_folded = may_fold and _has_many_runs(supervisor.setup.roots())
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._warnings: defaultdict[Path, list[str]] = defaultdict(list)

    def event(self, level: str, name: str, fields: Mapping[str, Any]) -> None:
        rest = dict(fields)
        run = rest.pop("run", "")
        self._counts[name][run] += 1
        if name == "hint" or (level == "warning" and name != "about to remove"):
            title = "" if name in ("hint", "warning") else f"{name}: "
            self._warnings[Path(run)].append(title + sentence(rest))

    def tick(self, supervisor: Supervisor) -> None:
        pass

    def close(self) -> None:
        pass

    def finish(self, *, quiet: bool) -> None:
        supervisor, is_folded = self._supervisor, self.is_folded
        surveys, roots = supervisor.surveys(), list(supervisor.watchers)
        if is_folded:
            show(self._view(surveys, roots, dry_run=supervisor.shared.dry_run, quiet=quiet), stderr=True)
        trash = sum(
            each.plan.trash for watcher in supervisor.watchers.values() for each in watcher.last_surveys
        )
        if trash and (self._counts["remove"] or self._counts["slim"]):
            empty, undo = (command("trash", verb, *roots) for verb in ("empty", "restore"))
            reason = f"{size_text(trash)} are not free yet: `{empty}` frees them, and `{undo}` undoes it"
            supervisor.events.emit("info", "in the trash", reason=reason)
            if is_folded and not quiet:
                show([text(f"In the trash, {reason}.")], stderr=True)

    def _view(
        self, surveys: Sequence[Survey], roots: Sequence[Path], *, dry_run: bool, quiet: bool
    ) -> Iterator[RenderableType]:
        columns = _WOULD if dry_run else _DONE
        numbers = ("kept", *columns.values(), "disk", "trash")
        rows = table("run", *numbers, right=numbers, wrap=("run",))
        for plan in sorted((each.plan for each in surveys), key=lambda plan: plan.run.path):
            counts = (self._counts[name][str(plan.run.path)] for name in columns)
            cells = (
                len(plan.decisions) - len(plan.removals),
                *counts,
                *map(size_text, (plan.used, plan.trash)),
            )
            rows.add_row(text(run_name(plan.run.path, roots), "cyan"), *map(text, cells))
        yield from [rows] * (not quiet)
        yield from warnings_view(self._warnings.items(), roots)
        totals = ", ".join(f"{column} {self._counts[name].total()}" for name, column in columns.items())
        used = size_text(sum(each.plan.used for each in surveys))
        if not quiet:
            yield prose(
                text(f"All {counted(len(surveys), 'run')}: ", "bold cyan") + text(f"{totals}; {used} in use.")
            )
