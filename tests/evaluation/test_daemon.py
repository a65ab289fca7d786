"""The daemon's `evaluate`, which holds up no average."""

import json

import pytest

from ckptd.model.jobs import EvaluateAverage
from tests.evaluation.scoring import table_of
from tests.inprocess import configured, reconcile
from tests.support import home_of, make_run, manifest_of, save, save_directory


@pytest.mark.slow
@pytest.mark.parametrize("elsewhere", [False, True])
def test_averages_go_on_while_one_is_evaluated_and_none_gets_anothers_score(
    run, script, watch, tmp_path, elsewhere
):
    make_run(run, [2, 4], [0.5, 0.4])
    output = (tmp_path / "out/run" if elsewhere else run / "averaged") / "last2.pt"
    table = script.config() + f"output_dir = '{tmp_path}/out'\n" * elsewhere
    table += 'keep.best_by = "val_loss"\naverage = [{ last = 2 }]\n'
    config = configured(run, table + '[hooks]\non_average = ["sh", "-c", "cat >> hooks"]')
    (tmp_path / "hooks").touch()
    script.closed.touch()
    daemon = watch("-c", config)
    daemon.wait_for(script.calls)
    with open(run / "log.csv", "a") as log:
        log.write("8,0.3\n")
    save(run / "ckpt_8.pt", 8)
    daemon.wait_for_event("average", steps=[4, 8])
    assert (script.calls(), manifest_of(output)["metrics"]) == ([3], {})

    script.closed.unlink()
    daemon.wait_for(lambda: (tmp_path / "hooks").read_text().count("\n") == 2)
    assert [(each["steps"], each["metrics"]) for each in daemon.seen("average evaluated")] == [
        ([2, 4], {"val_loss": 7}),
        ([4, 8], {"val_loss": 4}),
    ]
    hooks = map(json.loads, (tmp_path / "hooks").read_text().splitlines())
    assert [(each["event"], each["steps"], each.get("metrics")) for each in hooks] == [
        ("average", [4, 8], None),
        ("average", [4, 8], {"val_loss": 4}),
    ]
    assert manifest_of(output)["metrics"] == {"val_loss": 4}


@pytest.mark.thorough
def test_each_version_of_an_average_is_a_point_on_its_curve(run, script):
    config = script.config() + 'average = [{ running = "mean" }, { last = "auto", by = "val_loss" }]'
    for step in (2, 4, 12):
        save(run / f"ckpt_{step}.pt", step)
        reconcile(run, config, max_save=1)
    assert [row for row in table_of(run) if row[0] != "checkpoint"] == [
        ["model", "step", "val_loss"],
        ["last.auto", "4", "7.0"],
        ["last.auto", "12", "2.0"],
        ["running.mean", "4", "7.0"],
        ["running.mean", "12", "4.0"],
    ]
    assert len(script.calls()) == len(set(script.calls()))
    assert reconcile(run, config, max_save=1).jobs == []


def test_an_average_whose_score_is_not_finite_is_scored_once(run):
    config = 'evaluate = ["sh", "-c", "echo nan", "{checkpoint}"]'
    jobs = reconcile(make_run(run, [1, 2]), config).jobs
    assert sum(isinstance(job, EvaluateAverage) for job in jobs) == 1
    assert manifest_of(home_of(run) / "averaged/last5.pt")["metrics"] == {}


def test_an_average_that_is_a_directory_is_scored_whole_and_stays_ordinary_files(run):
    for step in (1, 2):
        save_directory(run, step)
    count = ["sh", "-c", 'ls "$0"/model.safetensors "$0"/config.json | wc -l', "{checkpoint}"]
    reconcile(run, f"evaluate = {json.dumps(count)}")
    output = home_of(run) / "averaged/last5"
    assert manifest_of(output)["metrics"] == {"score": 2}
    assert {each.stat().st_nlink for each in output.iterdir()} == {1}
