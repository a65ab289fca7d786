"""A hint is flags to add, and each of them works: on the command line, in Python and through `init`."""

import json
import os
import shlex
from pathlib import Path

import pytest
import torch

import ckptd as package
from ckptd.config.policy import Watch
from ckptd.config.setup import Setup, policy_flags
from ckptd.config.validate import key_paths
from tests.discovery import runs
from tests.support import SETTLED, ckptd, make_run, once, plan, save

RULE = ("--max-save", 1)


def unclear_names():
    for step, other in ((1, 70), (2, 20), (3, 20)):
        save(f"exp/it's net_{step}_{other}.pt", step, at=SETTLED + step)


def unrelated_weights():
    torch.manual_seed(0)
    for step in (1, 2, 3):
        runs.save(Path(f"exp/model_{step}.pt"), {"fc.weight": torch.randn(16, 16)}, ago=60 - step)


def odd_tensors():
    for step in (1, 2, 3):
        runs.save(Path(f"exp/model_{step}.pt"), {"theta": {"a": torch.ones(2, 2) * step}}, ago=60 - step)


def unknown_format(form):
    def build():
        for step in (1, 2, 3):
            runs.age(runs.write(Path("exp", form.format(step)), f"a format of its own, {step}"), 60 - step)

    return build


def requeued():
    make_run("exp/version_0/checkpoints", [1, 2])
    save("exp/version_1/checkpoints/ckpt_3.pt", 3)


def kept(*flags):
    return {
        each["step"]: each["action"] == "keep" for run in plan("exp", *flags) for each in run["checkpoints"]
    }


@pytest.mark.parametrize(
    "build",
    [
        unclear_names,
        unrelated_weights,
        odd_tensors,
        requeued,
        *map(unknown_format, ["tree_epoch{}.pkl", "checkpoint_{}.msgpack", "model_{}.pdparams"]),
    ],
)
@pytest.mark.thorough
def test_a_hint_works_as_it_is_printed_and_once_init_has_written_it(build):
    build()
    report = json.loads(ckptd("plan", "exp", "--json", *RULE).stdout)
    (hint,) = report["hints"]
    assert hint in report["runs"][0]["hints"] and hint["why"] in report["runs"][0]["warnings"]
    flags = shlex.join(hint["flags"])
    assert f"  add: {flags}\n" in ckptd("plan", "exp", *RULE).stdout
    assert any(each.get("reason", "").endswith(f"; add {flags}") for each in once("exp", "--dry-run", *RULE))
    assert kept(*RULE, *shlex.split(flags)) == {1: False, 2: False, 3: True}
    ckptd("init", "exp", *RULE, *hint["flags"])
    assert kept("--set", "rotates=false") == {1: False, 2: False, 3: True}
    assert plan("exp")[0]["hints"] == []


@pytest.mark.parametrize("name", ["net.pt", "[a] net.pt"])
def test_the_hint_for_an_overwritten_file_captures_it(name):
    save(f"exp/{name}", 1)
    once("exp", *plan("exp")[0]["hints"][0]["flags"])
    assert len(plan("exp")[0]["checkpoints"]) == 1


def test_data_in_an_unknown_format_gets_no_hint():
    unknown_format("shard_{}.dat")()
    assert plan("exp") == []


def with_an_odd_log():
    make_run("exp/saved", [1, 2, 3])
    runs.write(Path("exp/notes/scores.dat"), "step,val_loss\n1,0.1\n2,0.5\n3,0.4\n")
    return (*RULE, "--best-by", "val_loss")


@pytest.mark.parametrize("log", ["exp/notes/scores.dat", "../notes/scores.dat", "../notes/*.dat"])
def test_a_log_is_named_from_here_or_from_the_run(log):
    rule = with_an_odd_log()
    assert kept(*rule, "--log", log) == {1: True, 2: False, 3: True}
    (run,) = package.plan("exp", max_save=1, best_by="val_loss", log=log, set="metrics.offset=1").runs
    assert [each.metrics.get("val_loss") for each in run.checkpoints] == [None, 0.1, 0.5]


def test_init_names_a_log_so_that_the_project_can_move():
    rule = with_an_odd_log()
    refusal = ckptd("init", "exp/saved", *rule, "--log", "exp/notes/scores.dat", status=2).stderr
    assert refusal.rstrip().endswith(f"on {os.path.realpath('exp')}")
    ckptd("init", "exp", *rule, "--log", "exp/notes/scores.dat")
    os.rename("exp", "moved")
    assert [each["metrics"]["val_loss"] for each in plan("moved")[0]["checkpoints"]] == [0.1, 0.5, 0.4]


