"""What should happen to one run, and why."""

from enum import StrEnum
from pathlib import Path

from msgspec import Struct

from ckptd.model.jobs import AnyJob
from ckptd.model.run import Checkpoint, Run
from ckptd.model.stored import Failure

Worth = tuple[int, float]


class Reason(Struct, frozen=True, gc=False):
    """Why a checkpoint stays."""

    text: str
    # Orders eviction, the lowest first. None for a protection, which nothing overrides.
    worth: Worth | None = None


class Decision(Struct, frozen=True, kw_only=True):
    checkpoint: Checkpoint
    series: str
    remove: bool
    reasons: tuple[str, ...]
    # What a removal still waits for: "verified" or "archived".
    waits_for: str = ""
    # The checkpoints that stay in its place. They must still be there when it goes.
    instead: tuple[Checkpoint, ...] = ()
    # Set if it stays only until space runs out.
    worth: Worth | None = None
    # It stays, and its optimizer state goes.
    slim: bool = False
    diverged: bool = False


class AverageState(StrEnum):
    CURRENT = "current"
    DUE = "due"
    RUNNING = "running"
    WAITING = "waiting"
    FAILED = "failed"
    FROZEN = "frozen"


class AveragePlan(Struct, frozen=True, kw_only=True):
    name: str
    series: str
    output: Path
    inputs: tuple[Checkpoint, ...]
    state: AverageState
    note: str = ""
    missing_bytes: int = 0


class Plan(Struct, frozen=True, kw_only=True):
    run: Run
    # In step order within each series.
    decisions: tuple[Decision, ...] = ()
    averages: tuple[AveragePlan, ...] = ()
    jobs: tuple[AnyJob, ...] = ()
    warnings: tuple[str, ...] = ()
    # By series key: its best checkpoint by the main metric, and the first step known to have diverged.
    best: dict[str, Checkpoint] = {}
    diverged_at: dict[str, int] = {}
    # The series that may have diverged before that step, in a checkpoint that is not verified yet.
    diverged_earlier: frozenset[str] = frozenset()
    # What to record before acting: the start of each series, and that the run is done.
    baselines: dict[str, tuple[str, ...]] = {}
    done_at: float | None = None
    done: bool = False
    # The failures of jobs that are still wanted, and whether any job waits for room.
    failures: dict[str, Failure] = {}
    short_of_room: bool = False
    # Checkpoints to keep hard links to.
    hold: tuple[Checkpoint, ...] = ()
    # When the passing of time alone will change the plan.
    wake_at: float | None = None

    # Bytes: in use now with the trash, in the trash, and wanted free for the next saves and the jobs.
    used: int = 0
    trash: int = 0
    room_wanted: int = 0
    # What its removals free, once the trash is emptied.
    freeable: int = 0
    # The most disk that the policy will need. None if that grows with the run.
    peak: int | None = None

    @property
    def removals(self) -> list[Decision]:
        return [decision for decision in self.decisions if decision.remove]
