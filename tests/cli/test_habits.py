import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import click
import pytest

from ckptd.cli import ckptd as root
from ckptd.daemon.logs import sentence
from tests.support import CKPTD, ckptd, make_run, wait_for


def commands(command=root, words=("ckptd",)):
    yield words, command
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            yield from commands(command.get_command(None, name), (*words, name))


def test_every_help_has_examples_that_parse():
    known = dict(commands())
    for words, command in known.items():
        if not command.add_help_option:
            continue
        _, found, text = command.get_help(click.Context(command)).partition("Example")
        examples = re.findall(r"\bckptd [^#|>)\n]*", text)
        assert found and examples, words
        for example in map(shlex.split, examples):
            name = max((each for each in known if tuple(example[: len(each)]) == each), key=len)
            assert not isinstance(known[name], click.Group), example
            known[name].make_context("ckptd", example[len(name) :])


def test_help_loads_no_heavy_library():
    script = "import sys, ckptd.cli\ntry: ckptd.cli.main()\nfinally: print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True)
    assert "completion" in done.stdout
    assert not {"rich", "pydantic", "torch", "numpy", "structlog"} & set(done.stderr.split())


def test_version():
    assert re.fullmatch(r"ckptd \d+\.\d+\S* \((C kernel|torch), .*\)\n", ckptd("--version").stdout)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("wacth run", "Did you mean `ckptd watch`?"),
        ("restore run", "Did you mean `ckptd trash restore`?"),
        ("plan run --max-save 0", "'--max-save': '0' must be a whole number"),
        ("watch run --keep-last many", "'--keep-last': 'many' must be"),
        ("plan run --best-by score", "'--best-by': cannot tell whether"),
        ("plan run --average last:0", "'--average': '0' must be"),
        ("plan run --average best:2", "add --best-by"),
        ("average run -o a.pt --last 0", "'--last': '0' must be"),
        ("average run -o a.pt --best 2", "add --by METRIC"),
        ("average run -o a.pt --best 2 --last 2", "one of --last, --best and --running"),
        ("average run -o a.pt --last 2 --weights ema", "--decay 0.9"),
        ("average run -o a.pt --last 2 --weights cubic", "ckptd: --weights: 'cubic' must be"),
        ("average run -o a.pt --last 2 --weights 1,2,3", "3 --weights do not fit"),
        ("average run -o a.pt --last 2 --from-step 2 --to-step 1", "--from-step is after --to-step"),
        ("average run -o a.pt --soup greedy --by val_loss", "needs --evaluate"),
        ("average run -o a.pt --last 2 --evaluate true", "ckptd: --evaluate: one argument"),
    ],
)
def test_a_mistake_is_named_as_it_was_typed(line, words):
    make_run("run", [1, 2])
    assert words in ckptd(*line.split(), status=2).stderr


def test_bash_completes_commands_and_flags(pane):
    pane.type('eval "$(ckptd completion bash)"; echo ready$?')
    pane.wait_for("ready0")
    pane.tmux("send-keys", "ckptd hist", "Tab")
    pane.wait_for("ckptd history")
    pane.tmux("send-keys", "--", "--js", "Tab")
    pane.wait_for("ckptd history --json")


def test_quiet_and_verbose_go_before_or_after_the_command():
    make_run("run", [1])
    assert ckptd("-q", "watch", "run", "--once", "--dry-run").stderr == ""
    assert ckptd("watch", "run", "--once", "--dry-run", "-q").stderr == ""
    assert "stopping" in ckptd("-v", "watch", "run", "--once", "--dry-run").stderr


@pytest.mark.parametrize("line", ["--help", "plan run", "plan run --json", "latest run"])
@pytest.mark.thorough
def test_a_closed_pipe_is_no_error(line):
    make_run("run", [1])
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([CKPTD, *line.split()], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.thorough
def test_ctrl_c_ends_a_command_quietly():
    make_run("run", [1, 2])
    evaluate = "sh -c 'touch started; exec sleep 60' {checkpoint}"
    command = [CKPTD, "average", "run", "--last", "2", "-o", "a.pt", "--evaluate", evaluate]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        wait_for(Path("started").exists)
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == (b"", 130)
    assert sorted(os.listdir()) == ["run", "started"]


@pytest.mark.thorough
def test_average_shows_a_bar_and_says_what_went_in(pane):
    make_run("run", [1, 2, 3])
    pane.tmux("pipe-pane", f"cat > {shlex.quote(os.path.abspath('written'))}")
    pane.type("ckptd average run --last 5 -o a.pt > printed; echo status$?")
    pane.wait_for(
        "Averaged 3 checkpoints in run: ckpt_1.pt, ckpt_2.pt, ckpt_3.pt",
        "--last asked for 5, but only 3",
        "status0",
    )
    wait_for(lambda: re.search(rb"Averaging.*100%", Path("written").read_bytes()))
    assert Path("printed").read_text() == "a.pt\n"


def test_log_lines_give_a_policy_once(odd_name):
    make_run(Path("exp", odd_name), [1, 2])
    (make_run("exp/own", [1, 2]) / "ckptd.toml").write_text("[keep]\nlast = 9")
    log = ckptd("watch", "exp", "--once", "--dry-run").stderr
    assert log.count("Remove nothing") == log.count("Keep the 9 newest") == 1
    assert r"exp/[bold]$\x$\x1b[31m\n'\udcff.ckptd/averaged/last5.pt (steps 1, 2)" in log


@pytest.mark.parametrize(
    ("fields", "line"),
    [
        ({"run": "/r", "checkpoint": "/r/1.pt", "reason": "old", "bytes": 2000}, "/r/1.pt: old (2 KB)"),
        ({"run": "/r", "metric": "bleu", "score": 31.123456}, "/r (bleu 31.123)"),
        ({"run": "/r", "job": "verify", "retry_in": 120.0}, "/r (job verify, retry in 2 minutes)"),
        ({"run": "/r", "count": 2, "checkpoints": "a, b"}, "2 checkpoints in /r (a, b)"),
    ],
)
def test_an_event_reads_as_a_sentence(fields, line):
    assert sentence(fields) == line
