"""What scans make of time: settling, overwrites, copies, rewinds, held links and the cache."""

import json
import os
import shutil
import time

import pytest
from msgspec.structs import replace

from ckptd import formats
from ckptd.discovery import Scanner
from ckptd.model.layout import CAPTURED, HELD
from tests.discovery.runs import (
    DAY,
    HOUR,
    cut,
    optimizer,
    policy,
    save,
    save_all,
    scan,
    states,
    steps,
    weights,
)


def lineages(run):
    return [(each.superseded, [one.step for one in each.checkpoints]) for each in run.series]


def test_a_fresh_file_is_changing_and_an_old_one_is_not(tmp_path):
    save(tmp_path / "1.pt", ago=100)
    save(tmp_path / "2.pt", ago=20)
    run = scan(tmp_path, settle_for=60)
    assert states(run) == ["COMPLETE", "CHANGING"]
    assert 0 < run.settles_in <= 40


def test_a_whole_file_that_was_renamed_in_counts_at_once_and_for_good(tmp_path):
    renamed = [save(tmp_path / "1.pt"), save(tmp_path / "2.pt")]
    cut(renamed[1])
    scanner, slow = Scanner(tmp_path, tmp_path), policy(settle_for=60)
    assert states(scanner.scan(slow, {}, renamed=renamed)) == ["COMPLETE", "CHANGING"]
    assert states(scanner.scan(slow, {})) == ["COMPLETE", "CHANGING"]


@pytest.mark.parametrize(("remote", "ago"), [(True, 100), (False, -HOUR)])
def test_a_time_that_cannot_be_trusted_is_waited_out(tmp_path, remote, ago):
    save(tmp_path / "1.pt", ago=HOUR)
    save(tmp_path / "2.pt", ago=ago)
    scanner, brief = Scanner(tmp_path, tmp_path), policy(settle_for=0.05)
    first = scanner.scan(brief, {}, remote=remote)
    assert states(first) == ["COMPLETE", "CHANGING"]
    time.sleep(first.settles_in)
    save(tmp_path / "2.pt", ago=ago - 1)
    second = scanner.scan(brief, {}, remote=remote)
    assert states(second) == ["COMPLETE", "CHANGING"]
    time.sleep(second.settles_in + 0.01)
    third = scanner.scan(brief, {}, remote=remote)
    assert (states(third), third.settles_in) == (["COMPLETE"] * 2, None)


def test_nothing_changes_in_a_second_scan(tmp_path):
    save_all(tmp_path, "1.pt", "2.pt")
    cut(save(tmp_path / "3.pt"))
    first = scan(tmp_path)
    assert scan(tmp_path, first.sightings) == first == scan(tmp_path)


def test_an_overwritten_checkpoint_is_a_new_save(tmp_path):
    save_all(tmp_path, "1.pt", "2.pt", ago=60)
    before = scan(tmp_path)
    save(tmp_path / "2.pt", weights(5))
    old, new = before.checkpoints[1], scan(tmp_path, before.sightings).checkpoints[1]
    assert (new.identity != old.identity, new.time > old.time, new.ordinal) == (True, True, 3)


def test_ordinals_count_saves_that_the_trainer_has_removed(tmp_path):
    sightings = {}
    for step in (1, 2, 3):
        (tmp_path / f"{step - 1}.pt").unlink(missing_ok=True)
        cut(save(tmp_path / f"{step}.pt"))
        sightings = scan(tmp_path, sightings).sightings
        save(tmp_path / f"{step}.pt")
        run = scan(tmp_path, sightings)
        sightings = run.sightings
        assert [each.ordinal for each in run.checkpoints] == [step]
    assert list(sightings) == ["3.pt"]


def test_a_copy_that_lost_its_times_is_recognised_by_its_bytes(tmp_path):
    for step in (1, 2):
        save(tmp_path / f"a/{step}.pt", weights(step), ago=DAY)
    before = scan(tmp_path / "a")
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    save(copy / "2.pt", weights(9))
    after = Scanner(copy, copy).scan(policy(), before.sightings, copied=True)
    same = [
        old.identity == new.identity for old, new in zip(before.checkpoints, after.checkpoints, strict=True)
    ]
    assert same == [True, False]
    assert scan(copy, after.sightings).checkpoints[0].time == before.checkpoints[0].time


def test_a_file_that_ckptd_rewrote_is_the_same_save_at_once(tmp_path):
    save(tmp_path / "1.pt", {"model": weights(), "optimizer": optimizer()}, ago=DAY)
    save(tmp_path / "2.pt", {"model": weights(), "optimizer": optimizer()}, ago=HOUR)
    before = scan(tmp_path)
    save(tmp_path / "1.pt", {"model": weights()})
    stamps = (*before.sightings["1.pt"].stamps, scan(tmp_path).sightings["1.pt"].stamps[0])
    stored = before.sightings | {"1.pt": replace(before.sightings["1.pt"], stamps=stamps)}
    after = scan(tmp_path, stored, settle_for=60)
    assert (lineages(after), states(after)) == ([(False, [1, 2])], ["COMPLETE"] * 2)
    assert after.checkpoints[0].identity == before.checkpoints[0].identity
    assert [each.optimizer_inside for each in after.checkpoints] == [False, True]


