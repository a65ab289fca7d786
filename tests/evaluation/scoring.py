"""An evaluation command for the checkpoints of `tests.support`, and readers of what ckptd writes of it."""

import csv
import json
import subprocess
import sys
from contextlib import contextmanager

from tests.support import home_of

SCRIPT = """
import json, os, struct, sys, time, zipfile
here, (model, target, *name) = os.path.dirname(__file__), sys.argv[1:]
def weight():
    archive = zipfile.ZipFile(model)
    data = archive.read(next(each for each in archive.namelist() if each.endswith("data/0")))
    return struct.unpack_from("f", data)[0]
with open(f"{here}/calls", "a") as calls:
    print(json.dumps([weight(), os.listdir(os.path.dirname(model))]), file=calls)
while os.path.exists(f"{here}/closed"):
    time.sleep(0.02)
assert weight() != 13, "unlucky"
loss = abs(weight() - float(target))
print(json.dumps({name[0]: loss}) if name else loss)
"""

# The module `notf` is how TensorBoard is told to do without TensorFlow, which takes long to load.
BOARD = """
import json, sys, types
sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
running = EventMultiplexer()
for line in sys.stdin:
    board = EventMultiplexer() if "anew" in line else running
    runs = board.AddRunsFromDirectory(sys.argv[1]).Reload().Runs()
    curves = {run: [(each.step, each.value) for each in board.Scalars(run, "val_loss")] for run in runs}
    print(json.dumps(curves), flush=True)
"""


class Script:
    """Its loss is the distance of the weights from a target. It fails for 13, and waits at `closed`."""

    def __init__(self, directory):
        self._file, self._calls, self.closed = (directory / name for name in ("eval.py", "calls", "closed"))
        self._file.write_text(SCRIPT)
        self._calls.touch()

    def command(self, name="val_loss", target=10):
        """With no name, it prints a bare number."""
        return [sys.executable, "-S", str(self._file), "{checkpoint}", str(target), *filter(None, [name])]

    def config(self, **options):
        return f"evaluate = {json.dumps(self.command(**options))}\n"

    def _lines(self):
        return [json.loads(line) for line in self._calls.read_text().splitlines()]

    def calls(self):
        """The weight of each model that it was given."""
        return [weight for weight, _ in self._lines()]

    def neighbours(self):
        """What lay in each model's directory."""
        return [names for _, names in self._lines()]


def table_of(run, directory="averaged"):
    with open(home_of(run) / directory / "scores.ckptd.csv", newline="") as file:
        return list(csv.reader(file))


@contextmanager
def tensorboard_on(run):
    """Gives a function that returns the curves as TensorBoard's reader has them: a running one, or a new."""
    command = [sys.executable, "-c", BOARD, home_of(run) / "averaged/tensorboard"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as board:

        def curves(anew=False):
            print("anew" * anew, file=board.stdin, flush=True)
            return {
                name: list(map(tuple, each)) for name, each in json.loads(board.stdout.readline()).items()
            }

        yield curves
