"""What inspecting a torch file tells."""

import argparse
import io
import os
import zipfile

import msgspec
import numpy as np
import pytest
import torch

from ckptd.formats import Inspection, inspect, read_tree
from ckptd.formats.common import limits
from ckptd.formats.common.inert import mapping_of
from ckptd.model.run import State
from tests.averaging.saving import TORCH_SAVERS, save_legacy, trained

ONE = torch.ones(2, 2)


@pytest.fixture
def inspected(tmp_path):
    def save_and_inspect(tree, save=torch.save, **options):
        save(tree, tmp_path / "file")
        return inspect(tmp_path / "file", **options)

    return save_and_inspect


def rezip(path, edit):
    with zipfile.ZipFile(path) as archive:
        entries = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    edit(entries)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries.items():
            archive.writestr(f"archive/{name}", data)


@pytest.mark.parametrize("save", TORCH_SAVERS.values(), ids=TORCH_SAVERS)
def test_numbers_histories_and_texts_are_found_in_every_spelling(inspected, save):
    model, optimizer = trained(0)
    tree = {
        "net": model.state_dict(),
        "opt": optimizer.state_dict(),
        "epoch": 3,
        "acc": np.float32(0.5),
        "loss": torch.tensor(0.25, requires_grad=True),
        "ppl": torch.tensor([2.0], dtype=torch.bfloat16),
        "config": {"maxacc": np.array(0.75), "done": True},
        "args": argparse.Namespace(seed=np.int64(42), name="run\udcff"),
        "test_losses": [torch.tensor(1.0), 0.5, np.float64(0.25)],
        "test_cnts": np.array([10, 20]),
        "errors": torch.tensor([3.0, 4.0]),
    }
    found = inspected(tree, save)
    assert (found.state, found.has_weights, found.has_optimizer) == (State.COMPLETE, True, True)
    assert found.weights_bytes == sum(tensor.nbytes for tensor in tree["net"].values())
    assert found.fields == {
        "epoch": 3,
        "acc": 0.5,
        "loss": 0.25,
        "ppl": 2,
        "config/maxacc": 0.75,
        "args/seed": 42,
    }
    assert found.histories == {"test_losses": (1, 0.5, 0.25), "test_cnts": (10, 20), "errors": (3, 4)}
    assert (found.texts, found.keys) == ({"args/name": "run?"}, tuple(tree))
    assert msgspec.json.decode(msgspec.json.encode(found), type=Inspection) == found


def test_a_score_among_the_keys_of_a_bare_state_dict_is_a_field(inspected):
    found = inspected({**trained(0)[0].state_dict(), "val_loss": torch.tensor(0.5), "logit_scale": ONE[0, 0]})
    assert (found.fields, found.keys) == ({"val_loss": 0.5}, ("val_loss",))


def test_a_long_config_does_not_crowd_out_a_score(inspected):
    config = {f"option_{n}": n for n in range(5000)}
    found = inspected(
        {"cfg": config, "model": {"w": ONE}, "extra_state": {"val_loss": 0.5}, "log": [0.0] * 20_000}
    )
    assert found.fields["extra_state/val_loss"] == 0.5
    assert len(found.fields) <= limits.MAX_FIELDS
    assert not found.histories


MODELS = {
    "dotted names": {"encoder.0.weight": ONE, "pos": ONE},
    "one layer": dict(torch.nn.LSTM(2, 2).state_dict()),
    "a state dict with odd names": torch.nn.ParameterDict({"A": ONE}).state_dict(),
    "odd names under model": {"model": {"A": ONE}},
    "odd names beside an optimizer": {"A": ONE, "o": trained(0)[1].state_dict()},
    "a list of parameters": list(torch.nn.Linear(2, 2).parameters()),
    "a whole module": torch.nn.Linear(2, 2),
}
OTHERS = {
    "predictions": {"logits": ONE, "labels": ONE, "weight": ONE},
    "features by file": {"img_001.jpg": ONE},
    "activations by layer": {"layer1.0.conv1": ONE},
    "a graph": {"x": ONE, "edge_weight": ONE},
    "one tensor": ONE,
    "generator state": {"rng_state": torch.get_rng_state(), "epoch": 3},
    "an optimizer": trained(0)[1].state_dict(),
    "an optimizer and scores": {
        "o": trained(0)[1].state_dict(),
        "losses": torch.ones(5),
        "t": torch.ones(()),
    },
}


