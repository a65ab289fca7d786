"""The part of a policy that says what the checkpoints are. Loading it takes no pydantic."""

from typing import TYPE_CHECKING, TypeAlias

from msgspec import Struct

from ckptd.model.layout import AVERAGED

if TYPE_CHECKING:
    from ckptd.config.policy import Policy


class _Average(Struct, frozen=True):
    output_dir: str | None = None


class Outline(Struct, frozen=True, kw_only=True):
    """`msgspec.convert` makes one from `Policy.as_table`. A scan under it reads no log and no marker."""

    exclude: tuple[str, ...] = ()
    pattern: tuple[str, ...] = ()
    weights_key: tuple[str, ...] = ()
    join: str | None = None
    capture: str | None = None
    settle_for: float | None = None
    output_dir: str = AVERAGED
    average: tuple[_Average, ...] | None = None

    @property
    def output_dirs(self) -> set[str]:
        return {self.output_dir, *(each.output_dir for each in self.average or () if each.output_dir)}


# What discovery goes by.
Scope: TypeAlias = "Policy | Outline"
