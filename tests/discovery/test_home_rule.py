"""Which runs hold nothing but saves, so that ckptd must add no entry to them."""

import pytest

from tests.discovery.runs import optimizer, save, save_all, scan, write


def takes_no_entries(run, others):
    save_all(run, "epoch_1.pt", "epoch_2.pt")
    for name, text in others.items():
        write(run / name, text) if isinstance(text, str) else save(run / name, text)
    return scan(run).takes_no_entries


@pytest.mark.parametrize(
    "others",
    [
        {},
        {"optim_1.pt": optimizer(), "rng_2": "state", "rng_1": "state"},
        {"best.pt": None, "model.acc.best": None, "checkpoint_last": None, "best/model.pt": None},
        {"last_checkpoint": "/moved/epoch_2.pt", "best.txt": "1"},
        {"epoch_1.pt.sha256": "0f", "epoch_2_loss_0.25.png": "", "epoch_2_state/rng.pkl": "state"},
        {"epoch_0.json": "{}", "epoch_1.json": "{}"},
        {"epoch_3.pt": "", "epoch_3.pt.tmp": "", "epoch_3-unfinished": ""},
        {"tmpab12cd_x": "", "tmpk3_9zzq0.json": "", "tmpsnapshot.ep.3x81_kqpa/part": ""},
        {"mix.pt": None, "mix.pt.json": '{"inputs": []}'},
        {"ckptd.toml": "", ".ckptd/facts.json": "{}", "averaged/last2.pt": None},
    ],
    ids=", ".join,
)
def test_companions_aliases_pointers_and_ckptds_own_entries_do_not_count(tmp_path, others):
    assert takes_no_entries(tmp_path, others)


@pytest.mark.parametrize(
    "name",
    ["log.csv", "log", "train_1.log", "slurm-2.out", "config.json", "bpe_5000.vocab", "plots/1.png", "done"],
)
def test_any_other_entry_shows_that_the_trainer_copes_with_one(tmp_path, name):
    assert not takes_no_entries(tmp_path, {name: "text"})


def test_a_log_of_the_only_save_so_far_is_no_pointer(tmp_path):
    assert not takes_no_entries(tmp_path, {"log.txt": "saved epoch_1.pt\n"})


def test_checkpoints_that_are_directories_take_no_entries_even_beside_a_log(tmp_path):
    save(tmp_path / "step_1/net.pt")
    write(tmp_path / "log.csv")
    assert scan(tmp_path).takes_no_entries
