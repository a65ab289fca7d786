"""Times what `ckptd run` adds before and after its command, on a MinIO server that it starts on loopback.

python benchmarks/run.py [--gigabytes 1] [--repeats 5] [--scratch DIR]

It needs `minio` and `rclone` on PATH, and three times the checkpoint's size in the scratch directory.
"""

import argparse
import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.mirror import CKPTD, make_checkpoint
from tests.mirror.server import KEY, MISSING, SECRET, Minio, environment, minio_program

# It prints the time when it starts and when it ends. Between the two, the daemon starts and the save appears.
COMMAND = (
    'date +%s.%N; [ -z "$1" ] || { sleep 3; mkdir "$2"; cp -al "$1" "$2"; touch "$2"/*/*; }; date +%s.%N'
)


def make_finite(path):
    """Random bytes hold NaN, and ckptd mirrors no checkpoint that has diverged."""
    small = bytes(each & 0xBF for each in range(256))
    with path.open("r+b") as file:
        file.seek(int.from_bytes(file.read(8), "little"), os.SEEK_CUR)
        while chunk := file.read(1 << 24):
            file.seek(-len(chunk), os.SEEK_CUR)
            file.write(chunk.translate(small))


def timed_run(run, env, checkpoint=""):
    """The seconds before the command, and after it."""
    started = time.time()
    arguments = ["run", "-q", run, "--mirror", "s3://bench/ckptd", "--", "sh", "-c", COMMAND, "sh"]
    printed = subprocess.check_output([*CKPTD, *arguments, checkpoint, run], env=env)
    ended, (began, exited) = time.time(), map(float, printed.split())
    return began - started, ended - exited


def one_round(top, checkpoint, server, env):
    rclone, run = ["rclone", "-q", "--config", os.devnull], top / "run"

    def clear():
        subprocess.run([*rclone, "delete", "minio:bench"], env=env, check=True)
        for path in top.glob("run*"):
            shutil.rmtree(path)
        os.sync()

    clear()
    first_start, after = timed_run(run, env, checkpoint)
    server.client.head_object(Bucket="bench", Key="ckptd/run/checkpoint-1/model.safetensors")
    restart, _ = timed_run(run, env)
    clear()
    started = time.time()
    subprocess.run([*rclone, "copy", checkpoint, "minio:bench/rclone"], env=env, check=True)
    return {
        "Before the command, at a first start": first_start,
        "Before the command, with the checkpoint on the disk": restart,
        "From the command's exit to ckptd's": after,
        "`rclone copy` of the checkpoint": time.time() - started,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scratch")
    options = parser.parse_args()
    if not (minio_program() and shutil.which("rclone")):
        sys.exit(MISSING if not minio_program() else "rclone is not on PATH")
    # As an install does. An editable one may have no bytecode.
    compileall.compile_dir(Path(__file__).parents[1] / "ckptd", quiet=1)
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        top, server = Path(scratch), Minio(Path(scratch))
        env = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "RCLONE_"))}
        env |= environment(server.port) | {"HOME": scratch, "XDG_CONFIG_HOME": scratch}
        remote = {"TYPE": "s3", "PROVIDER": "Minio", "ENDPOINT": server.endpoint}
        remote |= {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}
        env |= {f"RCLONE_CONFIG_MINIO_{name}": value for name, value in remote.items()}
        checkpoint = make_checkpoint(top / "saved", int(options.gigabytes * 1e9) // 4 * 4, 1)
        make_finite(checkpoint / "model.safetensors")
        server.start()
        try:
            server.client.create_bucket(Bucket="bench")
            rounds = [one_round(top, checkpoint, server, env) for _ in range(options.repeats)]
        finally:
            server.kill()
    print("| | Median seconds | Range |\n|---|---|---|")
    for name in rounds[0]:
        seconds = [each[name] for each in rounds]
        print(f"| {name} | {statistics.median(seconds):.2f} | {min(seconds):.2f} to {max(seconds):.2f} |")


if __name__ == "__main__":
    main()
