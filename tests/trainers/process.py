"""A training script in a process of its own, which serves many tests so as to import its trainer once."""

import importlib
import multiprocessing
import os
import sys
import traceback

_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "KERAS_BACKEND": "tensorflow"}


def _serve(script, hidden, pipe):
    os.environ.update(_ENVIRONMENT)
    sys.modules.update(dict.fromkeys(hidden))
    module = importlib.import_module(f"tests.trainers.scripts.{script}")

    def saved(step, weights):
        pipe.send(("saved", (step, weights)))
        pipe.recv()

    while True:
        function, arguments, options = pipe.recv()
        if function != "load":
            options["saved"] = saved
        try:
            pipe.send(("returned", getattr(module, function)(*arguments, **options)))
        except Exception:
            pipe.send(("raised", traceback.format_exc()))


class Script:
    """Calls the functions of a module in `scripts/`. All but `load` get `saved`, to call after each save."""

    def __init__(self, name, hidden=()):
        """`hidden` names packages that the trainer does not need, but takes seconds to import if it can."""
        self._name, self._hidden = name, hidden
        self._process = None

    def call(self, function, *arguments, on_save=None, **options):
        """The script stands still while `on_save(step, weights)` runs."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(self._name, self._hidden, theirs))
            self._process.start()
            theirs.close()
        try:
            self._pipe.send((function, arguments, options))
            while (message := self._pipe.recv())[0] == "saved":
                on_save(*message[1])
                self._pipe.send(None)
        except BaseException:
            # It is in the middle of a call, and of no use to the next test.
            self.close()
            raise
        kind, result = message
        assert kind == "returned", result
        return result

    def close(self):
        if self._process:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None
