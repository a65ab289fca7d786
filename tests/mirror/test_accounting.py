"""The mirror holds all that a resume needs, or says what it lacks."""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch

import ckptd
from ckptd.model.errors import CkptdWarning
from ckptd.remote import prefix
from tests import support
from tests.inprocess import configured, reconcile
from tests.mirror.support import copies, mirrored, steps, stored, train
from tests.support import SETTLED, backdate, save, save_directory, weight_of

BEST = 'max_save = 1, best_by = "val_loss"'


def naming_the_best(run, step, best):
    state = save_directory(run, step) / "trainer_state.json"
    state.write_text(json.dumps({"global_step": step, "best_model_checkpoint": f"{run}/checkpoint-{best}"}))
    backdate(state.parent, SETTLED + step)


def test_the_trainers_best_stays_in_the_mirror_and_comes_with_a_resume(run, disk, new):
    for step, best in [(1, 1), (2, 1), (3, 3), (4, 3)]:
        naming_the_best(run, step, best)
        reconcile(run, mirrored(disk, "max_save = 1"))
        assert [each.step for each in copies(disk)] == sorted({step, best})
    ckptd.fetch(f"{disk}/run", new)
    assert sorted(os.listdir(new)) == ["checkpoint-3", "checkpoint-4"]

    (Path(disk) / f"run/.ckptd-copies/manifests/{copies(disk)[0].id}.json").unlink()
    with pytest.warns(CkptdWarning, match="a resume from checkpoint-4 needs checkpoint-3"):
        ckptd.fetch(f"{disk}/run", new.with_name("third"))


def test_a_save_with_only_some_ranks_is_status_1_and_one_that_is_cut_short_is_not(run, disk):
    train(run, {1: 0.1, 2: 0.1})
    os.truncate(run / "ckpt_2.pt", 100)
    backdate(run / "ckpt_2.pt", SETTLED)
    support.once("-c", configured(run, mirrored(disk)))
    assert "incomplete" in ckptd.plan(run).runs[0].mirror.left_out["ckpt_2.pt"]

    save(run / "global_step_3/actor/model_world_size_2_rank_1.pt", 1)
    backdate(run / "global_step_3", SETTLED)
    done = support.ckptd("watch", "--once", "-c", configured(run, mirrored(disk)), status=1)
    assert "global_step_3 is not mirrored" in done.stderr and "other nodes" in done.stderr
    assert "up to date" not in support.ckptd("status", run).stdout


def test_each_other_file_has_its_reason(run, disk):
    train(run, {1: 0.1})
    (run / "plot.png").write_bytes(b"x")
    (run / "samples").mkdir()
    (run / "vocab.json").write_bytes(b" " * 17_000_000)
    assert reconcile(run, mirrored(disk)).said("vocab.json is not mirrored, since it is larger than")
    assert ckptd.plan(run).runs[0].mirror.left_out.keys() == {"plot.png", "samples", "vocab.json"}


@pytest.mark.parametrize("mirrored_steps", [(), (1, 2)])
def test_fetch_gives_the_disks_save_where_that_is_ahead(run, disk, mirrored_steps):
    reconcile(train(run, dict.fromkeys(mirrored_steps, 0.1)), mirrored(disk))
    train(run, {3: 0.1})
    with pytest.warns(CkptdWarning, match="is ahead of"):
        assert ckptd.fetch(f"{disk}/run", run) == run / "ckpt_3.pt"


def test_an_old_save_that_was_copied_without_its_time_is_not_ahead(run, disk, new):
    reconcile(train(run, {1: 0.1, 2: 0.1}), mirrored(disk))
    new.mkdir(parents=True)
    backdate(Path(shutil.copy(run / "ckpt_1.pt", new)), SETTLED)
    assert ckptd.fetch(f"{disk}/run", new) == new / "ckpt_2.pt"


def test_a_fetched_run_is_not_ended_by_its_old_marker(run, disk, new):
    config = mirrored(disk, local='done = { marker = "done.json" }')
    (train(run, {1: 0.1}) / "done.json").write_text("{}")
    reconcile(run, config)
    assert ckptd.plan(run).runs[0].done
    ckptd.fetch(f"{disk}/run", new)
    reconcile(new, config)
    assert (new / "done.json").exists() and not ckptd.plan(new).runs[0].done


def test_lightnings_versions_are_one_run_and_the_logs_beside_checkpoints_come_too(run, to, new):
    for version, losses in enumerate([{1: 0.1, 2: 0.5}, {3: 0.4}]):
        place = train(run / f"version_{version}/checkpoints", losses)
        (place / "log.csv").rename(place.parent / "log.csv")
        (place.parent / "hparams.yaml").write_text("lr: 0.1\n")
    reconcile(run, mirrored(to, BEST))
    assert ckptd.fetch(f"{to}/run", new) == new / "version_1/checkpoints/ckpt_3.pt"
    assert {"hparams.yaml", "log.csv"} < set(os.listdir(new / "version_1"))
    # Nothing is written outside the directory that was named.
    ckptd.fetch(f"{to}/run/version_0/checkpoints", new / "alone/checkpoints")
    assert not (new / "alone/log.csv").exists()


