"""Where the scores go: TensorBoard, the CSV, the plan, its plot, the live view, and a search's table."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

import ckptd
from ckptd.api.evaluate.all_runs import evaluate
from ckptd.api.runs import one_run
from ckptd.cli.live.past import Past
from ckptd.cli.live.rows import Row, run_lines
from ckptd.cli.views import plot
from tests.evaluation.scoring import table_of, tensorboard_on
from tests.inprocess import reconcile
from tests.support import SETTLED, home_of, make_run, manifest_of, save
from tests.support import ckptd as command


@pytest.mark.slow
def test_a_running_tensorboard_follows_new_points_and_corrected_ones(run, script):
    evaluate([make_run(run, [4, 8])], script.command(), average=["last:2"])
    with tensorboard_on(run) as curves:
        assert curves() == {"checkpoint": [(4, 6), (8, 2)], "last2": [(8, 4)]}
        save(run / "ckpt_12.pt", 12)
        evaluate([run], script.command(), average=["last:2"])
        assert curves() == {"checkpoint": [(4, 6), (8, 2), (12, 2)], "last2": [(8, 4), (12, 0)]}
        evaluate([run], script.command(target=0), average=["last:2"])
        corrected = {"checkpoint": [(4, 4), (8, 8), (12, 12)], "last2": [(8, 6), (12, 10)]}
        assert curves() == curves(anew=True) == corrected
    assert sum(each.stat().st_size > 0 for each in home_of(run).rglob("*tfevents*")) == 2


def test_a_rewind_takes_what_it_left_behind_off_the_curves(run, script):
    for step in (70, 80, 90):
        save(run / f"ckpt_{step}.pt", step, at=SETTLED - 86400 + step)
    evaluate([run], script.command(), average=["last:2"])
    reconcile(run, "average = []")
    make_run(run, [10, 20])
    reconcile(run, script.config() + "average = []")
    assert [row[:2] for row in table_of(run)[1:]] == [["checkpoint", "10"], ["checkpoint", "20"]]


def test_each_series_has_its_own_curves_and_names_stay_text(run, script):
    for step in (1, 2):
        save(run / f"G_{step}.pt", step)
        save(run / f"D_{step}.pt", step, size=2)
    evaluate([run], script.command('=1+1,"\n'), average=["last:2"])
    assert table_of(run)[0] == ["model", "step", "'=1+1,\"\\n"]
    assert set(os.listdir(home_of(run) / "averaged/tensorboard")) == {
        "D.checkpoint",
        "D.last2",
        "G.checkpoint",
        "G.last2",
    }


@pytest.mark.parametrize("more", ["", 'metrics = [{ file = "**/*.csv" }, { file = "**/events.*" }]'])
def test_its_own_scores_are_never_read_as_the_trainers(run, script, more):
    config = f'output_dir = "eval"\naverage = []\n{more}\n'
    reconcile(make_run(run, [1, 2]), config + script.config())
    assert len(table_of(run, "eval")) == 3
    shutil.rmtree(home_of(run) / ".ckptd")
    [plan] = reconcile(run, config, best_by="val_loss").plans.values()
    assert [each.metrics for each in plan.run.checkpoints] == [{}, {}]


def test_scores_are_no_more_readable_than_the_checkpoints(run, script):
    make_run(run, [1])
    (run / "ckpt_1.pt").chmod(0o600)
    evaluate([run], script.command())
    home = home_of(run)
    files = [home / ".ckptd", *home.glob("averaged/*"), *home.rglob("*tfevents*")]
    assert [each.stat().st_mode & 0o077 for each in files] == [0] * 4


@pytest.mark.parametrize(
    ("steps", "helps", "cell", "line"),
    [
        ([2, 8, 14], True, "helps 1", "averaging helps: last2 1, best checkpoint 2"),
        ([2, 10, 14], False, "no help 2", "averaging does not help: last2 2, best checkpoint 0"),
    ],
)
@pytest.mark.thorough
def test_the_plan_and_the_live_view_say_whether_averaging_helps(run, script, steps, helps, cell, line):
    reconcile(make_run(run, steps), script.config(), best_by="val_loss", average="last:2")
    [report] = ckptd.plan(run).runs
    assert (report.averaging_helps, report.averages[0].metrics) == (helps, {"val_loss": int(cell[-1])})

    def view(roomy):
        lines = run_lines([Row("run", one_run(run), Past())], {}, 100, roomy=roomy, ascii_only=True)
        return [each.plain for each in lines]

    assert f"last2.pt  current  val_loss {cell[-1]}" in view(True)[2]
    assert view(True)[3].strip() == line
    assert view(False)[1].rstrip().endswith(cell[:-2])


def test_the_trainers_scores_are_no_evidence_for_or_against_averaging(run, script):
    make_run(run, [8, 13, 15], [50, 30, 40])
    assert evaluate([run], script.command(), average=["last:2"]).failures
    [report] = ckptd.plan(run).runs
    assert report.averaging_helps is None
    assert "not known yet" in report.verdict


@pytest.mark.slow
def test_a_plot_has_the_removed_checkpoints_the_averages_and_the_verdict(run, script, monkeypatch):
    from matplotlib.figure import Figure

    evaluate([make_run(run, [2, 8, 14, 30])], script.command(), average=["last:2"])
    reconcile(run, max_save=1, best_by="val_loss")
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, file: figures.append(figure))
    plot.draw(ckptd.plan(run), Path("plot.png"))
    [axes] = figures[0].axes
    marks = {each.get_label(): each.get_offsets().tolist() for each in axes.collections}
    assert marks == {"removed": [[2, 8], [14, 4]], "keep": [[8, 2], [30, 20]]}
    lines = {each.get_label(): each.get_xydata().tolist() for each in axes.lines}
    assert lines["average last2"] == [[8, 5], [14, 1], [30, 12]]
    assert axes.texts[0].get_text().startswith("Averaging helps this run")


def search(script, *arguments):
    done = command(
        "average", *arguments, "--by", "val_loss", "-o", "a.pt", "--evaluate", shlex.join(script.command())
    )
    assert done.stdout == "a.pt\n"
    return [" ".join(line.split()) for line in done.stderr.splitlines()[1:]]


@pytest.mark.slow
def test_a_search_shows_what_it_tried_and_says_when_it_lost(run, script):
    make_run(run, [1, 2, 9], [0.3, 0.1, 0.2])
    assert search(script, "run", "--last", "auto") == [
        "model val_loss inputs",
        "result 4.5 run steps 2, 9",
        "tried 6 run steps 1, 2, 9",
        "last checkpoint 1 run step 9",
        "best checkpoint 1 run step 9",
        "warning: the result (val_loss 4.5) is worse than the last checkpoint (1) "
        "and the best checkpoint (1)",
    ]


@pytest.mark.slow
def test_a_soup_of_several_runs_names_each_run(run, script):
    for name, weight in (("a", 8), ("b", 14)):
        save(f"{name}/ckpt_5.pt", weight, at=SETTLED)
        save(f"{name}/ckpt_4.pt", 50, at=SETTLED - 1)
    assert search(script, "a", "b", "--last", 1, "--soup", "greedy")[1:] == [
        "tried 2 a step 5",
        "result 1 a step 5; b step 5",
        "last checkpoint 4 b step 5",
        "best checkpoint 2 a step 5",
    ]


def test_a_cap_that_the_user_sets_holds_for_the_comparison_too(run, script):
    make_run(run, [1, 2, 9], [0.1, 0.3, 0.2])
    options = {"last": "auto", "by": "val_loss", "max_evaluations": 3, "compare": True}
    compared = manifest_of(ckptd.average(run, "a.pt", evaluate=script.command(), **options))["compared"]
    assert [(each["role"], each["step"], each["score"], each["logged"]) for each in compared] == [
        ("last", 9, 1, 0.2),
        ("best", 1, None, 0.1),
    ]
    assert len(script.calls()) == 3
