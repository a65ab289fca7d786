"""The files that an export joins are of one save."""

import os
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import ckptd
from ckptd.model.errors import CkptdError
from tests import support
from tests.export.models import build, computed
from tests.formats.test_joined import weights, zero_save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:no config.json")

WHOLE = torch.arange(24.0).reshape(8, 3)
VERL = "model_world_size_{ranks}_rank_{rank}.pt"


def save_ranks(path, ranks, step, name="rank_{rank}.pt", only=None, own=lambda rank: {}, are_replicas=False):
    """DTensors of WHOLE + step. Through torch's fake process group, one process is each rank in turn."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    path.mkdir(exist_ok=True)
    for rank in only or range(ranks):
        dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
        try:
            part = WHOLE + step if are_replicas else (WHOLE + step).chunk(ranks)[rank].clone()
            split = DTensor.from_local(
                part, init_device_mesh("cpu", (ranks,)), [Replicate() if are_replicas else Shard(0)]
            )
            counter = {} if are_replicas else {"step": step}
            # Saved so, the file does not record its name.
            with open(path / name.format(ranks=ranks, rank=rank), "wb") as file:
                torch.save({"model": {"fc.weight": split, **own(rank)}, **counter}, file)
        finally:
            dist.destroy_process_group()
    return path


def exported(path):
    return load_file(ckptd.export(path, path.with_name("out.safetensors")))


def assert_refused(path, words):
    with pytest.raises(CkptdError, match=words):
        exported(path)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("name", [VERL, "rank_{rank}.pt"])
def test_the_files_of_an_earlier_save_by_more_ranks_are_ignored(tmp_path, name):
    support.backdate(save_ranks(tmp_path / "save", 4, 1, name), support.SETTLED)
    assert torch.equal(exported(save_ranks(tmp_path / "save", 2, 2, name))["fc.weight"], WHOLE + 2)


def test_two_saves_of_one_time_are_refused(tmp_path):
    support.backdate(save_ranks(save_ranks(tmp_path / "save", 4, 1, VERL), 2, 2, VERL), support.SETTLED)
    assert_refused(tmp_path / "save", "do not show which is the later")


def test_a_rank_of_an_earlier_step_is_named(tmp_path):
    assert_refused(
        save_ranks(save_ranks(tmp_path / "save", 2, 1), 2, 2, only=[0]), "rank_1.pt .* step is 1, not 2"
    )


def test_a_rank_of_another_world_size_is_named(tmp_path):
    assert_refused(
        save_ranks(save_ranks(tmp_path / "save", 4, 1), 2, 1, only=[0]), "rank_1.pt .* ranks is 4, not 2"
    )


def test_a_rank_that_is_there_twice_is_named(tmp_path):
    shutil.copy(save_ranks(tmp_path / "save", 2, 1) / "rank_0.pt", tmp_path / "save/rank_1.pt")
    assert_refused(tmp_path / "save", "rank_1.pt and rank_0.pt are the same rank's")


def test_replicas_must_be_equal(tmp_path):
    save_ranks(save_ranks(tmp_path / "save", 2, 1, are_replicas=True), 2, 2, only=[1], are_replicas=True)
    assert_refused(tmp_path / "save", "rank_1.pt and rank_0.pt differ in 'fc.weight'")
    save_ranks(tmp_path / "save", 2, 1, own=lambda rank: {"expert.weight": WHOLE + rank})
    assert_refused(tmp_path / "save", "differ in 'expert.weight'")
    save_ranks(tmp_path / "save", 2, 1, own=lambda rank: {"norm.running_mean": WHOLE + rank})
    assert torch.equal(exported(tmp_path / "save")["norm.running_mean"], WHOLE)


def change(file, edit):
    tree = torch.load(file)
    edit(tree)
    torch.save(tree, file)


@pytest.mark.parametrize("step", [int, lambda number: torch.tensor(float(number))], ids=["number", "tensor"])
def test_zeros_ranks_are_of_one_step_and_each_is_there_once(tmp_path, step):
    files = sorted(zero_save(tmp_path / "save", weights(1), 2).glob("*optim*"))
    for file, number in zip(files, (5, 5, 4), strict=True):
        inner = {"base_optimizer_state": {"state": {0: {"step": step(number)}}, "param_groups": []}}
        change(file, lambda tree, inner=inner: tree["optimizer_state_dict"].update(inner))
    assert_refused(tmp_path / "save", "rank_2.* step is 4")
    shutil.copy(files[1], files[2])
    assert_refused(tmp_path / "save", "rank_2.* and .*rank_1.* are the same rank's")


def test_one_of_several_tensor_parallel_ranks_is_refused(tmp_path):
    change(
        zero_save(tmp_path / "save", weights(1), 2) / "mp_rank_00_model_states.pt",
        lambda tree: tree.update(mp_world_size=2),
    )
    assert_refused(tmp_path / "save", "one of 2 tensor-parallel parts")


def test_a_consolidated_save_is_read_from_its_consolidated_files(tmp_path):
    if torch.__version__ < "2.9":
        pytest.skip("this torch has no distributed writer of safetensors")
    for step in (1, 3):
        writer = dcp.HuggingFaceStorageWriter(
            str(tmp_path / f"run/step_{step}"), save_distributed=True, enable_consolidation=True
        )
        dcp.save({"fc.weight": WHOLE + step}, storage_writer=writer)
        support.backdate(tmp_path / f"run/step_{step}", support.SETTLED + step)
    assert (tmp_path / "run/step_1/sharded").is_dir()
    for options in ({}, {"format": "safetensors"}):
        out = ckptd.average(tmp_path / "run", tmp_path / "out", last=2, **options)
        (file,) = out.rglob("*.safetensors")
        assert torch.equal(load_file(file)["fc.weight"], WHOLE + 2)


@pytest.mark.slow
def test_frozen_parameters_that_zero_left_out_come_from_like(tmp_path):
    (model := build("Qwen3ForCausalLM")).save_pretrained(tmp_path / "base")
    model.model.norm.weight.data += 1
    (save := tmp_path / "run/global_step1").mkdir(parents=True)
    trained = {"model.norm.weight": model.model.norm.weight.data}
    shapes = [{name: each.shape for name, each in trained.items()}]
    tree = {"module": trained, "buffer_names": [], "param_shapes": shapes, "frozen_param_shapes": None}
    torch.save(tree, save / "mp_rank_00_model_states.pt")
    state = {"zero_stage": 2, "partition_count": [1], "single_partition_of_fp32_groups": [*trained.values()]}
    torch.save({"optimizer_state_dict": state}, save / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
    with pytest.raises(CkptdError, match="exclude_frozen_parameters"):
        ckptd.export(save, tmp_path / "out")
    model.config.save_pretrained(save.parent)
    with pytest.raises(CkptdError, match=r"embed_tokens\.weight is missing"):
        ckptd.export(save, tmp_path / "out")
    with pytest.warns(UserWarning, match="frozen tensors came from"):
        out = ckptd.export(save, tmp_path / "out", like=tmp_path / "base")
    torch.testing.assert_close(computed(type(model).from_pretrained(out)), computed(model))
