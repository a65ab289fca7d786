import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from ckptd.cli.commands.compat import compat
from ckptd.model.errors import CkptdError, UsageError

# Each epoch's weight is a power of two, so a mean tells which epochs went into it.
SCORES = {
    "validation/main/acc": [0.1, 0.9, 0.8, 0.2],
    "validation/main/loss": [1.0, 5.0, 2.0, 6.0],
    "validation/main/bleu": [30, 10, 10, 20],
    "validation/main/cer": [0.5, 0.1, 0.4, 0.2],
    "validation/main/cer_ctc": [0.5, 0.4, 0.1, 0.2],
    "val_perplexity": [10, 20, 30, 40],
}


def mean_of(*epochs):
    return sum(2**epoch for epoch in epochs) / len(epochs)


def write_log(scores):
    rows = [{"epoch": 0, "iteration": 50, "main/loss": 9.0}]
    rows += [{"epoch": n + 1} | {key: values[n] for key, values in scores.items()} for n in range(4)]
    with open("log", "w") as file:
        json.dump(rows, file, indent=4)


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for epoch in range(1, 5):
        weight = torch.full((2,), 2.0**epoch)
        model = {
            "dec.embed.weight": weight,
            "dec.out.weight": weight,
            "bn.num_batches_tracked": torch.tensor(epoch),
        }
        optimizer = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"params": [0]}]}
        torch.save(
            {"trainer": {"n": np.array(epoch)}, "model": model, "optimizer": optimizer},
            f"snapshot.ep.{epoch}",
        )
        os.utime(f"snapshot.ep.{epoch}", (epoch, epoch))
    write_log(SCORES)


def run(flags):
    snapshots = [f"snapshot.ep.{epoch}" for epoch in (4, 1, 3, 2)]
    words = ["espnet", "--snapshots", *snapshots, "--out", "model.avg.best", *flags.split()]
    return CliRunner().invoke(compat, words, catch_exceptions=False)


def averaged(flags):
    assert run(f"--backend pytorch {flags}").exit_code == 0
    return torch.load("model.avg.best")["dec.out.weight"][0].item()


def test_it_writes_a_bare_state_dict_of_as_many_snapshots_as_there_are():
    assert averaged("") == mean_of(1, 2, 3, 4)
    out = torch.load("model.avg.best")
    assert out.keys() == {"dec.embed.weight", "dec.out.weight", "bn.num_batches_tracked"}
    assert out["bn.num_batches_tracked"] == 4
    assert out["dec.embed.weight"].data_ptr() == out["dec.out.weight"].data_ptr()
    assert len(os.listdir()) == 6


def test_without_a_log_it_takes_the_last_by_modification_time():
    os.utime("snapshot.ep.1", (9, 9))
    assert averaged("--num 2") == mean_of(4, 1)


@pytest.mark.parametrize(
    ("flags", "epochs"),
    [
        ("--log log", (2, 3)),
        ("--log=log --metric", (2, 3)),
        ("--log", (3, 4)),
        ("--log log --metric loss", (1, 3)),
        ("--log log --metric bleu", (1, 4)),
        ("--log log --metric cer", (2, 4)),
        ("--log log --metric cer_ctc", (3, 4)),
        ("--lo log --met perplexity", (1, 2)),
        ("--log log --max-epoch 2", (1, 2)),
    ],
)
def test_selection(flags, epochs):
    assert averaged(f"{flags} --num 2") == mean_of(*epochs)


@pytest.mark.parametrize(
    ("scores", "best"),
    [
        ({"val_perplexity": [9, 8, 2, 7], "validation/main/loss": [1, 2, 3, 4]}, 3),
        ({"validation/main/loss": [2, 1, 3, 4]}, 2),
        ({"validation/main/acc": [0.5, 0.9, 0.9, 0.1]}, 3),
        ({"validation/main/acc": [0.5, 0.9, float("nan"), None]}, 2),
    ],
)
def test_the_fallback_metrics_ties_and_missing_scores(scores, best):
    write_log(scores)
    assert averaged("--log log --num 1") == mean_of(best)


def test_it_prints_what_it_selected():
    assert run("--backend pytorch --log log --num 2").stdout.splitlines() == [
        "metric: acc",
        "best val scores = [0.9 0.8]",
        "selected epochs = [2 3]",
        "average over ['snapshot.ep.2', 'snapshot.ep.3']",
    ]


def test_chainer_is_the_default_backend():
    for epoch in range(1, 5):
        arrays = {"l1/W": np.full(2, 2.0**epoch, "float32"), "bn/N": np.int64(epoch)}
        with open(f"snapshot.ep.{epoch}", "wb") as file:
            named = {f"updater/model:main/{name}": array for name, array in arrays.items()}
            np.savez_compressed(file, **named, **{"updater/iteration": epoch})
    assert run("--log log --num 2").exit_code == 0
    out = np.load("model.avg.best")
    assert {name: out[name].tolist() for name in out} == {"l1/W": [mean_of(2, 3)] * 2, "bn/N": 3}
    assert all(member.compress_type for member in out.zip.infolist())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num 0", "at least 1"),
        ("--log nowhere", "is not a file"),
        ("--log snapshot.ep.1", "is not JSON"),
        ("--log log --max-epoch 0", "no score for validation/main/acc.*main/loss"),
        ("--snapshots snapshot.ep.9", "no such snapshot: snapshot.ep.9"),
        ("--out .", "is a directory"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(UsageError, match=message):
        run(flags)


def test_an_unknown_backend_is_a_wrong_call():
    result = run("--backend jax")
    assert result.exit_code == 2 and "pytorch" in result.stderr


def test_a_failure_leaves_the_previous_average_and_nothing_else():
    before = averaged("--num 2")
    os.truncate("snapshot.ep.1", 100)
    with pytest.raises(CkptdError, match=r"snapshot\.ep\.1"):
        averaged("")
    assert torch.load("model.avg.best")["dec.out.weight"][0] == before
    assert len(os.listdir()) == 6


@pytest.mark.parametrize("name", ["snapshot.ep.1", "snapshot.ep.4", "model.acc.best", "link", "log"])
def test_it_never_replaces_what_the_trainer_wrote(name):
    torch.save(torch.load("snapshot.ep.2", weights_only=False)["model"], "model.acc.best")
    os.symlink("snapshot.ep.2", "link")
    before = Path(name).read_bytes()
    with pytest.raises(UsageError, match="is never replaced"):
        run(f"--backend pytorch --num 2 --out {name}")
    assert Path(name).read_bytes() == before


@pytest.mark.parametrize("name", ["model.avg.best", "model.val5.best", "model.pt"])
def test_it_replaces_an_earlier_average(name):
    for count in (1, 2):
        run(f"--backend pytorch --num {count} --out {name}")
    assert torch.load(name)["dec.out.weight"][0] == mean_of(3, 4)
