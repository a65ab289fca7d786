"""Random histories in a real directory, checked against what the policy promises after every step."""

import os
import shutil
import tempfile
import time
from dataclasses import dataclass
from math import nan
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ckptd.api import pinning, trashes
from tests.inprocess import reconcile
from tests.support import backdate, home_of, manifest_of, save, weight_of

POLICIES = st.fixed_dictionaries(
    {"max_save": st.integers(1, 3)},
    optional={"best_by": st.just("val_loss"), "keep_last": st.integers(1, 3), "average": st.just("last:2")},
)
LOSSES = st.sampled_from([0.1, 0.2, 0.3, 0.4, 0.5])


@dataclass
class Save:
    step: int
    value: float
    path: Path
    kind: str
    loss: float | None = None
    pinned: bool = False
    # Which attempt of the trainer it belongs to. A rewind leaves the higher steps in the old one.
    attempt: int = 0
    gone: bool = False


class Training(RuleBasedStateMachine):
    """Each invariant starts a new daemon, so every step is also a restart."""

    def __init__(self):
        super().__init__()
        self.home = Path(tempfile.mkdtemp())
        self.run = self.home / "run"
        self.run.mkdir()
        (self.run / "log.csv").write_text("step,val_loss\n")
        self.saves = []
        self.step = self.attempt = 0
        self.clock = time.time() - 3000

    def teardown(self):
        shutil.rmtree(self.home)

    def present(self):
        return [each for each in self.saves if not each.gone]

    def log(self, entry, loss):
        entry.loss = loss
        with (self.run / "log.csv").open("a") as log:
            log.write(f"{entry.step},{loss}\n")

    @initialize(policy=POLICIES, loss=LOSSES)
    def begin(self, policy, loss):
        self.policy = policy
        self.step = 100
        self.save("healthy", loss)

    @rule(policy=POLICIES)
    def change_policy(self, policy):
        self.policy = policy

    @rule(kind=st.sampled_from(["healthy"] * 4 + ["diverged", "partial"]), loss=st.none() | LOSSES | LOSSES)
    def save(self, kind, loss):
        self.step += 10
        self.clock += 5
        entry = Save(
            self.step, len(self.saves) + 1.0, self.run / f"ckpt_{self.step}.pt", kind, attempt=self.attempt
        )
        save(entry.path, nan if kind == "diverged" else entry.value)
        if kind == "partial":
            os.truncate(entry.path, 700)
        backdate(entry.path, self.clock)
        self.saves.append(entry)
        if loss is not None:
            self.log(entry, loss)

    @precondition(lambda self: self.saves[-1].loss is None)
    @rule(loss=LOSSES)
    def late_score(self, loss):
        self.log(self.saves[-1], loss)

    @precondition(lambda self: self.attempt < 3 and self.saves[-1].kind != "partial")
    @rule(back=st.integers(1, 3), loss=LOSSES)
    def rewind(self, back, loss):
        # To steps of its own, so that it overwrites nothing.
        self.step -= 10 * back + 11
        self.attempt += 1
        self.clock += 700
        for each in self.saves:
            if each.attempt == self.attempt - 1 and each.step < self.step + 10:
                each.attempt = self.attempt
        self.save("healthy", loss)

    @rule(data=st.data())
    def pin_or_unpin(self, data):
        entry = data.draw(st.sampled_from(self.present()))
        (pinning.unpin if entry.pinned else pinning.pin)(entry.path)
        entry.pinned = not entry.pinned

    @precondition(lambda self: any(each.gone for each in self.saves))
    @rule(data=st.data())
    def restore(self, data):
        entry = data.draw(st.sampled_from([each for each in self.saves if each.gone]))
        assert [problem for _, problem in trashes.restore(entry.path)] == [""]
        entry.gone, entry.pinned = False, True

    def promised(self):
        present = sorted(self.present(), key=lambda each: each.step)
        yield from (each for each in present if each.pinned or each.kind == "partial")
        healthy = [each for each in present if each.kind == "healthy" and each.attempt == self.attempt]
        by_loss = "best_by" in self.policy
        newest = max(self.policy.get("keep_last", 1), 1 if by_loss else self.policy["max_save"])
        yield from healthy[-max(newest, 2 if "average" in self.policy else 1) :]
        if by_loss:
            scored = sorted((each for each in healthy if each.loss), key=lambda each: (each.loss, -each.step))
            yield from scored[: self.policy["max_save"]]
            yield from (each for each in healthy if each.loss is None)

    @invariant()
    def the_promised_stay_and_averages_are_true(self):
        promised = list(self.promised())
        reconcile(self.run, **self.policy)
        for each in promised:
            assert each.path.exists(), each
        trashed = {each.path for each in trashes.find(self.run)}
        for each in self.saves:
            each.gone = not each.path.exists()
            assert each.gone == (each.path in trashed), each
        if self.attempt == 0 and "best_by" not in self.policy:
            # Keeping everything would pass the checks above.
            healthy = [each for each in self.present() if each.kind == "healthy"]
            assert all(each in promised for each in healthy)

        by_name = {each.path.name: each for each in self.saves}
        for output in home_of(self.run).glob("averaged/*.pt"):
            inputs = [by_name[name] for name in manifest_of(output)["inputs"]]
            assert {each.kind for each in inputs} == {"healthy"}
            assert weight_of(output) == pytest.approx(sum(each.value for each in inputs) / len(inputs))


TestTraining = Training.TestCase
TestTraining.settings = settings(max_examples=25, stateful_step_count=18)