def test_the_copies_of_a_renamed_run_follow_it(run, to, new):
    config = mirrored(to, BEST, local='keep = { max_save = 1, trash_for = "0s" }')
    reconcile(train(run / "a", {1: 0.1, 2: 0.5}).parent, config)
    (run / "a").rename(run / "b")
    reconcile(run, config)
    assert weight_of(ckptd.fetch(f"{to}/run/b", new, best="val_loss")) == 1
    with pytest.warns(CkptdWarning, match="nothing to fetch"):
        assert ckptd.fetch(f"{to}/run/a", new / "a", missing_ok=True) is None


def test_a_root_that_is_a_symlink_has_its_own_name_with_flags_too(run, disk, tmp_path):
    (tmp_path / "exp").symlink_to(train(run, {1: 0.1}))
    support.once(tmp_path / "exp", "--mirror", disk)
    assert (Path(disk) / "exp/ckpt_1.pt").exists()


@pytest.mark.parametrize("typed", ["run/lr_0.1", "runs/lr0.1", "lr0.1", "run/run/lr0.1"])
def test_a_first_start_says_where_it_looked_and_names_a_near_miss(run, to, new, typed):
    reconcile(train(run / "lr0.1", {1: 0.1}).parent, mirrored(to))
    done = support.ckptd("fetch", f"{to}/{typed}", new, "--missing-ok")
    assert done.stdout == ""
    assert f"nothing to fetch at {to}/{typed}; {to}/run/lr0.1 has copies" in done.stderr


def test_top_and_fetch_rank_all_the_runs_of_a_mirror(run, to, new):
    train(run / "a", {1: 0.3, 2: 0.5})
    log = train(run / "b", {1: 0.2, 2: 0.9}, value=10) / "log.csv"
    log.write_text(log.read_text().replace("val_loss", "eval_loss"))
    reconcile(run, mirrored(to))
    rows = json.loads(support.ckptd("top", to, "--by", "val_loss", "--json").stdout)["rows"]
    assert [(row["path"], row["score"]) for row in rows] == [
        (f"{to}/run/b/ckpt_1.pt", 0.2),
        (f"{to}/run/a/ckpt_1.pt", 0.3),
    ]
    assert "ckpt_1.pt" in support.ckptd("top", f"{to}/run", "--by", "val_loss").stdout
    assert weight_of(ckptd.fetch(to, new, best="val_loss")) == 11
    with pytest.raises(ckptd.UsageError, match="is not a run"):
        ckptd.fetch(to, new)


def test_a_best_that_only_the_mirror_has_is_not_gone(run, disk, new):
    flags = ["--mirror", disk, "--set", "mirror.keep.max_save=1", "--set", "mirror.keep.best_by=val_loss"]
    support.once(train(run, {1: 0.1, 2: 0.6, 3: 0.5}), *flags)
    assert steps(disk) == [1, 3]
    ckptd.fetch(f"{disk}/run", new)
    support.once(new, *flags)
    [row] = ckptd.top(new, "val_loss")
    assert (row.gone.step, row.gone.mirror) == (1, f"{disk}/run")
    assert "a better one is in the mirror" in support.ckptd("status", new).stdout


def test_each_version_of_a_small_file_or_an_average_is_sent_once(run, to, monkeypatch):
    sent, send = [], prefix.send
    monkeypatch.setattr(prefix, "send", lambda store, key, *more: sent.append(key) or send(store, key, *more))
    (run / "vocab.json").write_text("{}")
    config = mirrored(to, BEST).replace("average = []", "average = { last = 2 }")
    for losses in ({1: 0.1, 2: 0.2}, {3: 0.3}, {4: 0.4}):
        reconcile(train(run, losses), config)
    [average] = copies(to, "average")
    names = [os.path.basename(key) for key in sent]
    assert [names.count(each) for each in ("vocab.json", "log.csv", Path(average.name).name)] == [1, 3, 3]
    assert stored(to, "log.csv") == (run / "log.csv").read_bytes()
    assert stored(to, average.name) == (run / average.name).read_bytes()


def test_a_save_that_never_stops_changing_is_status_1(run, disk, clock, monkeypatch):
    wait, versions = clock.wait, count(1)

    def overwritten_meanwhile(*arguments):
        save(run / "last.ckpt", next(versions), fresh=True)
        return wait(*arguments)

    monkeypatch.setattr("ckptd.system.clock.wait", overwritten_meanwhile)
    save(run / "last.ckpt", 0, fresh=True)
    passes = reconcile(run, mirrored(disk), may_fail=True)
    assert passes.failed and passes.said("last.ckpt has no copy, since it is still changing")


def test_a_training_with_unrelated_weights_prunes_nothing_of_the_one_before(run, disk, new):
    for step, seed in enumerate((1, 1, 1, 2, 2, 2), 1):
        weights = torch.randn(64, 64, generator=torch.Generator().manual_seed(seed)) + step / 1000
        torch.save({"fc.weight": weights}, run / f"ckpt_{step}.pt")
        backdate(run / f"ckpt_{step}.pt", SETTLED + step)
        reconcile(run, mirrored(disk, "max_save = 2", local="keep = { max_save = 1 }"))
    assert steps(disk) == [2, 3, 5, 6]
    assert ckptd.fetch(f"{disk}/run", new) == new / "ckpt_6.pt"
