"""A restarted daemon syncs only what it relies on."""

import json
import os

import pytest

from ckptd.store import state
from tests.inprocess import reconcile
from tests.support import home_of, make_run

POLICY = {"max_save": 2, "best_by": "val_loss"}


@pytest.fixture
def run(tmp_path):
    run = make_run(tmp_path / "root/run", [1, 2, 3], [0.1, 0.2, 0.3])
    reconcile(run.parent, **POLICY)
    return run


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
    assert "facts.json" not in calls
    reconcile(run.parent, **POLICY | {"max_save": 1})
    before = calls[: calls.index("ckpt_2.pt")]
    assert str(home_of(run) / ".ckptd") in before[len(before) - before[::-1].index("facts.json") :]
