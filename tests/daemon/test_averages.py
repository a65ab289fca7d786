"""Averages as the daemon makes them: triggers, windows, running averages, capture and search."""

import json
import os
import subprocess
import sys
from math import nan

import pytest
import torch
from safetensors.torch import load_file

import ckptd
from ckptd.api import pin
from ckptd.model.errors import CkptdError
from ckptd.model.jobs import Capture, Combine
from tests.inprocess import reconcile
from tests.support import (
    SETTLED,
    backdate,
    beside,
    home_of,
    make_run,
    manifest_of,
    save,
    save_directory,
    steps_in,
    weight_of,
)
from tests.support import ckptd as command


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def train(run, config, steps, output):
    """Saves the steps one by one. Returns the steps in the average after each."""
    seen = []
    for step in steps:
        save(run / f"ckpt_{step}.pt", step, at=SETTLED + step / 1000)
        reconcile(run, config)
        seen.append((manifest_of(home_of(run) / "averaged" / output) or {}).get("steps"))
    return seen


def test_every_counts_new_checkpoints_even_those_since_removed(run):
    seen = train(run, "keep.max_save = 1\naverage = [{ last = 2, every = 3 }]", range(1, 7), "last2.pt")
    assert seen == [None, [1, 2], [1, 2], [1, 2], [4, 5], [4, 5]]


def test_min_interval_and_min_count_make_an_average_wait(run):
    seen = train(run, 'average = [{ last = 4, min_count = 3, min_interval = "1h" }]', range(1, 5), "last4.pt")
    assert seen == [None, None, [1, 2, 3], [1, 2, 3]]


def test_when_done_waits_for_the_marker(run):
    config = 'done.marker = "end"\naverage = [{ last = 2, when = "done" }]'
    assert train(run, config, [1, 2, 3], "last2.pt") == [None] * 3
    (run / "end").touch()
    reconcile(run, config)
    assert weight_of(home_of(run) / "averaged/last2.pt") == 2.5


@pytest.mark.thorough
def test_a_stride_keeps_moving_though_the_checkpoints_between_are_removed(run):
    seen = train(
        run, "keep.max_save = 1\naverage = [{ last = 3, stride = 30 }]", range(10, 140, 10), "last3.pt"
    )
    assert (seen[9], seen[12]) == ([40, 70, 100], [70, 100, 130])


def test_a_window_and_weights_choose_and_weigh_the_inputs(run):
    reconcile(
        make_run(run, range(1, 9)), 'average = [{ last = 9, from_step = 3, to_step = 5, weights = "linear" }]'
    )
    assert weight_of(home_of(run) / "averaged/last9.pt") == pytest.approx((3 + 2 * 4 + 3 * 5) / 6)


@pytest.mark.parametrize("change", ["delete", "edit", "settings"])
def test_an_average_is_made_again_when_it_or_its_settings_change(run, change):
    reconcile(make_run(run, [1, 3]), "average = [{ last = 2 }]")
    output = home_of(run) / "averaged/last2.pt"
    if change != "settings":
        output.unlink() if change == "delete" else output.write_bytes(b"x")
    reconcile(run, f"average = [{{ last = 2{', weights = [1, 3]' * (change == 'settings')} }}]")
    assert weight_of(output) == (2.5 if change == "settings" else 2)


def test_an_average_does_not_shrink_because_its_inputs_were_deleted(run):
    reconcile(make_run(run, [1, 2, 3]), average="last:3")
    (run / "ckpt_1.pt").unlink()
    reconcile(run, average="last:3")
    assert weight_of(home_of(run) / "averaged/last3.pt") == 2


def test_inputs_that_do_not_match_leave_the_previous_average_and_show_the_error(run):
    reconcile(make_run(run, [1, 2]), max_save=1, average="last:2")
    save(run / "ckpt_3.pt", 3, size=5)
    passes = reconcile(run, max_save=1, average="last:2", may_fail=True)
    [failure] = passes.seen("job failed")
    assert passes.failed
    assert "fc.weight" in failure["reason"]
    assert failure["retry_in"] > 1
    assert (steps_in(run), weight_of(home_of(run) / "averaged/last2.pt")) == ([2, 3], 1.5)
    assert [(each.state, each.note) for each in ckptd.plan(run).runs[0].averages] == [
        ("failed", failure["reason"])
    ]
    assert os.listdir(home_of(run) / ".ckptd/staging") == []


