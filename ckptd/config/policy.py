"""What a `[[watch]]` table or a `ckptd.toml` says about the runs below it."""

from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import Field, PrivateAttr, field_validator, model_validator

from ckptd.config.average import Average
from ckptd.config.sources import MetricSource
from ckptd.config.values import (
    AnyCase,
    Command,
    ConfigPath,
    Count,
    CountOrZero,
    Duration,
    Location,
    MetricName,
    MetricNames,
    OneOrMore,
    OutputDirectory,
    RunPath,
    Size,
    SizeOrPercent,
    Table,
    Texts,
)
from ckptd.model.errors import SettingsError
from ckptd.model.layout import AVERAGED
from ckptd.model.metric import AUTO, Metric
from ckptd.model.stored import Limits

DEFAULT_INPUTS = 5
MAX_DEFAULT_INPUTS = 10


@cache
def _default_average(count: int, by: str | None) -> Average:
    return Average.model_construct(best=count, by=by) if by else Average.model_construct(last=count)


class Rules(Table):
    max_save: Count | None = None
    """Keep the N best by each of `best_by`, or the N newest if there is no `best_by`."""
    best_by: MetricNames = ()
    """A metric or several, each as NAME, NAME:min or NAME:max, or "auto"."""
    last: Count | None = None
    """Keep the newest N. The newest one always stays."""
    every: Count | None = None
    """Keep the first checkpoint at or past each multiple of this step."""
    per_doubling: Annotated[Count, Field(le=1000)] | None = None
    """Keep N for each doubling of the step: the first checkpoint at or past each step 2^(k/N)."""
    within: Duration | None = None
    """Keep all this close in time to the run's newest checkpoint."""
    unscored_for: Duration = 3600.0
    """How long a checkpoint that the log has passed over waits for its score."""


# A rule's key is None until it is set. The other keys only modify a rule.
_RULE_KEYS = [key for key, field in Rules.model_fields.items() if field.default is None]


class Keep(Rules):
    trash_for: Duration = 900.0
    """How long a removal can be undone. "0s" deletes at once."""
    budget: Size | None = None
    """The most disk for each run."""
    optimizer_last: CountOrZero | None = None
    """Keep optimizer state only in the newest N, and slim the rest. 0 counts as 1 until the run has ended."""
    archive_to: Location | None = None
    """Copy a checkpoint to this directory or URL, and verify the copy, before it is removed."""

    @property
    def rules_set(self) -> set[str]:
        return {key for key in _RULE_KEYS if getattr(self, key) is not None}

    @property
    def keeps_ever_more(self) -> bool:
        """Whether a rule is set that may keep more as the run grows."""
        return bool(self.rules_set - {"max_save", "last", "within"})

    @property
    def has_rule(self) -> bool:
        return bool(self.rules_set)

    @property
    def newest_places(self) -> int:
        return max(self.last or 1, 1 if self.best_by else self.max_save or 1)

    @property
    def metrics(self) -> list[Metric]:
        return [Metric.parse(text) for text in self.best_by]


class Mirror(Table):
    to: Location
    """Where copies go: s3://, gs:// or az:// with a bucket and a path, or a directory."""
    keep: Rules = Rules.model_construct()
    """Which copies stay. With no rule, nothing leaves the mirror."""
    include: Texts = ()
    """Globs, as in .gitignore, of further small files to copy. Only an exact path sends a private one."""
    bandwidth: Size | None = None
    """The most bytes a second to send, and to read back."""
    timeout: Duration = 600.0
    """How long `watch --once` waits for uploads."""

    @property
    def rules(self) -> Keep:
        return Keep.model_construct(**dict(self.keep))


class Done(Table):
    marker: RunPath | None = None
    """A file whose presence means that training has ended."""
    idle_for: Duration | None = None
    """A run with no save for this long has ended."""
    keep: Keep = Keep.model_construct()
    """Keys that override those of `keep` once the run is done."""


class Sweep(Table):
    keep_runs: Count
    """A run that has ended, and is outside the N best that have, gives up its checkpoints and averages."""
    by: MetricName | None = None
    """The metric that runs are compared by. By default the first of `best_by`."""


