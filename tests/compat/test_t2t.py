import os
import sys

import pytest
from click.testing import CliRunner

from ckptd.cli.commands.compat import compat
from ckptd.model.errors import DamagedError, UnsupportedError, UsageError
from tests.formats.tf_saves import restore, save

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "train", 1, 2, 6)


def run(*words):
    return CliRunner().invoke(
        compat, ["t2t", "--output_path=avg/averaged.ckpt", *words], catch_exceptions=False
    )


def kernel():
    return restore("avg/averaged.ckpt")["dense/kernel"].max()


def test_the_last_checkpoints_of_the_state_file_under_the_names_of_both_scripts():
    import tensorflow as tf

    assert run("--num_last_checkpoints", "2", "-prefix=train/").exit_code == 0
    assert tf.train.latest_checkpoint("avg") == "avg/averaged.ckpt"
    for prefix in ("avg/averaged.ckpt", "avg/averaged.ckpt-0"):
        got = restore(prefix)
        assert (got["dense/kernel"].max(), got["dense/kernel/Momentum"].max(), got["global_step"]) == (
            4,
            40,
            6,
        )
        assert os.path.exists(f"{prefix}.meta")
    assert len(os.listdir("avg")) == 7


def test_listed_checkpoints_take_the_prefix_and_missing_ones_are_skipped():
    result = run("--prefix=train/model.ckpt-", "--checkpoints= 1, 5,2,", "--num_last_checkpoints=1")
    assert kernel() == 1.5
    assert "train/model.ckpt-5" in result.stderr


def test_a_flag_file_is_read_and_logging_flags_are_passed_over(tmp_path):
    (tmp_path / "flags").write_text("--prefix=train/model.ckpt\n--num_last_checkpoints=10\n")
    assert "ignored: --logtostderr" in run("--flagfile=flags", "--logtostderr").stderr
    assert kernel() == 3


def test_a_second_average_replaces_the_first_and_a_failure_does_not(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("ckptd.formats.tensorflow.source._BATCH_BYTES", 40)
        run("--checkpoints=train/model.ckpt-1")
    run("--checkpoints=train/model.ckpt-2")
    os.truncate("train/model.ckpt-1.data-00000-of-00001", 8)
    with pytest.raises(DamagedError, match=r"model\.ckpt-1"):
        run("--checkpoints=train/model.ckpt-1,train/model.ckpt-6")
    assert kernel() == 2
    assert len(os.listdir("avg")) == 7


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give --checkpoints"),
        (["--num_last_checkpoints=2"], "give --checkpoints"),
        (["--num_last_checkpoints=two"], "two"),
        (["--num_last_checkpoints=2", "--prefix=train"], "must end with a slash"),
        (["--checkpoints=a,b"], "none of the checkpoints exists: a, b"),
        (["--checkpoints=train/model.ckpt-1", "--output_path=avg/"], "is a prefix"),
    ],
)
def test_mistakes_are_named(words, message):
    with pytest.raises(UsageError, match=message):
        run(*words)


def test_without_tensorflow_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(UnsupportedError, match=r"ckptd\[tensorflow\]"):
        run("--checkpoints=train/model.ckpt-1")


@pytest.mark.parametrize("prefix", ["train/model.ckpt-1", "train/model.ckpt-6"])
def test_it_never_replaces_a_checkpoint(prefix):
    with pytest.raises(UsageError, match="is a checkpoint"):
        run("--checkpoints=train/model.ckpt-1,train/model.ckpt-2", f"--output_path={prefix}")
    assert restore(prefix)["dense/kernel"].max() == int(prefix[-1])


def test_in_the_training_directory_the_state_file_still_names_the_trainers_saves(tmp_path):
    before = (tmp_path / "train/checkpoint").read_text()
    for count in (2, 3):
        run(f"--num_last_checkpoints={count}", "--prefix=train/", "--output_path=train/mean")
    assert (tmp_path / "train/checkpoint").read_text() == before
    assert restore("train/mean")["dense/kernel"].max() == 3


def test_the_average_of_a_private_run_is_private(tmp_path):
    (tmp_path / "train").chmod(0o700)
    run("--num_last_checkpoints=2", "--prefix=train/")
    assert {each.stat().st_mode & 0o777 for each in tmp_path.glob("avg/averaged*")} == {0o600}