@pytest.mark.parametrize("fault", ["vanish", "shrink", "overwrite"])
def test_an_input_that_changes_under_a_job_spoils_no_average(run, fault):
    victims = [make_run(run, [1, 2, 3]) / "ckpt_1.pt"]

    def strike(job):
        if isinstance(job, Combine) and victims:
            path = victims.pop()
            {
                "vanish": path.unlink,
                "shrink": lambda: os.truncate(path, 500),
                "overwrite": lambda: save(path, 10, at=SETTLED - 1),
            }[fault]()

    assert reconcile(run, "hold = false", average="last:3", before_job=strike).said("changed or vanished")
    assert weight_of(home_of(run) / "averaged/last3.pt") == (5 if fault == "overwrite" else 2.5)


def test_each_series_has_its_own_average(run):
    for label, step in (("G", 1), ("G", 3), ("D", 1), ("D", 3)):
        save(run / f"{label}_{step}.pth", step * (10 if label == "G" else 1))
    reconcile(run)
    assert (
        weight_of(home_of(run) / "averaged/G.last5.pth"),
        weight_of(home_of(run) / "averaged/D.last5.pth"),
    ) == (20, 2)


def test_a_file_of_the_users_is_never_replaced_by_an_average(run):
    save(make_run(run, [1, 3], [0.1, 0.2]) / "averaged/last5.pt", 99)
    reconcile(run)
    assert sorted(
        map(weight_of, set(home_of(run).glob("averaged/*")) - set(home_of(run).glob("averaged/*.json")))
    ) == [2, 99]


def test_a_pinned_average_is_never_replaced(run):
    reconcile(make_run(run, [1, 3]))
    *_, copy = pin.pin(home_of(run) / "averaged/last5.pt")
    save(run / "ckpt_8.pt", 8)
    reconcile(run)
    assert (weight_of(copy), weight_of(home_of(run) / "averaged/last5.pt")) == (2, 4)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_directory_average_is_ordinary_files(run, tmp_path, elsewhere):
    config = f"output_dir = '{tmp_path}/out'" if elsewhere else ""
    output = tmp_path / "out/run/last2" if elsewhere else beside(run) / "averaged/last2"
    for step in range(1, 5):
        save_directory(run, step)
        reconcile(run, config, max_save=2)
    subprocess.run(["cp", "-r", output.parent, tmp_path / "copy"], check=True)
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))
    assert load_file(tmp_path / "copy/last2/model.safetensors")["fc.weight"].mean() == 3.5
    assert {each.name for each in output.parent.glob("*last2*")} == {"last2", "last2.json"}
    *_, copy = pin.pin(output)
    assert sorted(os.listdir(copy)) == sorted(os.listdir(output))


@pytest.mark.parametrize("kind", ["mean", "ema"])
@pytest.mark.thorough
def test_a_running_average_matches_torch_and_holds_no_inputs(run, kind):
    config = f'keep.max_save = 1\naverage = [{{ running = "{kind}"{", decay = 0.8" * (kind == "ema")} }}]'
    model = torch.nn.Linear(3, 3)
    function = torch.optim.swa_utils.get_ema_multi_avg_fn(0.8) if kind == "ema" else None
    reference = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=function)
    run.mkdir()
    for step in range(1, 9):
        torch.nn.init.normal_(model.weight, generator=torch.Generator().manual_seed(step))
        reference.update_parameters(model)
        torch.save(model.state_dict(), run / f"ckpt_{step}.pt")
        backdate(run / f"ckpt_{step}.pt", SETTLED + step)
        if step not in (3, 4):
            reconcile(run, config)
    output = home_of(run) / f"averaged/running.{kind}.pt"
    torch.testing.assert_close(torch.load(output), reference.module.state_dict())
    assert (steps_in(run), manifest_of(output)["steps"]) == ([8], list(range(1, 9)))
    assert sum(manifest_of(output)["weights"]) == pytest.approx(1)


RUNNING = 'verify = "structure"\nkeep.max_save = 1\naverage = [{ running = "mean" }]'


def test_a_running_average_never_folds_a_diverged_checkpoint(run):
    for step, value in enumerate((1, 2, nan, 6), 1):
        save(run / f"ckpt_{step}.pt", value)
    reconcile(run, RUNNING)
    assert weight_of(home_of(run) / "averaged/running.mean.pt") == 3


