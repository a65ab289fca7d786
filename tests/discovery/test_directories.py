"""Checkpoints that are directories, and directories that only look so."""

import os

import pytest

from ckptd.discovery import find_runs, run_of
from ckptd.discovery.layout import MAX_DEPTH
from tests.discovery.runs import (
    DAY,
    cut,
    needed,
    optimizer,
    policy,
    runs_below,
    save,
    save_all,
    scan,
    states,
    steps,
    weights,
    write,
)


def test_a_directory_named_for_progress_is_one_checkpoint(tmp_path):
    for epoch in (1, 2):
        save(tmp_path / f"epoch_{epoch}/net.pt")
        save(tmp_path / f"epoch_{epoch}/optimizer.pt", optimizer())
    run = scan(tmp_path)
    first = run.checkpoints[0]
    assert (first.path, first.source, first.members) == ("epoch_1", "epoch_1/net.pt", ("epoch_1",))
    assert (first.optimizer_members, run.series[0].suffix) == (("epoch_1/optimizer.pt",), ".pt")
    assert runs_below(tmp_path) == ["."]

    (tmp_path / "epoch_1/optimizer.pt").unlink()
    slimmed = scan(tmp_path, run.sightings).checkpoints[0]
    assert (slimmed.state, slimmed.identity, slimmed.resumable) == (first.state, first.identity, False)


@pytest.mark.parametrize(
    "form",
    ["exp_{}", "run{}", "version_{}", "seed_{}", "fold{}", "2024-01-0{}", "{}", "model_{}", "epochs_{}0"],
)
def test_numbered_experiments_are_never_checkpoints(tmp_path, form):
    save_all(tmp_path, *(f"{form.format(n)}/model.pt" for n in (1, 2, 3)))
    assert scan(tmp_path).series == ()
    assert {form.format(n) for n in (1, 2, 3)} <= set(runs_below(tmp_path))


@pytest.mark.parametrize(
    "inner",
    [
        ["model_10.pt", "model_20.pt"],
        ["step_1.pt"],
        ["checkpoints/1.pt"],
        ["best.pt"],
        ["net.pt", "train.log"],
    ],
)
def test_a_run_with_progress_in_its_own_name_is_still_a_run(tmp_path, inner):
    save_all(tmp_path, *(f"epoch_{n}/{name}" for n in (100, 200) for name in inner))
    assert scan(tmp_path).series == ()
    assert len(runs_below(tmp_path)) == 2


def test_a_run_stays_a_run_when_retention_leaves_one_file(tmp_path):
    for epoch in (100, 200):
        save(tmp_path / f"epoch_{epoch}/model_{epoch}.pt")
        (tmp_path / f"epoch_{epoch}/.ckptd").mkdir()
    assert scan(tmp_path).series == ()


def test_numbered_parts_that_could_be_saves_are_kept_whole(tmp_path):
    save_all(tmp_path, *(f"epoch_{n}/net_{part}.pt" for n in (5, 6) for part in (0, 1)))
    assert states(scan(tmp_path)) == ["UNREADABLE"] * 2
    assert runs_below(tmp_path) == ["."]


def test_several_models_in_a_directory_are_retained_but_not_averaged(tmp_path):
    save_all(tmp_path, "step_1/G.pt", "step_1/D.pt", "step_2/G.pt", "step_3/G.pt", "step_3/D.pt")
    run = scan(tmp_path)
    assert [each.resumable for each in run.checkpoints] == [True, False, True]
    assert "D.pt, G.pt" in run.series[0].not_averaged


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_directory_of_distributed_parts_is_complete_when_each_part_is(tmp_path):
    from torch.distributed import checkpoint

    for step in (10, 20):
        checkpoint.save({"model": weights()}, checkpoint_id=tmp_path / f"step_{step}/pytorch_model_fsdp_0")
        checkpoint.save({"optimizer": optimizer()}, checkpoint_id=tmp_path / f"step_{step}/optimizer_0")
    (tmp_path / "step_20/optimizer_0/.metadata").unlink()
    run = scan(tmp_path)
    assert (states(run), runs_below(tmp_path)) == (["COMPLETE", "INCOMPLETE"], ["."])
    assert run.checkpoints[0].source == "step_10/pytorch_model_fsdp_0"
    assert (run.series[0].suffix, run.series[0].not_averaged) == ("", "")


@pytest.mark.parametrize(
    ("names", "found"),
    [(["020000", "100000"], [[20000, 100000]]), (["471100", "471200"], []), (["1000", "5000"], [])],
)
def test_a_bare_number_is_a_step_if_it_is_round_and_has_training_state(tmp_path, names, found):
    for name in names:
        save(tmp_path / name / "pretrained_model/model.pt")
        save(tmp_path / name / "training_state/optimizer.pt", optimizer())
    assert list(steps(scan(tmp_path)).values()) == found


