"""An average reads neither the optimizer's entries, nor the same structure for each input."""

import zipfile
from contextlib import ExitStack

import pytest
import torch

from ckptd import formats
from ckptd.averaging import average, check
from ckptd.formats.pytorch.containers import unpickle
from ckptd.model.errors import CkptdError, DamagedError
from tests.averaging.saving import bits, flip_a_bit_of, save_all, wide_mean

COUNT = 1100


def checkpoint(seed, optimizer=torch.optim.Adam, **more):
    torch.manual_seed(seed)
    weights = {f"{n}.weight": torch.randn((3, 2)[: 1 + n % 2]) for n in range(COUNT)}
    names = ("exp_avg", "exp_avg_sq") if optimizer is torch.optim.Adam else ("momentum_buffer",)
    state = {n: {name: torch.rand_like(each) for name in names} for n, each in enumerate(weights.values())}
    if optimizer is torch.optim.Adam:
        state = {n: {"step": torch.tensor(float(seed)), **each} for n, each in state.items()}
    groups = [{"lr": 0.1 / (seed + 1), "params": list(state)}]
    return {
        "model": weights,
        "optimizer": {"state": state, "param_groups": groups},
        "step": 200 * seed,
        **more,
    }


def assert_averaged(result, trees):
    assert result["model"].keys() == trees[-1]["model"].keys() and result["step"] == trees[-1]["step"]
    for name, tensor in result["model"].items():
        assert bits(tensor) == bits(wide_mean([tree["model"][name] for tree in trees]))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    trees = [checkpoint(seed) for seed in range(3)]
    return trees, save_all(tmp_path_factory.mktemp("saves"), trees)


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.SGD])
@pytest.mark.thorough
def test_only_a_few_of_the_optimizers_entries_become_objects(tmp_path, optimizer):
    (path,) = save_all(tmp_path, [checkpoint(0, optimizer)])
    data = zipfile.ZipFile(path).read("model_0/data.pkl")
    skipping = unpickle(data, skips_optimizer=True)
    assert len(skipping.storages) < COUNT + 30
    assert skipping.all_storages == len(unpickle(data).storages)


@pytest.mark.slow
def test_the_average_has_the_newest_numbers_and_with_full_contents_the_whole_optimizer(tmp_path, saved):
    trees, paths = saved
    average(paths, tmp_path / "model")
    assert_averaged(result := torch.load(tmp_path / "model"), trees)
    assert "optimizer" not in result
    average(paths, tmp_path / "full", contents="full")
    assert_averaged(result := torch.load(tmp_path / "full"), trees)
    torch.testing.assert_close(result["optimizer"], trees[-1]["optimizer"], rtol=0, atol=0)


@pytest.mark.thorough
def test_a_source_that_was_opened_like_another_still_has_its_own_optimizer(saved):
    _, paths = saved
    with ExitStack() as stack:
        source = formats.open_source(paths[1], (), stack, like=formats.open_source(paths[2], (), stack))
        state = source.optimizer_tensors()
        assert len(state) == 3 * COUNT
        assert state["optimizer/state/500/step"].read_all() == bits(torch.tensor(1.0))[2]


def test_a_full_check_reads_the_entries_that_an_average_skips(tmp_path, saved):
    trees, paths = saved
    (path := tmp_path / "save").write_bytes(paths[0].read_bytes())
    flip_a_bit_of(trees[0]["optimizer"]["state"][500]["exp_avg"], path)
    assert "state/500/exp_avg" in check(path, full=True).optimizer_damage


def test_a_save_that_lacks_a_skipped_storage_is_refused(tmp_path, saved):
    _, paths = saved
    with zipfile.ZipFile(paths[0]) as whole, zipfile.ZipFile(tmp_path / "cut", "w") as cut:
        for name in whole.namelist():
            if not name.endswith("/data/2000"):
                cut.writestr(name, whole.read(name))
    with pytest.raises(DamagedError, match=r"cut: .*'2000' is missing"):
        average([tmp_path / "cut", paths[1]], tmp_path / "out")


def test_a_number_that_is_a_tensors_shape_is_no_mere_number(tmp_path):
    trees = [{"fc.weight": torch.zeros(shape), "step": 1} for shape in ((2, 3), (3, 2))]
    with pytest.raises(CkptdError, match="has shape"):
        average(save_all(tmp_path, trees), tmp_path / "out")


@pytest.mark.parametrize("kind", ["referred to", "no optimizer", "in a list"])
def test_entries_that_look_like_an_optimizers_are_read_if_anything_needs_them(tmp_path, kind):
    def tree(value):
        entries = {n: {"a": torch.full((2,), value), "b": torch.ones(2)} for n in range(40)}
        other = {
            "referred to": {"opt": {"state": entries, "param_groups": []}, "ema": entries[20]["a"]},
            "no optimizer": {"ema": entries},
            "in a list": {"ema": [part for pair in entries.items() for part in pair]},
        }
        return {"model": {"fc.weight": torch.ones(2)}, **other[kind]}

    average(save_all(tmp_path, [tree(1.0), tree(3.0)]), tmp_path / "out")
    torch.testing.assert_close(torch.load(tmp_path / "out")["ema"], tree(2.0)["ema"])
