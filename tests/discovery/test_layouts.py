"""Saves that are named by their time, have their state in a sibling directory, or hold no torch file."""

import json
import pickle
import shutil

import pytest

import ckptd
from ckptd.api.pin import pin
from tests.discovery.runs import cut, optimizer, runs_below, save, scan, scores, states, steps, weights, write


def speechbrain(run, second, epoch, *, mid_epoch=False, loss=0.5):
    path = run / f"CKPT+2024-01-31+12-00-{second:02}+00"
    write(
        path / "CKPT.yaml",
        f"end-of-epoch: {str(not mid_epoch).lower()}\nloss: {loss}\nunixtime: 17067024{second:02}.5\n",
    )
    save(path / "model.ckpt", weights(second))
    write(path / "counter.ckpt", str(epoch))
    write(path / "brain.ckpt", f"optimizer_step: {second * 10}\nstep: 0\n")
    save(path / "optimizer.ckpt", optimizer())
    return path


def test_speechbrain_is_ordered_by_its_epoch_counter(tmp_path):
    for epoch in (1, 2, 3):
        speechbrain(tmp_path / "save", 10 * epoch, epoch, loss=epoch / 10)
    assert runs_below(tmp_path) == ["save"]
    run = scan(tmp_path / "save", keep={"max_save": 1, "best_by": "loss"})
    assert (run.trainer, steps(run)) == ("SpeechBrain", {"CKPT+*": [1, 2, 3]})
    assert scores(run, "loss") == [0.1, 0.2, 0.3]


def test_speechbrain_saves_within_an_epoch_are_a_series_of_their_own(tmp_path):
    speechbrain(tmp_path, 10, 1)
    speechbrain(tmp_path, 15, 2, mid_epoch=True)
    assert steps(scan(tmp_path)) == {"CKPT+*": [1], "CKPT+*mid-epoch": [150]}


@pytest.mark.parametrize(
    "lost", [["CKPT.yaml"], ["model.ckpt"], ["counter.ckpt", "brain.ckpt"], ["counter.ckpt"]]
)
def test_an_interrupted_speechbrain_save_is_incomplete(tmp_path, lost):
    speechbrain(tmp_path, 10, 1)
    newest = speechbrain(tmp_path, 20, 2)
    for name in lost:
        (newest / name).unlink()
    run = scan(tmp_path)
    assert (steps(run), states(run)) == ({"CKPT+*": [1, 2]}, ["COMPLETE", "INCOMPLETE"])


def orbax(path, item="default", committed=True):
    handler = "StandardCheckpointHandler"
    record = {"item_handlers": {item: handler} if item else handler}
    write(
        path / "_CHECKPOINT_METADATA",
        json.dumps(record | {"commit_timestamp_nsecs": 1 if committed else None}),
    )
    write(
        path / item / "_METADATA", json.dumps({"tree_metadata": {"('params', 'w')": {}}, "use_ocdbt": True})
    )
    (path / item / "manifest.ocdbt").write_bytes(b"\x0c\xdb\x3a\x2a" + (40).to_bytes(8, "little") + bytes(28))
    write(path / item / "d/0f3a", path.name)
    return path


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: orbax(path, committed=False),
        lambda path: cut(path / "default/manifest.ocdbt"),
        lambda path: cut(path / "default/_METADATA"),
        lambda path: cut(path / "default/d/0f3a", 0),
        lambda path: shutil.rmtree(path / "default/d"),
        lambda path: shutil.rmtree(path / "default"),
    ],
)
def test_an_orbax_save_is_complete_when_committed_and_whole(tmp_path, damage):
    orbax(tmp_path / "9")
    damage(orbax(tmp_path / "10"))
    orbax(tmp_path / "11.orbax-checkpoint-tmp-3")
    run = scan(tmp_path)
    assert (run.trainer, steps(run), states(run)) == (
        "Orbax",
        {"{step}": [9, 10]},
        ["COMPLETE", "INCOMPLETE"],
    )


@pytest.mark.parametrize(
    ("name", "item", "found"),
    [("checkpoint_{}", "", True), ("0000{}", "", True), ("{}", "", False), ("seed_{}", "default", False)],
)
def test_orbax_directories_need_a_name_that_counts_progress(tmp_path, name, item, found):
    for number in (1, 2):
        orbax(tmp_path / name.format(number), item)
    assert len(scan(tmp_path).checkpoints) == 2 * found


