"""Sends one version of weights that the trainer may overwrite at any moment."""

import math
import shutil
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from ckptd.formats.samples import begins_anew, sample
from ckptd.jobs.verify import check
from ckptd.model.copies import Copy
from ckptd.model.health import Health
from ckptd.model.run import Checkpoint
from ckptd.model.vocabulary import TENSOR_SUFFIXES, names_optimizer
from ckptd.remote.manifest import CopyManifest
from ckptd.remote.sources import ChangedError, Source, source_of
from ckptd.store.files.directory import Directory
from ckptd.store.files.run_directory import RunDirectory
from ckptd.store.scratch import scratch
from ckptd.system.room import room_of

# A snapshot leaves room for the trainer's next two saves.
_ROOM_IN_SAVES = 3
_VALUES_STORED = 128


@contextmanager
def checked_source(
    run: RunDirectory, record: Copy, weights: Checkpoint, weights_key: Sequence[str], *, from_snapshot: bool
) -> Iterator[tuple[Source, Health]]:
    """Raises `ChangedError` unless the health and the source are both of the version that was planned for."""

    def described(directory: Directory) -> Source:
        return source_of(record, directory, weights.members, run.locate, expected=weights.files)

    with ExitStack() as stack:
        described(run)
        directory: Directory = run
        room = room_of(run.home().fd, run.owner)
        try:
            if from_snapshot and (room is None or room.free > _ROOM_IN_SAVES * weights.size):
                directory = stack.enter_context(Directory.open(stack.enter_context(scratch(run))))
                for file in weights.files:
                    run.copy(file.path, directory, file.path)
                    shutil.copymode(run.path / file.path, directory.path / file.path)
                described(run)
            health = check(directory.path.joinpath, weights, weights_key, full=True)
            values = sample(directory.path / weights.source, weights_key)
        except FileNotFoundError as error:
            raise ChangedError(f"{error.filename} vanished while it was read") from None
        stored = {name: _packed(each[:_VALUES_STORED]) for name, each in values.items()}
        yield described(directory).with_fields(sample=stored), health


def _packed(values: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(values)}f", *(each if abs(each) < 1e30 else math.inf for each in values))


def following(source: Source, earlier: Sequence[CopyManifest]) -> Source:
    """With the verdict on whether it goes on from the earlier versions, oldest first, and is all new."""
    *before, new = (
        {name: struct.unpack_from(f"<{len(data) // 4}f", data) for name, data in each.sample.items()}
        for each in (*earlier, source.manifest)
    )
    optimizers = {
        (each.path, each.mtime_ns)
        for each in source.manifest.files
        if each.path.endswith(TENSOR_SUFFIXES) and names_optimizer(each.path.rpartition("/")[2])
    }
    is_mixed = any((each.path, each.mtime_ns) in optimizers for one in earlier[-1:] for each in one.files)
    return source.with_fields(
        copy=replace(source.manifest.copy, begins_anew=begins_anew(before, new), is_mixed=is_mixed)
    )
