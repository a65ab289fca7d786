"""Copies under one prefix, in a directory, on MinIO and on Azurite alike."""

import os

import pytest

import ckptd
from ckptd.model.copies import Copy
from ckptd.remote.catalogue import catalogue_of, verify
from ckptd.remote.manifest import RECORDS
from ckptd.remote.prefix import Prefix
from ckptd.remote.protocol import PART_BYTES, StoreError
from ckptd.remote.sources import ChangedError, source_of
from ckptd.remote.stores import open_store
from ckptd.store.files.directory import Directory
from tests.inprocess import reconcile
from tests.mirror.support import train
from tests.support import weight_of


def put(prefix, run, name):
    with Directory.open(run) as directory:
        return prefix.put(
            source_of(Copy(kind="checkpoint", name=name, time=1), directory, [name], run.joinpath)
        )


def overwrite(store, key, data):
    store.put(key, iter([data]), len(data), ())


def plain_keys(store):
    return sorted(key for key in store.entries() if not key.startswith(RECORDS))


@pytest.fixture
def prefix(to):
    return Prefix(open_store(f"{to}/run"))


def test_what_is_absent_is_told_from_what_is_empty(prefix):
    store = prefix.store
    assert (store.entries(), store.entry("a")) == ({}, None)
    with pytest.raises(FileNotFoundError):
        store.read("a", 0, 1)
    overwrite(store, "a", b"")
    assert store.entry("a").size == 0
    store.delete(["absent", "a", "absent/too"])
    assert store.entries() == {}


def test_a_listing_has_whole_names_below_its_directory_and_the_tags_of_single_entries(prefix, to):
    store = prefix.store
    for key in ("save/a", "save/deep/b", "save2/c"):
        overwrite(store, key, b"1234")
    overwrite(open_store(f"{to}/run2"), "d", b"1234")
    assert store.entries("save") == {key: store.entry(key) for key in ("save/a", "save/deep/b")}
    assert (len(store.entries()), sorted(store.names())) == (3, ["save", "save2"])
    store.copy(open_store(f"{to}/run2"), "d", "copied", 4)
    assert bytes(store.read("copied", 0, 9)) == b"1234"
    assert [bytes(store.read("save/a", *each)) for each in ((1, 3), (2, 9), (5, 9))] == [b"23", b"34", b""]


@pytest.mark.parametrize("name", ["why?", "what?lr=0.1&wd=2", "a#b c+d", "100%25"])
def test_a_run_of_any_name_is_mirrored_and_fetched(to, tmp_path, name):
    train(tmp_path / "exp" / name, {1: 0.1})
    reconcile(tmp_path / "exp", mirror=to, average="none")
    assert weight_of(ckptd.fetch(f"{to}/exp/{name}", tmp_path / "new")) == 1


def test_files_of_any_size_and_name_are_copied_and_removed(prefix, run, to):
    names = ["epoch=3-val=0.5 #1+[a].bin", "100%", "a%0Ab", "a\nb", "modèle", os.fsdecode(b"\xff.pt")]
    contents = {name: os.fsencode(name) for name in names} | {
        "empty": b"",
        "large": os.urandom(2 * PART_BYTES + 1),
    }
    (run / "save").mkdir()
    for name, data in contents.items():
        (run / "save" / name).write_bytes(data)
    manifest = put(prefix, run, "save")
    assert plain_keys(prefix.store) == sorted(f"save/{name}" for name in contents)
    assert bytes(prefix.store.read("save/large", 0, 3 * PART_BYTES)) == contents["large"]
    for location in (to, f"{to}/run", f"{to}/run/save"):
        assert [(each.location, each.damage) for each in verify(location)] == [(f"{to}/run/save", [])]
    prefix.remove(manifest.copy)
    assert prefix.store.entries() == {}


def test_a_key_that_is_taken_is_neither_overwritten_nor_removed(prefix, run):
    (run / "a.pt").write_bytes(b"ours")
    overwrite(prefix.store, "a.pt", b"them")
    copy = put(prefix, run, "a.pt").copy
    assert bytes(prefix.store.read(copy.path, 0, 4)) == b"ours"
    prefix.remove(copy)
    assert plain_keys(prefix.store) == ["a.pt"]
    assert bytes(prefix.store.read("a.pt", 0, 4)) == b"them"


def test_verify_names_each_kind_of_damage_and_an_overwritten_object_outlives_its_copy(prefix, run, to):
    (run / "save").mkdir()
    for name in "abcd":
        (run / "save" / name).write_bytes(b"1234")
    copy = put(prefix, run, "save").copy
    overwrite(prefix.store, "save/a", b"1235")
    overwrite(prefix.store, "save/b", b"12")
    prefix.store.delete(["save/c"])
    [checked] = verify(to)
    assert checked.damage == [
        "save/a does not have the hash in its manifest",
        "save/b has 2 bytes in place of 4",
        "save/c is missing",
    ]
    prefix.remove(copy)
    assert plain_keys(prefix.store) == ["save/a", "save/b"]


@pytest.mark.parametrize("fault", ["the store flips a byte", "the file is rewritten"])
def test_a_copy_that_went_wrong_leaves_nothing(prefix, run, monkeypatch, fault):
    (run / "a.pt").write_bytes(b"1234")
    monkeypatch.setattr(prefix.store, "checks", lambda size: False)
    real = prefix.store.put

    def faulty(key, chunks, size, like):
        data = b"".join(chunks)
        if key == "a.pt" and fault == "the file is rewritten":
            (run / "a.pt").write_bytes(b"56789")
        real(key, iter([b"1235" if key == "a.pt" and "flips" in fault else data]), size, like)

    monkeypatch.setattr(prefix.store, "put", faulty)
    with pytest.raises(StoreError if "flips" in fault else ChangedError):
        put(prefix, run, "a.pt")
    assert catalogue_of(prefix.store).manifests == []
    assert prefix.store.entries() == {}


def test_of_two_runs_that_send_one_name_at_once_the_second_gives_way(prefix, run, tmp_path, monkeypatch):
    (run / "a.pt").write_bytes(b"first")
    (tmp_path / "a.pt").write_bytes(b"other")
    real, others = prefix.store.put, []

    def overtaken(key, *arguments):
        if key == "a.pt":
            others.append(put(Prefix(open_store(prefix.store.location)), tmp_path, "a.pt").copy)
        real(key, *arguments)

    monkeypatch.setattr(prefix.store, "put", overtaken)
    assert put(prefix, run, "a.pt").copy.path == "a.pt"
    assert bytes(prefix.store.read(others[0].path, 0, 5)) == b"other"
    assert [each.damage for each in verify(prefix.store.location)] == [[], []]
