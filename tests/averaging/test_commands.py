"""Sound averages as the commands and the daemon make them."""

import json
import math
from pathlib import Path

import pytest
import torch

import ckptd
from ckptd.model.errors import CkptdError, CkptdWarning
from tests import support
from tests.averaging.saving import accuracy, network, training
from tests.averaging.test_roles import gradual_pruning
from tests.inprocess import reconcile

RUNNING = 'average = [{ running = "mean" }]'


def write(run, steps, states):
    run.mkdir(exist_ok=True)
    for step, state in zip(steps, states, strict=True):
        torch.save(state, run / f"step_{step}.pt")
        support.backdate(run / f"step_{step}.pt", support.SETTLED + step / 100)
    return [run / f"step_{step}.pt" for step in steps]


def output_of(run):
    return Path(ckptd.plan(run).runs[0].averages[0].output)


@pytest.mark.parametrize("config", ["average = [{ last = 5 }]", RUNNING], ids=["last", "running"])
@pytest.mark.parametrize("watched_before", [False, True])
@pytest.mark.thorough
def test_an_average_uses_only_the_saves_after_a_break(tmp_path, config, watched_before):
    run = tmp_path / "run"
    write(run, [300, 350, 400], training(0, 3))
    if watched_before:
        reconcile(run, config)
    write(run, [500, 1000], training(1, 2))
    reconcile(run, config)
    assert support.manifest_of(output_of(run))["steps"] == [500, 1000]
    assert accuracy(network(), torch.load(output_of(run))) > 0.9
    assert support.manifest_of(ckptd.average(run, tmp_path / "new.pt", last=5))["steps"] == [500, 1000]
    earlier = ckptd.average(run, tmp_path / "old.pt", last=5, to_step=400)
    assert support.manifest_of(earlier)["steps"] == [300, 350, 400]


def test_unrelated_inputs_that_are_named_get_their_mean_and_a_warning(tmp_path):
    paths = write(tmp_path / "a", [1, 2], training(0, 2)) + write(tmp_path / "b", [3], training(1, 1))
    done = support.ckptd("average", *paths, "-o", tmp_path / "out.pt")
    assert (
        f"warning: the average is unlikely to work: the weights of {paths[1]} and {paths[2]}" in done.stderr
    )
    assert support.manifest_of(tmp_path / "out.pt")["steps"] == [1, 2, 3]
    with pytest.warns(CkptdWarning, match="unrelated"):
        ckptd.average([tmp_path / "a", tmp_path / "b"], tmp_path / "out.pt", last=1)
    with pytest.warns(CkptdWarning, match="unrelated"):
        ckptd.average(paths, tmp_path / "out.pt", running="mean")


@pytest.mark.filterwarnings("error::ckptd.model.errors.CkptdWarning")
def test_a_named_file_of_nan_replaces_no_earlier_average(tmp_path):
    states = training(0, 3)
    states[2] = {name: tensor * math.nan for name, tensor in states[2].items()}
    paths = write(tmp_path / "run", [1, 2, 3], states)
    before = ckptd.average(paths[:2], tmp_path / "out.pt").read_bytes()
    with pytest.raises(CkptdError, match=r"step_3\.pt has diverged"):
        ckptd.average(paths, tmp_path / "out.pt")
    assert (tmp_path / "out.pt").read_bytes() == before


def test_a_directory_of_several_files_is_not_averaged_by_one_of_them(tmp_path):
    for step, state in enumerate(training(0, 2), 1):
        (path := tmp_path / "run" / f"step_{step}").mkdir(parents=True)
        for part, layer in (("encoder", "0"), ("decoder", "2")):
            torch.save({name: t for name, t in state.items() if name[0] == layer}, path / f"{part}.pt")
        support.backdate(path, support.SETTLED + step)
    with pytest.raises(CkptdError, match="several files"):
        ckptd.average(sorted((tmp_path / "run").iterdir()), tmp_path / "out.pt")


def test_a_damaged_accumulator_is_started_afresh(tmp_path):
    run, states = tmp_path / "run", training(0, 3)
    write(run, [1, 2], states[:2])
    reconcile(run, RUNNING)
    (accumulator,) = tmp_path.glob("**/running/*.acc")
    data = accumulator.read_bytes()
    accumulator.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    write(run, [3], states[2:])
    reconcile(run, RUNNING)
    expected = {name: sum(state[name] for state in states) / 3 for name in states[0]}
    torch.testing.assert_close(dict(torch.load(output_of(run))), expected)


@pytest.mark.parametrize("config", ["average = [{ last = 3 }]", RUNNING], ids=["last", "running"])
def test_an_average_that_was_made_without_roles_is_made_again_if_it_needs_them(tmp_path, config):
    run = tmp_path / "run"
    write(run, [1, 2, 3], gradual_pruning()[1:])
    reconcile(run, config)
    manifest = support.manifest_of(output := output_of(run))
    del manifest["knows_roles"]
    Path(f"{output}.json").write_text(json.dumps(manifest))
    assert ckptd.plan(run).runs[0].averages[0].state == "due"
    reconcile(run, config)
    assert ckptd.plan(run).runs[0].averages[0].state == "current"
    assert torch.load(output)["2.weight_mask"].unique().tolist() == [0, 1]


def test_compat_warns_of_unrelated_snapshots_and_refuses_one_of_nan(tmp_path):
    states = [training(seed, 1)[0] for seed in (0, 1)]
    states.append({name: tensor * math.nan for name, tensor in states[0].items()})
    paths = write(tmp_path / "run", [1, 2, 3], [{"model": state} for state in states])
    command = ["compat", "espnet", "--backend", "pytorch", "--out", tmp_path / "model.avg", "--snapshots"]
    assert (
        "warning: the average is unlikely to work" in support.ckptd(*command, *paths[:2], "--num", 2).stderr
    )
    before = (tmp_path / "model.avg").read_bytes()
    assert "step_3.pt has diverged" in support.ckptd(*command, *paths, "--num", 3, status=1).stderr
    assert (tmp_path / "model.avg").read_bytes() == before
