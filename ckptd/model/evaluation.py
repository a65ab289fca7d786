"""What an evaluation command said of a model."""

from msgspec import Struct, field

from ckptd.model.run import Checkpoint
from ckptd.model.stored import Manifest, Stored

# The model of every row that is not an average's.
CHECKPOINT = "checkpoint"


class Subject(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A model's place in its run. This is stored: only add fields, with defaults."""

    # The series' key, and `CHECKPOINT` or the average's name.
    series: str
    model: str
    # The step that the run had reached, and when it saved that step.
    step: int
    saved: float
    # Of an average: the step of its oldest input, and how many inputs it has.
    first_step: int | None = None
    inputs: int = 1

    @classmethod
    def of_checkpoint(cls, series: str, checkpoint: Checkpoint) -> "Subject":
        return cls(series=series, model=CHECKPOINT, step=checkpoint.step, saved=checkpoint.time)

    @classmethod
    def of_average(cls, series: str, name: str, manifest: Manifest) -> "Subject":
        steps = [step for step in manifest.steps if step is not None]
        return cls(
            series=series,
            model=name,
            step=max(steps, default=0),
            saved=manifest.newest,
            first_step=min(steps, default=None),
            inputs=len(steps),
        )


class Evaluation(Stored, frozen=True, kw_only=True):
    """One line of `evaluations.jsonl`. A later line with the same key overrides an earlier one."""

    version: int = 1
    # `Evaluator.key`: a hash of the command and the model's identity.
    key: str
    # It is never run from here.
    command: tuple[str, ...]
    # As the command printed it, and the metric that a bare number stands for.
    result: dict[str, float]
    metric: str
    # The `--by` of `ckptd eval`, with its direction.
    by: str = ""
    # None for an average that a search only tried.
    subject: Subject | None = None
    # As in `Evaluator`, with the directory that the command ran in, and the files that it names and writes.
    scale: str = ""
    directory: str = ""
    files: dict[str, str] = field(default_factory=dict)
    writes: tuple[str, ...] = ()


class Point(Struct, frozen=True):
    """One model on a curve, with the scores of all commands."""

    subject: Subject
    metrics: dict[str, float]
