import json
import os
import re
from pathlib import Path

import pytest

from tests.support import ckptd, make_run, once, plan, steps_in

CONFIG = Path("exp/ckptd.toml")


def test_init_writes_a_config_that_check_accepts_and_watch_uses():
    run = make_run("exp/a", range(1, 9), [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8])
    output = ckptd("init", "exp").stdout
    assert "ckpt_{step}.pt, 8 checkpoints" in output
    assert re.search("metrics +val_loss", output)
    assert "Keep the 5 best by val_loss" in ckptd("check", "-c", CONFIG).stdout
    once("-c", CONFIG, "--average", "none")
    assert steps_in(run) == [1, 2, 3, 4, 5, 8]


def test_each_suggestion_works_once_it_is_uncommented():
    os.mkdir("exp")
    CONFIG.write_text(re.sub(r"(?m)^# (?=\w+ = |\[\[)", "", ckptd("init", "exp", "--print").stdout))
    assert "one every 10000 steps" in ckptd("check", CONFIG).stdout


def test_init_overwrites_nothing():
    make_run("exp", [1])
    CONFIG.write_text("# mine")
    assert "overwrites nothing" in ckptd("init", "exp", status=2).stderr
    assert CONFIG.read_text() == "# mine"


def test_init_sets_no_rule_where_runs_share_no_metric():
    make_run("exp/a", [1, 2], [0.1, 0.2])
    (make_run("exp/b", [1, 2]) / "log.csv").write_text("step,eval_bleu\n1,30\n2,20\n")
    assert "commented out" in ckptd("init", "exp").stdout
    assert all(run["policy"].startswith("Remove nothing") for run in plan("-c", CONFIG))


@pytest.mark.thorough
def test_init_hands_no_rule_to_a_running_daemon(watch):
    make_run("exp", [1])
    watch("exp").wait_for_event("run")
    assert "a daemon is watching" in ckptd("init", "exp").stdout
    assert "Remove nothing" in ckptd("check", "exp").stdout


def test_check_names_each_broken_file_below_its_roots():
    for name, text in {"good": "[keep]\nlast = 4", "a/b": "[keep]\nmax_sav = 1", "c": "[keep"}.items():
        os.makedirs(f"exp/{name}")
        Path(f"exp/{name}/ckptd.toml").write_text(text)
    Path("config.toml").write_text('[[watch]]\npath = "exp"')
    done = ckptd("check", "-c", "config.toml", status=2)
    assert "exp/good/ckptd.toml:\n  rule      Keep the 4 newest\n" in done.stdout
    assert "did you mean max_save?" in done.stderr
    assert "exp/c/ckptd.toml is not valid TOML" in done.stderr


@pytest.mark.parametrize("way", [["-c"], []])
def test_a_ckptd_toml_that_is_named_is_held_to_its_own_rules(way):
    os.mkdir("exp")
    CONFIG.write_text('evaluate = ["score", "{checkpoint}"]')
    assert "only be set in the main config" in ckptd("check", *way, CONFIG, status=2).stderr


@pytest.mark.parametrize(("which", "key"), [([], "watch"), (["local"], "keep")])
@pytest.mark.installed
@pytest.mark.thorough
def test_the_schema_describes_the_keys(which, key):
    schema = json.loads(ckptd("check", "--schema", *which).stdout)
    assert key in schema["properties"]
    assert "N best" in schema["$defs"]["Keep"]["properties"]["max_save"]["description"]
