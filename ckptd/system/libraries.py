"""Loads torch at the moment when a job turns out to need it."""

import importlib
import os
import sys
import threading

_LOCK = threading.Lock()
_thread = threading.local()
# A worker's working directory is its job's staging directory, which goes when a user deletes the run.
_steps_out = False


def step_out_to_load() -> None:
    """For a process that owns its working directory."""
    global _steps_out
    _steps_out = True


def never_step_out() -> None:
    """For a thread that runs beside one which uses relative paths."""
    _thread.stays = True


def load_torch() -> None:
    """torch ends the process if its working directory is deleted while it loads."""
    with _LOCK:
        if "torch" in sys.modules or not _steps_out or hasattr(_thread, "stays"):
            importlib.import_module("torch")
            return
        before = os.open(".", os.O_PATH)
        try:
            os.chdir("/")
            importlib.import_module("torch")
        finally:
            os.fchdir(before)
            os.close(before)