class Policy(Table):
    keep: Keep = Keep.model_construct()
    """Which checkpoints stay."""
    average: Annotated[tuple[Average, ...] | None, OneOrMore] = None
    """The averages to keep up to date. Left out, one follows `keep`. An empty list means none."""
    done: Done = Done.model_construct()
    """How to tell that a run has ended, and what stays then."""
    sweep: Sweep | None = None
    """Keep the models of only the best runs."""
    metrics: Annotated[tuple[MetricSource, ...], OneOrMore] = ()
    """Logs that discovery does not find or cannot align."""
    mirror: Mirror | None = None
    """Verified copies in an object store or another directory."""

    exclude: Texts = ()
    """Globs, as in .gitignore, of what to leave alone."""
    pattern: Texts = ()
    """Checkpoint names, such as "net_{step}_s*.t7", where discovery cannot tell."""
    weights_key: Texts = ()
    """Where the weights are inside a checkpoint, with "/" between nested keys."""
    join: str | None = None
    """A glob of sibling directories that are one run, such as "version_*"."""
    capture: RunPath | None = None
    """A file that the trainer overwrites, to be copied into a numbered series."""
    settle_for: Duration | None = None
    """How long a checkpoint must be unchanged. By default 1.5 s, or 5 s on a network file system."""

    verify: Annotated[Literal["structure", "weights", "full"], AnyCase] = "weights"
    """What is read of a checkpoint before it may push out an older one."""
    hold: bool | None = None
    """Hard-link what a rule or an average keeps, so that it outlives rotation. By default in live runs."""
    rotates: bool | None = None
    """Whether the trainer deletes its old checkpoints, and must find them. By default ckptd finds out."""
    home: Annotated[Literal["inside", "beside"] | None, AnyCase] = None
    """Where a new run's `.ckptd/` and `averaged/` go: into the run, or into its sibling `<name>.ckptd/`."""
    output_dir: OutputDirectory = AVERAGED
    """Where averages go: a directory in the run's home, or an absolute path under which each run gets one."""
    evict: bool = False
    """To meet `budget` and `min_free`, also remove checkpoints that a rule keeps."""

    evaluate: Command | None = None
    """A command that scores "{checkpoint}". Its last line of output is a number or a JSON object."""
    evaluate_timeout: Duration = 3600.0
    """The time limit of one evaluation."""
    evaluate_dir: ConfigPath | None = None
    """Where `evaluate` runs. By default the config file's directory."""

    _limits: Limits = PrivateAttr(default=Limits())

    @property
    def limits(self) -> Limits:
        """Those of the watch that this policy is in force under."""
        return self._limits

    def under(self, limits: Limits) -> Self:
        bound = self.model_copy()
        bound._limits = limits
        return bound

    @model_validator(mode="before")
    @classmethod
    def _lift_evaluate(cls, table: Any) -> Any:
        """`evaluate` may stand beside the average that needs it. A watch still has only one."""
        averages = table.get("average") if isinstance(table, dict) else None
        if isinstance(averages, dict):
            averages = [averages]
        if not isinstance(averages, list) or not all(isinstance(each, dict) for each in averages):
            return table
        commands = [each["evaluate"] for each in (table, *averages) if each.get("evaluate") is not None]
        if not commands:
            return table
        if any(command != commands[0] for command in commands):
            raise ValueError("a watch has one evaluate command, so that all its scores can be compared")
        bare = [{key: value for key, value in each.items() if key != "evaluate"} for each in averages]
        return {**table, "evaluate": commands[0], "average": bare}

    @field_validator("pattern")
    @classmethod
    def _pattern_has_step(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        for pattern in patterns:
            if pattern.count("{step}") != 1 or "/" in pattern:
                raise ValueError(f'{pattern!r} must be a name with one {{step}}, such as "net_{{step}}.t7"')
        return patterns

    @field_validator("evaluate")
    @classmethod
    def _evaluate_names_checkpoint(cls, command: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if command and not any("{checkpoint}" in argument for argument in command):
            raise ValueError('one argument must hold "{checkpoint}", which stands for the model to score')
        return command

    def completed(self) -> Self:
        """Check what can be judged only once all layers are merged, and give each average its metric."""
        if self.sweep and self.sweep_metric is None:
            needs = "the sweep needs a metric to compare runs by"
            raise SettingsError(f"{needs}: set by, or best_by", f"{needs}: set by in it, or add --best-by")
        averages = []
        for average in self.average or ():
            if average.by is None and self.keep.best_by:
                average = average.model_copy(update={"by": self.keep.best_by[0]})
            if average.by is None and (average.ranked or average.searches):
                needs = f"the average {average.title} needs a metric"
                flags = "add --best-by to watch or plan, or add --by METRIC to average"
                raise SettingsError(f"{needs}: set by, or best_by", f"{needs}: {flags}")
            if average.searches and not self.evaluate:
                needs = f"the average {average.title} needs"
                raise SettingsError(f"{needs} evaluate, to score what it tries", f"{needs} --evaluate")
            if average.when == "done" and self.done.marker is None and self.done.idle_for is None:
                needs = 'when = "done" needs a done table with marker or idle_for'
                raise SettingsError(needs, needs)
            averages.append(average)
        outputs = [(each.output_dir or self.output_dir, each.title) for each in averages]
        for directory, title in outputs:
            if outputs.count((directory, title)) > 1:
                clash = f"two averages would both write {directory}/{title}"
                raise SettingsError(f"{clash}: give one a name", f"{clash}: drop an --average")
        return self.model_copy(update={"average": tuple(averages)}) if averages else self

    @property
    def averages(self) -> tuple[Average, ...]:
        """Those configured, or one that follows `keep` and is made of what the rules keep anyway."""
        if self.average is not None:
            return self.average
        keep = self.keep
        count = keep.max_save or (None if keep.best_by else keep.last) or DEFAULT_INPUTS
        count = min(count, MAX_DEFAULT_INPUTS)
        if count == 1:
            return ()
        return (_default_average(count, next(iter(keep.best_by), None)),)

    @property
    def removes(self) -> bool:
        """Whether it may take anything from a run."""
        keeps = (self.keep, self.keep_when_done)
        return bool(self.sweep or self.evict) or any(
            each.has_rule or each.optimizer_last is not None for each in keeps
        )

    @property
    def keep_when_done(self) -> Keep:
        overrides = {key: getattr(self.done.keep, key) for key in self.done.keep.model_fields_set}
        return self.keep.model_copy(update=overrides)

    def as_table(self) -> dict[str, Any]:
        """The keys that were set, as plain values that validate to the same policy."""
        # The first dump builds the schema, which takes a tenth of a short command's time.
        if self.model_fields_set.isdisjoint(Policy.model_fields):
            return {}
        return self.model_dump(mode="json", exclude_unset=True, include=set(Policy.model_fields))

    @property
    def output_dirs(self) -> set[str]:
        return {self.output_dir, *(each.output_dir for each in self.average or () if each.output_dir)}

    @property
    def sweep_metric(self) -> Metric | None:
        name = self.sweep and (self.sweep.by or next(iter(self.keep.best_by), None))
        return Metric.parse(name) if name else None

    @property
    def wanted_metrics(self) -> list[Metric]:
        """Every metric that something is ranked by, the main one first."""
        by = [each.by for each in self.average or () if each.by]
        mirrored = self.mirror.keep.best_by if self.mirror else ()
        for_sweep = [self.sweep.by] if self.sweep and self.sweep.by else []
        names = dict.fromkeys([*self.keep.best_by, *by, *self.done.keep.best_by, *mirrored, *for_sweep])
        return [Metric.parse(name) for name in names]

    def with_auto(self, metric: str) -> Self:
        """`metric` takes the place of `auto`, wherever that stands. An empty one changes nothing."""

        def resolved(value: Any, key: str = "") -> Any:
            if isinstance(value, Table):
                changed = {name: new for name, old in value if (new := resolved(old, name)) != old}
                return value.model_copy(update=changed) if changed else value
            if isinstance(value, tuple):
                return tuple(resolved(each, key) for each in value)
            return metric if key in ("by", "best_by") and value == AUTO else value

        return cast(Self, resolved(self)) if metric else self

    def also_wanting(self, metric: Metric) -> Self:
        """Only a metric that is wanted is read from every source, and explained where it is missing."""
        # The policy's own come first, since a bare number from `evaluate` stands for the first.
        wanted = dict.fromkeys(map(str, (*self.wanted_metrics, metric)))
        return self.model_copy(update={"keep": self.keep.model_copy(update={"best_by": tuple(wanted)})})


class Watch(Policy):
    path: ConfigPath
    """The root. Relative to the config file; ~, $USER and globs work."""
    budget: Size | None = None
    """The most disk for all runs below the root, or below each match of a glob."""
    min_free: SizeOrPercent | None = None
    """The least free space to leave on the file system, such as "10%" or "50GB"."""
    other_users: bool = False
    """Also act on runs that another user owns."""
    poll: bool = False
    """Poll instead of waiting for events. Network file systems are polled anyway."""

    def at(self, root: Path) -> Self:
        return self.model_copy(update={"path": root})
