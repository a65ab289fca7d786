"""The real daemon's passes in the test's own process, with jobs done in line."""

import os
from pathlib import Path

from ckptd.config.setup import Setup, policy_flags
from ckptd.daemon.events import Events
from ckptd.daemon.lanes import LANES
from ckptd.daemon.queue import Queue
from ckptd.daemon.reconciler import Shared
from ckptd.daemon.watcher import Watcher
from ckptd.jobs import worker


class InLine:
    capacity = 1
    timeout = 0.0
    durable = False

    def __init__(self, before_job):
        self.wake = None
        self.jobs = []
        self._before_job = before_job

    def submit(self, order):
        self.wake()
        return os.urandom(4).hex()

    def poll(self, order):
        self.jobs.append(order.job)
        self._before_job(order.job)
        self.wake()
        return worker.perform(order)

    def cancel(self, order):
        pass


class Passes:
    """What one `watch --once` did."""

    def __init__(self):
        self.events = []
        self.jobs = []
        self.failed = False
        self.plans = {}

    def event(self, level, name, fields):
        self.events.append({"event": name, "level": level, **fields})

    def seen(self, name):
        return [each for each in self.events if each["event"] == name]

    def said(self, text):
        return any(text in each.get("reason", "") for each in self.events)


class Takeover:
    def __init__(self, watcher, lock):
        self._watcher, self._lock = watcher, lock

    def event(self, level, name, fields):
        if name in ("standing by", "held under another policy"):
            self._lock.close()
            self._watcher.reconciler.schedule.after(Path(fields["run"]), 0)


def configured(root, text):
    """Writes a config whose one watch is `root`, beside it. `text` goes into that watch."""
    file = Path(root).with_name("config.toml")
    file.write_text(f"[[watch]]\npath = {str(root)!r}\n{text}\n")
    return file


def reconcile(root, config=None, *, before_job=lambda job: None, may_fail=False, other_daemon=None, **flags):
    """`ckptd watch --once`. `config` is the text of the watch's table.

    `other_daemon` is an open lock file, which is closed once this daemon stands by.
    """
    setup = Setup([root], None if config is None else configured(root, config), policy_flags(**flags))
    passes, executor, events = Passes(), InLine(before_job), Events()
    events.listeners = [passes]
    shared = Shared(
        Queue(dict.fromkeys(LANES, executor), 1, lambda _: False),
        events,
        dry_run=False,
        once=True,
        poll=False,
    )
    for each in setup.roots():
        watcher = Watcher(each, shared)
        executor.wake = watcher.wake
        if other_daemon:
            events.listeners = [passes, Takeover(watcher, other_daemon)]
        watcher.run()
        passes.failed |= watcher.failed
        passes.plans |= {survey.run.path: survey.plan for survey in watcher.last_surveys}
    passes.jobs = executor.jobs
    assert may_fail or not passes.failed, passes.events
    return passes
