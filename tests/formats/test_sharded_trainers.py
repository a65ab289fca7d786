"""The saves of real DeepSpeed and Megatron ranks, beside what their own converters make of them."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ckptd
from ckptd import formats
from ckptd.averaging import check
from ckptd.model.errors import CkptdError, UsageError
from ckptd.model.run import State
from tests import support
from tests.averaging.saving import flip_a_bit_of
from tests.inprocess import reconcile

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:no config.json", "ignore:torch.distributed is"),
]

# `make test` installs the two trainers here. Accelerate would import DeepSpeed in any test that saw it.
APART = Path(sys.prefix, "apart")
RUNS = ["zero0", "zero1", "zero2", "zero3", "bf16", "megatron"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    # Each of pytest's workers would otherwise run the trainers for itself.
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "sharded"
    root.mkdir(exist_ok=True)
    with open(root / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "done").exists():
            paths = os.pathsep.join(filter(None, [str(APART), os.environ.get("PYTHONPATH")]))
            command = [sys.executable, Path(__file__).with_name("saving_trainers.py"), root]
            subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True)
            for name in RUNS:
                for path in (root / name).iterdir():
                    support.backdate(path, support.SETTLED + (int(path.name[-1]) if path.is_dir() else 9))
            (root / "done").touch()
    return root


def saves_of(run):
    return sorted(path for path in run.iterdir() if path.is_dir() and path.name[-1].isdigit())


def converted(saved, name):
    """The weights of each save. A shared weight is exported once."""
    states = (torch.load(path, weights_only=False) for path in sorted((saved / "converted" / name).iterdir()))
    return [
        {
            key: value
            for key, value in state.items()
            if torch.is_tensor(value) and not key.startswith(("optim", "head.w"))
        }
        for state in states
    ]


def exported(path, tmp_path, **options):
    return load_file(ckptd.export(path, tmp_path / "out.safetensors", **options))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def mean_of(first, second):
    return {
        name: ((first[name].double() + new.double()) / 2).to(new.dtype) if new.is_floating_point() else new
        for name, new in second.items()
    }


@pytest.mark.parametrize("name", RUNS)
def test_an_export_is_what_the_trainers_converter_gives(saved, tmp_path, name):
    for path, expected in zip(saves_of(saved / name), converted(saved, name), strict=True):
        assert_same(exported(path, tmp_path), expected)
        assert formats.inspect(path).weights_bytes == sum(each.nbytes for each in expected.values())


@pytest.mark.parametrize("name", RUNS)
def test_the_daemon_averages_the_saves_of_two_and_three_ranks_into_safetensors(saved, tmp_path, name):
    reconcile(run := shutil.copytree(saved / name, tmp_path / "run"), "")
    (average,) = ckptd.plan(run).runs[0].averages
    assert_same(load_file(Path(average.output, "model.safetensors")), mean_of(*converted(saved, name)))


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_a_save_without_its_frozen_parameters_takes_them_from_like(saved, tmp_path, name):
    path, expected = saved / "unfrozen" / name / "global_step2", converted(saved, name)[-1]
    with pytest.raises(CkptdError, match="exclude_frozen_parameters"):
        exported(path, tmp_path)
    like = ckptd.export(saved / name / "global_step1", tmp_path / "like")
    with pytest.warns(UserWarning, match="2 frozen tensors came from"):
        assert_same(exported(path, tmp_path, like=like), expected)


def test_only_megatrons_average_can_have_its_own_layout(saved, tmp_path):
    out = ckptd.average(saves_of(saved / "megatron"), tmp_path / "out", format="native")
    assert {"common.pt", "metadata.json"} < set(os.listdir(out))
    dcp_to_torch_save(out, tmp_path / "out.pt")
    result = torch.load(tmp_path / "out.pt", weights_only=False)
    assert result.pop("decoder.final_layernorm._extra_state/shard_0_1") == [None]
    assert_same(result, mean_of(*converted(saved, "megatron")))
    with pytest.raises(UsageError, match="does not write this layout"):
        ckptd.average(saves_of(saved / "zero3"), tmp_path / "zero", format="native")
    (average,) = (
        ckptd.plan(saved / "zero3", config=configured_native(tmp_path, saved / "zero3")).runs[0].averages
    )
    assert "does not write this layout" in average.note


def configured_native(tmp_path, run):
    (config := tmp_path / "config.toml").write_text(
        f'[[watch]]\npath = "{run}"\naverage = [{{ last = 2, format = "native" }}]'
    )
    return config


@pytest.mark.parametrize("name", ["zero0", "zero1", "zero2", "zero3", "megatron"])
def test_slimming_keeps_the_weights_and_can_be_undone(saved, tmp_path, name):
    run = shutil.copytree(saved / name, tmp_path / "run")
    old, new = saves_of(run)
    saved_at = old.stat().st_mtime
    (old / "notes").mkdir()
    (old / "notes/why.txt").write_text("mine")
    support.backdate(old, saved_at)
    before, whole = contents_of(old), contents_of(new)
    (seen, _) = ckptd.plan(run).runs[0].checkpoints

    reconcile(run, "average = []\nkeep = { optimizer_last = 1 }")
    slim, _ = ckptd.plan(run).runs[0].checkpoints
    assert contents_of(new) == whole and slim.time == seen.time
    if name == "zero3":
        assert contents_of(old) == before and not slim.slimmed
        return
    assert slim.slimmed and slim.size < seen.size and not formats.inspect(old).has_optimizer
    assert (old / "notes/why.txt").read_text() == "mine"
    # What is left of a training in 16 bits is the weights that the model computed with.
    found, expected = exported(old, tmp_path), converted(saved, name)[0]
    assert_same(found, {key: each.to(found[key].dtype) for key, each in expected.items()})

    support.ckptd("trash", "restore", run)
    assert contents_of(old) == before


def contents_of(path):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in path.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("name", "file", "words"),
    [
        ("zero1", "*rank_2_*", "optim_states file of rank 2 is missing"),
        ("zero3", "*rank_0_*optim*", "optim_states file of rank 0 is missing"),
        ("zero3", "*rank_2_*model*", "model_states file of rank 2 is missing"),
        ("megatron", "__2_0.distcp", "__2_0.distcp is missing"),
    ],
)
def test_a_save_that_lacks_a_rank_is_incomplete(saved, tmp_path, name, file, words):
    path = shutil.copytree(saves_of(saved / name)[1], tmp_path / "save")
    next(path.glob(file)).unlink()
    assert formats.inspect(path).state is State.INCOMPLETE
    with pytest.raises(CkptdError, match=words):
        ckptd.export(path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_flipped_bit_in_one_rank_leaves_no_export(saved, tmp_path):
    path = shutil.copytree(saves_of(saved / "megatron")[1], tmp_path / "save")
    part = converted(saved, "megatron")[1]["decoder.layers.mlp.linear_fc2.weight"][1, :, 8:].contiguous()
    flip_a_bit_of(part, next(file for file in path.iterdir() if part.numpy().tobytes() in file.read_bytes()))
    assert "checksum" in check(path).damage
    with pytest.raises(CkptdError, match=r"checksum of a tensor in .*__2_\d\.distcp"):
        ckptd.export(path, tmp_path / "out")
    assert not (tmp_path / "out").exists()
