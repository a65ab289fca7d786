"""What an output holds besides the numbers, and that the user's own code loads it."""

import argparse
import collections
import datetime
import functools
import pathlib
import random
import sys
import types
import zipfile

import numpy as np
import pytest
import safetensors
import torch

from ckptd import formats
from ckptd.averaging import average, check, slim
from ckptd.formats.common import zips
from ckptd.model.errors import DamagedError
from tests.averaging.saving import (
    TORCH_SAVERS,
    averaged,
    bits,
    flip_a_bit_of,
    load,
    save_all,
    save_legacy,
    save_safetensors,
    trained,
    wide_mean,
)


def checkpoint(seed):
    model, optimizer = trained(seed)
    return {
        "epoch": seed,
        "net": model.state_dict(),
        "opimizer": optimizer.state_dict(),
        "plan": torch.optim.lr_scheduler.StepLR(optimizer, 1).state_dict(),
        "scaler": {"scale": 2.0, "growth_factor": 2.0, "_growth_tracker": 0},
        "rng_state": torch.get_rng_state(),
        "seeds": {"python_rng": random.getstate(), "seed": 1},
        "loss": torch.tensor(float(seed), requires_grad=True),
        "losses": torch.full((seed + 1,), float(seed)),
        "config": {"scheduler": {"last_epoch": -1}, "optimizer": {"lr": 0.1}, "random_state": 42},
    }


def assert_is_mean(state_dict, state_dicts):
    assert list(state_dict) == list(state_dicts[-1])
    for key, tensor in state_dict.items():
        inputs = [each[key] for each in state_dicts]
        assert bits(tensor) == bits(wide_mean(inputs) if tensor.is_floating_point() else inputs[-1]), key


@pytest.mark.parametrize("save", TORCH_SAVERS.values(), ids=TORCH_SAVERS)
def test_model_is_the_newest_less_optimizer_scheduler_and_generators(tmp_path, save):
    trees = [checkpoint(seed) for seed in range(3)]
    result = averaged(tmp_path, trees, save)
    assert list(result) == ["epoch", "net", "seeds", "loss", "losses", "config"]
    assert (result["epoch"], result["loss"], result["losses"].tolist()) == (2, 2, [2, 2, 2])
    assert (result["config"], result["seeds"]) == (trees[-1]["config"], {"seed": 1})
    assert result["net"]._metadata == trees[-1]["net"]._metadata
    assert_is_mean(result["net"], [tree["net"] for tree in trees])
    assert formats.inspect(tmp_path / "average").format == formats.inspect(tmp_path / "model_0").format


def test_weights_is_the_bare_state_dict(tmp_path):
    trees = [checkpoint(seed) for seed in range(3)]
    result = averaged(tmp_path, trees, contents="weights")
    trained(9)[0].load_state_dict(result)
    assert result._metadata == trees[-1]["net"]._metadata
    assert_is_mean(result, [tree["net"] for tree in trees])


def test_full_resumes_with_the_newest_optimizer(tmp_path):
    trees = [checkpoint(seed) for seed in range(3)]
    result = averaged(tmp_path, trees, contents="full")
    assert list(result) == list(trees[-1])
    torch.testing.assert_close(result["opimizer"]["state"], trees[-1]["opimizer"]["state"], rtol=0, atol=0)
    model, optimizer = trained(9)
    model.load_state_dict(result["net"])
    optimizer.load_state_dict(result["opimizer"])
    torch.set_rng_state(result["rng_state"])
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["step"] == 2


