"""Averages of trained models with tensors that are not plain weights, judged by what they compute."""

import copy
import math
import statistics
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import ckptd
from ckptd.averaging import average
from ckptd.model.errors import CkptdError
from tests.averaging.saving import SAVERS, accuracy, bits, load, network, save_all, task, training, wide_mean
from tests.formats.containers import running_mean


def weighted(inputs, out):
    average(inputs, out, weights=range(1, len(inputs) + 1))


@pytest.fixture(params=[average, weighted, running_mean], ids=["plain", "weighted", "running"])
def mean(request, tmp_path):
    """Averages state dicts in one way. `of` gives the plain tensors' mean with the same weights."""

    def make(states, save=torch.save):
        directory = Path(tempfile.mkdtemp(dir=tmp_path))
        request.param(save_all(directory, states, save), directory / "out")
        return load(directory / "out", weights_only=False)

    def of(tensors):
        shares = range(1, len(tensors) + 1) if request.param is weighted else [1] * len(tensors)
        return sum(share * tensor.double() for share, tensor in zip(shares, tensors, strict=True)) / sum(
            shares
        )

    make.of = of
    return make


def linears(model):
    return [layer for layer in model if isinstance(layer, nn.Linear)]


SPECTRAL = pytest.mark.parametrize(
    "norm", [nn.utils.spectral_norm, parametrizations.spectral_norm], ids=["hook", "new"]
)


@SPECTRAL
@pytest.mark.slow
def test_each_layer_under_spectral_norm_has_a_norm_of_one(mean, norm):
    model = network(norm, depth=6)
    states = training(0, 5, lambda: network(norm, depth=6))
    middle = statistics.median(accuracy(model, state) for state in states)
    assert accuracy(model, mean(states)) > middle - 0.05 > 0.6
    for layer in linears(model):
        assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, abs=0.01)


@SPECTRAL
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.thorough
def test_spectral_norm_is_recomputed_along_the_axis_that_the_layer_uses(mean, norm, kind):
    torch.manual_seed(0)
    layer, states = norm(kind(6, 6, 3), n_power_iterations=20), []
    optimizer = torch.optim.Adam(layer.parameters(), 0.05)
    for _ in range(3):
        layer(torch.randn(2, 6, 5, 5)).sin().sum().backward()
        optimizer.step()
        layer(torch.randn(2, 6, 5, 5))
        states.append(copy.deepcopy(layer.state_dict()))
    layer.load_state_dict(mean(states))
    layer.eval()(torch.randn(2, 6, 5, 5))
    matrix = layer.weight.movedim(int(kind is nn.ConvTranspose2d), 0).flatten(1)
    assert torch.linalg.matrix_norm(matrix, 2).item() == pytest.approx(1, abs=0.01)


def test_a_frozen_layer_keeps_its_vectors(mean):
    (state,) = training(0, 1, lambda: network(nn.utils.spectral_norm))
    assert list(map(bits, mean([state] * 3).values())) == list(map(bits, state.values()))


@pytest.mark.parametrize(
    "wrap", [parametrizations.weight_norm, parametrizations.orthogonal], ids=["norm", "orthogonal"]
)
@pytest.mark.slow
def test_other_parametrizations_average_within_a_run(mean, wrap):
    states = training(0, 3, lambda: network(wrap))
    assert accuracy(network(wrap), mean(states)) >= min(accuracy(network(wrap), state) for state in states)


def test_orthogonal_weights_on_different_bases_are_refused(mean):
    states = [training(seed, 1, lambda: network(parametrizations.orthogonal), steps=1)[0] for seed in (0, 1)]
    with pytest.raises(CkptdError, match=r"base' differs.*orthogonal"):
        mean(states)


@cache
def _gradual_pruning():
    def prune_more(model):
        for layer in linears(model):
            prune.l1_unstructured(layer, "weight", 0.25)

    return training(0, 4, before_save=prune_more)


