import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.service.configs import REPOSITORY, watch_table, write_config
from tests.support import ckptd, make_run, steps_in

UNITS = REPOSITORY / "systemd"
KINDS = {
    (): ["ckptd.service"],
    ("--template",): ["ckptd@.service"],
    ("--user",): ["ckptd.service"],
    ("--timer",): ["ckptd-once.service", "ckptd-once.timer"],
    ("--user", "--timer"): ["ckptd-once.service", "ckptd-once.timer"],
}
needs_analyze = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is missing")


def verify(runtime, *files, user=False, **environment):
    command = ["systemd-analyze", *["--user"] * user, "verify", "--recursive-errors=no", *files]
    environment = {**os.environ, "XDG_RUNTIME_DIR": str(runtime), **environment}
    return subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)


def install(tmp_path, *flags, **options):
    config = tmp_path / "config.toml"
    if not config.exists():
        write_config(tmp_path, watch_table())
    return ckptd("service", "install", "-c", config, "--directory", tmp_path / "units", *flags, **options)


@needs_analyze
@pytest.mark.parametrize("unit", sorted(str(each.relative_to(UNITS)) for each in UNITS.rglob("ckptd*")))
def test_each_shipped_unit_verifies(tmp_path, unit):
    done = verify(tmp_path, UNITS / unit, user=unit.startswith("user/"))
    assert done.returncode == 0, done.stderr


@needs_analyze
def test_verify_notices_an_unknown_key(tmp_path):
    (tmp_path / "bad.service").write_text((UNITS / "ckptd.service").read_text().replace("Nice=", "Nicer="))
    assert verify(tmp_path, tmp_path / "bad.service").returncode


@needs_analyze
@pytest.mark.parametrize("unit", ["ckptd.service", "ckptd@.service", "ckptd-once.service"])
def test_system_units_are_rated_3_or_lower(unit):
    command = ["systemd-analyze", "security", "--offline=true", UNITS / unit]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) <= 3.0


@needs_analyze
@pytest.mark.parametrize("flags", KINDS, ids=" ".join)
def test_installed_units_verify_and_are_what_show_prints(tmp_path, flags):
    written = install(tmp_path, *flags).stdout.splitlines()
    files = [tmp_path / "units" / name for name in KINDS[flags]]
    assert written == list(map(str, files))
    shown = ckptd("service", "show", "-c", "config.toml", *flags, cwd=tmp_path).stdout
    assert all(file.read_text() in shown for file in files)
    assert "/usr/bin/env" not in shown
    done = verify(tmp_path, *files, user="--user" in flags)
    assert done.returncode == 0, done.stderr


@needs_analyze
def test_systemd_reads_an_odd_path_as_text(tmp_path):
    home = tmp_path / "a b %h ${HOME} \"é' \\ ;\nUser=x"
    home.mkdir()
    install(home)
    shutil.copy(home / "units/ckptd.service", tmp_path)
    done = verify(tmp_path, tmp_path / "ckptd.service", SYSTEMD_LOG_LEVEL="debug")
    assert done.returncode == 0, done.stderr
    # It prints commands quoted for a shell, and turns $$ into $ only when it runs them.
    read = r"a b %h \$\${HOME} \"é' \\ ;\nUser=x/config.toml"
    assert done.stdout.count(read) == 2, done.stdout


@pytest.mark.slow
def test_the_timers_command_does_a_pass(tmp_path):
    run = make_run(tmp_path / "exp", [1, 2, 3])
    install(tmp_path, "--timer")
    command = re.search(r"^ExecStart=(.*)", (tmp_path / "units/ckptd-once.service").read_text(), re.M)[1]
    assert os.path.samefile(shlex.split(command)[0], sys.executable)
    subprocess.run(shlex.split(command), cwd="/", check=True, capture_output=True)
    assert steps_in(run) == [2, 3]


@pytest.mark.slow
def test_a_reload_stops_at_its_check_if_the_config_is_bad(tmp_path):
    install(tmp_path)
    check, signal = re.findall(r"^ExecReload=(.*)", (tmp_path / "units/ckptd.service").read_text(), re.M)
    assert signal == "kill -HUP $MAINPID"
    (make_run(tmp_path / "exp/alice", [1]) / "ckptd.toml").write_text("keep.max_sav = 1")
    assert subprocess.run(shlex.split(check), capture_output=True).returncode == 0
    write_config(tmp_path, watch_table(max_save=0))
    assert subprocess.run(shlex.split(check), capture_output=True).returncode == 2


def test_a_user_unit_goes_where_systemd_looks(tmp_path):
    (tmp_path / "ckptd").mkdir()
    config = write_config(tmp_path / "ckptd", watch_table())
    done = ckptd("service", "install", "--user", env={**os.environ, "XDG_CONFIG_HOME": str(tmp_path)})
    assert f"watch -c {config}\n" in (tmp_path / "systemd/user/ckptd.service").read_text()
    assert "systemctl --user enable --now ckptd.service" in done.stderr
    assert "enable-linger" in done.stderr


def test_an_edited_unit_is_replaced_only_by_force(tmp_path):
    install(tmp_path, "--timer")
    install(tmp_path, "--timer")
    service, timer = sorted((tmp_path / "units").iterdir())
    service.unlink()
    timer.write_text("mine")
    assert "--force" in install(tmp_path, "--timer", status=2).stderr
    assert (timer.read_text(), service.exists()) == ("mine", False)
    install(tmp_path, "--timer", "--force")
    assert "OnCalendar" in timer.read_text()


def test_install_refuses_a_missing_or_bad_config(tmp_path):
    units = tmp_path / "units"
    missing = ckptd("service", "install", "-c", tmp_path / "none.toml", "--directory", units, status=2)
    assert "does not exist" in missing.stderr
    write_config(tmp_path, watch_table(more="exclud = 'x'"))
    assert "did you mean exclude" in install(tmp_path, status=2).stderr
    assert not units.exists()


def test_install_warns_of_runs_that_the_unit_would_not_act_on(tmp_path):
    write_config(tmp_path, watch_table("/tmp/exp"))
    said = install(tmp_path).stderr
    assert "other_users = true" in said
    assert "cannot see /tmp/exp" in said
    assert "warning" not in install(tmp_path, "--user", "--force").stderr


@pytest.mark.parametrize("other", ["--user", "--timer"])
def test_a_template_is_neither_a_user_unit_nor_a_timer(other):
    assert other in ckptd("service", "show", "--template", other, status=2).stderr
