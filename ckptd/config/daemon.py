"""The whole config file: the watches, and the settings of the daemon itself."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr

from ckptd.config.policy import Watch
from ckptd.config.values import AnyCase, Command, ConfigPath, Count, Duration, OneOrMore, Table

SbatchOptions = dict[str, str | int | bool]

# These would move a job's files, or change what sbatch submits or answers.
_RESERVED = ("array", "chdir", "error", "output", "parsable", "quiet", "requeue", "test-only", "wait", "wrap")


def _sbatch_options(table: SbatchOptions) -> SbatchOptions:
    options = {key.lower().replace("_", "-").removeprefix("--"): value for key, value in table.items()}
    for name, value in options.items():
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise ValueError(f"{name!r} is not the long name of an option of sbatch, such as partition")
        if name in _RESERVED:
            raise ValueError(f"ckptd decides {name} itself: leave it out")
        if not str(value).isprintable():
            raise ValueError(f"{name} must be one line of plain text")
    return options


class EvaluationWorkers(Table):
    count: Count | None = None
    """How many evaluations and searches run at once."""
    executor: Annotated[Literal["local", "slurm"] | None, AnyCase] = None
    """Where they run."""
    timeout: Duration | None = None
    """The time limit of one job, such as a whole search."""
    queue_timeout: Duration | None = None
    """How long one may wait in Slurm's queue."""
    slurm: Annotated[SbatchOptions, AfterValidator(_sbatch_options)] = Field(default_factory=dict)
    """Options of sbatch, such as gpus, on top of those in `[workers.slurm]`. With false, one is left out."""


class Workers(Table):
    count: Count = 1
    """How many averages are made at once. Health checks and evaluations have workers of their own."""
    threads: Count = 2
    """Threads in each worker."""
    executor: Annotated[Literal["local", "slurm"], AnyCase] = "local"
    """Where averages run."""
    timeout: Duration = 6 * 3600.0
    """The time limit of one job."""
    queue_timeout: Duration = 24 * 3600.0
    """How long a job may wait in Slurm's queue before it is given up."""
    slurm: Annotated[SbatchOptions, AfterValidator(_sbatch_options)] = Field(default_factory=dict)
    """Options of sbatch by their long names, such as partition, account or mem."""
    evaluate: EvaluationWorkers = EvaluationWorkers.model_construct()
    """The workers that run `evaluate`. A key that is left out has the value that it has in `[workers]`."""

    # The table that a message about these settings sends the user to.
    _table: str = PrivateAttr(default="workers")

    @property
    def table(self) -> str:
        return self._table

    def for_evaluations(self) -> Self:
        own = {key: value for key, value in self.evaluate if value is not None}
        merged = self.model_copy(update=own | {"slurm": self.slurm | self.evaluate.slurm})
        if self.evaluate.model_fields_set:
            merged._table = "workers.evaluate"
        return merged


class Hooks(Table):
    on_average: Command | None = None
    """Runs when an average was published."""
    on_best: Command | None = None
    """Runs when a series has a new best checkpoint."""
    on_diverged: Command | None = None
    """Runs when a series' weights stopped being finite."""
    on_stalled: Command | None = None
    """Runs when a run that was saving has stopped, and has not ended."""
    on_error: Command | None = None
    """Runs when a job or a pass failed."""
    stalled_after: Duration | None = None
    """How long without a save is a stall. By default three times the run's usual gap, at least 10 minutes."""
    timeout: Duration = 60.0
    """The time limit of one hook."""
    directory: ConfigPath | None = None
    """Where hooks run. By default the config file's directory."""


class Prometheus(Table):
    textfile: ConfigPath | None = None
    """Write metrics to this file, for node_exporter's textfile collector."""
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Serve metrics on this port of 127.0.0.1."""


class Config(Table):
    watch: Annotated[tuple[Watch, ...], OneOrMore] = ()
    """The roots to watch, each with its policy."""
    workers: Workers = Workers.model_construct()
    """The processes that do the heavy work."""
    hooks: Hooks = Hooks.model_construct()
    """Commands that get an event as JSON on standard input."""
    prometheus: Prometheus = Prometheus.model_construct()
    """Metrics for monitoring."""