def gradual_pruning():
    return copy.deepcopy(_gradual_pruning())


def test_a_pruning_mask_is_the_newest(mean):
    states, model = gradual_pruning(), network(lambda layer: prune.identity(layer, "weight"))
    result = mean(states)
    assert accuracy(model, result) > 0.85
    assert torch.equal(model[2].weight != 0, states[-1]["2.weight_mask"].bool())
    torch.testing.assert_close(result["2.weight_orig"], mean.of([s["2.weight_orig"] for s in states]).float())


@pytest.mark.parametrize("name", ["masks.fc.weight", "fc.parametrizations.weight.0.mask", "fc.connections"])
def test_a_mask_that_moves_is_known_by_its_values(mean, name):
    torch.manual_seed(0)
    states = [{"fc.weight": torch.randn(5, 5), name: (torch.rand(5, 5) < 0.5).float()} for _ in range(3)]
    assert torch.equal(mean(states)[name], states[-1][name])


def test_a_learned_tensor_that_is_called_a_mask_is_averaged(mean):
    tokens = [torch.ones(4), torch.full((4,), 0.5), torch.full((4,), 0.75)]
    result = mean([{"fc.weight": torch.ones(2), "mask_token": token} for token in tokens])
    torch.testing.assert_close(result["mask_token"], mean.of(tokens).float())


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_gradual_pruning_with_no_mask_keeps_the_newest_zeros(mean, save):
    states = [
        {
            name.removesuffix("_orig"): tensor * state.get(name.replace("_orig", "_mask"), 1)
            if name.endswith("_orig")
            else tensor
            for name, tensor in state.items()
            if not name.endswith("_mask")
        }
        for state in gradual_pruning()
    ]
    result, kept = mean(states, save), states[-1]["2.weight"] != 0
    assert (result["2.weight"] == 0).float().mean().item() == pytest.approx(0.68, abs=0.01)
    torch.testing.assert_close(result["2.weight"], (mean.of([s["2.weight"] for s in states]) * kept).float())
    assert accuracy(network(), result) > 0.85


