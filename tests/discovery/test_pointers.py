"""Small files that name a save, and logs and configs that only seem to."""

import json

import pytest

from tests.discovery.runs import needed, save, save_all, scan, write

EVERY = range(1, 7)


@pytest.fixture
def run(tmp_path):
    save_all(tmp_path / "exp/run", *(f"epoch_{n}.pth" for n in EVERY))
    return tmp_path / "exp/run"


def epochs(run, before=None):
    return sorted(each.step for each in scan(run, before).checkpoints if each.needed)


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("last_checkpoint", "/moved/since/epoch_2.pth", [2]),
        ("last_checkpoint", "epoch_2.pth\n", [2]),
        ("latest_checkpointed_iteration.txt", "3", [3]),
        ("chosen", "\ufeff0003\r\n", [3]),
        (".resume", "./epoch_2", [2]),
        ("best.txt", "The best so far is epoch_4.pth.", [4]),
        ("best.txt", "best epoch: 4, lr 0.1", [4]),
        ("best.log", "C:\\runs\\my run\\epoch_4.pth", [4]),
        ("resume.env", "CHECKPOINT=epoch_1.pth\nGPUS=2", [1]),
        ("latest.json", json.dumps({"path": "run/epoch_5.pth", "epoch": 4}), [5]),
        ("status.json", json.dumps({"epoch": 2, "val_loss": 0.3, "time": 5}), [2]),
        ("picks.yaml", "accurate: epoch_1.pth\nrobust: epoch_3.pth\n", [1, 3]),
        ("../deploy.txt", "run/epoch_2.pth", [2]),
        ("../latest", "epoch_2.pth", [2]),
        ("../iteration", "2", [2]),
    ],
)
def test_a_pointer_protects_what_it_names(run, name, text, named):
    write(run / name, text)
    assert epochs(run) == named
    assert scan(run).checkpoints[named[0] - 1].needed == (f"named in `{name}`",)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("saves.txt", "".join(f"saved epoch_{n}.pth\n" for n in EVERY)),
        ("saves.txt", "".join(f"saved epoch_{n}.pth\n" for n in EVERY[:-1])),
        ("history.json", json.dumps([{"epoch": n, "file": f"epoch_{n}.pth"} for n in EVERY])),
        ("progress.txt", "".join(f"epoch {n} loss 0.5\n" for n in EVERY)),
        ("train.log", "resuming from epoch_2.pth\n"),
        ("config.json", json.dumps({"epoch": 3, "lr": 0.1, "seed": 2})),
        ("args.yaml", "epochs: 3\nwarmup_epoch: 1\n"),
        ("state.json", json.dumps({"step": 3})),
        ("best.txt", "epoch_22.pth"),
        ("ckptd.toml", 'exclude = ["other/epoch_2.pth"]'),
        ("../deploy.txt", "other/epoch_2.pth"),
    ],
)
def test_logs_configs_and_pointers_to_other_things_protect_nothing(run, name, text):
    write(run / name, text)
    assert epochs(run) == []


def test_a_path_to_another_runs_save_of_the_same_name_protects_nothing(run):
    write(run / "config.yaml", f"init: {save(run.parent / 'base/epoch_2.pth')}\n")
    assert epochs(run) == []


def test_the_files_that_come_with_each_save_and_an_averages_record_are_no_pointers(run):
    for n in EVERY:
        write(run / f"epoch_{n}.json", json.dumps({"file": f"epoch_{n}.pth"}))
    save(run / "mix.pt")
    write(run / "mix.pt.json", json.dumps({"inputs": ["epoch_1.pth", "epoch_2.pth"]}))
    assert epochs(run) == []


def test_pruning_turns_no_list_into_a_log_and_no_log_into_a_list(run):
    write(run / "picks.txt", "epoch_2.pth\nepoch_4.pth\n")
    write(run / "saves.txt", "".join(f"epoch_{n}.pth\n" for n in EVERY))
    before = scan(run).sightings
    for n in (1, 3, 5):
        (run / f"epoch_{n}.pth").unlink()
    assert epochs(run, before) == [2, 4]
    (run / "picks.txt").unlink()
    assert epochs(run) == []


def test_a_pointer_may_name_a_directory_a_file_inside_it_or_a_step_of_several_series(tmp_path):
    save_all(tmp_path / "a", *(f"global_step_{n}/actor/model.pt" for n in (10, 20, 30)))
    write(tmp_path / "a/serve.txt", "global_step_10/actor/model.pt")
    write(tmp_path / "a/latest_checkpointed_iteration.txt", "20")
    assert needed(scan(tmp_path / "a")) == {"global_step_10", "global_step_20"}
    save_all(tmp_path / "b", "G_10.pt", "D_10.pt", "G_20.pt", "D_20.pt")
    write(tmp_path / "b/iter.txt", "10")
    assert needed(scan(tmp_path / "b")) == {"G_10.pt", "D_10.pt"}
