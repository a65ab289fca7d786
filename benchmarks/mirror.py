"""Times uploads and fetches beside rclone, on a MinIO server that it starts on loopback.

python benchmarks/mirror.py [--gigabytes 2] [--files 500] [--repeats 3] [--scratch DIR]

A size or a count of 0 leaves that case out.
It needs `minio` and `rclone` on PATH, and three times the large file's size in the scratch directory.
"""

import argparse
import compileall
import itertools
import json
import os
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.mirror.server import KEY, MISSING, SECRET, Minio, environment, minio_program

CKPTD = [sys.executable, "-m", "ckptd"]
SMALL_BYTES = 100_000
# The mirror alone is timed, without the health check and the averages that rclone does not do either.
CONFIG = '[[watch]]\npath = "run"\nverify = "structure"\naverage = []\nmirror.to = "s3://bench/ckptd"\n'


def write_weights(path, size):
    header = json.dumps(
        {"fc.weight": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}}
    ).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for start in range(0, size, 1 << 24):
            file.write(os.urandom(min(1 << 24, size - start)))


def make_checkpoint(run, size, files):
    checkpoint = run / "checkpoint-1"
    checkpoint.mkdir(parents=True)
    write_weights(checkpoint / "model.safetensors", size)
    for number in range(1, files):
        (checkpoint / f"state_{number}.dat").write_bytes(os.urandom(size))
    for path in (*checkpoint.iterdir(), checkpoint):
        os.utime(path, (time.time() - 60,) * 2)
    os.sync()
    return checkpoint


def sample_memory(pid, ended, samples):
    family = []
    for tick in itertools.count():
        if ended.wait(0.1):
            return
        with suppress(psutil.Error):
            # Finding the children takes a look at every process, which would slow what is timed.
            family = family if tick % 5 else [parent := psutil.Process(pid), *parent.children()]
            samples.append(sum(each.memory_info().rss for each in family))


def measure(commands, env):
    """Seconds, CPU seconds, and the most memory that a command and its children had at once."""
    started, cpu_before, samples = time.perf_counter(), sum(os.times()[2:4]), [0]
    for command in commands:
        process, ended = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL), threading.Event()
        threading.Thread(target=sample_memory, args=(process.pid, ended, samples)).start()
        try:
            if process.wait():
                sys.exit(f"{command} failed")
        finally:
            ended.set()
    return time.perf_counter() - started, sum(os.times()[2:4]) - cpu_before, max(samples)


def one_round(top, checkpoint, env):
    rclone, remote, fetched = ["rclone", "-q", "--config", os.devnull], "minio:bench/rclone", top / "fetched"
    steps = {
        ("upload", "ckptd"): [[*CKPTD, "watch", "-q", "--once", "-c", top / "config.toml"]],
        ("fetch", "ckptd"): [[*CKPTD, "fetch", "-q", "s3://bench/ckptd/run", fetched]],
        ("upload", "rclone"): [[*rclone, "copy", checkpoint, remote]],
        # ckptd syncs what it has fetched.
        ("fetch", "rclone"): [[*rclone, "copy", remote, fetched], ["sync", "-f", fetched]],
    }
    results = {}
    for (action, tool), commands in steps.items():
        if action == "upload":
            subprocess.run([*rclone, "delete", "minio:bench"], env=env, check=True)
        for path in (fetched, *top.glob("*.ckptd"), top / "run/.ckptd"):
            shutil.rmtree(path, ignore_errors=True)
        os.sync()
        results[action, tool] = measure(commands, env)
        if action == "fetch" and len(list(fetched.glob("**/[ms]*.*"))) != len(list(checkpoint.iterdir())):
            sys.exit(f"{tool} did not fetch every file")
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--files", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch")
    options = parser.parse_args()
    if not (minio_program() and shutil.which("rclone")):
        sys.exit(MISSING if not minio_program() else "rclone is not on PATH")
    # As an install does. An editable one may have no bytecode.
    compileall.compile_dir(Path(__file__).parents[1] / "ckptd", quiet=1)
    cases = {
        f"one file of {options.gigabytes:g} GB": (int(options.gigabytes * 1e9) // 4 * 4, 1),
        f"{options.files} files of 100 kB": (SMALL_BYTES, options.files),
    }
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        top, server = Path(scratch), Minio(Path(scratch))
        env = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "RCLONE_"))}
        env |= environment(server.port) | {"HOME": scratch, "XDG_CONFIG_HOME": scratch}
        remote = {
            "TYPE": "s3",
            "PROVIDER": "Minio",
            "ENDPOINT": server.endpoint,
            "ACCESS_KEY_ID": KEY,
            "SECRET_ACCESS_KEY": SECRET,
        }
        env |= {f"RCLONE_CONFIG_MINIO_{name}": value for name, value in remote.items()}
        (top / "config.toml").write_text(CONFIG)
        server.start()
        try:
            server.client.create_bucket(Bucket="bench")
            print("| Checkpoint | | Tool | Seconds | CPU seconds | Peak MB |\n|---|---|---|---|---|---|")
            for case, shape in ((case, shape) for case, shape in cases.items() if all(shape)):
                checkpoint = make_checkpoint(top / "run", *shape)
                rounds = [one_round(top, checkpoint, env) for _ in range(options.repeats)]
                for key in sorted(rounds[0], key=lambda key: key[0] == "fetch"):
                    seconds, cpu, peak = zip(*(each[key] for each in rounds), strict=True)
                    seconds, cpu = statistics.median(seconds), statistics.median(cpu)
                    figures = f"{seconds:.2f} | {cpu:.2f} | {max(peak) / 1e6:.0f}"
                    print(f"| {case} | {' | '.join(key)} | {figures} |", flush=True)
                shutil.rmtree(top / "run")
        finally:
            server.kill()


if __name__ == "__main__":
    main()
