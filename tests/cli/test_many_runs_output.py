import os

import pytest

from tests.support import ckptd, make_run, steps_in


@pytest.fixture
def exp(tmp_path):
    """Each run has a torn save of another name."""
    for n in range(1, 7):
        run = make_run(tmp_path / f"exp/run_{n}", range(n, n + 4))
        at = (torn := run / f"ckpt_{n}.pt").stat().st_mtime
        os.truncate(torn, 900)
        os.utime(torn, (at, at))
    return tmp_path / "exp"


@pytest.mark.parametrize("command", [["plan"], ["watch", "--once", "--dry-run"], ["watch", "--once"]])
@pytest.mark.thorough
def test_many_runs_take_a_line_each_and_one_for_each_kind_of_warning(exp, command):
    unfolded = ckptd(*command, "exp", "-v")
    assert (unfolded.stdout + unfolded.stderr).count("it stays, and counts for nothing") == 6
    done = ckptd(*command, "exp", "--max-save", 1)
    lines = (done.stdout + done.stderr).splitlines()
    assert [line.split()[:3] for line in lines if line.startswith("run_")] == [
        [f"run_{n}", "2", "2"] for n in range(1, 7)
    ]
    (warning,) = (line for line in lines if "warning" in line)
    assert "is incomplete" in warning and "6 like this" in warning
    assert len(lines) <= 12 and any(line.startswith("All 6 runs") for line in lines)
    assert ("ckptd trash empty exp" in lines[-1]) == (command[-1] == "--once")


def test_one_pass_names_trash_empty_and_restore_takes_several_paths(tmp_path):
    run = make_run(tmp_path / "a", [1, 2, 3, 4])
    assert "`ckptd trash empty a`" in ckptd("watch", "a", "--once", "--max-save", 1).stderr
    refused = ckptd("trash", "restore", "a/ckpt_1.pt", "a/ckpt_9.pt", "a/ckpt_3.pt", status=2)
    assert "ckpt_9.pt is not in the trash" in refused.stderr
    assert steps_in(run) == [1, 3, 4]
