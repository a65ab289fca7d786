import os
import re
from pathlib import Path

import pytest

from ckptd.model.text import size_text
from tests.support import ckptd, make_run, once


def rows(output):
    return [re.split(" {2,}", line.strip()) for line in output.splitlines() if re.match(r" *\d+  ", line)]


def test_the_table_gives_each_checkpoint_its_score_action_and_reason():
    run = make_run("run", [1, 2, 3, 4], [0.9, 0.2, 0.3, 0.6])
    sizes = [path.stat().st_size for path in sorted(run.glob("*.pt"))]
    output = ckptd("plan", "run", "--max-save", 2, "--best-by", "val_loss").stdout
    assert output.startswith("Policy: Keep the 2 best by val_loss (lowest) and the newest;")
    assert [(step, score, action, why) for step, score, _, action, why in rows(output)] == [
        ("1", "0.9", "remove, once verified", "val_loss ranks #4, outside the best 2"),
        ("2", "0.2", "keep", "best val_loss #1"),
        ("3", "0.3", "keep", "best val_loss #2"),
        ("4", "0.6", "keep", "newest"),
    ]
    assert re.search(r"averaged/best2\.val_loss\.pt +due.* steps 2, 3", output)
    freed, used = size_text(sizes[0]), size_text(sum(sizes) + Path("run/log.csv").stat().st_size)
    assert f"remove 1, which frees {freed} of {used}. The policy needs at most" in output


def test_a_long_history_folds_but_hides_nothing_that_a_rank_keeps():
    make_run("run", range(1, 41), [abs(step - 20) for step in range(1, 41)])
    policy = "run", "--max-save", 1, "--best-by", "val_loss"
    folded = ckptd("plan", *policy).stdout
    assert [int(each[0]) for each in rows(folded)] == [1, 2, 18, 19, 20, 21, 22, 38, 39, 40]
    assert folded.count("15 more like these") == 2
    assert len(rows(ckptd("plan", "--all", *policy).stdout)) == 40


def test_milestones_between_removals_fold_too():
    make_run("run", range(1, 61))
    output = ckptd("plan", "run", "--keep-every", 3).stdout
    assert [int(each[0]) for each in rows(output)] == [1, 2, 58, 59, 60]
    assert re.search("keep 19, remove 36 +55 more", output)


@pytest.mark.thorough
def test_long_metric_names_leave_room_for_the_reasons(pane):
    names = "validation/main/loss", "validation/main/accuracy"
    (make_run("run", [1, 2]) / "log.csv").write_text(f"step,{','.join(names)}\n1,0.9,0.1\n2,0.5,0.2\n")
    pane.tmux("resize-window", "-x", 80, "-y", 50)
    pane.type(f"ckptd plan run --set rotates=false --max-save 1 --best-by {names[0]} --best-by {names[1]}")
    pane.wait_for("Would keep 1", " why", "verified", "ranks")


def test_slimming_and_the_eviction_order_are_shown():
    make_run("run", [1, 2, 3])
    Path("run/ckptd.toml").write_text(
        'evict = true\naverage = []\nverify = "structure"\n'
        '[keep]\nlast = 3\noptimizer_last = 1\nbudget = "1GB"'
    )
    assert rows(ckptd("plan", "run").stdout)[0][-2:] == [
        "keep, slim",
        "last #3; its optimizer state goes; #1 to be evicted",
    ]


def test_a_recorded_policy_is_called_that():
    once(make_run("run", [1]), "--max-save", 7)
    assert "as ckptd watch recorded it: Keep the 7 newest" in ckptd("plan", "run").stdout


def test_an_empty_directory_gets_advice():
    os.mkdir("exp")
    output = ckptd("plan", "exp").stdout
    assert "No checkpoints were found in exp" in output
    assert "--pattern" in output


@pytest.mark.thorough
def test_names_stay_text_in_the_table_and_the_plot(odd_name):
    run = make_run(odd_name, [1, 2, 3])
    metric = r"[red]$\nope$_loss"
    (run / "log.csv").write_text(f"step,{metric}\n1,0.5\n2,nan\n3,0.4\n")
    output = ckptd("plan", ".", "--best-by", metric, "--max-save", 1, "--plot", "plot.svg").stdout
    assert r"[bold]$\x$\x1b[31m\n'\udcff  3 checkpoints" in output
    assert f"step  {metric}" in output
    drawn = Path("plot.svg").read_text()
    assert all(f"<!-- {label}" in drawn for label in (metric, "keep", "remove"))


@pytest.mark.parametrize(
    ("file", "status", "words"),
    [
        ("plot.txt", 2, "such as .png"),
        ("no/plot.png", 2, "directory that exists"),
        ("a.png", 1, "has a score"),
    ],
)
def test_a_plot_that_cannot_be_drawn_says_why(file, status, words):
    assert words in ckptd("plan", make_run("run", [1, 2]), "--plot", file, status=status).stderr
    assert not os.path.exists(file)


@pytest.mark.parametrize("spelling", ["({})", "{}-"])
def test_a_spreadsheets_negative_number_is_named_and_never_read_as_positive(spelling):
    run = make_run("run", [1, 2, 3])
    (run / "log.csv").write_text(
        "step,reward\n" + "".join(f"{n},{spelling.format(n / 4)}\n" for n in (1, 2, 3))
    )
    output = ckptd("plan", "run", "--max-save", 1, "--best-by", "reward").stdout
    assert "Would remove nothing" in output
    assert f"'{spelling.format(0.25)}' may hold" in output
