"""The accumulators of running averages. A fold counts from the moment that its record is in place."""

import time

from msgspec.structs import replace

from ckptd.model.layout import STATE
from ckptd.model.stored import Accumulator
from ckptd.store.files import records
from ckptd.store.files.directory import Directory

RUNNING = f"{STATE}/running"
# Where those that a rewind or a change of settings ended are kept.
EARLIER = f"{RUNNING}/earlier"
_SUFFIX = ".acc"


def read(run: Directory) -> dict[str, Accumulator]:
    found = {}
    for name in run.names(RUNNING):
        if name.endswith(".json") and (record := records.read(run, f"{RUNNING}/{name}", Accumulator)):
            found[name.removesuffix(".json")] = record
    return found


def size(run: Directory) -> int:
    return sum(file.size for file in run.files(RUNNING))


def _keep_earlier(run: Directory, name: str) -> None:
    previous = read(run).get(name)
    if previous and run.status(f"{EARLIER}/{previous.file}") is None:
        records.write(run, f"{EARLIER}/{previous.file}.json", previous)
        run.link(f"{RUNNING}/{previous.file}", run, f"{EARLIER}/{previous.file}")


def retire(run: Directory, name: str) -> None:
    _keep_earlier(run, name)
    run.delete(f"{RUNNING}/{name}.json")
    sweep(run)


def commit(run: Directory, name: str, staged: str, record: Accumulator, *, continued: bool) -> None:
    if not continued:
        _keep_earlier(run, name)
    file = f"{name}.{time.time_ns():x}{_SUFFIX}"
    run.move(staged, run, f"{RUNNING}/{file}")
    try:
        records.write(run, f"{RUNNING}/{name}.json", replace(record, file=file))
    finally:
        sweep(run)


def sweep(run: Directory) -> None:
    """Delete the files that no record names: replaced ones, and folds that a crash kept from counting."""
    named = {record.file for record in read(run).values()}
    for name in run.names(RUNNING):
        if name.endswith(_SUFFIX) and name not in named:
            run.delete(f"{RUNNING}/{name}")
