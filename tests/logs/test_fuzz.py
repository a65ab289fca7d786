"""Damaged logs of every format raise nothing, and never give a checkpoint a score that is not a float."""

import io
import json
import random

import numpy
import pytest

from tests.logs.support import Follower, Trial, csv_text, write_events

ROWS = [{"epoch": each, "step": 10 * each, "val_loss": 1 / each} for each in range(1, 6)]
PAIRS = [(row["epoch"], row["val_loss"]) for row in ROWS]
TOKENS = [
    b"\n",
    b",",
    b";",
    b'"',
    b"{",
    b"[" * 3000,
    b"nan",
    b"-",
    b"1e999",
    b"9" * 5000,
    b"\0",
    b"\xff",
    b"0",
]
TOKENS += [b"null", b":", b"1e300", b"epoch", b"(", b"\xc2\xb2", b"\xd9\xa3", b" ", b"[]", b"{}"]


def lines(template):
    return "".join(template.format(*pair) + "\n" for pair in PAIRS).encode()


def npy(array):
    file = io.BytesIO()
    numpy.save(file, array)
    return file.getvalue()


SAMPLES = {
    "log.csv": csv_text(PAIRS).encode(),
    "semicolons.csv": csv_text(PAIRS).replace(",", ";").replace(".", ",").encode(),
    "log.jsonl": "\n".join(map(json.dumps, ROWS)).encode(),
    "log": json.dumps(ROWS, indent=1).encode(),
    "history.json": json.dumps({"val_loss": [value for _, value in PAIRS]}).encode(),
    "trainer_state.json": json.dumps({"log_history": ROWS}, indent=1).encode(),
    "eval_log.txt": lines("model_{}.pt:{}"),
    "val_loss.txt": lines("{1}"),
    "out.log": lines("Iteration: {} val_loss: {} 1.5sec"),
    "train.log": lines("{}epoch results: [train] loss=1, [valid] loss={}"),
    "pattern.log": lines("{} -> {}"),
    "learning_rates": b"{\n" + lines("{}: EpochData(error={{'val_loss': {}}}),") + b"}",
    "val_loss.npy": npy([value for _, value in PAIRS]),
    "val.npy": npy(PAIRS),
    "events.out.tfevents.1": None,
}


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([0, 0, 1, 3, 20, len(data)])
        data[start:end] = rng.choice([*TOKENS, b"", rng.randbytes(2), data[: rng.randrange(60)]])
    return data


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.slow
def test_damage_raises_nothing(tmp_path, name):
    sample = SAMPLES[name] or write_events(tmp_path, [("val_loss", *pair) for pair in PAIRS]).read_bytes()
    sources = [{"file": name, "regex": r"(?P<step>\S+) -> (?P<val_loss>\S+)"}] if "pattern" in name else []
    trial = Trial(tmp_path / "run", metrics=sources)
    trial.save(1, 2, 3, 4, 5)
    (trial.path / name).write_bytes(sample)
    trial.scan()
    assert all(each.metrics for each in trial.found.values())
    rng = random.Random(name)
    for attempt in range(200):
        (trial.path / name).write_bytes(damaged(sample, rng))
        trial.restart(keep_state=attempt % 2)
        trial.scan()
        assert all(type(value) is float for each in trial.found.values() for value in each.metrics.values())


@pytest.mark.parametrize("name", ["log.csv", "log.txt"])
@pytest.mark.parametrize(
    "start", ["", "epoch,loss\n1,0.5\n", "epoch 1 loss ", "1epoch results: [a] ", "{1: EpochData("]
)
@pytest.mark.parametrize("unit", ["1", "a", " ", "a.", "'", "a=", "1,", "["])
@pytest.mark.thorough
def test_a_long_monotonous_line_does_not_hang_a_parser(tmp_path, name, start, unit):
    (tmp_path / name).write_text(start + unit * 100_000 + "!\n")
    values = [value for row in Follower(tmp_path / name).read() for value in row.values.values()]
    assert (0.5 in values) == ("0.5" in start)
