"""Random histories in a real directory, checked against what the policy promises after every step."""

import os
import shutil
import tempfile
import time
import warnings
from dataclasses import dataclass
from math import nan
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import ckptd
from ckptd.api import pin
from ckptd.api.fetch.listing import list_copies
from ckptd.api.trash import entries
from tests.inprocess import reconcile
from tests.support import backdate, examples, home_of, manifest_of, memory, save, weight_of

pytestmark = pytest.mark.thorough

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
        self.home = Path(tempfile.mkdtemp(dir=memory()))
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
        (pin.unpin if entry.pinned else pin.pin)(entry.path)
        entry.pinned = not entry.pinned

    @precondition(lambda self: any(each.gone for each in self.saves))
    @rule(data=st.data())
    def restore(self, data):
        entry = data.draw(st.sampled_from([each for each in self.saves if each.gone]))
        assert [problem for _, problem in entries.restore(entry.path)] == [""]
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
        trashed = {each.path for each in entries.find(self.run)}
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


MIRROR_RULES = st.fixed_dictionaries(
    {"max_save": st.integers(1, 2)}, optional={"best_by": st.just("val_loss")}
)


class MirroredTraining(RuleBasedStateMachine):
    """A run that keeps one checkpoint on disk, with a mirror that fails and nodes that are lost."""

    def __init__(self):
        super().__init__()
        self.top = Path(tempfile.mkdtemp(dir=memory()))
        self.mirror, self.nodes, self.step = self.top / "mirror", 0, 0
        self.run = self.top / "node0/exp/run"
        self.is_down = False
        # The save that `best.txt` names, the step of `last.pt`, and the URLs of earlier trainings' copies.
        self.named, self.last, self.earlier = None, 0, set()
        # The healthy saves that have not been lost with a node.
        self.saves = []
        self.clock = time.time() - 3000

    def teardown(self):
        shutil.rmtree(self.top)

    @initialize(rules=MIRROR_RULES, loss=LOSSES)
    def begin(self, rules, loss):
        self.rules = rules
        (self.mirror / "exp/run").mkdir(parents=True)
        (self.mirror / "exp/run/notes.txt").write_text("a user's")
        self.save("healthy", loss)

    @rule(kind=st.sampled_from(["healthy"] * 5 + ["diverged", "partial"]), loss=LOSSES)
    def save(self, kind, loss):
        self.step += 10
        self.clock += 5
        entry = Save(self.step, float(self.step), self.run / f"ckpt_{self.step}.pt", kind, loss)
        save(entry.path, nan if kind == "diverged" else entry.value, step=self.step)
        if kind == "partial":
            os.truncate(entry.path, 700)
        backdate(entry.path, self.clock)
        with (self.run / "log.csv").open("a") as log:
            log.write("step,val_loss\n" * (log.tell() == 0) + f"{entry.step},{loss}\n")
        self.saves += [entry] if kind == "healthy" else []

    @rule()
    def overwrite_the_last(self):
        self.step += 10
        self.clock += 5
        self.last = self.step
        save(self.run / "last.pt", self.step, at=self.clock, step=self.step)

    @precondition(lambda self: self.named is None and self.saves[-1].step == self.step)
    @rule()
    def name_the_newest_as_the_best(self):
        self.named = self.saves[-1]
        (self.run / "best.txt").write_text(self.named.path.name)

    @precondition(lambda self: not (self.is_down or self.earlier))
    @rule()
    def rename(self):
        self.run = self.run.rename(self.run.with_name(f"{self.run.name}x"))

    @precondition(lambda self: not self.is_down)
    @rule(loss=LOSSES)
    def train_anew_under_the_same_name(self, loss):
        self.earlier = {each.url for run in list_copies(str(self.mirror)).runs for each in run.checkpoints}
        shutil.rmtree(self.run)
        self.saves, self.step, self.last, self.named = [], 0, 0, None
        self.save("healthy", loss)

    @rule()
    def outage_begins_or_ends(self):
        if self.is_down:
            self.mirror.unlink()
            (self.top / "away").rename(self.mirror)
        else:
            self.mirror.rename(self.top / "away")
            self.mirror.write_text("")
        self.is_down = not self.is_down

    @precondition(lambda self: not self.is_down)
    @rule()
    def lose_the_node_and_resume(self):
        shutil.rmtree(self.run.parent)
        self.nodes += 1
        self.run = self.top / f"node{self.nodes}/exp" / self.run.name
        self.resume_in(self.run)

    def resume_in(self, run):
        with warnings.catch_warnings(action="ignore"):
            path = ckptd.fetch(self.mirror / "exp" / self.run.name, run)
        assert weight_of(path) == max(self.saves[-1].step, self.last)
        if self.named:
            assert weight_of(run / (run / "best.txt").read_text()) == self.named.step

    def has_the_newest(self):
        return (self.run / self.saves[-1].path.name).exists()

    @precondition(has_the_newest)
    @rule()
    def pin_the_newest(self):
        self.saves[-1].pinned = True
        pin.pin(self.run / self.saves[-1].path.name)

    @precondition(lambda self: not self.is_down and self.has_the_newest())
    @rule()
    def lose_the_newest_copy(self):
        os.unlink([each for each in self.copies(self.mirror) if not each.unnumbered][-1].url)

    def copies(self, place):
        return list_copies(str(place)).runs[0].checkpoints

    def wanted(self):
        count = self.rules["max_save"]
        best = sorted(self.saves, key=lambda each: (each.loss, -each.step))
        placed = [*best[:count], self.saves[-1]] if "best_by" in self.rules else self.saves[-count:]
        return {
            each.step
            for each in (*placed, *(each for each in self.saves if each.pinned or each is self.named))
        }

    @invariant()
    def what_the_mirror_wants_is_in_it_or_still_on_disk(self):
        rules = ", ".join(f"{key} = {value!r}" for key, value in self.rules.items())
        timeout = 0 if self.is_down else 600
        config = (
            'average = []\nkeep = { max_save = 1, trash_for = "0s" }\n'
            f'mirror = {{ to = "{self.mirror}", keep = {{ {rules} }}, timeout = {timeout} }}'
        )
        reconcile(self.run.parent, config, may_fail=self.is_down)
        place = self.top / "away" if self.is_down else self.mirror
        assert all(weight_of(each.url) == each.step for each in self.copies(place))
        copied = {each.step for each in self.copies(place) if not each.unnumbered}
        on_disk = {each.step for each in self.saves if (self.run / each.path.name).exists()}
        assert self.wanted() <= copied | on_disk
        if not self.is_down:
            assert copied == self.wanted()
            assert on_disk <= {
                each.step for each in self.saves if each.pinned or each in (self.saves[-1], self.named)
            }
            assert all(map(os.path.exists, self.earlier))
            with tempfile.TemporaryDirectory(dir=self.top) as node:
                self.resume_in(Path(node, "run"))
        assert (place / "exp/run/notes.txt").read_text() == "a user's"


TestMirroredTraining = MirroredTraining.TestCase
TestMirroredTraining.settings = settings(max_examples=examples(6), stateful_step_count=14)
TestTraining = Training.TestCase
TestTraining.settings = settings(max_examples=examples(25), stateful_step_count=18)
