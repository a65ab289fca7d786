import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.mirror.conftest import bucket, minio  # noqa: F401
from tests.support import CKPTD, wait_for

LOOP = (sys.executable, Path(__file__).with_name("loop.py"))


def python(code):
    return sys.executable, "-c", code


def daemons_below(pid):
    found = []
    with suppress(psutil.Error):
        for each in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [each] * ("ckptd.cli.run_daemon" in each.cmdline())
    return found


class Job:
    """`ckptd run` in a session of its own. Its output goes to files, unless `options` say otherwise."""

    def __init__(self, directory, arguments, prefix=(), **options):
        self._files = [Path(tempfile.mkstemp(dir=directory)[1]) for _ in range(2)]
        with self._files[0].open("ab") as output, self._files[1].open("ab") as errors:
            options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": errors} | options
            command = list(map(str, (*prefix, CKPTD, "run", *arguments)))
            self.process = subprocess.Popen(command, start_new_session=True, **options)
        self.pid = self.process.pid

    @property
    def output(self):
        return self._files[0].read_bytes().decode()

    @property
    def errors(self):
        return self._files[1].read_bytes().decode()

    def wait_for(self, condition):
        return wait_for(condition, lambda: f"the job, which said:\n{self.output}{self.errors}")

    def wait_for_output(self, text):
        self.wait_for(lambda: text in self.output)

    def daemon(self, but=None):
        return self.wait_for(lambda: [each for each in daemons_below(self.pid) if each != but])[0]

    def signal_all(self, number):
        for each in (parent := psutil.Process(self.pid), *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                each.send_signal(number)

    def status(self):
        self.wait_for(lambda: self.process.poll() is not None)
        assert "Traceback" not in self.errors, self.errors
        return self.process.returncode


@pytest.fixture
def job(tmp_path_factory):
    jobs = []

    def start(*arguments, **options):
        jobs.append(Job(tmp_path_factory.mktemp("job"), arguments, **options))
        return jobs[-1]

    yield start
    for each in jobs:
        if each.process.poll() is None:
            os.killpg(each.pid, signal.SIGKILL)
            each.process.wait()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "node/run"


@pytest.fixture
def mirror(tmp_path):
    (tmp_path / "mirror").mkdir()
    return tmp_path / "mirror"
