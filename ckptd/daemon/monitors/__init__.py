"""The monitors that a daemon's config and environment call for. One that is off is not even imported."""

import os

from ckptd.daemon.monitors.hooks import HookRunner
from ckptd.daemon.supervisor import Monitor, Supervisor


def monitors_for(supervisor: Supervisor) -> list[Monitor]:
    monitors: list[Monitor] = []
    if os.environ.get("NOTIFY_SOCKET"):
        from ckptd.daemon.monitors.systemd import Notifier

        monitors.append(Notifier())
    if supervisor.shared.dry_run:
        return monitors
    # A reload may add hooks, so their runner always exists. It closes before the last metrics are written.
    monitors.append(HookRunner(supervisor))
    prometheus = supervisor.setup.config.prometheus
    if prometheus.textfile or prometheus.port:
        from ckptd.daemon.monitors.prometheus import PrometheusMonitor

        monitors.append(PrometheusMonitor(supervisor, prometheus))
    return monitors
