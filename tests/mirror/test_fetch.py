"""Bringing copies back: to resume, to evaluate, and after the trash has been emptied."""

import json
import os
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ckptd
from ckptd.api import pin
from ckptd.api.history import history
from ckptd.api.trash import entries
from ckptd.model.errors import CkptdWarning
from ckptd.remote.catalogue import verify
from ckptd.remote.directory import DirectoryStore
from ckptd.remote.manifest import MANIFESTS, RECORDS
from ckptd.remote.protocol import PART_BYTES
from tests import support
from tests.inprocess import reconcile
from tests.mirror.support import copies, mirrored, overwrite, steps, train
from tests.support import SETTLED, save, save_directory, steps_in, weight_of

BEST_TWO = 'max_save = 2, best_by = "val_loss"'


def as_saved(run):
    files = (path for path in (run, *run.rglob("*")) if path != run and ".ckptd" not in path.parts)
    return {
        str(path.relative_to(run)): (path.is_dir() or path.read_bytes(), path.stat().st_mtime_ns)
        for path in files
    }


def test_a_directory_comes_back_with_its_times_and_the_run_gets_no_new_entry(run, to, new):
    save_directory(run, 1)
    newest = save_directory(run, 2)
    (newest / "empty").mkdir()
    support.backdate(newest, SETTLED + 2)
    (run / "args.json").write_text("{}")
    reconcile(run, mirrored(to))
    for _ in range(2):
        assert ckptd.fetch(f"{to}/run", new) == new / "checkpoint-2"
        assert as_saved(new) == {
            name: each for name, each in as_saved(run).items() if "checkpoint-1" not in name
        }
    assert sorted(os.listdir(new)) == ["args.json", "checkpoint-2"]


def test_the_best_a_step_and_an_average_can_be_chosen_and_keep_their_scores(run, disk, new):
    train(run, {1: 0.3, 2: 0.1, 3: 0.2, 4: 0.4})
    reconcile(run, mirrored(disk, 'best_by = "val_loss"').replace("average = []", "average = [{ last = 2 }]"))
    url = f"{disk}/run"
    assert ckptd.fetch(url, new) == new / "ckpt_4.pt"
    assert ckptd.fetch(url, new, best="val_loss") == new / "ckpt_2.pt"
    assert ckptd.fetch(url, new, step=1) == new / "ckpt_1.pt"
    assert weight_of(ckptd.fetch(url, new, average="last2")) == 3.5
    (new / "log.csv").unlink()
    [planned] = ckptd.plan(new, best_by="val_loss").runs
    assert [(each.step, each.metrics["val_loss"]) for each in planned.checkpoints] == [
        (1, 0.3),
        (2, 0.1),
        (4, 0.4),
    ]
    assert planned.warnings == []


def test_an_old_step_that_is_fetched_into_a_watched_run_is_no_rewind_and_stays(run, disk):
    config = mirrored(disk, local='keep = { max_save = 1, trash_for = "0s" }')
    reconcile(train(run, {1: 0.3, 2: 0.1, 3: 0.2}), config)
    ckptd.fetch(f"{disk}/run", run, step=1)
    plan = reconcile(run, config).plans[run]
    assert (steps_in(run), plan.warnings, len(plan.run.series), steps(disk)) == ([1, 3], (), 1, [1, 2, 3])


def test_a_resumed_run_prunes_by_all_that_it_ever_saved_and_keeps_the_pins(run, disk, new):
    config = mirrored(disk, BEST_TWO)
    pin.pin(train(run, {1: 0.9, 2: 0.1, 3: 0.3, 4: 0.5}) / "ckpt_1.pt")
    reconcile(run, config)
    shutil.rmtree(run)
    ckptd.fetch(f"{disk}/run", new)
    assert not reconcile(new, config).seen("mirrored")
    assert steps(disk) == [1, 2, 3, 4]
    reconcile(train(new, {5: 0.2, 6: 0.6}), config)
    assert steps(disk) == [1, 2, 5, 6]
    assert (Path(disk) / "run/log.csv").read_bytes() == (new / "log.csv").read_bytes()
    assert ckptd.fetch(f"{disk}/run", run, best="val_loss").name == "ckpt_2.pt"


