"""A run's averages, and the health checks that nothing else waits for, share one read."""

import math
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from ckptd.averaging import average, check, together
from ckptd.model.errors import DamagedError
from tests.averaging.saving import SAVERS, flip_a_bit_of, save_all
from tests.inprocess import reconcile
from tests.support import SETTLED, backdate, home_of, make_run, manifest_of, save, weight_of

SIZE = 1 << 20
THREE = 'average = [{ last = 3 }, { last = 5 }, { running = "mean" }]'


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def states(count):
    torch.manual_seed(0)
    sizes = {"large.weight": SIZE, **{f"{n}.bias": 50 + n for n in range(40)}}
    return [
        {name: torch.randn(size) for name, size in sizes.items()} | {"seen": torch.tensor(step)}
        for step in range(count)
    ]


@pytest.mark.parametrize("name", ["zip", "safetensors"])
def test_operations_together_read_each_input_once_and_give_what_they_give_alone(tmp_path, name):
    inputs = save_all(tmp_path, states(5), SAVERS[name])

    def operations(prefix):
        return [
            lambda: check(inputs[1], checksums=True),
            lambda: average(inputs[2:], tmp_path / f"{prefix} last3"),
            lambda: average(inputs[:4], tmp_path / f"{prefix} first4", weights=[1, 2, 3, 4]),
            lambda: check(inputs[4], checksums=True),
        ]

    alone = [operation() for operation in operations("alone")]
    before = bytes_read()
    assert [each.result() for each in together(operations("together"))] == alone
    assert bytes_read() - before < 5.5 * 4 * SIZE
    for output in ("last3", "first4"):
        assert (tmp_path / f"together {output}").read_bytes() == (tmp_path / f"alone {output}").read_bytes()


@pytest.mark.parametrize("fault", ["flipped bit", "shrinks"])
def test_a_fault_in_a_shared_read_fails_only_those_who_read_that_input(tmp_path, fault):
    trees = states(3)
    inputs = save_all(tmp_path, trees)
    if fault == "flipped bit":
        flip_a_bit_of(trees[0]["large.weight"][-4:], inputs[0])

    def progress(*_):
        if fault == "shrinks":
            inputs[0].write_bytes(b"")

    both, sound, health = together(
        [
            lambda: average(inputs, tmp_path / "all", threads=1, progress=progress),
            lambda: average(inputs[1:], tmp_path / "sound", threads=1),
            lambda: check(inputs[2]),
        ]
    )
    assert isinstance(both.exception(), DamagedError) and "model_0" in str(both.exception())
    assert (sound.result().warning, health.result()) == ("", check(inputs[2]))
    average(inputs[1:], tmp_path / "alone")
    assert (tmp_path / "sound").read_bytes() == (tmp_path / "alone").read_bytes()
    assert not (tmp_path / "all").exists()


def test_the_daemon_makes_two_averages_and_checks_their_older_inputs_in_one_read(tmp_path):
    def run_of(name):
        (run := tmp_path / name).mkdir()
        for step in range(1, 6):
            path = run / f"model_{step}.safetensors"
            safetensors.torch.save_file({"fc.weight": torch.full((SIZE,), float(step))}, path)
            backdate(path, SETTLED + step / 100)
        return run

    config = "average = [{ last = 3 }, { last = 5 }]"
    # The first run loads the modules, which counts as reading too.
    reconcile(run_of("first"), config)
    run, before = run_of("second"), bytes_read()
    reconcile(run, config)
    # The newest is checked on its own, so that a divergence is noticed at once.
    assert bytes_read() - before < 6.5 * 4 * SIZE
    for name, value in (("last3", 4), ("last5", 3)):
        made = safetensors.torch.load_file(home_of(run) / f"averaged/{name}.safetensors")
        assert made["fc.weight"].unique().tolist() == [value]
    assert reconcile(run, config + "\nkeep.max_save = 5").jobs == []


def test_an_input_that_proves_diverged_in_the_shared_read_is_in_no_average(tmp_path):
    run = make_run(tmp_path / "run", range(1, 7))
    save(run / "ckpt_4.pt", math.nan, at=SETTLED + 0.03)
    passes = reconcile(run, THREE)
    assert all(4 not in each["steps"] for each in passes.seen("average"))
    assert manifest_of(home_of(run) / "averaged/last3.pt")["steps"] == [3, 5, 6]
    assert weight_of(home_of(run) / "averaged/last5.pt") == pytest.approx(17 / 5)


def test_an_average_that_fails_does_not_fail_those_that_share_its_worker(tmp_path):
    run = make_run(tmp_path / "run", range(1, 6))
    config = "average = [{ last = 2 }, { last = 3, weights = [1, 2, 3] }]"

    def remove_the_second_staging(job):
        staged = sorted((home_of(run) / ".ckptd/staging").glob("*/output"))
        if len(staged) == 2:
            staged[1].rmdir()

    passes = reconcile(run, config, before_job=remove_the_second_staging, may_fail=True)
    assert (len(passes.seen("average")), len(passes.seen("job failed"))) == (1, 1)


def test_an_average_that_fails_while_it_verifies_is_not_tried_again_at_once(tmp_path):
    run = make_run(tmp_path / "run", [1, 2, 3])

    def remove_the_staging(job):
        for each in (home_of(run) / ".ckptd/staging").glob("*"):
            shutil.rmtree(each)

    passes = reconcile(run, before_job=remove_the_staging, may_fail=True)
    assert [(job.kind, len(job.inputs)) for job in passes.jobs] == [
        ("verify", 1),
        ("average", 3),
        ("verify", 2),
    ]
