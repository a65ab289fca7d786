"""An average and a health check leave the page cache to the trainer."""

import os

import pytest
import torch

from ckptd.averaging import average, check
from ckptd.system.page_cache import is_cached
from tests.averaging.saving import SAVERS, load, save_all

pytestmark = pytest.mark.slow

MB = 1 << 20
SIZE = 96 * MB


def cached_mb(*paths):
    count = 0
    for path in filter(os.path.exists, paths):
        with path.open("rb") as file:
            places = range(MB // 2, path.stat().st_size, MB)
            count += sum(is_cached(file.fileno(), at, is_owner=True) for at in places)
    return count


def evict(path, start=0):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def inputs(tmp_path):
    trees = [{f"{n}.weight": torch.full((SIZE // 4 // 6,), v) for n in range(6)} for v in (1.0, 3.0)]
    paths = save_all(tmp_path, trees)
    assert cached_mb(*paths) == 2 * SIZE // MB
    for path in paths:
        evict(path)
    if cached_mb(*paths):
        pytest.skip("this file system keeps everything in memory")
    yield paths
    for path in tmp_path.iterdir():
        path.unlink()


def test_cold_inputs_and_an_uncached_output_pass_through_the_cache_a_little_at_a_time(inputs):
    out, seen = inputs[0].with_name("out"), []
    average(inputs, out, threads=1, uncached=True, progress=lambda *_: seen.append(cached_mb(*inputs, out)))
    # What is there by then is on its way to the disk.
    assert len(seen) > 8 and max(seen) <= 40
    assert cached_mb(*inputs, out) == 0
    assert {float(each.mean()) for each in load(out).values()} == {2}


def test_a_health_check_leaves_a_half_cached_file_as_it_was(inputs):
    inputs[0].read_bytes()
    evict(inputs[0], SIZE // 2)
    before = cached_mb(inputs[0])
    assert check(inputs[0], full=True).tensors == 6
    assert before == SIZE // 2 // MB and abs(cached_mb(inputs[0]) - before) <= 4


@pytest.mark.parametrize("is_direct", [True, False], ids=["direct", "no O_DIRECT"])
@pytest.mark.parametrize("name", ["zip", "legacy", "safetensors"])
def test_cold_inputs_give_the_bytes_and_the_health_of_warm_ones(tmp_path, monkeypatch, name, is_direct):
    torch.manual_seed(0)
    sizes = [3_000_001, 7, 5000, 5001, 70_000, *[300] * 50, 1_200_003]
    trees = [{f"{n}.weight": torch.randn(size) for n, size in enumerate(sizes)} for _ in range(3)]
    for tree in trees:
        tree |= {"ids": torch.arange(400_001), "mask": torch.full((300_000,), -torch.inf).bfloat16()}
    paths = save_all(tmp_path, trees, SAVERS[name])
    average(paths, tmp_path / "warm")
    health = check(paths[0], checksums=True)
    if not is_direct:
        # No regular file opens with this flag.
        monkeypatch.setattr(os, "O_DIRECT", os.O_DIRECTORY)
    for path in (paths[0], paths[2]):
        evict(path)
    average(paths, tmp_path / "cold")
    is_same = (tmp_path / "cold").read_bytes() == (tmp_path / "warm").read_bytes()
    assert is_same and check(paths[0], checksums=True) == health
