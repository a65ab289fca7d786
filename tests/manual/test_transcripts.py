"""Each page's `console` blocks run in order, in a fresh directory, and print what the page shows.

A block whose first line is a comment such as `# config.toml` is written to that file. A command must succeed,
unless `echo $?` follows it. `make manual` puts the real output in the place of any that differs.
"""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

import pytest

from ckptd.discovery.series.settling import SETTLE_LOCAL
from ckptd.system.command import _ENVIRONMENT
from tests import inprocess
from tests.manual.pages import BLOCK, PAGES, ROOT, blocks, name_of

REWRITE = bool(os.environ.get("CKPTD_REWRITE_MANUAL"))
# The pages show this in place of the test's directory.
SHOWN_DIRECTORY = "/home/ada"
ENVIRONMENT = {"COLUMNS": "110", "LC_ALL": "C.UTF-8", "HF_HUB_OFFLINE": "1", "LOGNAME": "ada"}
STEP = re.compile(r"^\$ (?P<command>.*)\n(?P<shown>(?:(?!\$ ).*\n)*)", re.MULTILINE)
# What differs from one run of the tests to the next.
INCIDENTAL = re.compile(
    r"\d{4}-\d\d-\d\d[ T][\d:.]+Z?|\d+ s ago"  # times
    r"|pid \d+ on \S+|from \S+:/|\b[0-9a-f]{12,}[-\w]*"  # processes, hosts and IDs
    r"|disk has \S+ \S+|\(C kernel.*\)"  # the machine
)
NUMBER = re.compile(r"\d+(?:\.\d+)?")


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """What a reader has after `python make_runs.py` in a copy of `examples/manual/`."""
    directory = shutil.copytree(ROOT / "examples/manual", tmp_path_factory.mktemp("manual") / "examples")
    with pytest.MonkeyPatch.context() as patch, chdir(directory):
        patch.syspath_prepend(directory)
        patch.setattr("torch.set_num_threads", lambda _: None)
        runpy.run_path("make_runs.py", run_name="__main__")
    return directory


def shell(command, given=""):
    """`ls` prints columns, as it does on a terminal."""
    script = f'ls() {{ command ls -C -T 0 "$@"; }}; {command}'
    return subprocess.run(
        ["bash", "-c", script], input=given, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def run(command):
    """Returns the status and all that was printed. ckptd runs in this process, unless it needs a shell."""
    first, _, rest = command.replace("$PWD", os.getcwd()).partition(" | ")
    if not first.startswith("ckptd ") or first.startswith("ckptd run ") or re.search(r"[$*>&;]", first):
        done = shell(command)
        if command.startswith("python train"):
            # A reader types the next command after the last checkpoint has settled.
            time.sleep(SETTLE_LOCAL)
        return done.returncode, done.stdout
    done = inprocess.command(shlex.split(first, comments=True)[1:], merged=not rest)
    return done.returncode, done.stderr + (shell(rest, done.stdout).stdout if rest else done.stdout)


def is_alike(printed, shown):
    """Spacing does not count. Sizes and losses may move a little, with torch's version and the processor."""
    outputs = [INCIDENTAL.sub("", each) for each in (printed, shown)]
    if REWRITE:
        return outputs[0] == outputs[1]
    words = ["".join(NUMBER.sub("0", each).split()) for each in outputs]
    numbers = [list(map(float, NUMBER.findall(each))) for each in outputs]
    return words[0] == words[1] and numbers[0] == pytest.approx(numbers[1], rel=0.01)


def played(transcript):
    """The transcript with the real output, wherever that differs from what it shows."""
    steps, status, result = STEP.findall(transcript), 0, ""
    for index, (command, shown) in enumerate(steps):
        if command == "echo $?":
            printed = f"{status}\n"
        else:
            status, printed = run(command)
            assert status == 0 or "echo $?" in dict(steps[index + 1 : index + 2]), f"$ {command}\n{printed}"
        printed = re.sub(r" +\n", "\n", printed.replace(str(Path.cwd()), SHOWN_DIRECTORY))
        result += f"$ {command}\n{shown if is_alike(printed, shown) else printed}"
    return result


def performed(block):
    if block["language"] == "console":
        return f"```console\n{played(block['text'])}```"
    if file := re.match(r"# (\S+\.\w+)\n", block["text"]):
        Path(file[1]).write_text(block["text"])
    return block[0]


def case(page):
    """A page that starts Python imports torch or a trainer anew each time."""
    is_slow = re.search(r"(?m)^\$ .*\bpython\b", "".join(blocks(page, "console")))
    return pytest.param(page, id=name_of(page), marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.rotation
@pytest.mark.parametrize("page", [case(page) for page in PAGES if blocks(page, "console")])
@pytest.mark.thorough
def test_each_command_prints_what_the_page_shows(page, examples, tmp_path, monkeypatch, clock):
    monkeypatch.chdir(shutil.copytree(examples, tmp_path / "ada"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    # An evaluation gets the environment that ckptd had when it started.
    monkeypatch.setitem(_ENVIRONMENT, "PATH", os.environ["PATH"])
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    clock.jumps = True
    real = BLOCK.sub(performed, page.read_text())
    if REWRITE:
        page.write_text(real)
    assert page.read_text() == real, "`make manual` writes the real output to the page"