@pytest.mark.parametrize(
    "rows",
    [
        [[1, 2, 3, 4], [1, 2, 3, 4], [0, 0, 0, 0]],
        [[0, 0, 0, 0], [1, 2, 3, 4], [0, 0, 3, 4]],
        [[1, 2, 3, 4], [1, 2, 3, 4], [0, 2, 3, 4]],
        [[1, 2, 3, 4], [0, 0, 3, 4], [1, 2, 0, 0], [1, 0, 0, 0]],
    ],
    ids=["all zeros", "from zeros", "by chance", "regrown"],
)
def test_other_zeros_get_the_plain_mean(mean, rows):
    rows = [torch.tensor(row, dtype=torch.float32) for row in rows]
    result = mean([{"a.weight": row, "b.weight": torch.ones(1)} for row in rows])
    torch.testing.assert_close(result["a.weight"], mean.of(rows).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_few_pruned_rows_in_a_large_weight_stay_zero(mean, dtype):
    weights = [torch.rand(600, 1000).add(1).to(dtype) for _ in range(3)]
    weights[1][400:404] = 0
    weights[2][400:408] *= -0.0
    zeros = mean([{"fc.weight": weight} for weight in weights])["fc.weight"] == 0
    assert torch.equal(zeros, weights[2] == 0)


def test_a_float_that_counts_is_the_newest(mean):
    states = [{"fc.weight": torch.ones(2), "ema.num_updates": torch.tensor(n)} for n in (10.0, 25.0)]
    assert mean(states)["ema.num_updates"] == 25


@pytest.mark.parametrize(
    ("dtype", "codes", "scale"),
    [(torch.int8, (100, 50), "weight_scale"), (torch.float8_e4m3fn, (96, 48), "weight_scale_inv")],
    ids=["int8", "fp8"],
)
def test_the_real_values_of_a_quantized_weight_are_averaged(mean, dtype, codes, scale):
    states = [
        {"fc.weight": torch.full((2, 2), code).to(dtype), f"fc.{scale}": torch.tensor(factor)}
        for code, factor in zip(codes, (0.01, 0.06), strict=True)
    ]
    result = mean(states)
    real = [state["fc.weight"].float() * state[f"fc.{scale}"] for state in (*states, result)]
    torch.testing.assert_close(real[2], mean.of(real[:2]).float())
    assert result["fc.weight"].dtype == dtype


def spread(scale, weight):
    return scale.repeat_interleave(len(weight) // len(scale), 0).repeat_interleave(
        weight.shape[1] // scale.shape[1], 1
    )


def quantized(state, dtype, top, group):
    result = dict(state)
    for name in [name for name in state if name.endswith("weight")]:
        weight = state[name]
        scale = weight.abs().reshape(len(weight), -1, group or weight.shape[1]).amax(2) / top
        codes = weight / spread(scale, weight)
        result |= {name: (codes.round() if dtype is torch.int8 else codes).to(dtype), f"{name}_scale": scale}
    return result


def dequantized(state):
    return {
        name: tensor.float() * spread(state[f"{name}_scale"], tensor) if name.endswith("weight") else tensor
        for name, tensor in state.items()
        if not name.endswith("_scale")
    }


@pytest.mark.parametrize(
    ("dtype", "top", "group"),
    [(torch.int8, 127, 0), (torch.int8, 7, 8), (torch.float8_e4m3fn, 448, 8)],
    ids=str,
)
@pytest.mark.thorough
def test_a_quantized_network_averages_to_within_its_rounding(mean, dtype, top, group):
    states = [quantized(state, dtype, top, group) for state in training(0, 3)]
    result = mean(states, SAVERS["safetensors"])
    exact = mean.of([dequantized(state)["2.weight"] for state in states])
    step = spread(result["2.weight_scale"], exact) * (0.501 if dtype is torch.int8 else 16.1)
    assert ((dequantized(result)["2.weight"] - exact).abs() <= step).all()
    assert result["2.weight"].float().abs().max() == top and accuracy(network(), dequantized(result)) > 0.9
    frozen = mean([states[0]] * 3)
    assert {name: bits(t) for name, t in frozen.items()} == {name: bits(t) for name, t in states[0].items()}


def test_float8_blocks_may_be_cut_short(mean):
    torch.manual_seed(0)
    states = [
        {
            "fc.weight": (torch.randn(130, 300) * 50).to(torch.float8_e4m3fn),
            "fc.weight_scale_inv": torch.rand(2, 3),
        }
        for _ in range(2)
    ]
    real = [
        each["fc.weight"].float() * torch.kron(each["fc.weight_scale_inv"], torch.ones(128, 128))[:130, :300]
        for each in (*states, mean(states))
    ]
    torch.testing.assert_close(real[2], mean.of(real[:2]).float(), rtol=0.07, atol=0.01)


@pytest.mark.parametrize(
    ("codes", "dtype", "others"),
    [
        ("fc.qweight", torch.int32, ["fc.scales"]),
        ("fc.weight", torch.uint8, ["fc.weight.absmax"]),
        ("fc.weight", torch.int8, ["fc.SCB"]),
        ("fc.weight", torch.int8, ["fc.weight_scale", "fc.weight_zero_point"]),
        ("fc.weight_packed", torch.int32, ["fc.weight_scale"]),
        ("fc.weight._data", torch.float8_e4m3fn, ["fc.weight._scale"]),
        ("fc.proj_blocks", torch.uint8, ["fc.proj_scales"]),
    ],
    ids=["gptq", "nf4", "llm.int8", "asymmetric", "packed", "quanto", "mxfp4"],
)
def test_other_quantized_weights_must_be_frozen(mean, codes, dtype, others):
    def state(code, head):
        scales = {name: torch.full((2,), 0.5) for name in others}
        return {codes: torch.full((2, 2), code).to(dtype), **scales, "head.weight": torch.tensor([head])}

    result = mean([state(6, 1.0), state(6, 4.0)])
    assert result["head.weight"] == mean.of(torch.tensor([1, 4])) and (result[codes].float() == 6).all()
    with pytest.raises(CkptdError, match=rf"'{codes}' differs.*quantized"):
        mean([state(6, 1.0), state(12, 4.0)])


class Int8Tensor(torch.Tensor):
    """It wraps its codes and its scale, as torchao's tensors do."""

    @staticmethod
    def __new__(cls, codes, scale):
        tensor = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)
        tensor.codes, tensor.scale = codes, scale
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


