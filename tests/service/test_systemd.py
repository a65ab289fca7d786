"""The installed units under a real systemd, which is PID 1 of private namespaces and has two users."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.service.configs import LIGHT, watch_table, write_config
from tests.support import beside, make_run, save, steps_in, wait_for, weight_of

pytestmark = pytest.mark.slow

NAMESPACES = ("--pid", "--mount", "--cgroup", "--net", "--uts", "--ipc")
CKPTD = ("/run/ckptd/bin/python", "-m", "ckptd")
# At idle priority a daemon would get no CPU beside the other tests. One test checks the priority itself.
HURRIED = "Nice=0\nCPUSchedulingPolicy=other\nIOSchedulingClass=best-effort\nRestartSec=0\nLimitCORE=0"


class Machine:
    """`tree` is what it sees as /srv."""

    def __init__(self, tree, cgroup):
        self.tree = tree
        script = Path(__file__).with_name("boot_systemd.py")
        unshare = ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
        join = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', cgroup]
        self._process = subprocess.Popen([*join, *unshare, sys.executable, "-P", script, tree])

    def is_up(self):
        assert self._process.poll() is None
        children = psutil.Process(self._process.pid).children()
        self._init = next((each for each in children if each.name() == "systemd"), None)
        return self._init and self.call("systemctl", "is-active", "basic.target", status=None) == "active"

    def stop(self):
        self._process.kill()
        self._process.wait()

    def call(self, *command, status=0, given=None):
        enter = ["nsenter", f"--target={self._init.pid}", *NAMESPACES]
        plain = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        done = subprocess.run([*enter, *command], capture_output=True, text=True, env=plain, input=given)
        assert status in (None, done.returncode), done.stderr + self.log()
        return done.stdout.strip()

    def write(self, path, text):
        self.call(
            "install",
            "-D",
            "-m",
            "755" if text.startswith("#!") else "644",
            "/proc/self/fd/0",
            path,
            given=text,
        )

    def log(self):
        return self.call("journalctl", "--no-pager", "--lines=60", status=None)

    def show(self, unit, name):
        return self.call("systemctl", "show", "--value", f"--property={name}", unit)

    def wait_for(self, condition):
        return wait_for(condition, lambda: f"systemd, whose journal says:\n{self.log()}", timeout=240)

    def install(self, *flags, settings=HURRIED):
        written = self.call(
            *CKPTD, "service", "install", "-c", "/srv/config.toml", "--directory", "/run/units", *flags
        )
        self.write(f"{written.split()[0]}.d/test.conf", f"[Service]\n{settings}\n")
        self.call("systemctl", "daemon-reload")

    def run_of(self, user):
        run = make_run(self.tree / "exp" / user, [1, 2, 3])
        # As on a scratch disk, each user may make entries here, such as a run's home.
        run.parent.chmod(0o1777)
        self.call("chown", "-R", f"{user}:", f"/srv/exp/{user}")
        return run

    def owners(self, user):
        return set(
            self.call("find", f"/srv/exp/{user}", f"/srv/exp/{user}.ckptd", "-printf", r"%u\n").split()
        )


@pytest.fixture
def machine():
    unified = [each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2"]
    if os.geteuid() or not (shutil.which("systemctl") and unified and os.access(unified[0], os.W_OK)):
        pytest.skip("a systemd of our own needs root, the package systemd and a writable cgroup2")
    if subprocess.run(["unshare", *NAMESPACES, "--fork", "true"], capture_output=True).returncode:
        pytest.skip("a systemd of our own needs private namespaces")
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    cgroup = Path(tempfile.mkdtemp(prefix="ckptd-test-", dir=Path(unified[0], own)))
    cgroup.chmod(0o755)
    with tempfile.TemporaryDirectory() as tree:
        os.chmod(tree, 0o755)
        started = Machine(Path(tree), cgroup)
        try:
            wait_for(started.is_up)
            yield started
        finally:
            started.stop()
            wait_for(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
            for directory, _, _ in os.walk(cgroup, topdown=False):
                os.rmdir(directory)


def test_the_service_starts_prunes_and_averages_for_two_users_and_reloads(machine):
    runs = {user: machine.run_of(user) for user in ("alice", "bob")}
    write_config(machine.tree, watch_table(more="other_users = true"))
    machine.install()
    # With Type=notify, this returns once the daemon has said that it is ready.
    machine.call("systemctl", "start", "ckptd")
    machine.wait_for(lambda: machine.show("ckptd", "StatusText") == "Watching 2 runs with 4 checkpoints")
    for user, run in runs.items():
        machine.wait_for((beside(run) / "averaged/last2.pt.json").exists)
        assert (steps_in(run), weight_of(beside(run) / "averaged/last2.pt")) == ([2, 3], 2.5)
        assert machine.owners(user) == {user}

    pid = machine.show("ckptd", "MainPID")
    write_config(machine.tree, watch_table(max_save=0))
    machine.call("systemctl", "reload", "ckptd", status=1)
    write_config(machine.tree, watch_table(max_save=1, more="other_users = true"))
    machine.call("systemctl", "reload", "ckptd")
    machine.wait_for(lambda: steps_in(runs["alice"]) == steps_in(runs["bob"]) == [3])
    assert machine.show("ckptd", "MainPID") == pid
    machine.wait_for(lambda: "about to remove" in machine.call("journalctl", "-t", "ckptd", "-p", "warning"))
    machine.call("systemctl", "stop", "ckptd")
    assert machine.show("ckptd", "Result") == "success"


def test_the_service_comes_back_after_a_kill_and_after_a_hang(machine):
    run = make_run(machine.tree / "exp/run", [1, 2, 3])
    write_config(machine.tree, watch_table())
    machine.install(settings=f"{HURRIED}\nWatchdogSec=20s")
    machine.call("systemctl", "start", "ckptd")
    pings = set()
    machine.wait_for(lambda: pings.add(machine.show("ckptd", "WatchdogTimestampMonotonic")) or len(pings) > 2)
    for step, signal in ((4, "KILL"), (5, "STOP")):
        machine.call("systemctl", "kill", "--kill-who=main", f"--signal={signal}", "ckptd")
        save(run / f"ckpt_{step}.pt", step)
        machine.wait_for(lambda step=step: steps_in(run) == [step - 1, step])
    assert machine.show("ckptd", "NRestarts") == "2"
    assert "Watchdog timeout" in machine.log()


def test_a_bad_config_is_not_restarted(machine):
    write_config(machine.tree, watch_table())
    machine.install()
    write_config(machine.tree, watch_table(max_save=0))
    machine.call("systemctl", "start", "ckptd", status=1)
    assert [machine.show("ckptd", name) for name in ("ActiveState", "ExecMainStatus", "NRestarts")] == [
        "failed",
        "2",
        "0",
    ]


def test_each_instance_of_the_template_acts_on_its_users_runs(machine):
    alice, bob = map(machine.run_of, ("alice", "bob"))
    write_config(machine.tree, watch_table())
    machine.install("--template")
    machine.call("systemctl", "start", "ckptd@alice")
    machine.wait_for(lambda: steps_in(alice) == [2, 3] and "skipped" in machine.log())
    assert steps_in(bob) == [1, 2, 3]
    machine.call("systemctl", "start", "ckptd@bob")
    machine.wait_for(lambda: steps_in(bob) == [2, 3])
    assert [machine.owners(user) for user in ("alice", "bob")] == [{"alice"}, {"bob"}]


def test_the_timer_does_a_pass_each_time(machine):
    run = machine.run_of("alice")
    write_config(machine.tree, watch_table(more=f"other_users = true\n{LIGHT}"))
    machine.install("--timer")
    often = "[Timer]\nOnCalendar=*:*:0/5\nRandomizedDelaySec=0\nAccuracySec=1ms\n"
    machine.write("/run/units/ckptd-once.timer.d/test.conf", often)
    machine.call("systemctl", "start", "ckptd-once.timer")
    machine.wait_for(lambda: steps_in(run) == [2, 3])
    save(run / "ckpt_4.pt", 4)
    machine.wait_for(lambda: steps_in(run) == [3, 4])
    assert machine.show("ckptd-once", "Result") == "success"


def test_a_user_unit_runs_under_the_users_own_manager(machine):
    run = machine.run_of("alice")
    write_config(machine.tree, watch_table("exp/$USER"))
    own = [
        "XDG_RUNTIME_DIR=/run/alice",
        "SYSTEMD_UNIT_PATH=/home/alice/.config/systemd/user:/lib/systemd/user",
    ]
    manager = f"User=alice\nType=notify\nDelegate=yes\nRuntimeDirectory=alice\nEnvironment={' '.join(own)}"
    machine.write(
        "/run/units/manager.service",
        f"[Service]\n{manager}\nNice=0\nExecStart=/lib/systemd/systemd --user --unit=basic.target\n",
    )
    as_alice = ["setpriv", "--reuid=alice", "--regid=alice", "--clear-groups", "--reset-env", "env", *own]
    unit = machine.call(*as_alice, *CKPTD, "service", "install", "--user", "-c", "/srv/config.toml")
    machine.write(f"{unit}.d/test.conf", f"[Service]\n{HURRIED}\n")
    machine.call("systemctl", "start", "manager")
    machine.call(*as_alice, "systemctl", "--user", "start", "ckptd")
    machine.wait_for(lambda: steps_in(run) == [2, 3])


@pytest.mark.parametrize(("flags", "unit"), [((), "ckptd"), (("--template",), "ckptd@alice")])
def test_a_unit_prepares_the_gpu_with_privileges_and_then_runs_idle_beside_the_trainers_slices(
    machine, flags, unit
):
    # Like NVIDIA's program, this needs capabilities that the unit lacks, and makes a device.
    load = "grep -q 'NoNewPrivs:.0' /proc/self/status && mknod -m 666 /dev/nvidia-uvm c 1 5"
    machine.write("/usr/local/sbin/nvidia-modprobe", f"#!/bin/sh\n{load}\n")
    write_config(machine.tree, watch_table())
    evaluate = "head -c1 /dev/nvidia-uvm > /dev/null && ps -o cls= -p $$$$ && grep ^0 /proc/self/cgroup"
    probe = (
        f"Type=oneshot\nRestart=no\nExecStart=\nExecStart=sh -c '{evaluate}'\nStandardOutput=file:/srv/said"
    )
    machine.install(*flags, settings=probe)
    machine.call("systemctl", "start", unit)
    assert (machine.tree / "said").read_text().split() == ["IDL", f"0::/{unit}.service"]
    assert machine.show(unit, "CPUWeight") == "idle"
