"""What `ckptd.du` and `ckptd.prune` are asked for."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from ckptd.api.runs import PathLike, as_paths
from ckptd.config.policy import Done
from ckptd.config.setup import Setup, policy_flags
from ckptd.config.validate import validate
from ckptd.model.context import Pruning


class PolicyFlags(TypedDict, total=False):
    """The keywords of `ckptd.plan` that stand for the policy flags."""

    max_save: int | None
    best_by: str | Sequence[str]
    keep_last: int | None
    keep_every: int | None
    keep_per_doubling: int | None
    optimizer_last: int | None
    average: str | Sequence[str]
    home: Literal["inside", "beside"] | None
    mirror: PathLike | None
    log: PathLike | Sequence[PathLike]
    pattern: str | Sequence[str]
    set: str | Sequence[str]


def setup_for(
    paths: PathLike | Sequence[PathLike],
    config: PathLike | None,
    policy: Mapping[str, Any],
    idle_for: str | float | None,
    torn: bool,
    now: bool = False,
) -> Setup:
    flags = {"settings" if name == "set" else name: value for name, value in policy.items()}
    flags["log"] = as_paths(flags.get("log", ()))
    setup = Setup(as_paths(paths), config, policy_flags(**flags))
    seconds = validate(Done, {"idle_for": idle_for}, "--idle-for").idle_for
    setup.pruning = Pruning(idle_for=seconds, torn=torn, skips_trash=now)
    return setup
