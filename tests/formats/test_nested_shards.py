"""Shards inside another trainer's save, as Accelerate, Transformers and verl lay them out."""

import json
import math
import resource
import shutil
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import ckptd
from ckptd.averaging import average, check
from ckptd.model.errors import CkptdError
from tests import support
from tests.formats.test_joined import assert_same, weights, zero_save
from tests.inprocess import reconcile

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:no config.json")

OPTIMIZER = {"state": {"a.weight": {"exp_avg": torch.ones(7, 5)}}, "param_groups": [{"lr": 0.1}]}


def model(step):
    return {name: tensor + step / 8 for name, tensor in weights(0).items()}


def under_fsdp(path, state):
    dcp.save({"model": state}, checkpoint_id=path / "pytorch_model_fsdp_0")
    dcp.save({"optimizer": OPTIMIZER}, checkpoint_id=path / "optimizer_0")
    torch.save({"step": 1}, path / "random_states_0.pkl")


def under_zero(stage):
    def save(path, state):
        zero_save(path / "pytorch_model", state, stage)
        torch.save({"step": 1}, path / "random_states_0.pkl")

    return save


def consolidated(save_ranks):
    def save(path, state):
        save_ranks(path, state)
        save_file(state, path / "model.safetensors")
        (path / "trainer_state.json").write_text(json.dumps({"global_step": int(path.name[-1])}))

    return save


def as_verl(path, state, part="actor"):
    (path / part).mkdir(parents=True)
    for rank in range(2):
        torch.save(state, path / part / f"model_world_size_2_rank_{rank}.pt")
        torch.save(OPTIMIZER, path / part / f"optim_world_size_2_rank_{rank}.pt")


def in_one(path, state):
    dcp.save({"model": state, "optimizer": OPTIMIZER}, checkpoint_id=path / "shards")


LAYOUTS = {
    "fsdp": under_fsdp,
    "zero-2": under_zero(2),
    "zero-3": under_zero(3),
    "consolidated fsdp": consolidated(under_fsdp),
    "consolidated zero-3": consolidated(
        lambda path, state: zero_save(path / f"global_step{path.name[-1]}", state, 3)
    ),
    "verl": as_verl,
    "in one": in_one,
}


def make_run(run, save, steps=(1, 2, 3)):
    for step in steps:
        save(run / f"checkpoint-{step}", model(step))
        support.backdate(run / f"checkpoint-{step}", support.SETTLED + step)
    return run


def averaged(run):
    return load_file(Path(ckptd.plan(run).runs[0].averages[0].output, "model.safetensors"))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.thorough
def test_they_are_averaged_into_safetensors_and_slimmed_unless_the_weights_would_go(tmp_path, layout):
    run = make_run(tmp_path / "run", LAYOUTS[layout])
    reconcile(run, "")
    torch.testing.assert_close(averaged(run), model(2))
    inputs = ckptd.plan(run).runs[0].averages[0].inputs

    passes = reconcile(run, "keep = { optimizer_last = 1 }")
    (report,) = ckptd.plan(run).runs
    assert [each.slimmed for each in report.checkpoints] == [layout != "zero-3"] * 2 + [False]
    # They are the same saves as before, so the average is still theirs.
    assert report.averages[0].inputs == inputs and "Average" not in {
        type(job).__name__ for job in passes.jobs
    }
    found = load_file(ckptd.export(run / "checkpoint-1", tmp_path / "out.safetensors"))
    assert_same(found, {name: tensor.to(found[name].dtype) for name, tensor in model(1).items()})


@pytest.mark.parametrize(
    ("layout", "file"),
    [
        ("consolidated zero-3", "*/*rank_1_*optim*"),
        ("consolidated fsdp", "optimizer_0/*.distcp"),
        ("zero-2", "*/*rank_2_*"),
        ("verl", "*/optim*_1.pt"),
    ],
)
def test_the_only_save_is_incomplete_without_one_ranks_optimizer(tmp_path, layout, file):
    run = make_run(tmp_path / "run", LAYOUTS[layout], [1])
    next((run / "checkpoint-1").glob(file)).unlink()
    assert "incomplete" in ckptd.plan(run).runs[0].checkpoints[0].reasons[0]


def test_a_save_that_is_in_no_run_is_exported(tmp_path):
    under_fsdp(tmp_path / "state", model(1))
    assert_same(load_file(ckptd.export(tmp_path / "state", tmp_path / "out.safetensors")), model(1))


