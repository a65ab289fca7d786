"""A row scores no checkpoint if it may have measured another model, or the same one at another time."""

import json

import pytest
import torch

from tests.discovery.runs import DAY, age, save, weights, write
from tests.scores.scripts import LOSS, kept, planned, train
from tests.support import ckptd

ALL = list(range(1, 9))
BATCHES = "\n".join(f"Epoch {{n}} iter {each} loss {{t}}{each}" for each in (1, 2, 3, 4))


def kept_under_hints(root, report):
    return [kept(planned(root, "val_loss", *each["flags"])) for each in report["hints"] if each["flags"]]


def test_a_validation_before_the_batches_of_its_epoch_is_not_that_epochs_end(tmp_path):
    train(tmp_path, text=f"Epoch {{n}} val_loss {{v}}\n{BATCHES}")
    report = planned(tmp_path, "val_loss")
    assert kept(report) == ALL
    assert [3, 8] in kept_under_hints(tmp_path, report)


def test_a_validation_after_the_batches_of_its_epoch_is(tmp_path):
    train(tmp_path, text=f"{BATCHES}\nEpoch {{n}} val_loss {{v}}\nEpoch {{n}} train_loss {{t}}")
    assert kept(planned(tmp_path, "val_loss")) == [4, 8]


@pytest.mark.parametrize(
    ("length", "seconds", "expected"), [(234, 200, ALL), (234, 1, [4, 8]), (200, 200, [4, 8])]
)
def test_a_validation_every_so_many_steps_need_not_end_an_epoch(tmp_path, length, seconds, expected):
    train(tmp_path)
    epochs = {step: (step - 1) // length for step in range(100, 8 * length + 1, 100)}
    rows = (
        f"epoch {epoch + 1} step {step} val_loss {LOSS[epoch]:.2f}{step}\n" for step, epoch in epochs.items()
    )
    age(write(tmp_path / "train.log", "".join(rows)), DAY + seconds)
    assert kept(planned(tmp_path, "val_loss")) == expected


@pytest.mark.parametrize(("seconds", "removed"), [(300, 6), (1, 12)])
def test_a_log_scores_a_second_series_only_if_that_was_saved_with_the_first(tmp_path, seconds, removed):
    train(tmp_path, "first_epoch_{n}.pt", "Epoch {n} val_loss {v}")
    for n in ALL:
        save(tmp_path / f"second_epoch_{n}.pt", weights(n), ago=DAY + (8 - n) * 600 - seconds)
    [run] = planned(tmp_path, "val_loss")["runs"]
    assert sum(each["action"] == "remove" for each in run["checkpoints"]) == removed


def hold(root, scores):
    train(root, text="Epoch {n} val_loss {v}")
    for n, score in enumerate(scores, 1):
        save(root / f"epoch_{n}.pt", {"model": weights(n), "val_loss": score}, ago=DAY + (8 - n) * 600)


def test_saves_that_hold_other_scores_than_the_log_keep_the_best_of_both(tmp_path):
    hold(tmp_path, [0.91, 0.82, 0.73, 0.64, 0.58, 0.51, 0.53, 0.57])
    report = planned(tmp_path, "val_loss")
    assert kept(report) == [4, 6, 8]
    assert kept_under_hints(tmp_path, report) == [[6, 8], [4, 8]]


@pytest.mark.parametrize("scores", [[9.0, *LOSS[:-1]], [50 * each for each in LOSS]], ids=["stale", "sums"])
def test_saves_that_hold_the_logs_scores_in_another_way_raise_no_doubt(tmp_path, scores):
    hold(tmp_path, scores)
    assert not planned(tmp_path, "val_loss")["hints"]


@pytest.mark.parametrize(
    ("text", "metric"),
    [
        ("Epoch {n} val top-1: {a} top-5 acc: {t}", "val_acc"),
        ("Epoch {n} Val: total {v} KL loss {t}", "val_loss"),
    ],
)
def test_one_of_several_measures_is_not_the_plain_one(tmp_path, text, metric):
    train(tmp_path, text=text)
    assert kept(planned(tmp_path, metric)) == ALL


@pytest.mark.parametrize(
    "name", ["ckpt_e{}.pt", "net_epochs{}.pt", "net_epoch{}_batch16.pt", "epoch_{}_lr0.1.pt"]
)
@pytest.mark.parametrize("is_one_training", [False, True])
def test_names_that_may_give_a_trainings_length_are_a_series_only_by_their_weights(
    tmp_path, name, is_one_training
):
    torch.manual_seed(0)
    weight = torch.randn(32, 32)
    for n in (3, 5, 10, 20):
        weight = weight + torch.randn(32, 32) / 20 if is_one_training else torch.randn(32, 32)
        save(tmp_path / name.format(n), {"fc.weight": weight}, ago=DAY - 600 * n)
    runs = json.loads(ckptd("plan", tmp_path, "--json", "--keep-last", 1).stdout)["runs"]
    assert (
        sum(each["action"] == "remove" for run in runs for each in run["checkpoints"]) == 3 * is_one_training
    )


@pytest.mark.parametrize("text", ["", "Epoch {n} validation acc {a}"])
def test_a_field_that_holds_the_best_so_far_does_not_make_later_saves_the_best(tmp_path, text):
    train(tmp_path, text=text)
    for n in ALL:
        best = 1.0001 - min(LOSS[: n - bool(text)], default=1)
        save(tmp_path / f"epoch_{n}.pt", {"model": weights(n), "acc": best}, ago=DAY + (8 - n) * 600)
    assert kept(planned(tmp_path, "acc", "--set", "keep.unscored_for=0")) == [4, 8]
