"""The ways of averaging that `averaging.py` compares. Each is timed in a process of its own."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import safetensors.torch
import torch

import ckptd.averaging
from ckptd import formats
from ckptd.formats.files import reserve

BLOCK = 1 << 19


def peak_mb():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def engine(inputs, out, threads=2):
    """What a worker of the daemon calls."""
    ckptd.averaging.average(inputs, out, threads=threads)


def loop(inputs, out, mmap=False):
    """The usual script. It adds in the weights' own type, which is quicker than ckptd's wider sum."""
    total = None
    for path in inputs:
        if path.suffix != ".safetensors":
            weights = torch.load(path, map_location="cpu", mmap=mmap)["model"]
        elif mmap:
            weights = safetensors.torch.load_file(path)
        else:
            weights = safetensors.torch.load(path.read_bytes())
        if total is None:
            total = {name: tensor.clone() for name, tensor in weights.items()}
        else:
            for name, tensor in weights.items():
                total[name] += tensor
        del weights
    for tensor in total.values():
        tensor /= len(inputs)
    if out.suffix == ".safetensors":
        safetensors.torch.save_file(total, out)
    else:
        torch.save({"model": total}, out)


@cache
def ranges_of(path):
    """Where the weights lie. The warm-up finds out, so the floor pays for no parsing."""
    with ExitStack() as stack:
        tensors = formats.open_source(path, (), stack).tensors.values()
        return [(tensor.offset, tensor.nbytes) for tensor in tensors]


def floor(inputs, out, threads=1):
    """Read the weights' bytes into one reused buffer, and write as many as one input has."""

    def share(first):
        buffer = memoryview(bytearray(BLOCK))
        for path in inputs:
            with path.open("rb", buffering=0) as file:
                position = 0
                for index, (offset, size) in enumerate(ranges_of(path)):
                    for done in range(0, size if index % threads == first else 0, BLOCK):
                        block = buffer[: size - done]
                        os.preadv(file.fileno(), [block], offset + done)
                        if path == inputs[-1]:
                            os.pwrite(output.fileno(), block, position + done)
                    position += size

    with out.open("wb") as output, ThreadPoolExecutor(threads) as pool:
        reserve(output.fileno(), sum(size for _, size in ranges_of(inputs[-1])))
        list(pool.map(share, range(threads)))


def mergekit(inputs, out):
    from mergekit.config import MergeConfiguration
    from mergekit.merge import MergeOptions, run_merge

    models = [{"model": str(path), "parameters": {"weight": 1.0}} for path in inputs]
    config = MergeConfiguration.model_validate({"merge_method": "linear", "models": models})
    run_merge(config, str(out), MergeOptions(copy_tokenizer=False, write_model_card=False, quiet=True))


METHODS = {
    "ckptd": engine,
    "ckptd, 1 thread": partial(engine, threads=1),
    "ckptd.average(), with its scan and fsync": ckptd.average,
    "load each": loop,
    "load each, mmap": partial(loop, mmap=True),
    "floor": floor,
    "floor, 2 threads": partial(floor, threads=2),
    "mergekit": mergekit,
}


def measure(method, inputs, out):
    """Seconds on the clock, seconds of processor time, and the process's peak memory so far."""
    wall, processor = time.perf_counter(), time.process_time()
    METHODS[method](inputs, out)
    return time.perf_counter() - wall, time.process_time() - processor, peak_mb()
