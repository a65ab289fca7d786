"""Bad inputs and a full disk, progress, and how much memory and code the engine takes."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ckptd.averaging import average, pieces
from ckptd.model.errors import CkptdError, DamagedError, UnsupportedError
from tests.averaging.saving import SAVERS, flip_a_bit_of, load, save_all, trained

LARGE = pieces.CHUNK * pieces.RUN * 3


def large_inputs(directory, save=torch.save):
    return save_all(directory, [{"fc.weight": torch.full((LARGE,), v)} for v in (1.0, 3.0)], save)


def run_python(code, *args):
    done = subprocess.run([sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_an_input_that_is_cut_short_is_named(tmp_path, save):
    paths = save_all(tmp_path, [{"fc.weight": torch.randn(999)}] * 2, save)
    os.truncate(paths[0], 3000)
    with pytest.raises(CkptdError, match=r"cannot read .*model_0"):
        average(paths, tmp_path / "out")


@pytest.mark.parametrize(
    ("size", "part"),
    [(9, slice(None)), (LARGE, slice(None)), (9, slice(2, 5))],
    ids=["small", "many chunks", "a view"],
)
def test_a_flipped_bit_in_an_input_is_named_and_gives_no_output(tmp_path, size, part):
    weights = [torch.randn(size) for _ in range(3)]
    paths = save_all(tmp_path, [{"fc.weight": weight[part]} for weight in weights])
    flip_a_bit_of(weights[1][-4:], paths[1])
    with pytest.raises(DamagedError, match=r"model_1.*checksum"):
        average(paths, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def is_cached(path, offset):
    with path.open("rb") as file:
        try:
            return bool(os.preadv(file.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT))
        except BlockingIOError:
            return False
        except OSError:
            pytest.skip("this file system does not tell what is cached")


@pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="this Python cannot ask what is cached")
@pytest.mark.disk
def test_the_page_cache_holds_afterwards_the_inputs_that_it_held_before(tmp_path):
    cold, warm = large_inputs(tmp_path)
    with cold.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if is_cached(cold, LARGE * 3):
        pytest.skip("this file system keeps everything in memory")
    average([cold, warm], tmp_path / "out")
    assert (is_cached(cold, LARGE * 2), is_cached(warm, LARGE * 2)) == (False, True)


def test_a_python_that_cannot_ask_what_is_cached_gives_the_same_average(tmp_path, monkeypatch):
    inputs = large_inputs(tmp_path)
    average(inputs, tmp_path / "usual")
    monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    average(inputs, tmp_path / "conda")
    torch.testing.assert_close(torch.load(tmp_path / "conda"), torch.load(tmp_path / "usual"), rtol=0, atol=0)


def test_inputs_that_hold_no_model_are_refused(tmp_path):
    paths = save_all(tmp_path, [trained(0)[1].state_dict()])
    with pytest.raises(UnsupportedError, match="model_0: it holds no model"):
        average(paths, tmp_path / "out")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UnsupportedError, match="pipe: it is not a checkpoint"):
        average([tmp_path / "pipe"], tmp_path / "out")


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(2000)
        file.write(b"1234")
    os.utime(path, (0, 0))


@pytest.mark.parametrize(
    ("change", "words"), [(lambda path: os.truncate(path, 9), "shrank"), (overwrite, "changed")]
)
def test_an_input_that_changes_meanwhile_gives_no_output(tmp_path, change, words):
    paths = large_inputs(tmp_path)
    with pytest.raises(DamagedError, match=f"model_0 {words} while it was read"):
        average(paths, tmp_path / "out", threads=1, progress=lambda *_: change(paths[0]))
    assert not (tmp_path / "out").exists()


def test_an_input_that_is_removed_meanwhile_is_still_read_to_its_end(tmp_path):
    paths = large_inputs(tmp_path)
    average(paths, tmp_path / "out", threads=1, progress=lambda *_: paths[0].unlink(missing_ok=True))
    assert load(tmp_path / "out")["fc.weight"].unique().tolist() == [2]


def test_a_full_disk_is_an_os_error_and_leaves_nothing(tmp_path, monkeypatch):
    paths = large_inputs(tmp_path)
    pwrite = os.pwrite
    with open("/dev/full", "wb") as full, monkeypatch.context() as patch, pytest.raises(OSError) as caught:
        patch.setattr(
            os, "pwrite", lambda fd, data, at: pwrite(full.fileno() if at > LARGE else fd, data, at)
        )
        average(paths, tmp_path / "out")
    assert caught.value.errno == errno.ENOSPC
    assert sorted(tmp_path.iterdir()) == paths


def test_an_existing_output_is_left_alone(tmp_path):
    paths = save_all(tmp_path, [{"w": torch.ones(1)}] * 2)
    with pytest.raises(FileExistsError):
        average(paths, paths[0])
    assert load(paths[0]) == {"w": torch.ones(1)}


def test_progress_rises_to_the_size_of_the_weights_and_the_caller_is_left_as_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seen = []
    before = torch.get_num_threads(), len(os.listdir("/proc/self/fd"))
    with torch.inference_mode():
        average(large_inputs(tmp_path), Path("out"), progress=lambda *counts: seen.append(counts))
    assert seen == sorted(seen)
    assert seen[-1] == (LARGE * 4, LARGE * 4)
    assert (torch.get_num_threads(), len(os.listdir("/proc/self/fd"))) == before


def test_only_arithmetic_imports_torch_and_inspecting_needs_no_numpy(tmp_path):
    model, optimizer = trained(0)
    tree = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "loss": torch.tensor(0.5)}
    code = """
import pathlib, sys
import ckptd.averaging, ckptd.averaging.schemes, ckptd.formats
path = pathlib.Path(sys.argv[1])
print(ckptd.formats.inspect(path).fields, "numpy" in sys.modules)
ckptd.averaging.slim(path, path.with_name("slim"))
print(ckptd.averaging.check(path, full=True).tensors, "torch" in sys.modules)
"""
    assert run_python(code, *save_all(tmp_path, [tree])) == "{'loss': 0.5} False\n8 False\n"


@pytest.mark.slow
def test_memory_is_within_100_mb_of_torch_and_the_same_for_4_inputs_and_40(tmp_path):
    """Each input has 1,000 tensors, one of which is larger than all the memory allowed."""
    tree = {f"{n}.weight": torch.ones(8) for n in range(999)} | {"large.weight": torch.ones(30_000_000)}
    code = """
import pathlib, re, sys, torch
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1000
base = peak()
from ckptd.averaging import average
path = pathlib.Path(sys.argv[1])
for count in (4, 40):
    average([path] * count, path.with_name(f"out{count}"))
    print(peak() - base)
"""
    few, many = map(float, run_python(code, *save_all(tmp_path, [tree])).split())
    assert many < 100
    assert many - few < 25
    for path in tmp_path.iterdir():
        path.unlink()
