"""The monitors that a daemon's config and environment call for."""

from ckptd.daemon.events import Monitor
from ckptd.daemon.supervisor import Supervisor


def monitors_for(supervisor: Supervisor) -> list[Monitor]:
    return []
