"""What `ckptd average` and `ckptd compat` share: a hidden directory to work in, beside their output."""

import glob
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptd.formats.common.files import created, write_at
from ckptd.model.errors import NO_ROOM, CkptdError, explained
from ckptd.model.layout import STATE
from ckptd.model.run import digest
from ckptd.store.averages.outputs import Occupant, occupant
from ckptd.store.files.access import tree
from ckptd.store.files.directory import Directory


@contextmanager
def scratch_beside(out: Path) -> Iterator[Path]:
    """Whatever is still in it afterwards is deleted. So is what a killed command on this host has left."""
    prefix = f"{STATE}-{digest(socket.gethostname(), os.readlink('/proc/self/ns/pid'))[:8]}-"
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        for each in out.parent.glob(f"{prefix}*-*"):
            if (pid := each.name.removeprefix(prefix).partition("-")[0]).isdecimal() and not os.path.exists(
                f"/proc/{pid}"
            ):
                shutil.rmtree(each, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f"{prefix}{os.getpid()}-") as scratch:
            yield Path(scratch)
    except OSError as error:
        raise CkptdError(f"{out} was not written: {explained(error)}") from error


@contextmanager
def seekable_place_for(staged: Path) -> Iterator[Path]:
    """Where to write `staged`. A bucket's mount takes files only from start to end, so it gets a copy."""
    probe = staged.with_name(".probe")
    try:
        with created(probe) as fd:
            for offset in (1, 0):
                write_at(fd, offset, b"\0")
        can_seek = True
    except OSError as error:
        if error.errno in NO_ROOM:
            raise
        can_seek = False
    probe.unlink(missing_ok=True)
    if can_seek:
        yield staged
        return
    with tempfile.TemporaryDirectory(prefix="ckptd-") as directory:
        (local := Path(directory, "new", staged.name)).parent.mkdir()
        yield local
        if local.is_dir():
            shutil.copytree(local, staged, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(local, staged)


def occupant_at(out: Path) -> Occupant:
    with suppress(FileNotFoundError), Directory.open(out.parent) as place:
        return occupant(place, out.name)
    return Occupant.NOTHING


def files_of(source: Path) -> list[Path]:
    """All that makes up an input. A TensorFlow checkpoint goes by the prefix of its files."""
    return list(tree(source) if source.exists() else source.parent.glob(f"{glob.escape(source.name)}.*"))
