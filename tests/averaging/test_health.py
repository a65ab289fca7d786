"""What `check` finds in a checkpoint."""

import math
import os

import pytest
import torch

from ckptd.averaging import check
from ckptd.model.health import Health
from tests.averaging.saving import SAVERS, flip_a_bit_of, save_all, trained


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_a_healthy_checkpoint(tmp_path, save):
    (path,) = save_all(tmp_path, [trained(0)[0].state_dict()], save)
    assert check(path) == Health(tensors=8)
    assert check(path, full=True) == Health(tensors=8, full=True)


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2], ids=str
)
def test_the_worst_value_of_each_tensor_is_reported_under_its_plain_name(tmp_path, dtype):
    limits = torch.finfo(dtype)
    ends = {
        "fine": [limits.min, limits.max, -0.0],
        "mask": [-math.inf],
        "both": [-math.inf, math.inf],
        "nan": [math.inf, math.nan],
        "minus_nan": [-math.nan],
    }
    padding = torch.ones(600_000, dtype=torch.float64)
    tree = {
        f"module.{key}.weight": torch.cat([padding, torch.tensor(end, dtype=torch.float64)]).to(dtype)
        for key, end in ends.items()
    }
    assert check(*save_all(tmp_path, [tree])).non_finite == {
        "mask.weight": "-inf",
        "both.weight": "inf",
        "nan.weight": "nan",
        "minus_nan.weight": "nan",
    }


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.complex64], ids=str)
def test_nan_is_found_in_the_rarer_types(tmp_path, dtype):
    tree = {
        "a.weight": torch.tensor([-448.0, 448.0]).to(dtype),
        "b.weight": torch.tensor([math.nan]).to(dtype),
    }
    assert check(*save_all(tmp_path, [tree])).non_finite == {"b.weight": "nan"}


def test_nan_outside_the_weights_is_no_divergence(tmp_path):
    nan = torch.full((4,), math.nan)
    nan[:2] = 1
    model = {"fc.weight": nan[:2], "fc.ids": torch.tensor([-1])}
    tree = {
        "model": model,
        "per_class": nan.clone(),
        "loss": nan[3].clone(),
        "o": {0: {"exp_avg": nan.clone()}},
    }
    assert check(*save_all(tmp_path, [tree]), full=True) == Health(full=True, tensors=1)


@pytest.mark.parametrize("part", [slice(None), slice(5, 9)], ids=["whole", "view"])
def test_a_flipped_bit_in_the_weights_is_damage(tmp_path, part):
    weight = torch.randn(20)
    (path,) = save_all(tmp_path, [{"fc.weight": weight[part]}])
    flip_a_bit_of(weight, path)
    assert "checksum" in check(path).damage


def test_the_optimizer_is_read_only_in_a_full_check_be_it_inside_or_beside(tmp_path):
    model, optimizer = trained(0)
    inside, weights, beside = save_all(
        tmp_path,
        [{"m": model.state_dict(), "o": optimizer.state_dict()}, model.state_dict(), optimizer.state_dict()],
    )
    (tmp_path / "state.json").write_text("{}")
    others = [tmp_path / "state.json", beside]
    assert check(weights, full=True, others=others).damage == ""
    for path in (inside, beside):
        flip_a_bit_of(optimizer.state_dict()["state"][0]["exp_avg"], path)
    assert check(inside).damage == check(weights, others=others).damage == ""
    assert "checksum" in check(inside, full=True).damage
    assert check(weights, full=True, others=others).damage.startswith("model_2: the checksum")


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="torch always writes them")
def test_a_file_saved_without_checksums_is_not_damaged(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        (path,) = save_all(tmp_path, [trained(0)[0].state_dict()])
    finally:
        torch.serialization.set_crc32_options(True)
    assert check(path, full=True) == Health(full=True, tensors=8)


def test_a_short_file_is_damaged_an_unknown_one_unread_and_a_missing_one_an_error(tmp_path):
    (path,) = save_all(tmp_path, [{"fc.weight": torch.ones(999)}])
    os.truncate(path, 2000)
    assert "cut short" in check(path).damage
    path.write_text("notes")
    assert check(path).unread
    with pytest.raises(FileNotFoundError):
        check(tmp_path / "absent")
