"""What `ckptd.plan` returns and `ckptd plan --json` prints. These fields are public: only add to them."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from ckptd.model.explanation import Explanation, Hint


class CheckpointReport(Struct, frozen=True, kw_only=True):
    path: Path
    step: int
    metrics: dict[str, float]
    action: Literal["keep", "remove"]
    reasons: list[str]
    # The same for programs: "best", "last", "pinned", "diverged" and so on.
    reason_kinds: list[str]
    series: str
    # Everything that a removal moves.
    members: list[Path]
    size: int
    time: float
    # What a removal still waits for: "verified", "mirrored" or "archived".
    waits_for: str | None
    # It stays, and its optimizer state goes.
    slim: bool
    # Its optimizer state has gone.
    slimmed: bool
    # For how many seconds its removal or slimming can be undone. 0 where room is too short for that.
    trash_for: float | None
    # Under `evict`, its place in the order in which kept checkpoints go, from 1.
    evict_order: int | None
    # What `evaluate` said, which is another scale than the trainer's, and the `metrics` that only it gave.
    evaluated: dict[str, float] = {}
    only_evaluated: list[str] = []


class AverageReport(Struct, frozen=True, kw_only=True):
    name: str
    output: Path
    inputs: list[Path]
    # "current", "due", "running", "waiting", "failed" or "frozen".
    state: str
    note: str
    series: str
    missing_bytes: int
    # What `evaluate` or `ckptd eval` said of the file that is there now.
    metrics: dict[str, float] = {}


class EvaluationReport(Struct, frozen=True, kw_only=True):
    """A model that `evaluate` or `ckptd eval` has scored. It may be gone by now."""

    # "checkpoint" or the average's name, and the same with the series in front where the run has several.
    model: str
    curve: str
    step: int
    metrics: dict[str, float]


class PurgeReport(Struct, frozen=True, kw_only=True):
    """What leaves the trash for good."""

    path: Path
    size: int
    reason: str


class PinReport(Struct, frozen=True, kw_only=True):
    path: Path
    # Where its bytes are kept. None for one that only a restore has pinned, or whose copy is still to come.
    copy: Path | None
    restored: bool
    # False once the trainer has deleted or overwritten what was pinned.
    in_run: bool


class CopyReport(Struct, frozen=True, kw_only=True):
    # The checkpoint's or the average's path in the run. The copy has a `url` once it is in the mirror.
    name: str
    url: str | None
    kind: str
    step: int
    size: int
    metrics: dict[str, float]
    action: Literal["keep", "upload", "remove"]
    reasons: list[str]


class MirrorReport(Struct, frozen=True, kw_only=True):
    """A run's mirror, as its daemon last saw it."""

    url: str
    copies: list[CopyReport]
    # The uploads that are still to come, and how long the run has had a save newer than all its copies.
    waiting: int
    waiting_bytes: int
    behind_seconds: float
    # The step that training can resume from.
    newest_step: int | None
    checked_at: float | None
    # Why the last attempt failed.
    error: str | None
    # The weights among `left_out` that may be sound. The mirror is not up to date while there are any.
    lacking: list[str] = []
    # The small files that are copied too, and why other files are not. Only `plan` has all of them.
    files: list[str] = []
    left_out: dict[str, str] = {}


class RunReport(Struct, frozen=True, kw_only=True):
    path: Path
    warnings: list[str]
    checkpoints: list[CheckpointReport]
    averages: list[AverageReport]
    purges: list[PurgeReport]
    pins: list[PinReport]
    # The directory that holds its `.ckptd/` and `averaged/`.
    home: Path
    trainer: str | None
    # The policy in a sentence, whether it is the one that a daemon recorded, and what it ranks by.
    policy: str
    policy_recorded: bool
    ranked_by: list[str]
    done: bool
    used_bytes: int
    freed_bytes: int
    # The most disk that the policy will need. None if that grows with the run.
    peak_bytes: int | None
    mirror: MirrorReport | None = None
    # Its scored models, and the metric that they are compared by, with its direction.
    evaluations: list[EvaluationReport] = []
    evaluated_by: str | None = None
    # Whether the best average beats the best checkpoint, and the same in a sentence.
    averaging_helps: bool | None = None
    verdict: str | None = None
    # Under a sweep: where the run stands in it and why, and the averages that go because of that.
    sweep: str | None = None
    removed_averages: list[Path] = []
    # Flags to add to the command, each with its reason, which is among the `warnings` too.
    hints: list[Hint] = []


class Report(Struct, frozen=True, kw_only=True):
    runs: list[RunReport]
    # What concerns no one run.
    warnings: list[str]
    # Only with `--explain`.
    explanations: list[Explanation] = []
    # Those of all runs.
    hints: list[Hint] = []
