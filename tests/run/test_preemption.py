"""Jobs lose their node twice, and their daemon now and then, and end as an unbroken run does."""

import random
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.run.conftest import LOOP, daemons_below
from tests.service.test_slurm import call, new_cluster, state_of
from tests.support import CKPTD, wait_for

pytestmark = pytest.mark.slow
TRANSFORMERS = (sys.executable, Path(__file__).with_name("transformers_job.py"))


def kill_daemon(pid, chance):
    """At some moment of its start or its work."""
    daemon = wait_for(lambda: daemons_below(pid), "a daemon")[0]
    time.sleep(chance.uniform(0, 1.5))
    with suppress(psutil.NoSuchProcess):
        daemon.kill()


def test_a_transformers_job_that_slurm_preempts_twice(run, mirror, tmp_path, monkeypatch):
    result, log, chance = tmp_path / "loss", tmp_path / "job.log", random.Random(0)
    training = *TRANSFORMERS, run, result, "--wait-at", 5, "--wait-at", 9, "--resume", "{resume}"
    command = CKPTD, "run", run, "--mirror", mirror, "--max-save", 1, "--average", "none", "--", *training
    (tmp_path / "job.sh").write_text(f"#!/bin/sh\nexec {shlex.join(map(str, command))}\n")
    log.touch()

    def until(condition):
        return wait_for(condition, lambda: f"the job, which said:\n{log.read_text()}", timeout=300)

    def first_process():
        found = (
            each for each in psutil.process_iter(["cmdline"]) if str(mirror) in (each.info["cmdline"] or ())
        )
        return min(found, key=psutil.Process.create_time).pid

    with new_cluster() as conf:
        monkeypatch.setenv("SLURM_CONF", conf)
        call("scontrol", "update", "PartitionName=main", "PreemptMode=REQUEUE")
        options = "--parsable", "--requeue", "--open-mode=append", f"--output={log}"
        ticket = call("sbatch", *options, tmp_path / "job.sh")
        call(*TRANSFORMERS, tmp_path / "unbroken", tmp_path / "unbroken-loss")
        for step in (5, 9):
            until(lambda step=step: f"waiting at {step}" in log.read_text())
            kill_daemon(first_process(), chance)
            call("sbatch", "--partition=urgent", "--cpus-per-task=4", "--output=/dev/null", "--wrap=true")
            until(lambda: state_of(ticket) == "PENDING")
            # The home beside the run survives once.
            shutil.rmtree(run if step == 5 else run.parent)
            # Slurm holds a requeued job back for two minutes.
            call("scontrol", "update", f"JobId={ticket}", "StartTime=now")
        until(lambda: state_of(ticket) in ("COMPLETED", "FAILED"))
        assert state_of(ticket) == "COMPLETED", log.read_text()
    for step in (5, 9):
        assert f"resuming from {run}/checkpoint-{step}\n" in log.read_text()
    assert result.read_text() == (tmp_path / "unbroken-loss").read_text()
    assert (mirror / "run/model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()


def test_a_loop_as_process_1_with_its_run_on_a_mount_point(job, run, mirror, tmp_path):
    container = "unshare", "--pid", "--fork", "--kill-child", "--mount", "--mount-proc"
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("a PID namespace needs root")
    run.mkdir(parents=True)
    # The mount, and all that was saved to it, ends with the namespace.
    prefix = *container, "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', run
    # The shell leaves an orphan, which process 1 must reap.
    training = "sh", "-c", '(true &); exec "$@"', "sh", *LOOP, run, 12, "--wait-at", 5, "--wait-at", 9
    chance, printed = random.Random(0), ""
    for is_last in (False, False, True):
        started = job(run, "--mirror", mirror, "--", *training, "--resume", "{resume}", prefix=prefix)
        if not is_last:
            started.wait_for_output("waiting")
            (first,) = psutil.Process(started.pid).children()
            assert f"\t{first.pid}\t1\n" in Path(f"/proc/{first.pid}/status").read_text()
            kill_daemon(first.pid, chance)
            started.wait_for(lambda first=first: not any(map(is_zombie, first.children())))
            first.terminate()
            with suppress(IndexError, psutil.NoSuchProcess):
                daemons_below(first.pid)[0].kill()
        assert started.status() == 0
        assert not list(run.iterdir())
        printed += started.output.replace("waiting\n", "")
    assert printed.strip() == call(*map(str, (*LOOP, tmp_path / "unbroken", 12)))
    last = "step_12.safetensors"
    assert (mirror / "run" / last).read_bytes() == (tmp_path / "unbroken" / last).read_bytes()


def is_zombie(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return False
