import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from ckptd.cli.live.rows import sparkline
from ckptd.model.text import size_text
from tests.support import SETTLED, backdate, ckptd, make_run, save, wait_for

COLOUR = re.compile(r"\x1b\[(?:\d+;)*(?:3[0-8]|9[0-7])[;m]")


def row(pattern):
    return lambda screen: re.search(pattern, screen, re.MULTILINE)


@pytest.mark.slow
def test_the_view_follows_a_run_through_a_resize_and_gives_the_terminal_back(pane):
    run = make_run("exp/a", [1, 2, 3, 4, 5], [0.9, 0.2, 0.3, 0.6, 0.7])
    freed = size_text(sum((run / f"ckpt_{step}.pt").stat().st_size for step in (1, 4)))
    pane.type("export COLUMNS LINES")
    pane.type(
        "stty -g > before; ckptd watch exp --max-save 2 --set rotates=0 --best-by val_loss; stty -g > after"
    )
    screen = pane.wait_for(
        # The two removed checkpoints are still in the sparkline, and their bytes are freed.
        row(rf"^a +5 .* val_loss +0\.2 +█▁▂▅▆ +3 +[\d.]+ KB +{re.escape(freed)}$"),
        row(r"best2\.val_loss\.pt +current +steps 2, 3"),
        row(r"remove +a/ckpt_1\.pt: val_loss ranks #5"),
        "Keep the 2 best by val_loss",
    )
    assert screen.splitlines()[23].startswith("Undo: ckptd trash restore exp ")
    assert COLOUR.search(pane.screen("-e"))

    with open(run / "log.csv", "a") as log:
        log.write("6,0.1\n")
    save(run / "ckpt_6.pt", 6, fresh=True)
    pane.wait_for(row(r"^a +6 .* 0\.1 "), row("current +steps 2, 6"))

    for width, height in ((44, 8), (10, 3), (140, 40)):
        pane.tmux("resize-window", "-x", width, "-y", height)
        pane.wait_for(
            lambda screen, last=height - 1: screen.startswith("ckptd") and "Undo" in screen.split("\n")[last],
            *[row(r"^a +6 ")] * (height > 3),
        )

    pane.press("C-c")
    pane.wait_for("stopped", "how to undo it: ckptd history exp")
    assert (
        wait_for(lambda: Path("after").exists() and Path("after").read_text()) == Path("before").read_text()
    )
    assert (pane.ask("alternate_on"), pane.ask("cursor_flag")) == ("0", "1")


@pytest.mark.slow
def test_no_colour_odd_names_warnings_and_a_redirected_log(pane, odd_name):
    make_run(Path("exp", odd_name), [1, 2], [0.5, 0.4])
    pane.type(
        "NO_COLOR=1 ckptd watch exp --dry-run --max-save 1 --set rotates=false --best-by val_los:min 2> log"
    )
    pane.wait_for("DRY RUN", r"[bold]$\x$\x1b[31m\n'\udcff", row(r"Did\s+you\s+mean\s+val_loss"))
    assert not COLOUR.search(pane.screen("-e"))
    assert "Did you mean val_loss?" in Path("log").read_text()


@pytest.mark.slow
def test_a_second_watch_says_that_it_stands_by_and_counts_what_is_there(pane, watch):
    run = make_run("exp/lightning_logs/version_0/checkpoints", [1, 2])
    first = watch(Path("exp").resolve(), "--max-save", "2")
    first.wait_for_event("average")
    # While the acting daemon is stopped, a third save makes one removal due.
    first.process.send_signal(signal.SIGSTOP)
    make_run(run, [3])
    pane.type("ckptd watch exp --max-save 2 --set rotates=false")
    pane.wait_for("ckptd STANDING BY 1 run", row(r"^version_0 +3 .* 3 +[\d.]+ KB"), "standing by version_0: ")
    first.process.send_signal(signal.SIGCONT)


@pytest.mark.slow
def test_the_first_words_give_the_policy_of_the_roots_own_file(pane):
    os.mkdir("exp")
    Path("exp/ckptd.toml").write_text("keep.max_save = 7")
    pane.type("ckptd watch exp 2> log")
    pane.wait_for("No checkpoints yet", "Keep the 7 newest")
    assert "watching exp: Keep the 7 newest" in Path("log").read_text()


@pytest.mark.thorough
def test_emptying_the_trash_asks_in_a_terminal(pane):
    make_run("run", [1, 2, 3])
    ckptd("watch", "--once", "run", "--max-save", "1")
    pane.type("ckptd trash empty run")
    pane.wait_for("Delete 2 checkpoints for good?")
    pane.type("n")
    pane.wait_for("Aborted")
    pane.type("ckptd trash empty --yes run")
    pane.wait_for("deleted 2 checkpoints")


@pytest.mark.slow
def test_ctrl_z_gives_the_terminal_back_until_fg(pane):
    os.mkdir("exp")
    pane.type("ckptd watch exp")
    pane.wait_for("No checkpoints yet", "Remove nothing")
    pane.press("C-z")
    pane.wait_for("Stopped")
    assert (pane.ask("alternate_on"), pane.ask("cursor_flag")) == ("0", "1")
    pane.type("fg")
    pane.wait_for("Undo:")


@pytest.mark.slow
def test_a_fault_in_the_view_does_not_stop_the_daemon(pane):
    os.mkdir("exp")
    broken = "import ckptd.cli.live.monitor as view, ckptd.cli as cli; view.frame = None; cli.main()"
    pane.type(f"python -c '{broken}' watch exp")
    pane.wait_for("live view failed")
    make_run("exp/a", [1])
    pane.wait_for("exp/a/ckpt_1.pt")


@pytest.mark.parametrize(("flag", "line"), [("--plain", "watching exp: Remove"), ("--log-json", '{"root"')])
@pytest.mark.slow
def test_a_terminal_can_have_log_lines(pane, flag, line):
    os.mkdir("exp")
    pane.type(f"ckptd watch exp {flag}")
    pane.wait_for(line)
    assert pane.ask("alternate_on") == "0"


@pytest.mark.slow
def test_500_runs_show_the_most_recently_active_first(pane):
    first = save("first.pt", 1)
    for number in range(500):
        os.makedirs(f"exp/run{number}")
        backdate(shutil.copy(first, f"exp/run{number}/ckpt_1.pt"), SETTLED - 1000 + number)
    pane.type("ckptd watch exp --dry-run")
    screen = pane.wait_for("500 runs", "more runs")
    shown = [int(number) for number in re.findall(r"^run(\d+) ", screen, re.MULTILINE)]
    assert len(shown) > 8
    assert shown == list(range(499, 499 - len(shown), -1))
    assert f"and {500 - len(shown)} more runs" in screen

    save("exp/run7/ckpt_2.pt", 2, fresh=True)
    pane.wait_for(row(r"^run +step.*\nrun7 +2 "))


@pytest.mark.parametrize(
    ("scores", "line"),
    [
        ([], ""),
        ([0.0, 0.0], "▁▁"),
        ([8, 1, 5], "█▁▅"),
        (range(400), "▁▃▆█"),
        ([1e308] * 7 + [-1e308], "███▁"),
    ],
)
def test_sparkline(scores, line):
    assert sparkline(list(scores), 4, ascii_only=False) == line
