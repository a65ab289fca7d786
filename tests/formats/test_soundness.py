"""A file that its own library would refuse is not sound."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ckptd import formats
from ckptd.averaging import check
from ckptd.model.run import State
from tests.formats.test_sharded import directory

STATE = {"a.weight": torch.ones(2, 3), "a.bias": torch.ones(2).half()}


def save_npz(state, path):
    with open(path, "wb") as file:
        np.savez(file, **{name: each.numpy() for name, each in state.items()})


def load_npz(path):
    with open(path, "rb") as file, np.load(file) as arrays:
        return dict(arrays)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("save", "load"),
    [
        (save_file, load_file),
        (torch.save, lambda path: torch.load(path, weights_only=True)),
        (save_npz, load_npz),
    ],
    ids=["safetensors", "torch", "npz"],
)
@pytest.mark.thorough
def test_no_flipped_bit_or_added_byte_that_the_library_refuses_goes_unnoticed(tmp_path, save, load):
    save(STATE, path := tmp_path / "save")
    data, missed, refused = path.read_bytes(), [], 0
    changed = [data[:at] + bytes([byte ^ 0x40]) + data[at + 1 :] for at, byte in enumerate(data)]
    for at, each in enumerate([*changed, data + b"\0"]):
        path.write_bytes(each)
        try:
            load(path)
        except Exception:
            refused += 1
            found = formats.inspect(path)
            if (
                found
                and found.state is State.COMPLETE
                and not ((health := check(path)).damage or health.unread)
            ):
                missed.append(at)
    assert refused > 100 and not missed


def test_a_models_directory_whose_config_is_no_json_is_damaged(tmp_path):
    (directory(tmp_path / "save", 1.0) / "config.json").write_text('{"model_type": "lla')
    assert "config.json is damaged" in check(tmp_path / "save").damage