@pytest.mark.thorough
def test_a_long_history_is_folded_in_pieces_and_a_deleted_output_comes_back(run):
    reconcile(make_run(run, range(1, 72)), RUNNING)
    (home_of(run) / "averaged/running.mean.pt").unlink()
    reconcile(run, RUNNING)
    assert (steps_in(run), weight_of(home_of(run) / "averaged/running.mean.pt")) == ([71], 36)


def test_a_rewind_starts_a_new_running_average_and_keeps_the_old(run):
    for step in (80, 90):
        save(run / f"ckpt_{step}.pt", step, at=SETTLED - 86400)
    reconcile(run, RUNNING)
    train(run, RUNNING, [10, 20], "running.mean.pt")
    assert weight_of(home_of(run) / "averaged/running.mean.pt") == 15
    assert [weight_of(each) for each in home_of(run).glob("averaged/pinned/*.pt")] == [85]
    assert len(list(home_of(run).glob(".ckptd/running/earlier/*.acc"))) == 1


CAPTURE = 'capture = "checkpoint.tar"\nkeep.max_save = 2'


def test_capture_makes_a_series_of_a_file_that_is_overwritten(run):
    save(run / "checkpoint.tar", 1, at=SETTLED)
    assert "capture" in ckptd.plan(run).runs[0].warnings[0]
    for value in (1, 2, 3, 4):
        save(run / "checkpoint.tar", value, at=SETTLED + value)
        reconcile(run, CAPTURE)
    assert reconcile(run, CAPTURE).jobs == []
    copies = sorted(home_of(run).glob(".ckptd/captured/checkpoint.tar/*"))
    assert [(each.name, weight_of(each), each.stat().st_nlink) for each in copies] == [
        ("checkpoint-3.tar", 3, 1),
        ("checkpoint-4.tar", 4, 1),
    ]
    assert [weight_of(each) for each in home_of(run).glob("averaged/*.tar")] == [3.5]


def test_a_version_that_changes_while_it_is_captured_is_dropped_and_reported(run):
    save(run / "checkpoint.tar", 1, at=SETTLED)
    later = [2]

    def overwrite(job):
        if isinstance(job, Capture) and later:
            save(run / "checkpoint.tar", later.pop())

    assert reconcile(run, CAPTURE, before_job=overwrite).said("that version is dropped")
    assert [weight_of(each) for each in home_of(run).glob(".ckptd/captured/*/*")] == [2]


@pytest.fixture
def evaluator(tmp_path):
    """A command whose loss is the distance of the weights from 10. It notes each call."""
    script, calls = tmp_path / "eval.py", tmp_path / "calls"
    script.write_text(
        "import json, struct, sys, zipfile\n"
        "archive = zipfile.ZipFile(sys.argv[1])\n"
        "data = archive.read(next(name for name in archive.namelist() if name.endswith('data/0')))\n"
        "value = struct.unpack_from('f', data)[0]\n"
        "open('calls', 'a').write(f'{value}\\n')\n"
        "assert value != 13, 'unlucky'\n"
        "print('loading')\n"
        "print(json.dumps({'val_loss': abs(value - 10)}) if sys.argv[2:] else abs(value - 10))\n"
    )
    calls.touch()

    class Evaluator:
        def config(self, *more):
            return f"evaluate = {json.dumps([sys.executable, 'eval.py', '{checkpoint}', *more])}\n"

        def calls(self):
            return [float(line) for line in calls.read_text().split()]

    return Evaluator()


@pytest.mark.parametrize("more", [(), ("json",)])
@pytest.mark.thorough
def test_evaluate_scores_checkpoints_and_averages_once_each(run, evaluator, more):
    make_run(run, [2, 8, 11, 30])
    for _ in range(2):
        reconcile(run, evaluator.config(*more), max_save=2, best_by="val_loss")
    assert steps_in(run) == [8, 11, 30]
    assert set(evaluator.calls()) >= {2, 8, 9.5, 11, 30}
    assert len(evaluator.calls()) == len(set(evaluator.calls()))
    assert ckptd.best(run).name == "ckpt_11.pt"
    assert ckptd.best(run, include_averages=True).name == "best2.val_loss.pt"


