"""Random histories under every setting that removes, with restarts, late scores and wrong clocks."""

import fcntl
import shutil
import tempfile
import time
from dataclasses import dataclass
from math import nan
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import ckptd
from ckptd.api import pin as pinning
from ckptd.api.history import history
from ckptd.api.trash import entries
from tests.inprocess import reconcile
from tests.support import backdate, home_of, manifest_of, save, weight_of

pytestmark = pytest.mark.slow

DAY = 86400
POLICIES = st.fixed_dictionaries(
    {"keep.max_save": st.integers(1, 3)},
    optional={
        "keep.best_by": st.just('"val_loss"'),
        "keep.optimizer_last": st.integers(1, 2),
        "keep.archive_to": st.sampled_from(['"cold"', '"colder"']),
        "keep.budget": st.sampled_from([9000, 30000]),
        "budget": st.just(20000),
        "evict": st.just("true"),
        "hold": st.just("true"),
        "average": st.sampled_from(["[{ last = 2 }]", '[{ running = "mean" }]']),
        "done": st.just('{ marker = "end", keep = { max_save = 1 } }'),
    },
)
LOSSES = st.sampled_from([0.1, 0.2, 0.3, 0.4, 0.5])
KINDS = st.sampled_from(["healthy"] * 5 + ["diverged", "bad optimizer"])


@dataclass
class Save:
    step: int
    value: float
    path: Path
    kind: str
    # A restart leaves the higher steps behind, in the attempt before.
    attempt: int
    loss: float | None = None
    pinned: bool = False
    gone: bool = False


