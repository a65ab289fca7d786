"""Checkpoints that are single files, as people write them by hand."""

import argparse
import json
import os
import pickle

import pytest
import torch
from safetensors.torch import save_file

from ckptd import formats
from ckptd.discovery import Scanner
from tests.discovery.runs import (
    by_name,
    cut,
    needed,
    optimizer,
    policy,
    save,
    save_all,
    scan,
    states,
    steps,
    weights,
    write,
)

CONTENTS = {
    "bare": weights,
    "model": lambda: {"model": weights(), "optimizer": optimizer(), "iter": 3},
    "misspelt": lambda: {"net": weights(), "opimizer": optimizer(), "scheduler_dict": None},
    "mixed in": lambda: {**weights(), "optim_0": optimizer(), "optim_1": optimizer()},
    "nested": lambda: {"model_states": {"VAE_net": weights()}, "optim_states": {"VAE_optim": optimizer()}},
    "two models": lambda: {"cr": weights(), "sr": weights(), "args": argparse.Namespace(lr=0.1)},
    "module": lambda: torch.nn.Linear(2, 2),
}


@pytest.mark.parametrize("content", CONTENTS.values(), ids=CONTENTS)
def test_weights_under_any_key_make_a_quiet_series_in_numeric_order(tmp_path, content):
    save_all(tmp_path, "900.pt", "1000.pt", "10000.pt", content=content())
    run = scan(tmp_path)
    assert steps(run) == {"{step}.pt": [900, 1000, 10000]}
    assert states(run) == ["COMPLETE"] * 3
    assert all(each.resumable and each.weights_bytes for each in run.checkpoints)
    assert (run.warnings, run.hints, run.doubt) == ((), (), "")


def test_the_format_comes_from_the_contents(tmp_path):
    save_file(weights(), tmp_path / "a_1")
    torch.save(weights(), tmp_path / "b_1", _use_new_zipfile_serialization=False)
    save(tmp_path / "c_1.pth.tar")
    assert [(each.label, each.suffix) for each in scan(tmp_path).series] == [
        ("a", ".safetensors"),
        ("b", ".pt"),
        ("c", ".pth.tar"),
    ]


def test_labels_are_unique(tmp_path):
    save_all(tmp_path, "G_1.pth", "D_1.pth", "checkpoint3.pt", "checkpoint_3_50.pt")
    labels = [each.label for each in scan(tmp_path).series]
    assert labels[:2] == ["D", "G"]
    assert len(set(labels)) == 4


def test_folds_features_and_models_of_different_widths_are_no_checkpoints(tmp_path):
    save_all(tmp_path, *(f"fold_{n}.pt" for n in range(1, 6)))
    batch = {"logits": torch.ones(3), "labels": torch.ones(3)}
    save_all(tmp_path, *(f"features_{n:03}.pt" for n in range(1, 10)), content=batch)
    for width in (16, 32, 64):
        save(tmp_path / f"mlp_{width}.pt", weights(size=width))
    run = scan(tmp_path)
    assert (run.series, run.warnings) == ((), ())


def test_a_data_directory_is_judged_by_a_few_of_its_files(tmp_path, monkeypatch):
    first = save(tmp_path / "0.pt", torch.ones(3))
    for number in range(1, 500):
        (tmp_path / f"{number}.pt").hardlink_to(first)
    opened, inspect = [], formats.inspect
    monkeypatch.setattr(formats, "inspect", lambda path, key: opened.append(path) or inspect(path, key))
    assert scan(tmp_path).series == ()
    assert 0 < len(opened) <= 8


def test_companions_belong_to_a_checkpoint_and_plots_do_not(tmp_path):
    for step in (100, 200, 300):
        save(tmp_path / f"model_{step}.pt")
        write(tmp_path / f"model_{step}_loss.png", "plot")
        write(tmp_path / f"model_{step}.json", "{}")
        save(tmp_path / f"predictions_{step}.pt", torch.ones(3))
    save_all(tmp_path, "optim_100.pt", "optim_200.pt", content=optimizer())
    first, second, third = scan(tmp_path).checkpoints
    assert first.members == ("model_100.pt", "optim_100.pt")
    assert first.optimizer_members == ("optim_100.pt",)
    assert (second.resumable, third.resumable) == (True, False)


def test_a_directory_of_state_that_is_named_for_a_save_is_its_companion(tmp_path):
    for step in ("000001", "000002", "000003"):
        save(tmp_path / f"style-{step}.pt")
    for step in ("000001", "000002"):
        save(tmp_path / f"style-{step}-state/model.bin")
        save(tmp_path / f"style-{step}-state/optimizer.bin", optimizer())
    write(tmp_path / "style-000001-samples/0.png")
    first, second, third = scan(tmp_path).checkpoints
    assert (first.members, len(first.files)) == (("style-000001.pt", "style-000001-state"), 3)
    assert (second.resumable, third.resumable) == (True, False)