def test_native_gives_what_torchs_loader_reads(tmp_path):
    out = ckptd.average(make_run(tmp_path / "run", under_fsdp), tmp_path / "out", last=3, format="native")
    dcp.load(loaded := {"model": model(0)}, checkpoint_id=out)
    torch.testing.assert_close(loaded["model"], model(2))


def test_a_critic_is_checked_too_and_the_actor_can_be_chosen(tmp_path):
    def save(path, state):
        as_verl(path, state)
        as_verl(path, {"value.weight": torch.tensor([math.nan if path.name.endswith("4") else 1])}, "critic")

    run = make_run(tmp_path / "run", save, [1, 2, 3, 4])
    assert "weights_key" in ckptd.plan(run).runs[0].averages[0].note
    reconcile(run, 'weights_key = "actor"')
    torch.testing.assert_close(averaged(run), model(2))
    assert "diverged" in ckptd.plan(run).runs[0].checkpoints[-1].reason_kinds


def test_the_last_ranks_safetensors_are_missed_since_other_saves_have_them(tmp_path):
    for step, rank in ((1, 0), (2, 0), (2, 1)):
        (path := tmp_path / f"step-{step}").mkdir(exist_ok=True)
        metadata = {"DCP_SHARDING_INFO": json.dumps({"fc.weight": {"saved_offsets": [4 * rank, 0]}})}
        save_file(
            {"fc.weight": torch.ones(4, 4)},
            path / f"shard-0000{rank + 1}-model-00001-of-00001.safetensors",
            metadata,
        )
        support.backdate(path, support.SETTLED + step)
    with pytest.raises(CkptdError, match="rank 1 are missing"):
        ckptd.export(tmp_path / "step-1", tmp_path / "out")


def test_a_full_check_and_an_export_read_the_ranks_files_once(tmp_path):
    path = zero_save(tmp_path / "save", weights(0) | {"a.weight": torch.randn(1000, 1001)}, 3)
    check(path, full=True), average([path], tmp_path / "imports")
    for read in (lambda: check(path, full=True), lambda: average([path], tmp_path / "out")):
        before = psutil.Process().io_counters().read_chars
        read()
        assert 4_000_000 < psutil.Process().io_counters().read_chars - before < 5_000_000


def test_the_inputs_may_have_more_files_than_can_be_open(tmp_path, monkeypatch):
    first = zero_save(tmp_path / "save1", model(1), 3, ranks=12)
    paths = [first, *(shutil.copytree(first, tmp_path / f"save{number}") for number in range(2, 13))]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * psutil.Process().num_fds() + 64, limits[1]))
    try:
        # A hard limit that is lowered could not be raised again.
        with monkeypatch.context() as patch:
            patch.setattr(resource, "setrlimit", lambda *_: None)
            average(paths, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_same(load_file(tmp_path / "out/model.safetensors"), model(1))


@pytest.mark.parametrize(("config", "has_head"), [({}, False), ({"tie_word_embeddings": False}, True)])
@pytest.mark.parametrize("save", [torch.save, lambda state, path: dcp.save(state, checkpoint_id=path)])
def test_a_head_is_left_out_only_if_its_config_ties_it_again(tmp_path, save, config, has_head):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"} | config))
    save(dict.fromkeys(["lm_head.weight", "wte.weight"], torch.randn(3, 2)), tmp_path / "save")
    names = load_file(ckptd.export(tmp_path / "save", tmp_path / "out") / "model.safetensors").keys()
    assert names == {"wte.weight", *["lm_head.weight"] * has_head}


@pytest.mark.parametrize("config_in", ["run", "run/checkpoints/step_5"])
def test_the_config_and_the_tokenizer_each_come_from_the_nearest_place(tmp_path, config_in):
    under_fsdp(save := tmp_path / "run/checkpoints/step_5", model(1))
    (tmp_path / config_in / "config.json").write_text("{}")
    (tmp_path / "run/tokenizer.json").write_text("{}")
    (tmp_path / "vocab.txt").write_text("another model's")
    support.backdate(save, support.SETTLED)
    names = {path.name for path in ckptd.export(save, tmp_path / "out").iterdir()}
    assert names == {"config.json", "tokenizer.json", "model.safetensors"}
