"""ckptd keeps the checkpoints that matter and keeps averaged models up to date.

The names in `__all__` are the whole of the public interface. They load on first use, so that the command
line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ckptd.api.average.make import average
    from ckptd.api.disk.du import du
    from ckptd.api.disk.prune import prune
    from ckptd.api.export import export
    from ckptd.api.fetch.bring import fetch
    from ckptd.api.keeping import pin, restore, unpin
    from ckptd.api.picks import best, latest
    from ckptd.api.plan.report import plan
    from ckptd.api.top import Top, TopRow, top
    from ckptd.model.errors import CkptdError, UsageError
    from ckptd.model.report import AverageReport, CheckpointReport, Report, RunReport

__all__ = [
    "AverageReport",
    "CheckpointReport",
    "CkptdError",
    "Report",
    "RunReport",
    "Top",
    "TopRow",
    "UsageError",
    "average",
    "best",
    "du",
    "export",
    "fetch",
    "latest",
    "pin",
    "plan",
    "prune",
    "restore",
    "top",
    "unpin",
]

_HOMES = {"average": "api.average.make", "export": "api.export", "fetch": "api.fetch.bring"}
_HOMES |= {"best": "api.picks", "latest": "api.picks", "plan": "api.plan.report"}
_HOMES |= {"du": "api.disk.du", "prune": "api.disk.prune"}
_HOMES |= dict.fromkeys(("top", "Top", "TopRow"), "api.top")
_HOMES |= dict.fromkeys(("pin", "unpin", "restore"), "api.keeping")


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'ckptd' has no attribute {name!r}")
    home = _HOMES.get(name, "model.errors" if name.endswith("Error") else "model.report")
    return getattr(import_module(f"ckptd.{home}"), name)
