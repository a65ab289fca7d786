"""The one count of a run's room: every file in its directory and its home, with hard links counted once."""

import re
import time
from pathlib import Path

from msgspec.structs import replace

from ckptd.config.policy import Policy
from ckptd.discovery.layout import Exclusions
from ckptd.model.context import Context
from ckptd.model.layout import STATE
from ckptd.model.run import Run
from ckptd.policy import sizes
from ckptd.store.staging import STAGING
from ckptd.system.tally import Tally, tally, total_of

# Where no budget depends on it, a daemon spends at most this share of its time on counting a run.
_SHARE = 1 / 100
# ckptd's own records, by their paths in a home.
_RECORD = re.compile(rf"{re.escape(STATE)}/(?:[^/]+|trash/[^/]+/entry)\.jsonl?")


class Meter:
    def __init__(self, is_run: dict[str, bool]) -> None:
        """The meters of a root share `is_run`, in which each says whether its directory is a run."""
        self._is_run = is_run
        # The last count, and the paths that it started from.
        self.tally = Tally()
        self.tops: list[str] = []
        self._other_bytes = self._record_bytes = 0
        self._due_at = 0.0

    def measured(self, run: Run, context: Context, policy: Policy, root: Path, has_home: bool) -> Context:
        is_run = self._is_run[str(run.path)] = bool(run.checkpoints or run.hints or has_home)
        has_budget = policy.limits.budget or policy.keep.budget or policy.done.keep.budget
        if has_budget or time.monotonic() >= self._due_at:
            started = time.monotonic()
            self.tops = _outermost([run.path, run.home, *context.outputs]) if is_run else []
            self._count(run, Exclusions(root, run.path, policy) if policy.exclude else None)
            if not (run.checkpoints or has_home) and any(map(self._is_run.get, self.tally.left_out)):
                # A stray `model.pt` among runs does not make all that lies beside it a run's files.
                self.tops = [str(run.locate(file.path)) for file in sizes.files_of(run)]
                self._count(run, None)
            self._other_bytes = total_of(self.tally) - sizes.known_bytes(run, context)
            self._due_at = started + (time.monotonic() - started) / _SHARE
        linked = frozenset(self.tally.linked)
        return replace(context, other_bytes=self._other_bytes, record_bytes=self._record_bytes, linked=linked)

    def _count(self, run: Run, exclusions: Exclusions | None) -> None:
        top, home, state = f"{run.path}/", f"{run.home}/", f"{run.home}/{STATE}/"
        # A directory such as `3/` may be taken for a run, and be a checkpoint.
        saves = {top + each.name for each in run.checkpoints}
        records: list[str] = []

        def leaves_out(path: str) -> bool:
            if path.startswith(state):
                records.extend([path] if _RECORD.fullmatch(path, len(home)) else ())
                # A running job has claimed its room already.
                return path == home + STAGING
            if exclusions and path.startswith(top) and path != home + STATE:
                below = path.removeprefix(top)
                if exclusions.excludes(below) or exclusions.excludes(f"{below}/"):
                    return True
            return self._is_run.get(path, False) and path not in saves

        self.tally = tally(self.tops, leaves_out)
        self._record_bytes = total_of(tally(records))


def _outermost(paths: list[Path]) -> list[str]:
    tops: list[str] = []
    for path in map(str, paths):
        if not f"{path}/".startswith(tuple(f"{top}/" for top in tops)):
            tops.append(path)
    return tops
