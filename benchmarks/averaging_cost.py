"""Counts what ckptd costs a trainer, and prints Markdown tables.

    python benchmarks/averaging_cost.py [daemon] [page-cache] [--repeats N] [--directory DIR]

A trainer's wall time is too noisy to show it, so this counts processor time, bytes and pages. The directory
must be on a disk, since tmpfs cannot leave the page cache.
"""

import ctypes
import json
import mmap
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import averaging_methods as methods
import psutil
from averaging import INPUTS, Data, describe_machine, evict, parse_arguments, warm, write_inputs

import ckptd

POLICY = "keep.max_save = 5\naverage = [{ last = 3 }, { last = 5 }]"
# The daemon is measured once its averages have all their inputs.
FIRST_SAVES = 5
LIBC = ctypes.CDLL(None)


def cached_bytes(directory):
    """How much of the files below a directory is in the page cache."""
    pages = 0
    for path in directory.rglob("*"):
        # A file may be empty, or be renamed meanwhile.
        with (
            suppress(OSError, ValueError),
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped,
        ):
            answer = ctypes.create_string_buffer(-(-len(mapped) // mmap.PAGESIZE))
            address = ctypes.addressof(ctypes.c_char.from_buffer(mapped))
            LIBC.mincore(ctypes.c_void_p(address), ctypes.c_size_t(len(mapped)), answer)
            pages += len(answer) - answer.raw.count(0)
    return pages * mmap.PAGESIZE


def check_each(inputs, out):
    for path in inputs:
        ckptd.averaging.check(path, full=True)


def page_cache(inputs, repeats):
    """When memory is full, each page that a method adds to the cache pushes out one of the trainer's."""
    ways = {"ckptd.average()": ckptd.average, "Full health checks": check_each}
    ways["load each, mmap"] = methods.METHODS["load each, mmap"]
    directory, out = inputs[0].parent, inputs[0].with_stem("average")
    print("\n| Inputs | Method | Most added to the page cache, MB | Left there, MB |\n|---|---|--:|--:|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for state, prepare in (("Cold", evict), ("Warm", warm)):
            for name, way in ways.items():
                peaks, left = [], []
                for _ in range(min(repeats, 2)):
                    prepare(inputs)
                    before, seen = cached_bytes(directory), []
                    running = pool.submit(way, inputs, out)
                    while not running.done():
                        seen.append(cached_bytes(directory))
                        time.sleep(0.02)
                    running.result()
                    left.append(cached_bytes(directory) - before)
                    peaks.append(max(max(seen, default=0) - before, left[-1]))
                    out.unlink(missing_ok=True)
                    Path(f"{out}.json").unlink(missing_ok=True)
                print(f"| {state} | {name} | {max(peaks) / 1e6:,.0f} | {max(left) / 1e6:,.0f} |", flush=True)


def used_by(daemon):
    """Processor seconds, bytes read, and bytes fetched from the disk, by the daemon and its workers."""
    processes = [daemon, *daemon.children(recursive=True)]
    counters = [each.io_counters() for each in processes]
    return (
        sum(sum(each.cpu_times()[:4]) for each in processes),
        sum(each.read_chars for each in counters),
        sum(each.read_bytes for each in counters),
    )


def has_averaged(root, step):
    manifests = [json.loads(path.read_text()) for path in root.rglob("averaged/last*.json")]
    return sum(step in manifest["steps"] for manifest in manifests) == 2


def daemon_cost(inputs, repeats):
    """Saves appear whole, and are in the page cache as a trainer on the same host leaves them."""
    root = inputs[0].parent / "experiments"
    (run := root / "run").mkdir(parents=True)
    config = root.with_name("config.toml")
    config.write_text(f"[[watch]]\npath = {json.dumps(str(root))}\n{POLICY}\n")
    warm(inputs)

    def save(step):
        os.utime(inputs[step], (time.time() - 600 + step,) * 2)
        inputs[step].rename(run / inputs[step].name)

    def wait_for(step):
        while not has_averaged(root, step):
            if daemon.poll() is not None:
                sys.exit("the daemon has ended")
            time.sleep(0.1)

    saved = sum(path.stat().st_size for path in inputs[FIRST_SAVES:])
    for step in range(FIRST_SAVES):
        save(step)
    command = [Path(sys.executable).with_name("ckptd"), "watch", "--config", config]
    with psutil.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as daemon:
        try:
            wait_for(FIRST_SAVES - 1)
            before = used_by(daemon)
            for step in range(FIRST_SAVES, INPUTS):
                save(step)
                wait_for(step)
            seconds, read, fetched = (now - then for now, then in zip(used_by(daemon), before, strict=True))
            memory = sum(each.memory_info().rss for each in (daemon, *daemon.children(recursive=True)))
        finally:
            daemon.terminate()
    print(f"\nThe daemon under `{POLICY.replace(chr(10), ', ')}`, over {INPUTS - FIRST_SAVES} saves:\n")
    print("| Measure | Result |\n|---|--:|")
    print(f"| Processor seconds for each GB saved | {seconds / saved * 1e9:.2f} |")
    print(f"| Bytes read for each byte saved | {read / saved:.2f} |")
    print(f"| Of these, from the disk | {fetched / saved:.2f} |")
    print(f"| Memory of the daemon and its workers, MB | {memory / 1e6:.0f} |")


# The daemon's case comes last, since it moves the inputs.
CASES = {"page-cache": page_cache, "daemon": daemon_cost}


def main():
    options, names = parse_arguments(__doc__, CASES, "4 GB")
    with tempfile.TemporaryDirectory(prefix="ckptd-bench-", dir=options.directory) as temporary:
        root = Path(temporary).resolve()
        inputs, parameters, _ = write_inputs(Data(model="40 M"), root)
        print(describe_machine(root))
        print(f"{INPUTS} torch checkpoints of {parameters / 1e6:.0f} M float32 parameters, with Adam state.")
        for name in names:
            CASES[name](inputs, options.repeats)


if __name__ == "__main__":
    main()
