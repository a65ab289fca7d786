"""What inspecting a safetensors file tells."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from ckptd.formats import inspect
from ckptd.formats.common import limits
from ckptd.model.run import State


def test_weights_and_metadata(tmp_path):
    save_file({"fc.weight": torch.ones(3)}, tmp_path / "file", metadata={"format": "pt", "val_loss": "0.5"})
    found = inspect(tmp_path / "file")
    assert (found.format, found.state, found.has_weights) == ("safetensors", State.COMPLETE, True)
    assert (found.weights_bytes, found.fields, found.texts["format"]) == (12, {"val_loss": 0.5}, "pt")


def test_other_tensors_are_weights_only_under_a_key(tmp_path):
    save_file({"table.A": torch.ones(3), "labels": torch.ones(9)}, tmp_path / "file")
    assert not inspect(tmp_path / "file").has_weights
    found = inspect(tmp_path / "file", ["table"])
    assert (found.has_weights, found.weights_bytes) == (True, 12)


def test_a_file_is_incomplete_at_every_length_but_its_last(tmp_path):
    path = tmp_path / "file"
    save_file({"fc.weight": torch.ones(3)}, path)
    for length in range(path.stat().st_size - 1, 8, -1):
        os.truncate(path, length)
        assert inspect(path).state == State.INCOMPLETE


def entry(shape, start, end):
    return {"dtype": "U8", "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("header", "words"),
    [
        ({"a": entry([5], 0, 4)}, "does not fit its bytes"),
        ({"a": entry([-2, -2], 0, 4)}, "does not fit its bytes"),
        ({"a": entry([4], 0, 4), "b": entry([4], 0, 4)}, "does not start where the last ends"),
        ({"a": entry([1] * 99, 0, 1)}, "dimensions"),
        ({str(n): entry([0], 0, 0) for n in range(11)}, "number of its tensors"),
        ({"a": {"dtype": 3}}, "header is damaged"),
    ],
)
def test_a_bad_header_is_unreadable(tmp_path, monkeypatch, header, words):
    monkeypatch.setattr(limits, "MAX_TENSORS", 10)
    text = json.dumps(header).encode()
    (tmp_path / "file").write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    found = inspect(tmp_path / "file")
    assert (found.state, words in found.problem) == (State.UNREADABLE, True)


def test_a_huge_header_is_refused_unread(tmp_path):
    (tmp_path / "file").write_bytes((1 << 31).to_bytes(8, "little") + b'{"')
    assert "size of its header is past the limit" in inspect(tmp_path / "file").problem