LAYOUTS = {
    "bare": (lambda m, o: m.state_dict(), lambda tree: tree),
    "bare with optimizers": (
        lambda m, o: {**m.state_dict(), "optim_0": o.state_dict(), "optim_1": o.state_dict()},
        lambda tree: tree,
    ),
    "nested": (
        lambda m, o: {
            "model_states": {"VAE_net": m.state_dict()},
            "optim_states": {"VAE_optim": o.state_dict()},
        },
        lambda tree: tree.pop("model_states")["VAE_net"] if len(tree) == 1 else None,
    ),
    "pickled optimizer": (lambda m, o: {"net": m.state_dict(), "o": o}, lambda tree: tree.popitem()[1]),
    "wrapped optimizer": (
        lambda m, o: {
            "net": m.state_dict(),
            "opt": {"_step": 1, "master": [torch.ones(9)], "o": o.state_dict()},
        },
        lambda tree: tree.popitem()[1],
    ),
    "tuple": (
        lambda m, o: (m.state_dict(), o.state_dict(), 3),
        lambda tree: tree[1:] == (None, 3) and tree[0],
    ),
    "parameters": (lambda m, o: m.state_dict(keep_vars=True), lambda tree: tree),
    "module beside its state dict": (lambda m, o: {"m": m, "s": m.state_dict()}, lambda tree: tree["s"]),
    "whole module": (lambda m, o: m, lambda tree: tree.state_dict()),
    "module and optimizer": (lambda m, o: {"m": m, "o": o}, lambda tree: tree.popitem()[1].state_dict()),
}


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
@pytest.mark.parametrize("save", [torch.save, save_legacy])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.thorough
def test_hand_written_layouts(tmp_path, layout, save):
    build, state_dict_of = LAYOUTS[layout]
    pairs = [trained(seed) for seed in range(3)]
    expected = [model.state_dict() for model, _ in pairs]
    result = averaged(tmp_path, [build(*pair) for pair in pairs], save, weights_only="module" not in layout)
    assert_is_mean(state_dict_of(result), expected)
    assert formats.inspect(tmp_path / "model_0").has_weights

    average(sorted(tmp_path.glob("model_*")), tmp_path / "bare", contents="weights")
    bare = load(tmp_path / "bare")
    assert_is_mean({key: bare.pop(key) for key in expected[0]}, expected)
    assert not bare


def test_a_pickled_optimizer_still_steps_the_pickled_module(tmp_path):
    result = averaged(tmp_path, [trained(seed) for seed in range(2)], contents="full", weights_only=False)
    assert result[1].param_groups[0]["params"][0] is result[0][0].weight


def test_objects_and_hyperparameters_keep_their_generators(tmp_path):
    model = trained(0)[0]
    model.rng = np.random.RandomState(1)
    tree = {
        "m": model,
        "hyper_parameters": {"random_state": np.random.RandomState(2)},
        "rng": model.rng.get_state(),
    }
    result = averaged(tmp_path, [tree, tree], weights_only=False)
    assert list(result) == ["m", "hyper_parameters"]
    assert result["m"].rng.rand() == model.rng.rand()
    assert result["hyper_parameters"]["random_state"].rand() == np.random.RandomState(2).rand()


def several(seed):
    ema = [parameter.detach() * 2 for parameter in trained(seed)[0].parameters()]
    models = {"cr": trained(seed)[0].state_dict(), "sr": trained(seed + 10)[0].state_dict()}
    return {**models, "ema": {"shadow": ema, "decay": 0.9}, "outputs": torch.full((seed + 1, 2), float(seed))}


def test_every_model_is_averaged_and_what_changes_shape_beside_them_is_the_newest(tmp_path):
    trees = [several(seed) for seed in range(3)]
    result = averaged(tmp_path, trees)
    for key in ("cr", "sr"):
        assert_is_mean(result[key], [tree[key] for tree in trees])
    assert bits(result["ema"]["shadow"][0]) == bits(wide_mean([tree["ema"]["shadow"][0] for tree in trees]))
    assert bits(result["outputs"]) == bits(trees[-1]["outputs"])


def test_the_bare_form_of_several_models_is_a_dict_of_them_unless_a_key_picks_one(tmp_path):
    trees = [several(seed) for seed in range(2)]
    assert list(averaged(tmp_path, trees, contents="weights")) == ["cr", "sr"]
    average(sorted(tmp_path.glob("model_*")), tmp_path / "sr", contents="weights", weights_key=["sr"])
    assert_is_mean(load(tmp_path / "sr"), [tree["sr"] for tree in trees])


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("save_zip", [True, False])
def test_other_values_are_written_back_as_they_were(tmp_path, protocol, save_zip):
    others = {
        "args": argparse.Namespace(lr=0.1, data=pathlib.Path("/data"), name="é\udcff"),
        "numbers": [np.float32(0.5), 2**70, -300, 1.5, None, True, 3j, b"\xff", bytearray(b"a")],
        "sets": ({1, "a"}, frozenset({(1, 2)})),
        "counts": collections.defaultdict(list, {(1, "k"): [2]}),
        "kinds": [datetime.timedelta(1), torch.float16, torch.Size([2]), collections.deque([1]), range(3)],
    }
    trees = [{"model": {"fc.weight": torch.tensor([v])}, **others, "array": np.eye(2)} for v in (1.0, 3.0)]
    save = functools.partial(torch.save, pickle_protocol=protocol, _use_new_zipfile_serialization=save_zip)
    result = averaged(tmp_path, trees, save, weights_only=False)
    assert result.pop("array").tolist() == [[1, 0], [0, 1]]
    assert result == {"model": {"fc.weight": torch.tensor([2.0])}, **others}