def test_init_adds_flags_to_a_file_and_changes_nothing_that_it_holds():
    unclear_names()
    config = runs.write(Path("exp/ckptd.toml"), "[keep]\nmax_save = 1  # mine\n")
    ckptd("init", "exp", *plan("exp")[0]["hints"][0]["flags"], "--set", "keep.last=2")
    assert kept("--set", "rotates=false") == {1: False, 2: True, 3: True}
    text = config.read_text()
    assert "# mine" in text
    for flags, words in (
        (["--max-save", 2], "sets max_save already"),
        (["--mirror", "copies"], "main config"),
        (["--set", "budget=1GB"], "main config"),
    ):
        assert words in ckptd("init", "exp", *flags, status=2).stderr
    assert config.read_text() == text


# A value for each key by its last word, and the settings that some keys need beside them.
VALUES = {
    "3": "max_save last every optimizer_last best max_evaluations stride from_step to_step min_count "
    "per_doubling gamma keep_runs offset scale",
    "1h": "within unscored_for trash_for min_interval idle_for timeout settle_for evaluate_timeout",
    "5GB": "budget bandwidth max_shard_size min_free",
    "true": "hold rotates evict other_users poll merge",
    "2024": "marker file step series name include exclude weights_key join capture output_dir",
    "/elsewhere": "archive_to to evaluate_dir",
    "val_loss": "best_by by",
    "{step}.pt": "pattern",
    r"(?P<loss>\S+)": "regex",
    '["score", "{checkpoint}"]': "evaluate",
}
VALUE_OF = {key: value for value, keys in VALUES.items() for key in keys.split()}
VALUE_OF |= {"running": "mean", "soup": "greedy", "weights": "[1, 2, 3]", "when": "done", "decay": "0.5"}
VALUE_OF |= {
    "contents": "model",
    "format": "safetensors",
    "dtype": "float16",
    "verify": "full",
    "home": "beside",
}
NEEDS = {
    "average": ["keep.best_by=loss", "done.marker=end", 'evaluate=["score", "{checkpoint}"]'],
    "sweep": ["keep.best_by=loss", "sweep.keep_runs=1"],
    "metrics": ["metrics.file=log"],
    "mirror": ["mirror.to=/copies"],
}
PATHS = list(key_paths(Watch))


@pytest.mark.parametrize(
    "key",
    [".".join(path) for path in PATHS if path != ("path",) and not any(each[:-1] == path for each in PATHS)],
)
@pytest.mark.thorough
def test_every_key_of_a_watch_can_be_set(key):
    first, last = key.split(".")[0], key.split(".")[-1]
    needs = NEEDS.get(first, [])
    if last == "gamma":
        needs = [*needs, "average.running=power"]
    elif first == "average" and last not in ("last", "best", "running"):
        needs = [*needs, "average.last=3", *["average.weights=ema"] * (last == "decay")]
    (root,) = Setup(["exp"], flags=policy_flags(settings=[*needs, f"{key}={VALUE_OF[last]}"])).roots()
    table = root.policy if first in type(root.policy).model_fields else root.watch
    for name in key.split("."):
        table = table[0] if isinstance(table, tuple) else table
        assert name in table.model_fields_set
        table = getattr(table, name)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--set", "keep.last"], "write KEY=VALUE"),
        (["--set", "last=3"], "did you mean keep.last?"),
        (["--set", "keep.lsat=3"], "did you mean keep.last?"),
        (["--set", "keep.last=0"], "--set: keep.last: should be greater"),
        (["--set", "mirror=copies"], "--set: mirror"),
        (["--set", "metrics.offset=1"], "--set: metrics.file"),
        (["--set", "budget=much"], "is not a size"),
        (["--set", "exclude=[a, b]"], "a list is written as in TOML"),
        (["--set", "keep.archive_to=exp/old"], "must be outside"),
        (["--pattern", "net.pt"], "--pattern: 'net.pt' must be a name with one {step}"),
    ],
)
@pytest.mark.parametrize("command", [["plan"], ["watch", "--once"], ["init"]])
def test_a_wrong_flag_is_named_with_its_remedy(command, flags, words):
    os.mkdir("exp")
    assert words in ckptd(*command, "exp", *flags, status=2).stderr
