"""The records that ckptd keeps on disk. Later releases must read them: only add fields, with defaults."""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field

from ckptd.model.copies import MirrorState
from ckptd.model.health import Health
from ckptd.model.rotation import Rotation
from ckptd.model.run import File
from ckptd.model.sighting import History, Sighting
from ckptd.model.sweep import Swept


class Stored(Struct, frozen=True, kw_only=True):
    """Each subclass is a format, and gives this field the format's current version as its default."""

    version: int = 1


class Failure(Struct, frozen=True, kw_only=True):
    """The last failure of a job."""

    # The job that failed. One with other inputs or settings is tried at once.
    signature: str
    error: str
    count: int
    retry_at: float
    # It was interrupted, and not yet so often that it counts as failing.
    transient: bool = False


class Obstacle(Struct, frozen=True):
    """Why the last look keeps stopping a removal."""

    reason: str
    since: float


class Captured(Struct, frozen=True):
    """The last version of an overwritten file that was copied."""

    stamp: str
    number: int


class EvaluatedBy(Struct, frozen=True):
    """An `evaluate` command, and the metric that a bare number from it stands for."""

    command: tuple[str, ...]
    metric: str


class Facts(Stored, frozen=True, kw_only=True):
    """`facts.json`: what scans and workers found out."""

    version: int = 1
    sightings: dict[str, Sighting] = {}
    histories: dict[str, History] = {}
    # By checkpoint stamp.
    health: dict[str, Health] = {}
    # By `CheckedSeries.since_rewind`: the tensors that were not finite at its recorded start.
    baselines: dict[str, tuple[str, ...]] = {}
    # By series key: the step at which it diverged, while it has not recovered.
    diverged_at: dict[str, int] = {}
    # By `Evaluator.key`: what earlier releases stored here. A survey adds the results in `evaluations.jsonl`.
    evaluations: dict[str, dict[str, float]] = {}
    # The command behind the stored ones. It is never run from here, and only finds its results.
    evaluated_by: EvaluatedBy | None = None
    # As in `Checkpoint`.
    goes_by_evaluate: bool = False
    # By checkpoint identity: where its verified copy is.
    archived: dict[str, str] = {}
    # By the overwritten file's name.
    captured: dict[str, Captured] = {}
    # By `Job.label`.
    failures: dict[str, Failure] = {}
    # By checkpoint name.
    obstacles: dict[str, Obstacle] = {}
    # By topic: what was last announced, so that a restart does not run a hook again.
    announced: dict[str, str] = {}
    # The time of the newest checkpoint when the run was recorded as done.
    done_at: float | None = None
    # When a first pass or a stricter policy came, while the removals that it brought are outstanding.
    first_pass_at: float | None = field(default=None, name="braked_at")
    # Something other than ckptd has removed checkpoints.
    rotated: bool = False
    # By series key, once the run has been seen live.
    rotations: dict[str, Rotation] = {}
    # Why the last hard link could not be made.
    hold_failure: str = ""
    # The state directory's inode. Another one means that the run was copied.
    inode: int = 0
    # A few files of its checkpoints, by which the run finds its home again after a rename.
    known_files: tuple[File, ...] = ()
    # The time of the last save of an earlier training in the same directory. It tells the two apart.
    emptied_at: float | None = None
    # When ckptd first saw this training. None if an earlier release did.
    found_at: float | None = None
    # The identities of the checkpoints that have lost their optimizer state.
    slimmed: tuple[str, ...] = ()
    # When the run was found to be a copy. A marker that came with it does not end it for a sweep.
    copied_at: float = 0.0
    swept: Swept | None = None
    mirror: MirrorState | None = None


def health_of(facts: Facts, name: str, stamp: str) -> Health | None:
    """A save that has been slimmed or copied back has a new stamp, and still its weights' checksum."""
    stamps = sighting.stamps if (sighting := facts.sightings.get(name)) and stamp in sighting.stamps else ()
    checksums = (facts.health[each].checksum for each in stamps if each in facts.health)
    return facts.health.get(stamp) or next((Health(checksum=each) for each in checksums if each), None)