def test_a_tensor_that_wraps_its_codes_must_be_frozen(tmp_path):
    def state(code):
        return {
            "fc.weight": Int8Tensor(torch.full((2,), code, dtype=torch.int8), torch.ones(1)),
            "fc.bias": torch.ones(2),
        }

    paths = save_all(tmp_path, [state(1), state(1), state(2)])
    average(paths[:2], tmp_path / "frozen")
    assert b"Int8Tensor" in (tmp_path / "frozen").read_bytes()
    with pytest.raises(CkptdError, match=r"'fc.weight' differs.*quantized"):
        average(paths[1:], tmp_path / "out")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_training_for_quantization_keeps_each_scale_with_its_zero_point(mean):
    from torch.ao import quantization

    def make():
        model = network()
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)

    # Before its first step, an observer's range is empty or infinite.
    states = [*training(0, 1, make, steps=0), *training(0, 4, make)]
    result, model = mean(states), make()
    for name in [name for name in result if "fake_quant" in name or "activation_post" in name]:
        assert bits(result[name]) == bits(states[-1][name])
    model(task()[0])
    model.apply(quantization.disable_observer)
    assert accuracy(model, result) > 0.9


@pytest.mark.parametrize("bad", [0, 1, 2])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_input_that_has_diverged_is_named(mean, bad, value):
    states = training(0, 3, steps=1)
    states[bad]["2.weight"][3, 4] = value
    with pytest.raises(CkptdError, match=rf"model_{bad} has diverged: the tensor '2.weight'"):
        mean(states)


def test_an_input_of_zeros_is_named(mean):
    states = training(0, 3, steps=1)
    states[1] = {name: tensor * 0 + 0 for name, tensor in states[1].items()}
    with pytest.raises(CkptdError, match=r"model_1 is not sound: its weights are all zeros"):
        mean(states)


def test_ordinary_tensors_have_no_role(tmp_path):
    states = training(0, 3, lambda: nn.Sequential(nn.LayerNorm(16), nn.BatchNorm1d(16), network()), steps=2)
    average(save_all(tmp_path, states), tmp_path / "out")
    for name, tensor in load(tmp_path / "out").items():
        expected = (
            wide_mean([state[name] for state in states]) if tensor.is_floating_point() else states[-1][name]
        )
        assert bits(tensor) == bits(expected)


def test_a_soup_keeps_the_newest_mask_though_it_takes_the_best_first(tmp_path):
    layer, states = nn.Linear(8, 8), []
    for _ in range(3):
        prune.l1_unstructured(layer, "weight", 0.3)
        states.append(copy.deepcopy(layer.state_dict()))
    run = tmp_path / "run"
    run.mkdir()
    for step, state in enumerate(states, 1):
        torch.save(state, run / f"epoch_{step}.pt")
    # The oldest scores best among the inputs, and every mixture better still.
    script = "import re, sys; print(int((re.search(r'epoch_(.)', sys.argv[1]) or '00')[1]))"
    evaluate = [sys.executable, "-c", script, "{checkpoint}"]
    out = ckptd.average(
        sorted(run.iterdir()), tmp_path / "soup.pt", soup="greedy", by="loss", evaluate=evaluate
    )
    assert torch.equal(load(out)["weight_mask"], states[-1]["weight_mask"])
