import json
import os
import signal
import time

import pytest

from ckptd.config.setup import Setup
from ckptd.daemon.monitors import hooks
from ckptd.daemon.supervisor import Supervisor
from tests.service.configs import LIGHT, watch_table, write_config
from tests.support import make_run, once, save, steps_in

RANKED = watch_table(more=f'keep.best_by = "val_loss"\n{LIGHT}')


def hook_table(*names, file="heard", more=""):
    lines = [f"{name} = {json.dumps(['tee', '-a', file])}" for name in names]
    return "\n".join(["[hooks]", *lines, more])


def heard(directory, file="heard"):
    path = directory / file
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path / "exp", [1, 2, 3], losses=[0.5, 0.2, 0.4])


@pytest.mark.slow
def test_each_event_reaches_its_own_hook(tmp_path, run):
    save(run / "ckpt_4.pt", float("nan"))
    every = hook_table("on_average", "on_best", "on_diverged", "on_stalled", "on_error")
    once("-c", write_config(tmp_path, watch_table(more='keep.best_by = "val_loss"'), every))
    events = {each["hook"]: each for each in heard(tmp_path)}
    assert events.keys() == {"on_average", "on_best", "on_diverged"}
    assert {each["run"] for each in events.values()} == {str(run)}
    assert os.path.exists(events["on_average"]["output"])
    assert (events["on_best"]["checkpoint"], events["on_best"]["score"]) == (str(run / "ckpt_2.pt"), 0.2)
    assert (events["on_diverged"]["event"], events["on_diverged"]["step"]) == ("diverged", 4)


@pytest.mark.slow
def test_a_run_that_stops_saving_calls_on_stalled(tmp_path, watch):
    table = hook_table("on_stalled", more='stalled_after = "1h"')
    save(tmp_path / "exp/ckpt_1.pt", 1, at=time.time() - 600)
    once("-c", write_config(tmp_path, watch_table(), table))
    assert heard(tmp_path) == []
    daemon = watch("-c", write_config(tmp_path, watch_table(), table.replace("1h", "5m")))
    (event,) = daemon.wait_for(lambda: heard(tmp_path))
    assert (event["event"], event["step"]) == ("stalled", 1)


@pytest.mark.slow
def test_a_reload_brings_new_hooks_and_a_bad_one_calls_on_error(tmp_path, run, watch):
    daemon = watch("-c", write_config(tmp_path, watch_table()))
    daemon.wait_for_event("run")
    config = write_config(tmp_path, watch_table(), hook_table("on_error"))
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_for_event("reloaded")
    config.write_text("[[watch")
    daemon.process.send_signal(signal.SIGHUP)
    (event,) = daemon.wait_for(lambda: heard(tmp_path))
    assert (event["hook"], event["event"], event["level"]) == ("on_error", "reload failed", "error")


@pytest.mark.parametrize(
    ("command", "reason"),
    [(["false"], "status 1"), (["./missing"], "cannot run"), (["sleep", "600"], "time limit")],
)
def test_a_failing_hook_is_logged_and_calls_no_other(tmp_path, run, command, reason):
    timeout = 0.1 if reason == "time limit" else 60
    table = hook_table("on_error", more=f"on_best = {json.dumps(command)}\ntimeout = {timeout}")
    (failure,) = [each for each in once("-c", write_config(tmp_path, RANKED, table)) if "hook" in each]
    assert (failure["event"], failure["hook"]) == ("hook failed", "on_best")
    assert reason in failure["reason"]
    assert heard(tmp_path) == []


@pytest.mark.slow
def test_once_waits_for_its_hooks_and_uses_no_shell(tmp_path, run):
    slow = ["sh", "-c", 'sleep 1; cat > "$0"', "$HOME; *"]
    once("-c", write_config(tmp_path, RANKED, f"[hooks]\non_best = {json.dumps(slow)}"))
    assert [each["step"] for each in heard(tmp_path, "$HOME; *")] == [2]


@pytest.mark.slow
def test_a_dry_run_calls_no_hook(tmp_path, run, watch):
    config = write_config(tmp_path, RANKED, hook_table("on_best", "on_error"))
    daemon = watch("--dry-run", "-c", config)
    daemon.wait_for_event("would remove")
    config.write_text("[[watch")
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_for_event("reload failed")
    assert daemon.stop() == 0
    assert heard(tmp_path) == []


@pytest.mark.slow
def test_a_hook_that_hangs_holds_up_no_removal(tmp_path, run, watch):
    stuck = json.dumps(["sh", "-c", "touch started; exec sleep 600"])
    daemon = watch("-c", write_config(tmp_path, RANKED, f'[hooks]\non_best = {stuck}\ntimeout = "10m"'))
    daemon.wait_for((tmp_path / "started").exists)
    save(run / "ckpt_4.pt", 4)
    (run / "log.csv").write_text((run / "log.csv").read_text() + "4,0.1\n")
    daemon.wait_for(lambda: steps_in(run) == [2, 4])


def test_a_runs_own_config_can_name_no_hook(tmp_path, run):
    (run / "ckptd.toml").write_text(hook_table("on_best", file=str(tmp_path / "heard")))
    events = once("-c", write_config(tmp_path, RANKED), status=None)
    assert any("hooks" in each.get("reason", "") for each in events)
    assert heard(tmp_path) == []


def test_a_flood_of_events_is_cut_off_with_one_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(hooks, "MAX_WAITING", 3)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    gated = ["sh", "-c", "until [ -e open ]; do sleep 0.05; done; cat >> heard"]
    config = write_config(tmp_path, watch_table(), f"[hooks]\non_best = {json.dumps(gated)}")
    supervisor = Supervisor(Setup(file=config), once=True)
    warnings = []
    monkeypatch.setattr(supervisor.events, "emit", lambda _, name, **__: warnings.append(name))
    runner = hooks.HookRunner(supervisor)
    for step in range(50):
        runner.event("info", "best", {"step": step, "score": float("nan"), "run": "bad \udcff\n"})
    (tmp_path / "open").touch()
    runner.close()
    assert warnings == ["hooks dropped"]
    events = heard(tmp_path)
    assert len(events) in (3, 4)
    assert [(each["step"], each["score"]) for each in events[:3]] == [(0, None), (1, None), (2, None)]