class Fetched(Stored, frozen=True, kw_only=True):
    """`fetched.json`: what `ckptd fetch` has brought, so that it keeps its scores and its place in time."""

    version: int = 1
    sightings: dict[str, Sighting] = {}
    # When the last fetch was, and the `Lineage.ancestors` of a run that goes on from it.
    at: float = 0.0
    ancestors: dict[str, float] = {}
    # By the key of each captured series: its highest number in the mirror.
    captured: dict[str, int] = {}


class Verified(Stored, frozen=True, kw_only=True):
    """`verified.json`: what `ckptd verify` found, by stamp and name."""

    version: int = 1
    health: dict[str, Health] = {}


class HomeRecord(Stored, frozen=True, kw_only=True):
    """`home.json`. It shows that the home has been chosen, which the first release did not do."""

    version: int = 1
    # Of the two directories, when they were last known to belong together.
    run_inode: int
    home_inode: int


class Pins(Stored, frozen=True, kw_only=True):
    """`pins.json`. A restored checkpoint's pin carries its sighting, and so its identity and scores."""

    version: int = 1
    pins: dict[str, Sighting | None] = {}
    # When `ckptd pin` was given each name.
    pinned_at: dict[str, float] = {}

    def is_restored(self, name: str) -> bool:
        """Whether only a restore has pinned it."""
        return self.pins.get(name) is not None and name not in self.pinned_at


class Limits(Struct, frozen=True, kw_only=True):
    """What a watch sets for all its runs, which no `ckptd.toml` can lift."""

    budget: int | None = None
    min_free: int | str | None = None
    other_users: bool = False
    # Under a budget, the `exclude` of each `ckptd.toml`. What it matches counts, and only eviction takes it.
    evict_only: tuple[str, ...] = ()
    # Under a budget, a `ckptd.toml` asks for averages, or for metrics. What it holds for them can be evicted.
    local_averages: bool = False
    local_metrics: bool = False


class Owner(Stored, frozen=True, kw_only=True):
    """`owner.json`: the daemon that acts on the run, or last did."""

    version: int = 1
    host: str
    pid: int
    since: float
    policy: dict[str, Any]
    limits: Limits = Limits()
    # Its user and its config file. A daemon with another of these takes the run over.
    config: str = ""
    # Where a policy that it took over from archived, if its own does not.
    owed_archive: str = ""
    # How many levels the run is below its root, and its name under an absolute `output_dir`.
    depth: int = 0
    relative: str = ""

    def root_of(self, run: Path) -> Path:
        return [run, *run.parents][: self.depth + 1][-1]


class Trial(Struct, frozen=True, omit_defaults=True):
    """One average that a search evaluated."""

    steps: tuple[int, ...]
    score: float | None
    accepted: bool
    # Of `ckptd average`: each input's path, and its run if it has one.
    inputs: tuple[str, ...] = ()
    runs: tuple[str, ...] = ()


class Compared(Struct, frozen=True, kw_only=True):
    """A checkpoint that the result of a search is shown beside."""

    # "last", "best", or "best scored" where the cap on evaluations left others without a score.
    role: str
    path: str
    run: str
    step: int
    # By the search's command, and as it was known before.
    score: float | None
    logged: float | None


class Exported(Struct, frozen=True, kw_only=True):
    """What an export did with the newest input's tensors and files."""

    # By their names in the input: why each was left out, and the name that each has in the output.
    dropped: dict[str, str] = {}
    renamed: dict[str, str] = {}
    # The new type, by the name in the output.
    cast: dict[str, str] = {}
    # Why each was left out.
    private_files: dict[str, str] = {}
    # The directory of the model that gave the weights which the inputs lack.
    base: str = ""
    # What the output was checked against, as a sentence.
    checked: str = ""