def test_an_average_competes_with_checkpoints_on_the_scale_of_evaluate(run, evaluator):
    reconcile(
        make_run(run, [2, 8, 11, 30], [0.4, 0.2, 0.1, 0.9]),
        evaluator.config(),
        max_save=2,
        best_by="val_loss",
    )
    assert sorted(evaluator.calls()) == [9.5, 11]
    assert ckptd.best(run).name == "ckpt_11.pt"
    done = command("best", run, "--include-averages")
    assert done.stdout.strip().endswith("best2.val_loss.pt")
    assert "scales that differ" in done.stderr


def test_a_gap_in_the_trainers_scores_is_filled_without_comparing_the_two_scales(run, evaluator):
    make_run(run, [7, 9, 20, 30], [0.1, "", 0.5, 0.9])
    reconcile(run, evaluator.config() + "average = []", max_save=1, best_by="val_loss")
    assert (steps_in(run), sorted(evaluator.calls())) == ([9, 30], [7, 9, 30])


def test_commands_see_the_scores_of_evaluate_without_its_config(run, evaluator):
    reconcile(make_run(run, [2, 11, 30]), evaluator.config(), max_save=3, best_by="val_loss")
    (run / "ckptd.toml").write_text("keep = { max_save = 1 }")
    for flags in ((), ("--max-save", 1, "--best-by", "val_loss")):
        [report] = json.loads(command("plan", run, "--json", *flags).stdout)["runs"]
        assert [each["metrics"] for each in report["checkpoints"]] == [{"val_loss": n} for n in (8, 1, 20)]
    assert ckptd.best(run, "val_loss").name == "ckpt_11.pt"
    (run / "ckptd.toml").unlink()
    with pytest.raises(CkptdError, match="has a score for acc"):
        ckptd.best(run, "acc")


def test_a_checkpoint_that_cannot_be_evaluated_is_kept(run, evaluator):
    config = evaluator.config() + 'keep = { max_save = 1, best_by = "val_loss", unscored_for = "0s" }'
    assert reconcile(make_run(run, [2, 9, 13, 20, 30]), config, may_fail=True).said("unlucky")
    assert steps_in(run) == [9, 13, 30]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ('["no-such-command", "{checkpoint}"]', "cannot run no-such-command"),
        ('["echo", "{checkpoint}"]', "print a number, or a JSON object"),
        ('["tail", "-f", "{checkpoint}"]\nevaluate_timeout = 0.2', "time limit"),
    ],
)
@pytest.mark.thorough
def test_a_broken_evaluate_says_why_and_holds_up_no_average(run, command, cause):
    reconcile(make_run(run, [1, 3], [0.1, 0.2]), max_save=5, best_by="val_loss")
    make_run(run, [1, 3, 8], [0.1, 0.2, 0.3])
    passes = reconcile(run, f"evaluate = {command}", max_save=5, best_by="val_loss", may_fail=True)
    assert passes.failed
    assert passes.said(cause)
    assert weight_of(home_of(run) / "averaged/best5.val_loss.pt") == 4


def test_a_greedy_soup_keeps_what_does_not_hurt_and_records_each_trial(run, evaluator):
    make_run(run, [1, 8, 9, 12, 40], [9, 2.5, 1, 2, 30])
    config = (
        evaluator.config() + 'average = [{ soup = "greedy", best = 5, by = "val_loss", max_evaluations = 4 }]'
    )
    reconcile(run, config)
    output = home_of(run) / "averaged/soup5.val_loss.pt"
    assert [(each["steps"], each["accepted"]) for each in manifest_of(output)["tried"]] == [
        ([9], True),
        ([9, 12], True),
        ([8, 9, 12], True),
        ([1, 8, 9, 12], False),
    ]
    assert (weight_of(output), len(evaluator.calls())) == (pytest.approx(29 / 3), 4)
    assert reconcile(run, config).jobs == []


def test_last_auto_publishes_the_best_window(run, evaluator):
    make_run(run, [1, 4, 10, 17], [1, 1, 1, 1])
    reconcile(run, evaluator.config() + 'average = [{ last = "auto", by = "val_loss" }]')
    manifest = manifest_of(home_of(run) / "averaged/last.auto.pt")
    assert (manifest["steps"], len(manifest["tried"])) == ([4, 10, 17], 3)