@pytest.mark.thorough
def test_a_run_that_moves_between_two_nodes_stays_one_run(run, disk, new, recwarn):
    config = mirrored(disk, "max_save = 2")
    for step, node in enumerate([run, new, run, new, run], 1):
        ckptd.fetch(f"{disk}/run", node, missing_ok=True)
        reconcile(train(node, {step: 0.1}), config)
    assert steps(disk) == [4, 5]
    [first_start] = (str(each.message) for each in recwarn if each.category is CkptdWarning)
    assert first_start.startswith(f"there is nothing to fetch at {disk}/run")


def test_two_runs_that_go_on_from_one_step_both_keep_it(run, disk, new, tmp_path):
    config = mirrored(disk, 'max_save = 1, best_by = "val_loss"')
    reconcile(train(run, {1: 0.2, 2: 0.5}), config)
    ckptd.fetch(f"{disk}/run", new)
    reconcile(train(run, {3: 0.6}), config)
    reconcile(train(new, {3: 0.1, 4: 0.3}, value=100), config)
    assert steps(disk) == [1, 3, 3, 4]
    with pytest.warns(CkptdWarning, match="several runs share"):
        assert weight_of(ckptd.fetch(f"{disk}/run", tmp_path / "a")) == 104
    assert weight_of(ckptd.fetch(f"{disk}/run", tmp_path / "b", run=copies(disk)[0].lineage.run)) == 3


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("best_{}.pt", (1, 2, 3, 4, 5)),
        ("net_epoch{0}_loss0.{0}1.pt", (1, 3)),
        ("ema_epoch_{}.pt", (2, 4)),
        ("net_{}.pt", (5,)),
    ],
)
def test_a_series_that_saves_less_often_holds_no_resume_back(run, disk, new, name, steps):
    for step in range(1, 7):
        save(run / f"epoch_{step}.pt", step, at=SETTLED - 4000 + 600 * step)
    for step in steps:
        save(run / name.format(step), step, at=SETTLED - 4000 + 600 * step + 1)
    reconcile(run, mirrored(disk))
    assert ckptd.fetch(f"{disk}/run", new).name == ckptd.latest(run).name == "epoch_6.pt"


def test_an_agents_statistics_and_a_pickled_vocabulary_come_along(run, disk, new):
    for step in (1, 2):
        save(run / f"ppo_step_{step}.pt", step, at=SETTLED + step)
        (run / f"vec_normalize_{step}.pkl").write_bytes(pickle.dumps({"mean": step}))
    (run / "vocab.pkl").write_bytes(pickle.dumps({"the": 0}))
    support.backdate(run, SETTLED + 2)
    reconcile(run, mirrored(disk))
    ckptd.fetch(f"{disk}/run", new)
    assert sorted(each.name for each in new.glob("*.pkl")) == ["vec_normalize_2.pkl", "vocab.pkl"]


def test_series_that_save_together_come_together(run, disk, new):
    for name, step in [("G", 1), ("D", 1), ("G", 2), ("D", 2), ("G", 3)]:
        save(run / f"{name}_{step}.pt", step, at=SETTLED + step)
    reconcile(run, mirrored(disk))
    assert ckptd.fetch(f"{disk}/run", new, series="G") == new / "G_2.pt"
    assert sorted(each.name for each in new.glob("*.pt")) == ["D_2.pt", "G_2.pt"]


@pytest.mark.parametrize("step", [10, 20, 30])
def test_pointers_name_what_was_fetched_or_are_left_out(run, disk, new, step):
    train(run, {10: 0.1, 20: 0.2, 30: 0.3})
    (run / "last_checkpoint").write_text(f"{run}/ckpt_30.pt")
    (run / "latest_iteration.txt").write_text("30\n")
    (run / "best.txt").write_text("ckpt_10.pt\n")
    (run / "last.pt").symlink_to(run / "ckpt_30.pt")
    (run / "best_too.txt").write_text("ckpt_20.pt\n")
    reconcile(run, mirrored(disk))
    path = ckptd.fetch(f"{disk}/run", new, step=step)
    assert (new / "last_checkpoint").read_text() == str(path)
    assert (new / "latest_iteration.txt").read_text() == f"{step}\n"
    assert os.readlink(new / "last.pt") == path.name
    assert (new / "best.txt").exists()
    assert (new / "best_too.txt").exists() == (new / "ckpt_20.pt").exists() == (step >= 20)


