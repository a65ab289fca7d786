"""Against a real one-node cluster: the one at CKPTD_TEST_SLURM_CONF, or else one started for these tests."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

from ckptd.config.daemon import Workers
from ckptd.daemon.queue.executors import slurm
from ckptd.model.jobs import Order, Verify
from tests.service.configs import REPOSITORY, watch_table, write_config
from tests.support import (
    ckptd,
    home_of,
    make_run,
    manifest_of,
    once,
    save,
    steps_in,
    wait_for,
    weight_of,
)

PROGRAMS = ("slurmctld", "slurmd", "munged", "sbatch")
on_cluster = pytest.mark.slow


@contextmanager
def new_cluster():
    if os.geteuid() or not all(
        shutil.which(each, path=f"{os.environ['PATH']}:/usr/sbin") for each in PROGRAMS
    ):
        pytest.skip("a one-node cluster needs root, and slurmctld, slurmd, slurm-client and munge")
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="slurm") as home:
        script = REPOSITORY / ".ci/slurm"
        conf = subprocess.check_output([script, "start", home], text=True).strip()
        try:
            yield conf
        finally:
            subprocess.run([script, "stop", home], check=True)


@pytest.fixture(scope="module")
def slurm_conf():
    given = os.environ.get("CKPTD_TEST_SLURM_CONF")
    with nullcontext(given) if given else new_cluster() as conf:
        yield conf


@pytest.fixture
def cluster(slurm_conf, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm_conf)


def call(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def state_of(ticket):
    return call("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={ticket}")


def config_for(tmp_path, options="", more="", workers=""):
    table = f'[workers]\nexecutor = "slurm"\nthreads = 1\n{workers}\n[workers.slurm]\n{options}'
    return write_config(tmp_path, watch_table(more=more), table)


def tickets(daemon, kind="average"):
    return [each["ticket"] for each in daemon.seen("job started") if each["job"].startswith(kind)]


def ticket(daemon, number, kind="average"):
    daemon.wait_for(lambda: len(tickets(daemon, kind)) >= number)
    return tickets(daemon, kind)[number - 1]


def steps_averaged(run):
    return (manifest_of(home_of(run) / "averaged/last2.pt") or {}).get("steps")


@on_cluster
def test_an_average_is_made_on_the_cluster_whatever_the_runs_name(tmp_path, cluster):
    run = make_run(tmp_path / "exp" / "a %j 'b\" \\ $(touch hacked)\ntouch hacked #", [1, 2, 3])
    config = config_for(tmp_path, 'mem = "1G"\ncomment = "it is $(touch hacked)"\nexclusive = false')
    events = once("-v", "-c", config, cwd=tmp_path)
    assert weight_of(home_of(run) / "averaged/last2.pt") == 2.5
    assert steps_in(run) == [2, 3]
    (job,) = [
        each["ticket"] for each in events if each["event"] == "job started" and "average" in each["job"]
    ]
    wait_for(lambda: state_of(job) == "COMPLETED")
    shown = call("squeue", "--noheader", "--states=all", "--format=%j|%l|%m|%k", f"--jobs={job}")
    assert shown == "ckptd-average|6:00:00|1G|it is $(touch hacked)"
    assert not list(tmp_path.rglob("hacked"))
    assert not list((home_of(run) / ".ckptd/staging").iterdir())


@on_cluster
def test_a_queued_job_protects_its_inputs_across_a_restart(tmp_path, cluster, watch):
    run = make_run(tmp_path / "exp", [1, 2, 3])
    config = config_for(tmp_path, "hold = true")
    first = watch("-c", config)
    job = ticket(first, 1)
    # Health checks are local, so retention goes on while the cluster makes the daemon wait.
    for step in (4, 5, 6):
        save(run / f"ckpt_{step}.pt", step)
    first.wait_for(lambda: steps_in(run) == [2, 3, 5, 6])
    assert "libtorch" not in Path(f"/proc/{first.process.pid}/maps").read_text()
    first.stop(signal.SIGKILL)

    second = watch("-c", config_for(tmp_path))
    save(run / "ckpt_7.pt", 7)
    second.wait_for_event("remove", step=5)
    assert (steps_in(run), state_of(job), tickets(second)) == ([2, 3, 6, 7], "PENDING", [])
    call("scontrol", "release", job)
    second.wait_for_event("average", steps=[2, 3])
    second.wait_for(lambda: steps_in(run) == [6, 7] and steps_averaged(run) == [6, 7])


@on_cluster
def test_a_job_that_ends_while_no_daemon_runs_is_published_by_the_next(tmp_path, cluster, watch):
    run = make_run(tmp_path / "exp", [1, 2])
    config = config_for(tmp_path, "hold = true")
    daemon = watch("-c", config)
    job = ticket(daemon, 1)
    assert daemon.stop() == 0
    call("scontrol", "release", job)
    wait_for(lambda: state_of(job) == "COMPLETED")
    assert steps_averaged(run) is None
    assert "job started" not in [each["event"] for each in once("-v", "-c", config, timeout=120)]
    assert weight_of(home_of(run) / "averaged/last2.pt") == 1.5


@on_cluster
def test_a_cancelled_or_pre_empted_job_is_retried(tmp_path, cluster, watch):
    make_run(tmp_path / "exp", [1, 2], losses=[0.2, 0.1])
    # The evaluation of the average lasts until the gate opens.
    gate = "touch started; until [ -e open ]; do sleep 0.1; done; echo 1"
    more = f'keep.best_by = "val_loss"\nevaluate = ["sh", "-c", "{gate}", "{{checkpoint}}"]'
    daemon = watch("-c", config_for(tmp_path, more=more, workers="evaluate.slurm.hold = true"))
    call("scancel", ticket(daemon, 1, "evaluate"))
    assert "was cancelled" in daemon.wait_for_event("job interrupted")["reason"]

    call("scontrol", "release", ticket(daemon, 2, "evaluate"))
    daemon.wait_for((tmp_path / "started").exists)
    call("sbatch", "--partition=urgent", "--cpus-per-task=4", "--output=/dev/null", "--wrap=true")
    third = ticket(daemon, 3, "evaluate")
    assert "was pre-empted" in daemon.seen("job interrupted")[-1]["reason"]

    (tmp_path / "open").touch()
    call("scontrol", "release", third)
    assert daemon.wait_for_event("average evaluated")["metrics"] == {"val_loss": 1}
    assert weight_of(daemon.wait_for_event("average")["output"]) == 1.5
    assert not daemon.seen("job failed")


@on_cluster
def test_evaluations_alone_can_go_to_the_cluster_with_options_of_their_own(tmp_path, cluster):
    make_run(tmp_path / "exp", [1, 2], losses=[0.2, 0.1])
    more = 'keep.best_by = "val_loss"\nevaluate = ["sh", "-c", "echo $SLURM_JOB_ID", "{checkpoint}"]'
    workers = """
        [workers]
        slurm = { mem = "1G", comment = "shared", hold = true }
        [workers.evaluate]
        executor = "slurm"
        timeout = "2h"
        slurm = { partition = "urgent", mem = "2G", hold = false }
    """
    events = once("-c", write_config(tmp_path, watch_table(more=more), workers))
    [job] = [round(each["metrics"]["val_loss"]) for each in events if each["event"] == "average evaluated"]
    shown = call("squeue", "--noheader", "--states=all", "--format=%j|%P|%l|%m|%k", f"--jobs={job}")
    assert shown == "ckptd-evaluate|urgent|2:00:00|2G|shared"


@on_cluster
def test_once_fails_when_a_job_dies_at_every_retry(tmp_path, cluster):
    make_run(tmp_path / "exp", [1])
    killer = 'evaluate = ["sh", "-c", "kill -KILL $PPID", "{checkpoint}"]'
    events = once("-c", config_for(tmp_path, more=killer), status=1, timeout=300)
    ends = [each for each in events if each["event"].startswith("job ")]
    assert [each["event"] for each in ends] == ["job interrupted"] * 3 + ["job failed"]
    assert all("died" in each["reason"] for each in ends)


@on_cluster
def test_a_job_refuses_an_order_that_was_changed_in_the_run(tmp_path, cluster, watch):
    run = make_run(tmp_path / "exp", [1, 2])
    daemon = watch("-c", config_for(tmp_path, "hold = true"))
    job = ticket(daemon, 1)
    (request,) = home_of(run).glob(".ckptd/staging/*/request.json")
    request.write_text(request.read_text().replace('"threads": 1', '"threads": 2'))
    call("scontrol", "release", job)
    assert "not the one that was submitted" in daemon.wait_for_event("job interrupted")["reason"]
    call("scancel", ticket(daemon, 2))


@on_cluster
@pytest.mark.parametrize(
    ("options", "workers", "reason"),
    [
        ('partition = "none"', "", "invalid partition"),
        ("", 'timeout = "3 days"', "lower timeout in [workers]"),
        ("hold = true", 'queue_timeout = "3s"', "did not start within 3 seconds (JobHeld"),
    ],
)
def test_a_job_that_the_cluster_will_not_run_fails_with_the_reason(
    tmp_path, cluster, options, workers, reason
):
    run = make_run(tmp_path / "exp", [1, 2, 3])
    events = once("-c", config_for(tmp_path, options, workers=workers), status=1, timeout=300)
    assert reason in next(each for each in events if each["event"] == "job failed")["reason"]
    assert steps_in(run) == [2, 3]


@on_cluster
def test_a_job_that_waits_for_one_that_failed_is_given_up(tmp_path, cluster):
    make_run(tmp_path / "exp", [1, 2])
    failing = call("sbatch", "--parsable", "--output=/dev/null", "--wrap=false")
    events = once(
        "-v", "-c", config_for(tmp_path, f'dependency = "afterok:{failing}"'), status=1, timeout=300
    )
    (failure,) = [each["reason"] for each in events if each["event"] == "job failed"]
    assert "can never start (DependencyNeverSatisfied)" in failure
    assert state_of(failure.split()[2]) == "CANCELLED"


@on_cluster
def test_variables_of_sbatch_do_not_override_the_config(tmp_path, cluster):
    make_run(tmp_path / "exp", [1, 2])
    variables = {
        "PARTITION": "urgent",
        "TIMELIMIT": "5",
        "JOB_NAME": "x",
        "MEM_PER_CPU": "1M",
        "ARRAY_INX": "1-3",
    }
    environment = {**os.environ, **{f"SBATCH_{name}": value for name, value in variables.items()}}
    events = once("-v", "-c", config_for(tmp_path, 'partition = "main"\nmem = "1G"'), env=environment)
    (job,) = [each["ticket"] for each in events if "average" in each.get("job", "") and "ticket" in each]
    shown = call("squeue", "--noheader", "--states=all", "--format=%j|%P|%l|%m|%K", f"--jobs={job}")
    assert shown == "ckptd-average|main|6:00:00|1G|N/A"


def order_for(run, job):
    return Order(job=Verify(run=str(run), inputs=()), root=str(run), staging=".ckptd/staging/x", ticket=job)


@on_cluster
def test_a_job_that_ran_out_of_time_or_is_unknown_is_worth_a_retry(tmp_path, cluster, monkeypatch):
    monkeypatch.setattr(slurm, "_RESULT_LAG", 0)
    monkeypatch.setattr(slurm, "_ASK_AT_LEAST_EVERY", 2)
    job = call("sbatch", "--parsable", "--time=5", "--output=/dev/null", "--wrap=sleep 600")
    wait_for(lambda: state_of(job) == "RUNNING")
    call("scontrol", "update", f"JobId={job}", "EndTime=now+2")
    executor = slurm.SlurmExecutor(Workers())
    lost = wait_for(lambda: executor.poll(order_for(tmp_path, "999999")))
    assert lost.transient
    assert "no longer known" in lost.error
    late = wait_for(lambda: executor.poll(order_for(tmp_path, job)))
    assert late.transient
    assert "ran out of time" in late.error


@on_cluster
def test_cancel_ends_the_job(tmp_path, cluster):
    job = call("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true")
    slurm.SlurmExecutor(Workers()).cancel(order_for(tmp_path, job))
    assert state_of(job) == "CANCELLED"


@on_cluster
def test_a_silent_controller_is_asked_rarely_and_ends_no_job_for_a_long_while(tmp_path, cluster, monkeypatch):
    calls = tmp_path / "calls"
    (tmp_path / "squeue").write_text(f"#!/bin/sh\necho >> '{calls}'\nexit 1\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "_RESULT_LAG", 0)
    executor, orders = slurm.SlurmExecutor(Workers()), [order_for(tmp_path, str(job)) for job in range(20)]
    rounds = []

    def asked_twice():
        rounds.append([executor.poll(order) for order in orders])
        return calls.exists() and len(calls.read_text()) >= 2

    wait_for(asked_twice)
    assert not any(map(any, rounds))
    assert len(calls.read_text()) == 2 < len(rounds)
    monkeypatch.setattr(slurm, "LOST_AFTER", 0)
    assert wait_for(lambda: executor.poll(orders[0])).transient


@pytest.mark.thorough
def test_without_sbatch_the_error_names_what_is_missing(tmp_path):
    make_run(tmp_path / "exp", [1, 2])
    done = ckptd("watch", "--once", "-c", config_for(tmp_path), status=2, env={**os.environ, "PATH": ""})
    assert "needs sbatch" in done.stderr


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ('comment = "a\\ntouch x"', "one line"),
        ('"a\\ntouch x" = 1', "not the long name"),
        ('p = "cpu"', "not the long name"),
        ('output = "log"', "leave it out"),
    ],
)
def test_an_option_that_would_break_the_job_is_a_config_error(tmp_path, option, reason):
    assert reason in ckptd("check", "-c", config_for(tmp_path, option), status=2).stderr
