"""What runs are compared by, in `top` and in a sweep."""

from msgspec import Struct

Param = bool | int | float | str | None
Params = dict[str, Param]


class Model(Struct, frozen=True):
    """A checkpoint or an average, with its finite score by one metric."""

    # Relative to the run for a checkpoint, and absolute for an average.
    path: str
    step: int
    score: float
    is_average: bool = False


class BestModels(Struct, frozen=True, kw_only=True):
    """A run's best on each of two scales, which may differ. It is stored too: only add fields."""

    by_trainer: Model | None = None
    # None also while `evaluate` has not scored the trainer's best, which may be better than all it has.
    by_evaluate: Model | None = None
    # The command behind `by_evaluate`.
    command: tuple[str, ...] = ()
    # It has a model, such as an average, that only `evaluate` has scored.
    needs_evaluate: bool = False
    # The two gave one checkpoint scores that differ by more than rounding explains.
    scales_differ: bool = False

    @property
    def models(self) -> list[Model]:
        return list(filter(None, (self.by_trainer, self.by_evaluate)))
