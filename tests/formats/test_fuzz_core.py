"""Seeded damage to torch and safetensors files. Set CKPTD_FUZZ_ROUNDS for a longer run."""

import argparse
import os
import random
import zipfile
from contextlib import suppress

import msgspec
import numpy as np
import pytest
import torch

from ckptd.averaging import average, check
from ckptd.formats import inspect
from ckptd.model.errors import CkptdError
from ckptd.model.run import State
from tests.averaging.saving import SAVERS

ROUNDS = int(os.environ.get("CKPTD_FUZZ_ROUNDS", "400"))
STRUCTURE = b"()]}NK01tuesabRQ\x81\x85\x86\x88\x89\x8f\x00\x01\x7f\xff"


def sample():
    torch.manual_seed(0)
    module = torch.nn.Linear(2, 2)
    return {
        # Fills the short part of the memo, after which tensors are pickled as in a large file.
        "names": [[] for _ in range(250)],
        "first": torch.ones(1),
        "model": {"a.weight": torch.ones(2, 3).t(), "b": torch.ones(9)[::2], "c": torch.eye(2).to_sparse()},
        "module": module,
        "optimizer": torch.optim.SGD(module.parameters()).state_dict(),
        "args": argparse.Namespace(acc=np.float32(1), losses=[torch.tensor(1.0)], seen={1}),
    }


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, other, length = rng.randrange(len(data)), rng.randrange(len(data)), rng.randint(1, 12)
        match rng.randrange(6):
            case 0:
                data[at] ^= 1 << rng.randrange(8)
            case 1:
                data[at] = rng.choice(STRUCTURE)
            case 2:
                data[at] = rng.randrange(256)
            case 3:
                data[at : at + length] = data[other : other + length]
            case 4:
                data[at : at + 4] = b"\xff" * 4
            case 5:
                del data[at : at + length]
    return bytes(data)


def assert_handled(path):
    """Whatever it holds, the answer is a result or one of ckptd's own errors."""
    found = inspect(path)
    msgspec.json.encode(found)
    assert found is None or "unexpectedly" not in found.problem
    check(path, full=True)
    if found and found.state == State.COMPLETE:
        for contents in ("model", "weights"):
            with suppress(CkptdError):
                average([path, path], path.with_name("out"), contents=contents, threads=1)
                path.with_name("out").unlink()
    return found.state if found else None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.slow
def test_damaged_files(tmp_path, kind):
    path = tmp_path / "file"
    flat = {"a.weight": torch.ones(2, 3), "b": torch.ones(2, dtype=torch.int8)}
    SAVERS[kind](flat if kind == "safetensors" else sample(), path)
    data, rng = path.read_bytes(), random.Random(kind)
    states = set()
    for _ in range(ROUNDS):
        path.write_bytes(mutated(data, rng))
        states.add(assert_handled(path))
    assert states >= {State.COMPLETE, State.UNREADABLE}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.slow
def test_damaged_pickles_with_good_checksums(tmp_path, protocol):
    path = tmp_path / "file"
    torch.save(sample(), path, pickle_protocol=protocol)
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    rng = random.Random(protocol)
    states = set()
    for _ in range(ROUNDS):
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in entries.items():
                archive.writestr(name, mutated(data, rng) if name.endswith(".pkl") else data)
        states.add(assert_handled(path))
    assert states >= {State.COMPLETE, State.UNREADABLE}
