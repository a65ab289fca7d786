"""`[[watch.metrics]]`: where scores are, for what discovery cannot work out."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from ckptd.config.values import Table


class MetricSource(Table):
    file: str
    """The log, relative to the run. Globs work."""
    step: str | None = None
    """The column, key or group that holds the checkpoint's number."""
    regex: str | None = None
    """For free text: named groups give the scores, and the group `step` the checkpoint's number."""
    offset: int | None = None
    """A checkpoint's number minus its row's number."""
    scale: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """How far the rows count for each number in the names: row = (number - offset) * scale."""
    series: str | None = None
    """The series that the log measures, by its label or its name pattern. Globs work."""
    name: str | None = None
    """The metric's name, where the log gives none."""

    @property
    def is_mapped(self) -> bool:
        """The table says which row belongs to which number."""
        return self.offset is not None or self.scale is not None

    @model_validator(mode="after")
    def _regex_compiles(self) -> Self:
        if self.regex is not None:
            import regex

            try:
                groups = regex.compile(self.regex).groupindex
            except regex.error as error:
                raise ValueError(f"regex is not a regular expression: {error}") from None
            if not groups.keys() - {self.step or "step"}:
                raise ValueError(r"regex needs a named group for a score, such as (?P<val_loss>\S+)")
        return self
