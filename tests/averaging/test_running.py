"""Running averages, against torch's own."""

import math

import pytest
import torch
from safetensors.torch import save_file
from torch.optim import swa_utils

from ckptd.averaging import AccumulatorError, export, fold
from ckptd.model.errors import CkptdError, DamagedError
from tests.averaging.saving import SAVERS, bits, load, save_all, trained


def folded(directory, paths, shares, at_once=1):
    accumulator = None
    for start in range(0, len(paths), at_once):
        out = directory / f"accumulator_{start}"
        fold(accumulator, paths[start : start + at_once], shares[start : start + at_once], out)
        accumulator = out
    export(accumulator, paths[-1], directory / "running")
    return load(directory / "running")


@pytest.mark.parametrize("at_once", [1, 3])
@pytest.mark.parametrize("decay", [None, 0.8], ids=["mean", "ema"])
@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
@pytest.mark.thorough
def test_it_agrees_with_averaged_model(tmp_path, save, decay, at_once):
    models = [trained(seed)[0] for seed in range(7)]
    rule = swa_utils.get_ema_avg_fn(decay) if decay else swa_utils.get_swa_avg_fn()
    reference = swa_utils.AveragedModel(models[0], avg_fn=rule, use_buffers=True)
    for model in models:
        reference.update_parameters(model)
    paths = save_all(tmp_path, [model.state_dict() for model in models], save)
    result = folded(tmp_path, paths, [1 - decay if decay else 1 / n for n in range(1, 8)], at_once)
    torch.testing.assert_close(dict(result), dict(reference.module.state_dict()))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_frozen_values_stay_bit_for_bit_and_tied_ones_tied(tmp_path, dtype):
    torch.manual_seed(0)
    frozen = torch.randn(30, 40, dtype=torch.float64).to(dtype).t()
    mask = torch.tensor([-math.inf, -0.0, math.nan, torch.finfo(dtype).min], dtype=torch.float64).to(dtype)
    trees = [
        {"a.weight": frozen, "b.weight": frozen, "mask": mask, "seen": torch.tensor(n)} for n in range(9)
    ]
    result = folded(tmp_path, save_all(tmp_path, trees), [1 / n for n in range(1, 10)])
    assert {key: bits(t) for key, t in result.items()} == {key: bits(t) for key, t in trees[-1].items()}
    assert result["a.weight"].data_ptr() == result["b.weight"].data_ptr()


def test_steps_too_small_for_the_inputs_own_type_add_up(tmp_path):
    paths = save_all(tmp_path, [{"w": torch.tensor([v], dtype=torch.bfloat16)} for v in (1.0, 2.0)])
    result = folded(tmp_path, [paths[0]] + [paths[1]] * 30, [0.001] * 31)
    assert result["w"].item() == pytest.approx(2 - 0.999**30, abs=2**-8)


def test_a_wrapper_may_come_and_go_but_the_model_may_not_change(tmp_path):
    trees = [{"module.w": torch.ones(1)}, {"w": torch.full((1,), 3.0)}, {"w": torch.ones(2)}]
    *paths, other = save_all(tmp_path, trees)
    assert folded(tmp_path, paths, [1, 0.5]) == {"w": torch.full((1,), 2.0)}
    with pytest.raises(CkptdError, match=r"model_2.*'w' has shape"):
        fold(tmp_path / "accumulator_1", [other], [0.5], tmp_path / "next")


def test_a_file_that_is_no_accumulator_is_refused(tmp_path):
    (path,) = save_all(tmp_path, [{"w": torch.ones(1)}], SAVERS["safetensors"])
    with pytest.raises(DamagedError, match=r"running average .*model_0"):
        export(path, path, tmp_path / "out")


@pytest.mark.parametrize("part", [slice(0, 50), slice(50, 100), slice(40, 41), slice(99, 100)], ids=str)
def test_an_accumulator_that_is_partly_zeroed_is_refused(tmp_path, part):
    states = [{"a.weight": torch.randn(90, 50).t(), "b.weight": torch.randn(90, 50)} for _ in range(3)]
    paths = save_all(tmp_path, states)
    fold(None, paths[:2], [1, 0.5], tmp_path / "state")
    data = bytearray((tmp_path / "state").read_bytes())
    start, end = part.start * len(data) // 100, part.stop * len(data) // 100
    data[start:end] = bytes(end - start)
    (tmp_path / "state").write_bytes(data)
    with pytest.raises(AccumulatorError):
        fold(tmp_path / "state", paths[2:], [1 / 3], tmp_path / "out")
    with pytest.raises(AccumulatorError):
        export(tmp_path / "state", paths[1], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_accumulator_of_the_first_version_goes_on_and_loses_its_mean_of_masks(tmp_path):
    metadata = {"ckptd.accumulator": "1", "ckptd.index": '{"ties":{},"extras":[]}'}
    means = {"weight_orig": [2.0, 2.0], "weight_mask": [1.0, 0.5]}
    save_file({name: torch.tensor(v).double() for name, v in means.items()}, tmp_path / "old", metadata)
    paths = save_all(
        tmp_path, [{"weight_orig": torch.full((2,), 5.0), "weight_mask": torch.tensor([1.0, 0])}]
    )
    fold(tmp_path / "old", paths, [1 / 3], tmp_path / "new")
    export(tmp_path / "new", paths[0], tmp_path / "out")
    assert [tensor.tolist() for tensor in load(tmp_path / "out").values()] == [[3, 3], [1, 0]]
