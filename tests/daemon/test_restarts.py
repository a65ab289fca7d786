"""A restarted daemon looks again only at the runs that have changed, and syncs only what it relies on."""

import json
import os
import shutil
import time
from contextlib import contextmanager

import pytest

from ckptd.api import pinning
from ckptd.config.setup import Setup, policy_flags
from ckptd.daemon.events import Events
from ckptd.daemon.lanes import LANES
from ckptd.daemon.queue import Queue
from ckptd.daemon.reconciler import Shared
from ckptd.daemon.watcher import Watcher
from ckptd.store import locks, state
from ckptd.store.run_directory import RunDirectory
from ckptd.survey import resting
from tests.inprocess import InLine, reconcile
from tests.support import SETTLED, home_of, make_run, save, steps_in

POLICY = {"max_save": 2, "best_by": "val_loss"}


@pytest.fixture
def run(tmp_path):
    run = make_run(tmp_path / "root/run", [1, 2, 3], [0.1, 0.2, 0.3])
    reconcile(run.parent, **POLICY)
    return run


@contextmanager
def restarted(root, config=None, **flags):
    """A daemon that has made its first pass."""
    executor = InLine(lambda job: None)
    shared = Shared(
        Queue(dict.fromkeys(LANES, executor), 1, lambda _: False),
        Events(),
        dry_run=False,
        once=False,
        poll=True,
    )
    watcher = Watcher(Setup([root], config, policy_flags(**POLICY | flags)).roots()[0], shared)
    executor.wake = watcher.wake
    try:
        watcher._turn()
        yield watcher
    finally:
        watcher._leave()


def was_scanned(watcher, run):
    return watcher.reconciler.controllers[run].surveyor.scanner is not None


def test_an_unchanged_run_is_held_and_has_its_plan_without_a_scan(run):
    plan = reconcile(run.parent, **POLICY).plans[run]
    with restarted(run.parent) as watcher, RunDirectory(run, home_of(run)) as directory:
        assert not was_scanned(watcher, run)
        assert [survey.plan for survey in watcher.reconciler.surveys()] == [plan]
        assert locks.is_watched(directory)
        assert time.time() - state.read_owner(directory).since < 60
    with restarted(run.parent) as watcher:
        assert not was_scanned(watcher, run)


def test_a_run_that_was_taken_up_is_pruned_at_its_next_save(run):
    with restarted(run.parent) as watcher:
        save(run / "ckpt_4.pt", 4, at=SETTLED + 4)
        with next(run.glob("*.csv")).open("a") as log:
            log.write("4,0.4\n")
        for _ in range(5):
            watcher.reconciler.schedule.after(run, 0)
            watcher._turn()
    assert steps_in(run) == [1, 2, 4]


def rewrite_keeping_size_and_time(run):
    log = next(run.glob("*.csv"))
    status = log.stat()
    log.write_text(log.read_text().replace("0.1", "0.9"))
    os.utime(log, ns=(status.st_atime_ns, status.st_mtime_ns))


def damage_the_record(run):
    record = home_of(run) / resting.RECORD
    record.write_bytes(record.read_bytes()[:-4] + bytes(4))


def copy_in_place(run):
    run.rename(run.parents[1] / "original")
    shutil.copytree(run.parents[1] / "original", run)


CHANGES = {
    "a save": lambda run: save(run / "ckpt_4.pt", 4),
    "a removal": lambda run: (run / "ckpt_1.pt").unlink(),
    "a rewritten log": rewrite_keeping_size_and_time,
    "a log further down": lambda run: (run / "logs").mkdir() or (run / "logs/val.csv").write_text("step\n"),
    "a pin": lambda run: pinning.pin(run / "ckpt_1.pt"),
    "any new record": lambda run: (home_of(run) / ".ckptd/verified.json").write_text("{}"),
    "lost facts": lambda run: (home_of(run) / state.FACTS).unlink(),
    "a lost owner": lambda run: (home_of(run) / state.OWNER).unlink(),
    "a lost average": lambda run: shutil.rmtree(home_of(run) / "averaged"),
    "a link from elsewhere": lambda run: (run.parent / "best.pt").symlink_to(run / "ckpt_1.pt"),
    "a config above": lambda run: (run.parent / "ckptd.toml").write_text("keep.last = 2\n"),
    "a damaged record": damage_the_record,
    "a copy": copy_in_place,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_while_no_daemon_ran_brings_a_scan(run, change):
    CHANGES[change](run)
    with restarted(run.parent) as watcher:
        assert was_scanned(watcher, run)


def test_another_policy_brings_a_scan(run):
    with restarted(run.parent, max_save=1) as watcher:
        assert was_scanned(watcher, run)


def test_trash_that_has_expired_meanwhile_is_purged(run, monkeypatch):
    reconcile(run.parent, **POLICY | {"max_save": 1})
    with restarted(run.parent, max_save=1) as watcher:
        assert not was_scanned(watcher, run)
    assert any((home_of(run) / ".ckptd/trash").iterdir())
    later = time.time() + 30 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    with restarted(run.parent, max_save=1):
        assert not any((home_of(run) / ".ckptd/trash").iterdir())


def test_a_run_that_another_daemon_holds_is_not_taken_up(run):
    with restarted(run.parent), restarted(run.parent) as second:
        assert not second.reconciler.controllers[run].lease.acting


def test_a_copy_made_with_hard_links_keeps_its_own_owner(run, tmp_path):
    os.link(home_of(run) / state.OWNER, tmp_path / "owner.json")
    before = json.loads((tmp_path / "owner.json").read_text())
    reconcile(run.parent, **POLICY)
    assert json.loads((tmp_path / "owner.json").read_text()) == before
    assert json.loads((home_of(run) / state.OWNER).read_text())["since"] > before["since"]


def test_the_facts_are_on_the_disk_before_a_removal_even_if_an_earlier_pass_wrote_them(run, monkeypatch):
    calls, fsync, rename = [], os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append(os.readlink(f"/proc/self/fd/{fd}")) or fsync(fd))
    monkeypatch.setattr(os, "rename", lambda old, new, **fds: calls.append(new) or rename(old, new, **fds))
    reconcile(run.parent, **POLICY)
    assert not [each for each in calls if each.startswith("/")]
    reconcile(run.parent, **POLICY | {"max_save": 1})
    before = calls[: calls.index("ckpt_2.pt")]
    assert str(home_of(run) / ".ckptd") in before[len(before) - before[::-1].index("facts.json") :]
