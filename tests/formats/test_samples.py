"""What a checkpoint's digests and a sample of its weights say about its training."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from ckptd import formats
from ckptd.formats.samples import Relation, compare, sample
from tests.averaging.saving import SAVERS, save_all, training
from tests.formats.test_sharded import directory


def save_npz(tree, path):
    with open(path, "wb") as file:
        np.savez_compressed(file, **{name: tensor.numpy() for name, tensor in tree.items()})


def relation(tmp_path, first, second, save=torch.save):
    return compare(*map(sample, save_all(tmp_path, [first, second], save)))


@pytest.mark.parametrize("save", [*SAVERS.values(), save_npz], ids=[*SAVERS, "npz"])
@pytest.mark.thorough
def test_saves_of_one_training_are_related_and_other_seeds_are_not(tmp_path, save):
    (first, second), (other,) = training(0, saves=2), training(1, saves=1)
    assert relation(tmp_path, first, second, save) is Relation.RELATED
    assert relation(tmp_path, first, other, save) is Relation.UNRELATED


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_type_layout_and_wrapper_make_no_difference(tmp_path, dtype):
    first, second = training(0, saves=2)
    second = {f"module.{name}": tensor.t().contiguous().t().to(dtype) for name, tensor in second.items()}
    assert relation(tmp_path, first, second) is Relation.RELATED


def test_frozen_tensors_do_not_hide_other_seeds(tmp_path):
    torch.manual_seed(0)
    frozen = {f"body.{n}.weight": torch.randn(30, 30) for n in range(60)}
    first, second = ({**frozen, "head.weight": torch.randn(10, 30)} for _ in range(2))
    assert relation(tmp_path, first, second) is Relation.UNRELATED


@pytest.mark.parametrize(
    "make",
    [lambda n: torch.full((9, 9), n), lambda n: torch.randn(2, 2), lambda n: torch.randn(9, 9) * torch.inf],
    ids=["constant", "tiny", "diverged"],
)
def test_some_weights_say_nothing(tmp_path, make):
    assert relation(tmp_path, {"fc.weight": make(1.0)}, {"fc.weight": make(2.0)}) is Relation.UNKNOWN


def test_chance_rarely_misleads_in_small_tensors():
    pairs = np.random.default_rng(0).normal(size=(500, 2, 32))
    apart = [compare({"w": tuple(a)}, {"w": tuple(b)}) for a, b in pairs]
    close = [compare({"w": tuple(a)}, {"w": tuple(a + b / 2)}) for a, b in pairs]
    assert apart.count(Relation.UNRELATED) > 480 and Relation.RELATED not in apart
    assert Relation.UNRELATED not in close


def test_digests_tell_names_from_shapes_however_they_are_stored(tmp_path):
    trees = [{"a.weight": torch.ones(2)}, {"module.a.weight": torch.zeros(2)}, {"a.weight": torch.ones(3)}]
    paths = save_all(tmp_path, [*trees, {"b.weight": torch.ones(2)}])
    plain, wrapped, grown, renamed = (formats.inspect(path).digests for path in paths)
    assert plain == wrapped and plain[0] == grown[0] != renamed[0] and plain[1] != grown[1]
    whole = directory(tmp_path / "whole", 1.0, [("a.weight", "b.A_log", "c.n")], "bin")
    assert formats.inspect(whole).digests == formats.inspect(directory(tmp_path / "split", 2.0)).digests


def test_sampling_imports_no_numpy(tmp_path):
    (path,) = save_all(tmp_path, training(0, saves=1))
    code = f"""import pathlib, sys, ckptd.formats.samples as samples
assert samples.sample(pathlib.Path({str(path)!r})) and "numpy" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)