def test_a_class_that_is_not_installed_is_carried_over_and_never_run(tmp_path, monkeypatch):
    ran = []

    class Config(dict):
        def __setstate__(self, state):
            ran.append(state)

    Config.__module__, Config.__qualname__ = "absent", "Config"
    module = types.SimpleNamespace(Config=Config)
    config = Config(depth=3)
    config.note = "kept"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "absent", module)
        paths = save_all(tmp_path, [{"fc.weight": torch.tensor([v]), "config": config} for v in (1.0, 3.0)])
    average(paths, tmp_path / "out")
    assert not ran
    monkeypatch.setitem(sys.modules, "absent", module)
    assert load(tmp_path / "out", weights_only=False) == {"fc.weight": torch.tensor([2.0]), "config": config}
    assert ran == [{"note": "kept"}]


def test_tensors_that_were_saved_on_a_gpu_give_an_average_that_loads_without_one(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        paths = save_all(tmp_path, [{"fc.weight": torch.tensor([v])} for v in (1.0, 3.0)])
    assert b"cuda:0" in paths[0].read_bytes()
    average(paths, tmp_path / "out")
    assert load(tmp_path / "out") == {"fc.weight": torch.tensor([2.0])}


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_torchscript_archive_stays_one(tmp_path):
    models = [torch.jit.script(trained(seed)[0]) for seed in range(2)]
    average(save_all(tmp_path, models, torch.jit.save), tmp_path / "out")
    assert_is_mean(torch.jit.load(tmp_path / "out").state_dict(), [model.state_dict() for model in models])


@pytest.mark.parametrize("zip64_from", [zips.ZIP64_FROM, 64], ids=["zip", "zip64"])
def test_the_output_is_a_sound_zip_that_can_be_mapped(tmp_path, monkeypatch, zip64_from):
    monkeypatch.setattr(zips, "ZIP64_FROM", zip64_from)
    flat = torch.randn(3_000_000)
    trees = [{**checkpoint(seed), "a": flat[:9] * seed, "b": flat[9:], "c": flat[:5]} for seed in range(2)]
    average(save_all(tmp_path, trees), tmp_path / "out")
    with zipfile.ZipFile(tmp_path / "out") as archive:
        assert archive.testzip() is None
    if zip64_from == 64 and torch.__version__ < "2.6":
        pytest.skip("this torch takes wide offsets only in a file that is large enough to need them")
    mapped = torch.load(tmp_path / "out", mmap=True)
    assert mapped["net"]["0.weight"].data_ptr() % 64 == 0
    assert_is_mean(mapped["net"], [tree["net"] for tree in trees])
    assert check(tmp_path / "out", full=True).damage == ""


def test_safetensors_keeps_its_metadata_and_drops_flat_optimizer_state(tmp_path):
    trees = [{"fc.weight": torch.tensor([v]), "optimizer.0.exp_avg": torch.tensor([v])} for v in (1.0, 3.0)]
    assert averaged(tmp_path, trees, save_safetensors) == {"fc.weight": torch.tensor([2.0])}
    with safetensors.safe_open(tmp_path / "average", "pt") as file:
        assert file.metadata() == {"format": "pt"}
    average(sorted(tmp_path.glob("model_*")), tmp_path / "full", contents="full")
    assert load(tmp_path / "full")["optimizer.0.exp_avg"] == 3


@pytest.mark.parametrize("save", TORCH_SAVERS.values(), ids=TORCH_SAVERS)
def test_slimming_leaves_the_weights_bit_for_bit(tmp_path, save):
    tree = checkpoint(1)
    tree["net"]["tied"] = tree["net"]["0.weight"].t()
    slim(*save_all(tmp_path, [tree], save), tmp_path / "slim")
    result = load(tmp_path / "slim")
    assert_is_mean(result["net"], [tree["net"]])
    assert result["net"]["tied"].data_ptr() == result["net"]["0.weight"].data_ptr()
    before, after = formats.inspect(tmp_path / "model_0"), formats.inspect(tmp_path / "slim")
    assert (before.has_optimizer, after.has_optimizer, after.fields) == (True, False, before.fields)


def test_slimming_does_not_give_damaged_weights_a_good_checksum(tmp_path):
    tree = checkpoint(1)
    (path,) = save_all(tmp_path, [tree])
    flip_a_bit_of(tree["net"]["0.weight"], path)
    with pytest.raises(DamagedError, match=r"model_0.*checksum"):
        slim(path, tmp_path / "slim")
    assert not (tmp_path / "slim").exists()