def test_nothing_that_differs_is_overwritten(run, disk, new):
    reconcile(train(run, {1: 0.1, 2: 0.1}), mirrored(disk))
    before = as_saved(train(new, {2: 0.7}, value=100))
    with pytest.raises(ckptd.CkptdError, match="exists, and differs"):
        ckptd.fetch(f"{disk}/run", new)
    ckptd.fetch(f"{disk}/run", new, step=1)
    assert before.items() < as_saved(new).items()


def test_a_corrupt_object_is_not_fetched_and_verify_has_it_passed_over_and_made_again(run, to, new):
    config = mirrored(to)
    size = (train(run, {1: 0.1, 2: 0.1}) / "ckpt_2.pt").stat().st_size
    reconcile(run, config)
    overwrite(to, "ckpt_2.pt", bytes(size))
    if os.path.isdir(to):
        # Rot changes no time.
        shutil.copystat(run / "ckpt_2.pt", f"{to}/run/ckpt_2.pt")
    with pytest.raises(ckptd.CkptdError, match=r"ckpt_2\.pt is damaged"):
        ckptd.fetch(f"{to}/run", new, missing_ok=True)
    assert os.listdir(new) == [".ckptd"]
    assert [each.location for each in verify(to) if each.damage] == [f"{to}/run/ckpt_2.pt"]
    with pytest.warns(CkptdWarning, match=r"ckpt_2\.pt is damaged"):
        assert ckptd.fetch(f"{to}/run", new).name == "ckpt_1.pt"
    reconcile(run, config)
    assert weight_of(ckptd.fetch(f"{to}/run", new)) == 2


@pytest.mark.parametrize("meanwhile", ["nothing", "a power cut spoils what had come"])
@pytest.mark.thorough
def test_an_interrupted_fetch_goes_on_where_it_was(run, disk, new, monkeypatch, meanwhile):
    original = (train(run, {1: 0.1}, size=400_000) / "ckpt_1.pt").read_bytes()
    reconcile(run, mirrored(disk))

    def interrupt(done, total):
        assert total == len(original)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ckptd.fetch(f"{disk}/run", new, progress=interrupt)
    assert os.listdir(new) == [".ckptd"]
    if meanwhile != "nothing":
        next(new.rglob("ckpt_1.pt")).write_bytes(bytes(PART_BYTES))
    starts, read = [], DirectoryStore.read
    monkeypatch.setattr(DirectoryStore, "read", lambda *given: starts.append(given[1:3]) or read(*given))
    assert ckptd.fetch(f"{disk}/run", new).read_bytes() == original
    assert (("ckpt_1.pt", 0) in starts) == (meanwhile != "nothing")
    assert not (new / ".ckptd/fetching").exists()


def test_the_ranks_of_one_job_can_all_fetch(run, disk, new):
    reconcile(train(run, {1: 0.1}, size=20_000), mirrored(disk))
    with ThreadPoolExecutor(4) as ranks:
        paths = list(ranks.map(lambda _: ckptd.fetch(f"{disk}/run", new), range(4)))
    assert {path.read_bytes() for path in paths} == {(run / "ckpt_1.pt").read_bytes()}


