"""Odd names, odd entries and reads that fail."""

import errno
import json
import os

import pytest

from ckptd import formats
from ckptd.discovery import Scanner, find_runs
from ckptd.model.layout import CAPTURED, HELD
from tests.discovery.runs import policy, runs_below, save, save_all, scan, states, steps


def fail_on(monkeypatch, owner, function, name, code):
    real = getattr(owner, function)

    def failing(path, *args, **kwargs):
        if os.path.basename(path) == name:
            raise OSError(code, os.strerror(code), str(path))
        return real(path, *args, **kwargs)

    monkeypatch.setattr(owner, function, failing)


@pytest.mark.parametrize("stem", ["two\nlines", "\x1b[2Jclear", os.fsdecode(b"\xff\xfe"), "{step}*[", "模型"])
def test_any_name_makes_a_series_with_a_plain_label(tmp_path, stem):
    save_all(tmp_path / stem, f"{stem}_1.pt", f"{stem}_2.pt")
    assert runs_below(tmp_path) == [stem]
    scanner = Scanner(tmp_path / stem, tmp_path)
    (series,) = scanner.scan(policy(), {}).series
    assert [each.step for each in series.checkpoints] == [1, 2]
    assert series.label.isascii() and series.label.isprintable()
    restarted = Scanner(tmp_path / stem, tmp_path, json.loads(json.dumps(scanner.dump_cache())))
    assert restarted.scan(policy(), {}).series == (series,)


def test_fifos_and_link_loops_are_passed_over(tmp_path):
    save(tmp_path / "model_1.pt")
    for name in ("model_2.pt", "model_1.pt.json", "last.ckpt"):
        os.mkfifo(tmp_path / name)
    (tmp_path / "model_3.pt").symlink_to("model_4.pt")
    (tmp_path / "model_4.pt").symlink_to("model_3.pt")
    run = scan(tmp_path)
    assert (steps(run), run.doubt) == ({"model_{step}.pt": [1]}, "")


def test_a_linked_run_is_named_and_not_followed_and_a_linked_data_set_is_passed_over(tmp_path):
    save_all(tmp_path / "scratch", "epoch_1.pt", "epoch_2.pt")
    save_all(tmp_path / "data", "train.pt", "features_1.pt")
    root = tmp_path / "exp"
    root.mkdir()
    for name in ("scratch", "data", "missing"):
        (root / name).symlink_to(tmp_path / name)
    troubles = {}
    assert list(find_runs(root, lambda _: policy(), on_trouble=troubles.__setitem__)) == []
    assert list(troubles) == [root / "scratch"]
    assert "symlink" in troubles[root / "scratch"]


@pytest.mark.parametrize("planted", [".ckptd", HELD, CAPTURED, f"{CAPTURED}/a.pt", "step_2", "out"])
def test_no_symlink_leads_the_scan_out_of_the_run(tmp_path, planted):
    inner = ("held/model_2.pt", "captured/a.pt/a-1.pt", "model_2.pt", "a.pt/a-1.pt", "a-1.pt", "net.pt")
    save_all(tmp_path / "outside", *inner)
    run = save(tmp_path / "run/model_1.pt").parent
    (run / planted).parent.mkdir(parents=True, exist_ok=True)
    (run / planted).symlink_to(tmp_path / "outside")
    found = scan(run, capture="out/net.pt")
    assert ([each.name for each in found.checkpoints], found.loose) == (["model_1.pt"], ())


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.EACCES])
@pytest.mark.parametrize(("owner", "function"), [(os, "lstat"), (formats, "inspect")])
def test_a_failed_read_is_unknown_and_never_absent(tmp_path, monkeypatch, owner, function, code):
    save_all(tmp_path, "G_1.pt", "G_2.pt", "D_2.pt")
    before = scan(tmp_path)
    for name in ("G_2.pt", "D_2.pt"):
        fail_on(monkeypatch, owner, function, name, code)
    scanner = Scanner(tmp_path, tmp_path)
    run = scanner.scan(policy(), before.sightings)
    assert states(run) == ["UNREADABLE", "COMPLETE", "UNREADABLE"]
    assert run.sightings == before.sightings
    monkeypatch.undo()
    assert scanner.scan(policy(), run.sightings) == before


def test_a_directory_checkpoint_that_cannot_be_listed_is_unreadable(tmp_path, monkeypatch):
    save_all(tmp_path, "step_1/net.pt", "step_2/net.pt")
    before = scan(tmp_path)
    fail_on(monkeypatch, os, "scandir", "step_2", errno.EIO)
    run = scan(tmp_path, before.sightings)
    assert (states(run), run.sightings) == (["COMPLETE", "UNREADABLE"], before.sightings)


def test_a_run_that_cannot_be_listed_is_in_doubt_and_stops_no_other(tmp_path, monkeypatch):
    save_all(tmp_path, "a/1.pt", "b/1.pt")
    before = scan(tmp_path / "a")
    fail_on(monkeypatch, os, "scandir", "a", errno.ESTALE)
    run = scan(tmp_path / "a", before.sightings)
    assert (os.strerror(errno.ESTALE) in run.doubt, run.sightings) == (True, before.sightings)
    trouble = []
    found = find_runs(tmp_path, lambda _: policy(), on_trouble=lambda path, _: trouble.append(path))
    assert (list(found), trouble) == ([tmp_path / "b"], [tmp_path / "a"])


def test_what_vanishes_during_a_scan_is_no_trouble(tmp_path, monkeypatch):
    save_all(tmp_path, "1.pt", "2.pt")
    inspect = formats.inspect

    def rotating(path, key):
        (tmp_path / "1.pt").unlink(missing_ok=True)
        return inspect(path, key)

    monkeypatch.setattr(formats, "inspect", rotating)
    run = scan(tmp_path)
    assert (steps(run), run.doubt, run.warnings) == ({"{step}.pt": [2]}, "", ())
    assert scan(tmp_path / "gone").doubt == ""
