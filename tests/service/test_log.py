import json
import os
import shutil
from pathlib import Path

import pytest

from ckptd.daemon.watch.observer import RootObserver
from tests.support import ckptd, make_run, once, wait_for


@pytest.mark.filterwarnings("ignore:Callback with id")
def test_a_run_that_is_moved_into_a_new_directory_is_still_watched(tmp_path):
    for number in range(10):
        (tmp_path / f"run{number}").mkdir()
    observer, trees = RootObserver(tmp_path, lambda: None), set()
    moved = [tmp_path / f"old{number}/a/run" for number in range(10)]
    for number, target in enumerate(moved):
        target.parent.mkdir(parents=True)
        (tmp_path / f"run{number}").rename(target)
    wait_for(lambda: trees.update(observer.drain().trees) or trees & {str(tmp_path), str(tmp_path / "run9")})
    written = set()

    def all_are_heard():
        for target in moved:
            (target / "log").write_text("more")
        written.update(observer.drain().written)
        return written == set(map(str, moved))

    wait_for(all_are_heard, timeout=30)
    observer.close()


@pytest.mark.slow
def test_no_warning_of_a_library_reaches_the_log_from_the_daemon_or_a_worker(tmp_path):
    make_run(tmp_path / "exp", [1, 2])
    # Each process warns when it opens a checkpoint, as a library might, and leaves a mark that it did.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, warnings\n"
        "def hook(event, arguments):\n"
        "    if event == 'open' and str(arguments[0]).endswith('ckpt_2.pt'):\n"
        f"        os.makedirs(f'{tmp_path}/warned/{{os.getpid()}}', exist_ok=True)\n"
        "        warnings.warn('raw words', RuntimeWarning)\n"
        "sys.addaudithook(hook)\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    said = ckptd("watch", "--once", "--log-json", tmp_path / "exp", env=environment).stderr
    assert len(os.listdir(tmp_path / "warned")) > 1
    assert "raw words" not in said


def test_a_name_that_is_not_utf8_gives_strict_json(tmp_path):
    make_run(tmp_path / "plain", [1, 2]).rename(tmp_path / os.fsdecode(b"caf\xe9"))
    events = once(tmp_path, "--max-save", 1)
    documents = [json.loads(ckptd(command, "--json", tmp_path).stdout) for command in ("plan", "status")]
    for document in (events, *documents):
        # A lone surrogate, which strict parsers refuse, cannot be encoded.
        assert rb"caf\\udce9" in json.dumps(document, ensure_ascii=False).encode()


@pytest.mark.slow
def test_no_worker_dies_when_its_run_is_deleted_under_it(tmp_path, watch, monkeypatch):
    monkeypatch.setenv("CKPTD_NO_KERNEL", "1")
    run = make_run(tmp_path / "exp/run", [1, 2])
    daemon = watch(tmp_path / "exp", cwd=run)
    # The new worker now starts, and loads torch.
    daemon.wait_for(lambda: [each for each in daemon.seen("job started") if "average" in each["job"]])
    daemon.wait_for(
        lambda: any("libtorch" in Path(f"/proc/{each.pid}/maps").read_text() for each in daemon.workers())
    )
    for each in list(run.parent.iterdir()):
        shutil.rmtree(each, ignore_errors=True)
    make_run(run, [3, 4])
    daemon.wait_for_event("average", steps=[3, 4])
    assert [line for line in daemon.lines if "died" in line or not line.startswith("{")] == []