def test_plots_in_a_plain_directory_are_not_members(tmp_path):
    write(tmp_path / "epoch_1/samples.png", "left by a removal")
    save(tmp_path / "epoch_2/net.pt")
    write(tmp_path / "epoch_2/config.json", "{}")
    write(tmp_path / "epoch_2/samples/0.png", "plot")
    (checkpoint,) = scan(tmp_path).checkpoints
    assert checkpoint.members == ("epoch_2/net.pt", "epoch_2/config.json")
    assert len(checkpoint.files) == 2


def test_an_empty_or_half_written_directory_is_incomplete(tmp_path):
    save_all(tmp_path, "step_1/net.pt", "step_2/net.pt")
    cut(tmp_path / "step_2/net.pt")
    write(tmp_path / "step_3/config.json", "{}")
    (tmp_path / "step_4").mkdir()
    assert states(scan(tmp_path)) == ["COMPLETE"] + ["INCOMPLETE"] * 3


def test_a_link_or_a_fifo_inside_makes_a_directory_unreadable(tmp_path):
    save_all(tmp_path, *(f"step_{n}/net.pt" for n in (1, 2, 3)))
    (tmp_path / "step_2/base.pt").symlink_to("../step_1/net.pt")
    os.mkfifo(tmp_path / "step_3/pipe")
    run = scan(tmp_path)
    assert states(run) == ["COMPLETE", "UNREADABLE", "UNREADABLE"]
    assert needed(run) == {"step_1"}


def test_a_directory_with_an_excluded_file_stays(tmp_path):
    save_all(tmp_path, "step_1/net.pt", "step_2/net.pt")
    write(tmp_path / "step_1/notes.md", "mine")
    assert needed(scan(tmp_path, exclude="*.md")) == {"step_1"}


def test_runs_are_found_at_any_depth_but_not_where_ckptd_must_not_look(tmp_path):
    places = ["a", "a/b/c", "a/averaged", "a/.ckptd/trash", ".git", "a/out/avg", "x/dump/y", "plots"]
    save_all(tmp_path, *(f"{place}/model_1.pt" for place in places[:-1]))
    write(tmp_path / "plots/1.png")
    (tmp_path / "link").symlink_to("a")
    (tmp_path / "a/loop").symlink_to("..")
    table = {"exclude": "**/dump/**", "output_dir": "out/avg"}
    assert runs_below(tmp_path, **table) == ["a", "a/b/c"]
    concerned = [run_of(tmp_path, tmp_path / place, lambda _: policy(**table)) for place in [*places, "link"]]
    assert concerned == [tmp_path / "a", tmp_path / "a/b/c"] + [None] * 7


def test_a_change_inside_a_directory_checkpoint_concerns_its_run(tmp_path):
    save(tmp_path / "a/step_1/unet/net.pt")
    for inside in ("a/step_1", "a/step_1/unet", "a/step_2"):
        assert run_of(tmp_path, tmp_path / inside, lambda _: policy()) == tmp_path / "a"
        assert list(find_runs(tmp_path, lambda _: policy(), below=tmp_path / inside)) == [tmp_path / "a"]


def test_the_search_stops_at_its_depth_limit_and_says_so(tmp_path):
    save(tmp_path.joinpath(*"d" * (MAX_DEPTH + 1), "model_1.pt"))
    trouble = []
    assert not list(find_runs(tmp_path, lambda _: policy(), on_trouble=lambda *each: trouble.append(each)))
    assert str(MAX_DEPTH) in trouble[0][1]


def test_join_makes_one_run_of_a_requeued_job(tmp_path):
    logs = tmp_path / "logs"
    save_all(logs / "version_9/checkpoints", "step=10.ckpt", "step=20.ckpt", ago=DAY)
    save_all(logs / "version_10/checkpoints", "step=30.ckpt")
    assert "join" in scan(logs / "version_9/checkpoints").hints[0].why

    assert runs_below(tmp_path, join="version_*") == ["logs"]
    assert run_of(tmp_path, logs / "version_9/checkpoints", lambda _: policy(join="version_*")) == logs
    run = scan(logs, join="version_*")
    assert steps(run) == {"step={step}.ckpt": [10, 20, 30]}
    assert run.checkpoints[-1].members == ("version_10/checkpoints/step=30.ckpt",)


def test_a_new_log_in_a_joined_sibling_concerns_the_joined_run(tmp_path):
    write(tmp_path / "version_1/metrics.csv")
    save(tmp_path / "version_0/checkpoints/step=10.ckpt")
    assert run_of(tmp_path, tmp_path / "version_1", lambda _: policy(join="version_*")) == tmp_path


def test_join_keeps_the_stages_of_a_job_apart(tmp_path):
    save_all(tmp_path, "job_1/ckpt_pre/10.pt", "job_2/ckpt_pre/20.pt", "job_2/ckpt_main/5.pt")
    assert steps(scan(tmp_path, join="job_*")) == {"ckpt_main/{step}.pt": [5], "ckpt_pre/{step}.pt": [10, 20]}


def test_numbered_groups_of_runs_get_no_hint_that_would_prune_them(tmp_path):
    for group in range(4):
        for step in (100, 200):
            save(tmp_path / f"group_{group}/baseline/ckpt_{step}.pt")
    assert not scan(tmp_path).hints