@pytest.mark.parametrize(
    ("names", "key"),
    [
        (["foo.ckpt", "foo-v1.ckpt", "foo-v2.ckpt"], "foo*.ckpt"),
        ([f"net_2024-01-0{n}_10-00-00.pt" for n in (1, 2, 3)], "net_*.pt"),
        (["net_acc0.7.pt", "net_acc0.8.pt", "net_acc0.9.pt"], "net_acc*.pt"),
    ],
)
def test_names_with_no_step_are_a_series_by_the_steps_inside(tmp_path, names, key):
    for index, name in enumerate(names, 1):
        save(tmp_path / name, {"model": weights(index), "global_step": 100 * index}, ago=9 - index)
    run = scan(tmp_path)
    assert (steps(run), run.loose, run.hints) == ({key: [100, 200, 300]}, (), ())
    for name in names[:2]:
        (tmp_path / name).unlink()
    assert steps(scan(tmp_path, run)) == {key: [300]}


@pytest.mark.parametrize("stored", [(100, 100, 100), (100, 250, 300), (300, 200, 100)])
def test_the_results_of_separate_trainings_under_one_name_are_no_series(tmp_path, stored):
    for index, (name, step) in enumerate(zip(["a.ckpt", "a-v1.ckpt", "a-v2.ckpt"], stored, strict=True)):
        save(tmp_path / name, {"model": weights(index), "global_step": step}, ago=9 - index)
    assert scan(tmp_path).series == ()


def test_large_numbered_files_that_are_never_pruned_get_one_warning_with_their_size(tmp_path):
    save_all(tmp_path, "epoch_1.pt", "epoch_2.pt")
    for name in ("replay_1.dat", "replay_2.dat", "dump_1.dat", "dump_2.dat"):
        os.truncate(write(tmp_path / name, "in no known format"), 100_000_000)
    (hint,) = scan(tmp_path).hints
    assert "dump_{step}.dat, replay_{step}.dat" in hint.why and "400" in hint.why


def test_each_optimizer_goes_with_the_model_that_it_is_named_for(tmp_path):
    save_all(tmp_path, "netG_1.pt", "netD_1.pt", "a_seed1_5.pt", "a_seed2_5.pt")
    save_all(tmp_path, "optimG_1.pt", "optimD_1.pt", "opt_seed2_5.pt", "opt_seed3_5.pt", content=optimizer())
    assert {name: each.members[1:] for name, each in by_name(scan(tmp_path)).items()} == {
        "netG_1.pt": ("optimG_1.pt",),
        "netD_1.pt": ("optimD_1.pt",),
        "a_seed1_5.pt": (),
        "a_seed2_5.pt": ("opt_seed2_5.pt",),
    }


def test_a_companion_that_is_cut_short_makes_its_checkpoint_incomplete(tmp_path):
    save_all(tmp_path, "model_1.pt", "model_2.pt")
    save_all(tmp_path, "optim_1.pt", "optim_2.pt", content=optimizer())
    cut(tmp_path / "optim_2.pt")
    run = scan(tmp_path)
    assert states(run) == ["COMPLETE", "INCOMPLETE"]
    assert "optim_2.pt" in run.checkpoints[1].problem


def test_state_saved_on_its_own_schedule_is_never_a_companion(tmp_path):
    save_all(tmp_path, "checkpoint_100", "checkpoint_200", "checkpoint_300", "checkpoint_400")
    save_all(tmp_path, "epoch_state_130", "epoch_state_200", content={"rng": torch.get_rng_state()})
    run = scan(tmp_path)
    assert [each.members for each in run.checkpoints] == [(f"checkpoint_{n}00",) for n in (1, 2, 3, 4)]


def test_a_slimmed_checkpoint_is_complete_and_the_same_save(tmp_path):
    save_all(tmp_path, "model_1.pt", "model_2.pt")
    save_all(tmp_path, "optim_1.pt", "optim_2.pt", content=optimizer())
    before = scan(tmp_path)
    (tmp_path / "optim_1.pt").unlink()
    after = scan(tmp_path, before.sightings)
    assert states(after) == ["COMPLETE"] * 2
    assert after.sightings == before.sightings
    assert [each.resumable for each in after.checkpoints] == [False, True]


def test_cut_short_empty_and_garbled_files_are_members_that_count_for_nothing(tmp_path):
    save_all(tmp_path, "model_1.pt", "model_2.pt")
    cut(tmp_path / "model_2.pt")
    write(tmp_path / "model_3.pt")
    write(tmp_path / "model_4.pt", "not a checkpoint at all, whatever its name")
    assert states(scan(tmp_path)) == ["COMPLETE", "INCOMPLETE", "INCOMPLETE", "UNREADABLE"]


