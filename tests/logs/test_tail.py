"""A log is read once, and again only if it was rewritten."""

import os
import subprocess
import sys

import pytest

from tests.logs.support import Follower, bytes_read, csv_text, write_events

LONG, SHORT = (csv_text([(step, 0.5) for step in range(rows)], "step,loss") for rows in (30_000, 3000))


def test_only_what_was_appended_is_read(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(LONG)
    follower = Follower(path)
    follower.read()
    with path.open("a") as file:
        file.write("30000,0.25\n")
    before = bytes_read()
    rows = follower.read()
    assert bytes_read() - before < 20_000 < len(LONG) / 10
    assert (len(rows), rows[-1].values, follower.starts) == (30_001, {"loss": 0.25}, 1)


@pytest.mark.parametrize(
    "rewritten",
    [
        "step,loss\n0,0.7\n",
        SHORT.replace("1500,0.5", "1500,0.7"),
        SHORT.replace("step,loss", "step,wer_") + "3000,0.5\n",
        SHORT.replace("2999,0.5", "2999,0.7") + "3000,0.5\n",
    ],
    ids=["truncated", "same size", "new header", "new end"],
)
def test_a_rewrite_in_place_is_noticed(tmp_path, rewritten):
    path = tmp_path / "log.csv"
    path.write_text(SHORT)
    # The rewrite may come within one tick of the kernel's clock.
    os.utime(path, (0, 0))
    follower = Follower(path)
    follower.read()
    path.write_text(rewritten)
    assert follower.read() == Follower(path).read()
    assert follower.starts == 2


def test_a_log_that_grows_in_odd_pieces_gives_the_rows_of_the_whole(tmp_path):
    path = tmp_path / "log.csv"
    text = LONG[:20_000].rpartition("\n")[0].replace("\n", "\r\n") + "\r\n"
    follower = Follower(path)
    for start in range(0, len(text), 397):
        with path.open("a", newline="") as file:
            file.write(text[start : start + 397])
        follower.read()
    assert [row.step for row in follower.rows] == list(range(text.count("\n") - 1))


def test_a_fifo_is_refused_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "log.csv")
    with pytest.raises(OSError, match="not a regular file"):
        Follower(tmp_path / "log.csv").read()


def test_events_are_read_without_heavy_libraries(tmp_path):
    path = write_events(tmp_path, [("loss", 1, 0.5)])
    script = (
        "import pathlib, sys, ckptd.scores; from ckptd.logs.tail import Tail;"
        "Tail(pathlib.Path(sys.argv[1])).read(id, lambda row: print(row.values));"
        "print({'torch', 'tensorflow', 'numpy', 'regex'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert output == "{'loss': 0.5}\nset()\n"