def test_orbax_trees_inside_a_plain_directory_are_its_parts(tmp_path):
    for step in (1, 2):
        orbax(tmp_path / f"step_{step}/actor", "")
        orbax(tmp_path / f"step_{step}/critic", "", committed=step == 1)
    assert states(scan(tmp_path)) == ["COMPLETE", "INCOMPLETE"]


def test_the_newest_save_with_both_actor_and_critic_stays_beside_one_without(tmp_path):
    for step in (10, 20, 30):
        for part in ("actor", "critic")[: 1 if step == 30 else 2]:
            save(tmp_path / f"global_step_{step}/{part}/model.pt", weights(step), ago=9000 - step)
    (run,) = ckptd.plan(tmp_path, max_save=1).runs
    assert [each.action for each in run.checkpoints] == ["remove", "keep", "keep"]


def basicsr(run, *numbers):
    (run / "training_states").mkdir(parents=True, exist_ok=True)
    write(run / "train.log", "started\n")
    for step in numbers:
        save(run / f"models/net_g_{step}.pth", {"params": weights(step)}, ago=9000 - step)
        state = {"iter": step, "optimizers": [optimizer()]}
        save(run / f"training_states/{step}.state", state, ago=9000 - step)


def test_state_in_a_sibling_directory_belongs_to_its_save(tmp_path):
    basicsr(tmp_path / "sr", 1000, 2000)
    assert runs_below(tmp_path) == ["sr"]
    assert [each.members for each in scan(tmp_path / "sr").checkpoints] == [
        (f"models/net_g_{step}.pth", f"training_states/{step}.state") for step in (1000, 2000)
    ]


def test_the_run_is_the_parent_before_any_state_is_saved(tmp_path):
    basicsr(tmp_path / "sr")
    save(tmp_path / "sr/models/net_g_1000.pth")
    assert runs_below(tmp_path) == ["sr"]


def test_equal_names_in_the_two_directories_are_one_save(tmp_path):
    for step in (1, 2):
        save(tmp_path / f"weights/epoch_{step}.pt")
        save(tmp_path / f"optimizers/epoch_{step}.pt", optimizer())
    assert [len(each.members) for each in scan(tmp_path).checkpoints] == [2, 2]


def test_a_log_among_the_weights_still_scores_them(tmp_path):
    basicsr(tmp_path, 1000, 2000)
    write(tmp_path / "models/log.csv", "step,val_loss\n1000,0.5\n2000,0.25\n")
    assert scores(scan(tmp_path, keep={"max_save": 1, "best_by": "val_loss"}), "val_loss") == [0.5, 0.25]


@pytest.mark.parametrize(
    "other", ["optim/adam2.py", "models/.ckptd/pins.json", "models.ckptd/.ckptd/pins.json"]
)
def test_source_code_or_an_earlier_home_leaves_the_weights_a_run_of_their_own(tmp_path, other):
    save(tmp_path / "models/epoch_1.pt")
    write(tmp_path / other)
    if "models" in other:
        save(tmp_path / "optim/epoch_1.pt", optimizer())
    assert "models" in runs_below(tmp_path)
    assert not scan(tmp_path).checkpoints


def test_a_pin_given_by_its_file_holds_in_the_parent(tmp_path):
    basicsr(tmp_path / "sr", 1000, 2000, 3000)
    pin(tmp_path / "sr/models/net_g_1000.pth")
    (run,) = ckptd.plan(tmp_path, max_save=1).runs
    assert run.path == tmp_path / "sr"
    assert [each.action for each in run.checkpoints] == ["keep", "remove", "keep"]


def test_pickled_state_goes_with_its_save_only_if_its_name_leaves_no_doubt(tmp_path):
    for step in (100, 200):
        (tmp_path / f"agent_{step}_steps.pkl").write_bytes(pickle.dumps(weights(step)))
        for name in ("replay_buffer", "states"):
            (tmp_path / f"agent_{name}_{step}_steps.pkl").write_bytes(pickle.dumps(list(range(50))))
    assert scan(tmp_path).checkpoints[0].members == (
        "agent_100_steps.pkl",
        "agent_replay_buffer_100_steps.pkl",
    )


def test_a_lone_best_beside_a_series_is_an_alias_and_several_are_a_series(tmp_path):
    for name in ("epoch_1.pth", "epoch_2.pth", "best_mae_epoch_1.pth"):
        save(tmp_path / name)
    assert list(steps(scan(tmp_path))) == ["epoch_{step}.pth"]
    save(tmp_path / "best_mae_epoch_2.pth")
    assert steps(scan(tmp_path))["best_mae_epoch_{step}.pth"] == [1, 2]
