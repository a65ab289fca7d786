import json
import os
import shlex
import shutil
import time
from pathlib import Path

import pytest

import ckptd as api
from tests.support import backdate, beside, ckptd, make_run, once, plan, save, save_directory

LOSSES = [0.9, 0.7, 0.75, 0.4, 0.55, 0.45]


def size_of(top, records=True):
    """Hard links count once. Without `records`, neither does what ckptd notes down."""
    files = (each for each in Path(top).rglob("*") if each.is_file() and not each.is_symlink())
    files = (each for each in files if records or not (".ckptd" in each.parts or each.name == ".gitignore"))
    return sum({each.stat().st_ino: each.stat().st_size for each in files}.values())


def du(*arguments):
    return json.loads(ckptd("du", "--json", *arguments).stdout)


@pytest.fixture
def exp(tmp_path):
    """Old runs with and without scores, links within and between them, a torn save and other files."""
    root = tmp_path / "exp"
    for n in range(3):
        make_run(root / f"scored_{n}", range(1, 7), LOSSES, size=100 * (n + 1))
    make_run(root / "unscored", range(1, 5))
    make_run(root / "scored_0/tuned", range(1, 4))
    for step in (1, 2, 3):
        save_directory(root / "hf", step)
    shutil.copytree(root / "scored_1", root / "linked", copy_function=os.link)
    os.link(root / "scored_2/ckpt_1.pt", root / "scored_2/best.pt")
    os.truncate(root / "scored_0/ckpt_2.pt", 900)
    (root / "scored_0/samples").mkdir()
    (root / "scored_0/samples/a.bin").write_bytes(b"x" * 5000)
    (root / "corpus.tar").write_bytes(b"x" * 2_000_000)
    (root / "elsewhere").symlink_to("scored_1/ckpt_6.pt")
    backdate(root, time.time() - 40 * 86400)
    return root


def test_the_total_is_that_of_all_files_and_nothing_is_written(exp):
    before = {each: each.lstat().st_ctime_ns for each in exp.parent.rglob("*")}
    found = du(exp)
    assert {each: each.lstat().st_ctime_ns for each in exp.parent.rglob("*")} == before
    assert found["total_bytes"] == size_of(exp) == du(exp, exp / "scored_0/samples")["total_bytes"]
    runs = {Path(run["path"]): run["total_bytes"] for run in found["runs"]}
    assert list(runs.values()) == sorted(runs.values(), reverse=True)
    assert runs[exp / "scored_0"] == size_of(exp / "scored_0") - size_of(exp / "scored_0/tuned")
    assert runs[exp / "scored_2"] == size_of(exp / "scored_2")
    assert [each["path"] for each in found["torn"]] == [str(exp / "scored_0/ckpt_2.pt")]
    assert found["large_files"] == [{"path": str(exp / "corpus.tar"), "total_bytes": 2_000_000}]
    assert api.du(exp, max_save=1).total_bytes == found["total_bytes"]


def test_status_plan_and_budgets_count_a_run_as_du_does(tmp_path):
    run = make_run(tmp_path / "exp/a", range(1, 7), LOSSES)
    save(run / "best.pt", 4)
    once(run, "--max-save", 2, "--set", "keep.budget=1GB")
    (found,), status = du(run)["runs"], json.loads(ckptd("status", run, "--json").stdout)
    counts = [each["used_bytes"] for each in (*status["runs"], *status["budgets"], *plan(run))]
    assert counts == [found["total_bytes"]] * 3 == [size_of(run)] * 3
    parts = [found[f"{part}_bytes"] for part in ("weights", "optimizer", "averages", "trash", "other")]
    assert min(parts) > 0 and sum(parts) == size_of(run)


def test_a_stray_model_among_runs_takes_in_no_other_file(tmp_path):
    make_run(tmp_path / "exp/a", [1, 2])
    stray = save(tmp_path / "exp/pretrained.pt", 1)
    (tmp_path / "exp/corpus.tar").write_bytes(b"x" * 100_000)
    found = du("exp")
    assert [run["total_bytes"] for run in found["runs"]] == [size_of("exp/a"), stray.stat().st_size]
    assert found["total_bytes"] == size_of("exp")


def test_the_home_of_a_run_that_is_gone_is_listed(tmp_path):
    run = make_run(tmp_path / "exp/a", [1, 2, 3])
    once(run, "--home", "beside")
    shutil.rmtree(run)
    found = du("exp")
    assert found["homes_without_run"] == [{"path": str(beside(run)), "total_bytes": size_of("exp")}]
    assert found["total_bytes"] == size_of("exp")


@pytest.mark.parametrize("choice", [0, *(pytest.param(each, marks=pytest.mark.slow) for each in (1, 2))])
@pytest.mark.thorough
def test_each_command_that_it_prints_frees_what_it_said_to_the_byte(exp, choice):
    said, shown, before = (
        du("exp")["policies"][choice]["freed_bytes"],
        ckptd("du", "exp").stdout,
        size_of(exp),
    )
    words = [shlex.split(line) for line in shown.splitlines() if line.startswith("  ckptd")][choice]
    done = ckptd(*words[1:], "--yes")
    assert before - size_of(exp, records=False) == said > 0
    assert f"({said:,} bytes)" in done.stdout
    assert len((shown + done.stdout + done.stderr).splitlines()) < 40


@pytest.mark.slow
@pytest.mark.parametrize("columns", [80, 140])
def test_a_run_takes_one_line_of_a_terminal(exp, pane, columns):
    (exp / "scored_2").rename(exp / f"{'very_long_' * 12}name")
    pane.tmux("resize-window", "-x", columns, "-y", 24)
    pane.type("clear; ckptd du exp --max-save 1 --best-by val_loss")
    lines = pane.wait_for("To free").splitlines()
    (line,) = (each for each in lines if "long_name" in each)
    assert "█" in line and "val_loss 0.4" in line and line.endswith("KB")
    assert " with 7 runs" in lines[0]


def test_a_run_with_two_validation_metrics_is_offered_a_policy_that_keeps_its_best(tmp_path):
    run = make_run(tmp_path / "exp/a", range(1, 7))
    rows = (f"{step},{loss},{1 - loss}\n" for step, loss in enumerate([0.1, *LOSSES[1:]], 1))
    (run / "log.csv").write_text("step,val_loss,val_acc\n" + "".join(rows))
    found = du("exp")
    assert (found["runs"][0]["metric"], found["runs"][0]["best_score"]) == ("val_loss", 0.1)
    assert found["policies"][0]["flags"] == ["--max-save", "3", "--best-by", "val_loss"]
    assert "as in --best-by val_loss" in ckptd("plan", "exp", "--best-by", "auto", "--max-save", 1).stdout