class Features(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.top = Path(tempfile.mkdtemp())
        self.run = self.top / "run"
        self.run.mkdir()
        (self.run / "log.csv").write_text("step,val_loss\n")
        self.saves, self.step, self.attempt = [], 1000, 0
        self.is_done, self.taken_over_from = False, None

    def teardown(self):
        shutil.rmtree(self.top)

    def present(self):
        return sorted((each for each in self.saves if not each.gone), key=lambda each: each.step)

    def write(self, kind, loss, at=None):
        self.step += 10
        entry = Save(self.step, len(self.saves) + 1.0, self.run / f"ckpt_{self.step}.pt", kind, self.attempt)
        state = torch.load(save(entry.path, nan if kind == "diverged" else entry.value, fresh=True))
        if kind == "bad optimizer":
            state["optimizer"]["state"][0]["exp_avg"].fill_(nan)
            torch.save(state, entry.path)
        backdate(entry.path, at or time.time())
        self.saves.append(entry)
        self.is_done = False
        if loss is not None:
            self.log(entry, loss)

    def log(self, entry, loss):
        entry.loss = loss
        with (self.run / "log.csv").open("a") as log:
            log.write(f"{entry.step},{loss}\n")

    @initialize(policy=POLICIES, old=st.integers(2, 5), loss=LOSSES)
    def begin(self, policy, old, loss):
        """With saves of yesterday, of which an evaluation has just scored the first and the last."""
        self.policy = policy
        for number in range(old):
            self.write("healthy", loss if number in (0, old - 1) else None, time.time() - DAY + number)

    @rule(kind=KINDS, loss=st.none() | LOSSES | LOSSES)
    def train(self, kind, loss):
        self.write(kind, loss)

    @rule(loss=LOSSES)
    def save_under_a_wrong_clock(self, loss):
        self.write("healthy", loss, time.time() + DAY)

    @precondition(lambda self: self.attempt < 3)
    @rule(back=st.integers(1, 3), loss=LOSSES)
    def restart_at_once(self, back, loss):
        # To steps of its own, so that it overwrites nothing. It then goes on, as a copy in reverse would not.
        self.step -= 10 * back + 11
        self.attempt += 1
        for each in self.saves:
            if each.attempt == self.attempt - 1 and each.step < self.step + 10:
                each.attempt = self.attempt
        self.write("healthy", loss)
        self.check()
        self.write("healthy", loss)
        self.write("healthy", loss)

    @precondition(lambda self: any(each.loss is None for each in self.present()))
    @rule(data=st.data(), loss=LOSSES)
    def evaluate_late(self, data, loss):
        self.log(data.draw(st.sampled_from([each for each in self.present() if each.loss is None])), loss)

    @rule()
    def finish(self):
        (self.run / "end").touch()
        backdate(self.run / "end", time.time())
        self.is_done = True

    @rule(policy=POLICIES, takeover=st.booleans())
    def change_policy(self, policy, takeover):
        self.taken_over_from, self.policy = self.policy if takeover else None, policy

    @precondition(lambda self: len(self.present()) > 2)
    @rule()
    def rotate(self):
        oldest = self.present()[0]
        if oldest.step < self.step:
            oldest.path.unlink()
            oldest.gone = True

    @rule()
    def empty_the_archive(self):
        shutil.rmtree(self.top / "cold", ignore_errors=True)

    @rule(data=st.data())
    def pin(self, data):
        entry = data.draw(st.sampled_from(self.present()))
        pinning.pin(entry.path, self.top / "config.toml")
        entry.pinned = True

    def promised(self):
        current = [
            each for each in self.present() if each.kind != "diverged" and each.attempt == self.attempt
        ]
        yield from (each for each in self.present() if each.pinned)
        # Eviction and the rules of a done run leave only the newest and the best.
        is_reduced = "evict" in self.policy or (self.is_done and "done" in self.policy)
        count = 1 if is_reduced else self.policy["keep.max_save"]
        if "keep.best_by" in self.policy:
            yield from sorted(
                (each for each in current if each.loss), key=lambda each: (each.loss, -each.step)
            )[:count]
            yield from (each for each in current if each.loss is None)
        yield from current[-1 if "keep.best_by" in self.policy else -count :]

    def reconcile(self):
        text = "".join(f"{key} = {value}\n" for key, value in {"settle_for": 0, **self.policy}.items())
        if self.taken_over_from is None:
            return reconcile(self.run, text)
        with open(home_of(self.run) / ".ckptd/lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            passes = reconcile(self.run, text, other_daemon=lock)
        assert passes.seen("took over")
        return passes

    @invariant()
    def check(self):
        promised = list(self.promised())
        resumable = [
            each
            for each in self.present()
            if each.kind == "healthy"
            and each.attempt == self.attempt
            and "optimizer" in torch.load(each.path)
        ]
        self.reconcile()
        assert [each for each in promised if not each.path.exists()] == []
        assert all("optimizer" in torch.load(each.path) for each in resumable[-1:])
        self.check_removals()
        self.check_averages()
        self.taken_over_from = None
        pins = ckptd.plan(self.run).runs[0].pins if any(each.pinned for each in self.saves) else []
        assert {each.path for each in pins if each.copy} == {each.path for each in self.saves if each.pinned}

    def check_removals(self):
        removals = {each.path: each for each in history(self.run).removals if not each.slim}
        trashed = {each.path for each in entries.find(self.run)}
        policies = [self.policy, self.taken_over_from or {}]
        for each in (each for each in self.present() if not each.path.exists()):
            each.gone = True
            assert each.path in removals
            assert each.path in trashed or self.policy.keys() & {"budget", "keep.budget"}
            if each.kind != "diverged" and any("keep.archive_to" in policy for policy in policies):
                assert weight_of(removals[each.path].archived_to) == each.value

    def check_averages(self):
        by_name = {each.path.name: each for each in self.saves}
        for output in home_of(self.run).glob("averaged/*.pt"):
            inputs = [by_name[name] for name in manifest_of(output)["inputs"]]
            assert "diverged" not in {each.kind for each in inputs}
            assert weight_of(output) == pytest.approx(sum(each.value for each in inputs) / len(inputs))


TestFeatures = Features.TestCase
TestFeatures.settings = settings(max_examples=25, stateful_step_count=14)
