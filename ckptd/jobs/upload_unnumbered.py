"""Sends one version of weights that the trainer may overwrite at any moment."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from ckptd.jobs.verify import check
from ckptd.model.copies import Copy
from ckptd.model.health import Health
from ckptd.model.run import Checkpoint
from ckptd.remote.sources import ChangedError, Source, source_of
from ckptd.store.files.directory import Directory
from ckptd.store.files.run_directory import RunDirectory
from ckptd.store.scratch import scratch
from ckptd.system.room import room_of

# A snapshot leaves room for the trainer's next two saves.
_ROOM_IN_SAVES = 3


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
        except FileNotFoundError as error:
            raise ChangedError(f"{error.filename} vanished while it was read") from None
        yield described(directory), health
