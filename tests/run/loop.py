"""A plain training loop that needs no library. It only prints its loss, and saves when it is told to stop.

usage: loop.py DIR LAST_STEP [--wait-at STEP]... [--resume CHECKPOINT]
"""

import argparse
import json
import signal
import struct
from pathlib import Path

STOP = {signal.SIGTERM, signal.SIGUSR1}
SAVE_EVERY = 2


def save(path, weight, values=4):
    tensor = {"dtype": "F32", "shape": [values // 2, 2], "data_offsets": [0, 4 * values]}
    header = json.dumps({"fc.weight": tensor}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + struct.pack("<f", weight) * values)


def main():
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP)
    parser = argparse.ArgumentParser()
    parser.add_argument("directory", type=Path)
    parser.add_argument("last", type=int)
    parser.add_argument("--wait-at", type=int, action="append", default=[])
    parser.add_argument("--resume", type=Path)
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    done, weight = 0, 8.0
    if options.resume:
        done = int(options.resume.stem.removeprefix("step_"))
        (weight,) = struct.unpack("<f", options.resume.read_bytes()[-4:])
    for step in range(done + 1, options.last + 1):
        # Halving is exact, so a resumed loop has the very weights of an unbroken one.
        weight /= 2
        print(f"step {step} val_loss {1 + abs(weight - 0.5):.6f}")
        if is_stopped := step in options.wait_at:
            print("waiting")
            signal.sigwait(STOP)
        if is_stopped or step % SAVE_EVERY == 0:
            save(options.directory / f"step_{step}.safetensors", weight)
        if is_stopped:
            return


if __name__ == "__main__":
    main()
