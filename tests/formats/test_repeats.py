"""A pickle that is like the last one but for some numbers gives the same tree as unpickling it does."""

import pickle
import random
from collections import OrderedDict

import pytest
import torch

import ckptd
from ckptd import formats
from ckptd.formats import pytorch
from ckptd.formats.common.files import InputFile
from ckptd.formats.common.recent import recent
from ckptd.formats.pytorch import containers, repeats
from tests.support import save


@pytest.fixture
def unpicklings(monkeypatch):
    calls = []
    recent.keep([])
    monkeypatch.setattr(repeats, "unpickle", lambda data: calls.append(data) or containers.unpickle(data))
    return calls


@pytest.mark.parametrize("score_type", [float, torch.Tensor.clone])
def test_the_saves_of_a_training_are_unpickled_only_until_their_numbers_are_known(
    tmp_path, unpicklings, score_type
):
    for step in range(1, 100_000, 5000):
        loss = torch.tensor(1 / step)
        optimizer = {
            "state": {0: {"step": step, "exp_avg": torch.ones(4)}},
            "param_groups": [{"lr": 0.1 / step}],
        }
        state = {"model": {"fc.weight": torch.full((4, 4), 1 / step)}, "optimizer": optimizer, "step": step}
        torch.save(
            state | {"loss": loss.item(), "val_loss": score_type(loss), "recent": [step, 0.5]},
            path := tmp_path / f"{step}.pt",
        )
        found = formats.inspect(path)
        with InputFile(path) as file:
            assert found == pytorch.inspect_container(pytorch.open_container(file), ())
        assert found.fields == {"step": step, "loss": loss.item(), "val_loss": loss.item()}
        assert found.histories == {"recent": (step, 0.5)}
    assert len(unpicklings) == 2


def test_a_large_pickle_is_remembered_only_during_a_scan(tmp_path, unpicklings):
    for step in range(1, 7):
        save(tmp_path / f"ckpt_{step}.pt", step, step=step, notes="x" * 2**20)
    assert [each.step for each in ckptd.plan(tmp_path).runs[0].checkpoints] == [1, 2, 3, 4, 5, 6]
    assert (len(unpicklings), recent.patterns) == (2, [])


def test_another_shape_is_not_taken_for_another_number(tmp_path, unpicklings):
    for rows in (3, 4, 5):
        torch.save({"model": {"fc.weight": torch.zeros(rows, 2)}, "step": rows}, tmp_path / "save.pt")
        assert formats.inspect(tmp_path / "save.pt").weights_bytes == rows * 8


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("seed", range(20))
def test_any_sequence_of_pickles_gives_each_its_own_values(seed, protocol, unpicklings):
    rng = random.Random(seed)
    choices = [0, 71, 75, 113, 300, -5, 70_000, 1 << 40, 0.5, rng.random(), "K1", "K2", "GKKKKKKKK", None]
    cells = [rng.choice(choices) for _ in range(7)]
    for _ in range(40):
        cells[rng.randrange(7)] = rng.choice(choices[: rng.choice([7, 10, None])])
        shared = [cells[0], cells[1]]
        value = {"a": shared, "b": shared, "c": (cells[2],), cells[3]: cells[4], "d": OrderedDict(e=cells[5])}
        tree = repeats.load(pickle.dumps(value | {"f": cells[6]}, protocol)).tree
        assert tree == value | {"f": cells[6]}