@pytest.mark.parametrize("name", [*MODELS, *OTHERS])
def test_models_are_told_from_other_tensors(inspected, name):
    found = inspected((MODELS | OTHERS)[name])
    assert (found.state, found.has_tensors, found.has_weights) == (State.COMPLETE, True, name in MODELS)


def test_a_key_claims_weights_with_any_names(inspected):
    tree = {"saved": {"table": {"A": ONE}, "other": torch.ones(9)}}
    assert not inspected(tree).has_weights
    found = inspected(tree, weights_key=["saved/table"])
    assert (found.has_weights, found.weights_bytes) == (True, ONE.nbytes)


@pytest.mark.parametrize("save", [torch.save, save_legacy])
@pytest.mark.thorough
def test_a_file_is_incomplete_at_every_length_but_its_last(tmp_path, save):
    path = tmp_path / "file"
    save({"fc.weight": torch.ones(99), "epoch": 1}, path)
    size = path.stat().st_size
    for length in range(size - 1, 50, -1):
        os.truncate(path, length)
        found = inspect(path)
        assert found.state == State.INCOMPLETE, length
        assert found.has_weights or length < size - 400


@pytest.mark.parametrize(
    "edit",
    [
        lambda entries: entries.pop("data/0"),
        lambda entries: entries.pop("data.pkl"),
        lambda entries: entries.pop("version"),
        lambda entries: entries.update({"data/0": b"1234"}),
    ],
    ids=["no storage", "no pickle", "no version", "a short storage"],
)
def test_a_valid_zip_from_an_interrupted_save_is_incomplete(tmp_path, edit):
    torch.save({"fc.weight": ONE}, tmp_path / "file")
    rezip(tmp_path / "file", edit)
    assert inspect(tmp_path / "file").state == State.INCOMPLETE


def test_a_save_that_really_failed_is_incomplete(tmp_path):
    with pytest.raises(Exception, match=r"pickle|local object"):
        torch.save({"fc.weight": ONE, "hook": lambda: None}, tmp_path / "file")
    assert inspect(tmp_path / "file").state == State.INCOMPLETE


def test_a_flipped_bit_in_the_pickle_is_unreadable(tmp_path):
    buffer = io.BytesIO()
    torch.save({"fc.weight": ONE}, buffer)
    (tmp_path / "file").write_bytes(buffer.getvalue().replace(b"fc.weight", b"fb.weight"))
    found = inspect(tmp_path / "file")
    assert (found.state, "checksum" in found.problem) == (State.UNREADABLE, True)


def nested(depth):
    tree = {"fc.weight": ONE}
    for _ in range(depth):
        tree = [tree]
    return tree


def doubling(make, times):
    value = make(None)
    for _ in range(times):
        value = make(value)
    return value


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        (nested(limits.MAX_DEPTH + 1), "nesting"),
        ({"fc.weight": torch.ones(1).expand(1 << 50)}, "repeat their storage"),
        ([[n] for n in range(2000)], "number of lists"),
        ({"x" * 2000: ONE}, "length of a tensor's name"),
        (doubling(lambda inner: torch.nn.Sequential(inner, inner), 40), "number of values"),
    ],
    ids=["deep", "expanded", "wide", "long name", "modules that double"],
)
def test_structure_past_a_limit_is_refused(inspected, monkeypatch, tree, words):
    monkeypatch.setattr(limits, "MAX_PICKLE_OPCODES", 100_000)
    monkeypatch.setattr(limits, "MAX_CONTAINERS", 1000)
    found = inspected(tree)
    assert (found.state, words in found.problem) == (State.UNREADABLE, True)


def test_lists_that_double_or_hold_themselves_are_walked_once(inspected):
    loop = []
    loop.append(loop)
    assert inspected(
        {"fc.weight": ONE, "a": doubling(lambda inner: [inner, inner], 80), "b": loop}
    ).has_weights


def test_other_things_have_no_format(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("1\n2\n")
    (tmp_path / "directory").mkdir()
    os.mkfifo(tmp_path / "pipe")
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        archive.mkdir("code")
        archive.writestr("code/train.py", "")
    assert [inspect(path) for path in tmp_path.iterdir()] == [None] * 5
    with pytest.raises(FileNotFoundError):
        inspect(tmp_path / "absent")


def test_the_tree_can_be_read_whole(tmp_path):
    torch.save({"reporter": argparse.Namespace(stats={1: {"acc": 0.5}})}, tmp_path / "file")
    assert mapping_of(read_tree(tmp_path / "file")["reporter"]) == {"stats": {1: {"acc": 0.5}}}