class Manifest(Stored, frozen=True, kw_only=True):
    """`<output>.json`. The first five tuples run in parallel, oldest input first."""

    version: int = 1
    inputs: tuple[str, ...]
    steps: tuple[int | None, ...]
    scores: tuple[dict[str, float], ...]
    weights: tuple[float, ...]
    identities: tuple[str, ...] = ()
    # The stamp of the output that this describes.
    output: str
    created: float
    generator: str = "ckptd"
    settings: str = ""
    # The identities of the checkpoints that the inputs were chosen from, where a search chose them.
    candidates: tuple[str, ...] = ()
    tried: tuple[Trial, ...] = ()
    compared: tuple[Compared, ...] = ()
    # What `evaluate` said of the average itself.
    metrics: dict[str, float] = {}
    # The ordinal and the time of the series' newest checkpoint when the average was planned.
    ordinal: int = 0
    newest: float = 0.0
    # The modification time that the output was given, where that is not the time of its making.
    mtime: int = 0
    # Averages without this took the mean of every float, masks and scales included.
    knows_roles: bool = False
    # The `Evaluator.key` that `metrics` are the result of. It is empty until the average has been scored,
    # and None where the key cannot be worked out, as for the averages of earlier releases.
    evaluated: str | None = None
    # What decides the model, beside the inputs and their weights.
    weights_key: tuple[str, ...] = ()
    dtype: str | None = None
    export: Exported | None = None


class Folded(Struct, frozen=True):
    name: str
    step: int
    identity: str
    time: float


class Accumulator(Stored, frozen=True, kw_only=True):
    """`running/<name>.json`. Writing it is what makes a fold count."""

    version: int = 1
    # Beside it in the same directory.
    file: str
    settings: str
    folded: tuple[Folded, ...]


class TrashEntry(Stored, frozen=True, kw_only=True):
    """`trash/<id>/entry.json`. The copy of a pin has the same record, since unpinning may trash it."""

    version: int = 1
    id: str
    name: str
    path: str
    members: tuple[str, ...]
    step: int
    size: int
    # What deleting it frees: the bytes of its files that have no other hard link.
    frees: int
    time: float
    expires: float
    reasons: tuple[str, ...]
    metrics: dict[str, float] = {}
    # Removed by a first pass or a stricter policy. The last trash to go when room runs out.
    first_pass: bool = field(default=False, name="braked")
    # The checkpoint is still in the run, and this is its optimizer state or its unslimmed file.
    slimmed: bool = False
    archived_to: str = ""
    sighting: Sighting | None = None
    # Of a pin's copy: `stamp_of` all its files, and the XXH128 hash of each by its path.
    stamp: str = ""
    hashes: dict[str, str] = {}
    # What is wrong with the stored record, where this one was made up from the files. It never expires then.
    problem: str = ""

    @property
    def saved_at(self) -> float | None:
        return self.sighting.time if self.sighting else None


class JournalEntry(Stored, frozen=True, kw_only=True):
    """One line of `journal.jsonl`. A removal is written before it happens, and "undo" takes it back."""

    version: int = 1
    time: float
    event: Literal["remove", "slim", "undo", "restore", "purge", "pin", "unpin", "placeholder"]
    name: str
    # The trash entry that it concerns.
    id: str = ""
    members: tuple[str, ...] = ()
    step: int | None = None
    size: int = 0
    reasons: tuple[str, ...] = ()
    metrics: dict[str, float] = {}
    archived_to: str = ""
    # When the trainer saved it, if that is on record.
    saved_at: float | None = None


class Seen(Stored, frozen=True, kw_only=True):
    """`seen.json`: the saves that a command has stored something about, as it saw them."""

    version: int = 1
    # The state directory's inode, as in `Facts`.
    inode: int
    sightings: dict[str, Sighting]
