import os
import sys

import pytest
from click.testing import CliRunner

from ckptd.cli.compat import compat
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