def test_a_copy_in_reverse_order_is_no_rewind(tmp_path):
    for step in (20, 40, 60):
        save(tmp_path / f"{step}.pt", ago=step)
    run = scan(tmp_path)
    assert (lineages(run), run.warnings) == ([(False, [20, 40, 60])], ())


def test_a_rewind_splits_the_series_and_is_remembered_without_its_evidence(tmp_path):
    save_all(tmp_path, "5.pt", "80.pt", "90.pt", ago=DAY)
    save_all(tmp_path, "10.pt", "20.pt", ago=HOUR)
    run = scan(tmp_path)
    assert lineages(run) == [(True, [80, 90]), (False, [5, 10, 20])]
    assert "steps 80 to 90" in run.warnings[0]

    (tmp_path / "10.pt").unlink()
    (tmp_path / "20.pt").unlink()
    save_all(tmp_path, "90.pt", "100.pt")
    assert lineages(scan(tmp_path, run.sightings)) == [(True, [80]), (False, [5, 90, 100])]


def test_each_rewind_leaves_a_series_with_all_that_it_passed_over(tmp_path):
    for step, ago in {90: 2 * DAY, 50: DAY, 60: HOUR + 60, 10: HOUR}.items():
        save(tmp_path / f"{step}.pt", ago=ago)
    assert lineages(scan(tmp_path)) == [(True, [90]), (True, [50, 60]), (False, [10])]


def test_two_saves_within_one_epoch_are_no_rewind(tmp_path):
    save(tmp_path / "epoch=1-loss=0.5.ckpt", ago=DAY)
    save(tmp_path / "epoch=1-loss=0.4.ckpt")
    run = scan(tmp_path)
    assert (lineages(run), run.checkpoints[-1].name) == ([(False, [1, 1])], "epoch=1-loss=0.4.ckpt")


@pytest.mark.parametrize("form", ["model_{}.pt", "step_{}/net.pt"])
def test_a_held_link_outlives_the_trainers_rotation(tmp_path, form):
    for step in (1, 2):
        original, held = save(tmp_path / form.format(step)), tmp_path / HELD / form.format(step)
        held.parent.mkdir(parents=True, exist_ok=True)
        held.hardlink_to(original)
    before = scan(tmp_path)
    name = before.checkpoints[0].name
    (tmp_path / name).rename(tmp_path / ".gone")
    after = scan(tmp_path, before.sightings)
    assert [each.path for each in after.checkpoints] == [f"{HELD}/{name}", before.checkpoints[1].name]
    assert after.checkpoints[0].source == f"{HELD}/{form.format(1)}"
    assert after.sightings == before.sightings


def test_captured_copies_are_a_settled_series(tmp_path):
    save(tmp_path / "L0.1_QF10.pth")
    save_all(tmp_path / CAPTURED / "L0.1_QF10.pth", "L0.1_QF10-9.pth", "L0.1_QF10-10.pth")
    run = scan(tmp_path, capture="L0.1_QF10.pth", settle_for=60)
    assert (list(steps(run).values()), states(run)) == ([[9, 10]], ["COMPLETE"] * 2)
    assert (run.series[0].label, run.series[0].suffix) == ("L0.1_QF10", ".pth")
    assert run.loose[0].state.name == "CHANGING"


def test_a_dumped_cache_spares_a_new_process_every_read(tmp_path, monkeypatch):
    save(tmp_path / "1.pt", {"model": weights(), "loss": float("inf")})
    save(tmp_path / "step_2/net.pt")
    scanner = Scanner(tmp_path, tmp_path)
    first = scanner.scan(policy(), {})
    dump = json.loads(json.dumps(scanner.dump_cache()))
    assert scanner.dump_cache() is None

    monkeypatch.setattr(formats, "inspect", lambda *_: pytest.fail("read again"))
    restarted = Scanner(tmp_path, tmp_path, dump)
    assert restarted.scan(policy(), {}) == first
    assert restarted.dump_cache() is None


@pytest.mark.parametrize("age", [60, DAY])
def test_a_second_scan_reads_no_checkpoint_whether_the_run_is_live_or_finished(tmp_path, monkeypatch, age):
    os.utime(save(tmp_path / "1.pt"), (time.time() - age,) * 2)
    scanner = Scanner(tmp_path, tmp_path)
    first = scanner.scan(policy(), {})
    monkeypatch.setattr(formats, "inspect", lambda *_: pytest.fail("read again"))
    assert scanner.scan(policy(), first.sightings) == first


@pytest.mark.parametrize("junk", [7, {"version": 1}, {"version": 1, "weights_key": [], "readings": "AAAA"}])
def test_a_damaged_cache_is_ignored(tmp_path, junk):
    save(tmp_path / "1.pt")
    assert steps(Scanner(tmp_path, tmp_path, junk).scan(policy(), {})) == {"{step}.pt": [1]}