@pytest.mark.parametrize(
    "edit",
    [
        lambda manifest, outside: manifest["files"][0].update(path="../outside"),
        lambda manifest, outside: manifest["files"][0].update(path=str(outside)),
        lambda manifest, outside: manifest["copy"].update(name="../outside"),
        lambda manifest, outside: manifest["copy"].update(place=".."),
        lambda manifest, outside: manifest.update(members=["ckpt_1.pt", ".ckptd/owner.json"]),
        lambda manifest, outside: manifest.update(members=["ckpt_1.pt", "up"], links={"up": ".."}),
        lambda manifest, outside: manifest.update(version=2),
    ],
)
def test_a_manifest_that_leads_elsewhere_or_is_too_new_is_refused(mirror_of_one, tmp_path, new, edit):
    url = shutil.copytree(mirror_of_one, tmp_path / "copy")
    [path] = [each for each in (url / MANIFESTS).iterdir() if '"kind": "checkpoint"' in each.read_text()]
    manifest = json.loads(path.read_text())
    edit(manifest, new.parent / "outside")
    path.write_text(json.dumps(manifest))
    with pytest.raises(ckptd.CkptdError, match=r"cannot be used|newer ckptd"):
        ckptd.fetch(url, new, missing_ok=True)
    assert not new.parent.exists()


@pytest.fixture(scope="module")
def mirror_of_one(tmp_path_factory):
    top = tmp_path_factory.mktemp("one")
    reconcile(train(top / "run", {1: 0.25}), mirrored(top / "mirror"))
    return top / "mirror/run"


def test_a_symlink_in_the_target_is_not_followed(run, disk, new, tmp_path):
    save_directory(run, 1)
    reconcile(run, mirrored(disk))
    new.mkdir(parents=True)
    (tmp_path / "outside").mkdir()
    (new / "checkpoint-1").symlink_to(tmp_path / "outside")
    with pytest.raises(ckptd.CkptdError, match="symlink"):
        ckptd.fetch(f"{disk}/run", new)
    assert os.listdir(tmp_path / "outside") == []


@pytest.mark.slow
def test_the_command_prints_the_path_lists_the_copies_and_knows_a_first_start(mirror_of_one, new):
    empty = mirror_of_one.with_name("other")
    assert "no checkpoint to fetch" in support.ckptd("fetch", empty, new, status=1).stderr
    first_start = support.ckptd("fetch", empty, new, "--missing-ok")
    assert (first_start.stdout, f"nothing to fetch at {empty}" in first_start.stderr, new.exists()) == (
        "",
        True,
        False,
    )
    assert (
        "is not a run" in support.ckptd("fetch", mirror_of_one.parent, new, "--missing-ok", status=2).stderr
    )
    assert support.ckptd("fetch", mirror_of_one, new).stdout == f"{new}/ckpt_1.pt\n"
    [listed] = json.loads(support.ckptd("fetch", mirror_of_one.parent, "--list", "--json").stdout)["runs"]
    assert (listed["resume_step"], listed["checkpoints"][0]["metrics"]) == (1, {"val_loss": 0.25})
    assert "fetched by default" in support.ckptd("fetch", mirror_of_one, "--list").stdout


@pytest.mark.parametrize("source", ["mirror", "archive"])
def test_restore_falls_back_to_a_copy_once_the_trash_is_empty(run, to, source):
    keep = 'keep = { max_save = 1, trash_for = "0s", best_by = "val_loss" }'
    config = (
        mirrored(to, local=keep)
        if source == "mirror"
        else f'average = []\n{keep[:-1]}, archive_to = "{to}" }}'
    )
    before = as_saved(train(run, {1: 0.3, 2: 0.2, 3: 0.1}))
    reconcile(run, config)
    assert (steps_in(run), entries.find(run)) == ([3], [])
    assert list(entries.restore(run / "ckpt_1.pt")) == [(run / "ckpt_1.pt", "")]
    assert [each.state for each in history(run).removals if each.step == 1] == ["restored"]
    assert [problem for _, problem in entries.restore(run)] == [""]
    assert not reconcile(run, config).plans[run].warnings
    assert as_saved(run) == before


def test_restore_reads_an_archive_that_has_no_manifests(run, disk):
    original = (train(run, {1: 0.1, 2: 0.1}, at=time.time() - 100) / "ckpt_1.pt").read_bytes()
    reconcile(run, f'average = []\nkeep = {{ max_save = 1, trash_for = "0s", archive_to = "{disk}" }}')
    shutil.rmtree(f"{disk}/run/{RECORDS}")
    assert [problem for _, problem in entries.restore(run / "ckpt_1.pt")] == [""]
    assert (run / "ckpt_1.pt").read_bytes() == original