def test_a_first_save_shows_while_it_is_written_and_empty_markers_never_do(tmp_path):
    write(tmp_path / "epoch_1.done")
    assert scan(tmp_path).series == ()
    cut(save(tmp_path / "model_1.pt"))
    assert states(scan(tmp_path)) == ["INCOMPLETE"]


def test_aliases_temporary_files_backups_and_averages_are_in_no_series(tmp_path):
    save_all(tmp_path, "gnn_epoch_7.pt", "gnn.pt", "model_best.pt", "last5.pt", "avg_10.pt", "mix_3.pt")
    save_all(tmp_path, "gnn_epoch_8.pt.tmp", "gnn_epoch_6.pt.bak", ".gnn_epoch_9.pt", "gnn_epoch_7 (1).pt")
    write(tmp_path / "mix_3.pt.json", json.dumps({"inputs": ["a", "b"]}))
    write(tmp_path / "gnn_epoch_7.pt.json", json.dumps({"note": "the user's own"}))
    run = scan(tmp_path)
    assert steps(run) == {"gnn_epoch_{step}.pt": [7]}
    assert "gnn.pt" in [each.name for each in run.loose]
    assert run.hints == ()


@pytest.mark.parametrize("name", ["checkpoint.tar", "TypeModel.ckpt", "MI_estimator", "L0.1_QF10.pth"])
def test_an_overwritten_file_is_loose_and_gets_a_hint(tmp_path, name):
    save(tmp_path / name)
    run = scan(tmp_path)
    assert (run.series, [each.name for each in run.loose]) == ((), [name])
    assert f'capture = "{name}"' in run.hints[0].why
    assert scan(tmp_path, capture=name).hints == ()


def test_the_file_that_capture_names_is_always_loose(tmp_path):
    save(tmp_path / "out/best_7.pt")
    save(tmp_path / "model_1.pt")
    assert [each.name for each in scan(tmp_path, capture="out/best_7.pt").loose] == ["out/best_7.pt"]
    assert scan(tmp_path, capture="model_1.pt").series == ()


def test_weights_key_claims_tensors_with_odd_names(tmp_path):
    save_all(tmp_path, "model_1.pt", "model_2.pt", content={"theta": {"a": torch.ones(2, 2)}})
    assert "weights_key" in scan(tmp_path).hints[0].why
    assert steps(scan(tmp_path, weights_key="theta")) == {"model_{step}.pt": [1, 2]}


def test_a_pattern_claims_an_unknown_format_for_retention_only(tmp_path):
    for step in (1, 2):
        (tmp_path / f"tree_epoch{step}.pkl").write_bytes(pickle.dumps(list(range(50))))
    assert 'pattern = "tree_epoch{step}.pkl"' in scan(tmp_path).hints[0].why
    run = scan(tmp_path, pattern="tree_epoch{step}.pkl")
    assert states(run) == ["COMPLETE"] * 2
    assert run.series[0].not_averaged


def test_an_excluded_file_is_left_out(tmp_path):
    save_all(tmp_path / "a", "model_1.pt", "model_2.pt")
    assert steps(scan(tmp_path / "a", root=tmp_path, exclude="a/*_1.pt")) == {"model_{step}.pt": [2]}


def test_targets_of_symlinks_in_below_and_beside_the_run_are_needed(tmp_path):
    run = tmp_path / "run"
    save_all(run, *(f"model_{n}.pt" for n in range(1, 7)))
    (run / "best").mkdir()
    (run / "latest.pt").symlink_to(run / "model_1.pt")
    (run / "best/model.pt").symlink_to("../model_2.pt")
    (tmp_path / "release.pt").symlink_to("run/model_3.pt")
    (run / "moved.pt").symlink_to(tmp_path / "old place/model_4.pt")
    (run / "model_7.pt").symlink_to("model_5.pt")
    found = scan(run)
    assert needed(found) == {f"model_{n}.pt" for n in range(1, 6)}
    assert found.checkpoints[0].needed == ("target of the symlink latest.pt",)
    assert len(found.checkpoints) == 6


def test_the_marker_is_found_in_the_run_or_above_a_checkpoints_directory(tmp_path):
    save_all(tmp_path, "ckpt_main/model_1.pt", "trial/model_1.pt")
    done = {"marker": "training_done"}
    assert scan(tmp_path / "ckpt_main", done=done).marker_time is None
    marker = write(tmp_path / "training_done")
    assert scan(tmp_path / "ckpt_main", done=done).marker_time == pytest.approx(marker.stat().st_mtime)
    assert scan(tmp_path / "trial", done=done).marker_time is None


def test_a_checkpoint_saved_into_a_data_directory_is_found(tmp_path):
    save_all(tmp_path, "0.pt", "1.pt", "2.pt", content=torch.ones(3))
    scanner = Scanner(tmp_path, tmp_path)
    assert scanner.scan(policy(), {}).series == ()
    save(tmp_path / "model_1.pt")
    assert steps(scanner.scan(policy(), {})) == {"model_{step}.pt": [1]}
