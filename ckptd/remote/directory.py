"""A store that is a directory. No symlink below it is followed."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ckptd.model.copies import below
from ckptd.model.run import digest
from ckptd.remote.manifest import RECORDS
from ckptd.remote.protocol import Chunk, Entry, NotDurableError, Store, parts_of
from ckptd.store.files.access import finalise, guards
from ckptd.store.files.directory import TEMPORARY, Directory, temporary_name
from ckptd.system.mounts import Mounts


def _partial(key: str) -> str:
    """Where an object is written before it gets its name. It is fixed, so that `abort` finds it."""
    above, slash, name = key.rpartition("/")
    return f"{above}{slash}.{digest(name)}{TEMPORARY}"


def _entry(status: os.stat_result) -> Entry:
    return Entry(status.st_size, str(status.st_mtime_ns))


def _take_after(like: Sequence[Path], target: Path, fd: int, partial: Path) -> None:
    """Sync a file, and give it the owner and the mode of its sources, or else of the file it replaces."""
    sources = guards(like or [target], target.parent.resolve())
    files = [each for each in sources if stat.S_ISREG(each.mode)]
    if not files:
        # Nothing shows who may read it, so it stays its owner's alone.
        os.fsync(fd)
        return
    if like and RECORDS not in target.parts:
        status = os.stat(like[0])
        os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
    finalise(partial, sources, files[0].gid)


def _writes_out_of_order(directory: Path) -> bool:
    """A mount that sends each byte on as it comes cannot do so."""
    probe = directory / temporary_name()
    fd = os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.pwrite(fd, b"0", 1)
    except OSError as error:
        if error.errno != errno.ESPIPE:
            raise
        # An empty file would be sent only after it has been deleted.
        os.write(fd, b"0")
        return False
    finally:
        os.close(fd)
        probe.unlink(missing_ok=True)
    return True


class DirectoryStore:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.location = str(path)

    def require_durable(self) -> None:
        """With a write cache, rclone answers `fsync` and reads from that, and uploads the file later."""
        path, mounts = Path(os.path.realpath(self._path)), Mounts()
        if mounts.remote_type(path) != "fuse.rclone":
            return
        if _writes_out_of_order(next(each for each in (path, *path.parents) if each.exists())):
            source, inside = mounts.source_of(path)
            # rclone calls its source `remote:bucket/path`, unless that is a directory.
            _, is_remote, place = source.rpartition(":")
            instead = below(f"s3://{place.strip('/') or 'BUCKET'}" if is_remote else place, inside)
            raise NotDurableError(
                f"{self._path} is on a mount that only caches writes, so a copy there can be lost with this "
                f"machine: name the store itself, such as {instead}, or mount it with --vfs-cache-mode off"
            )

    def put(self, key: str, chunks: Iterator[Chunk], size: int, like: Sequence[Path]) -> None:
        with (
            Directory.open(self._path, create=True) as top,
            top.parent_of(_partial(key), create=True) as (parent, partial),
        ):
            try:
                parent.delete(partial)
                fd = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent.fd)
                with open(fd, "wb") as file:
                    file.writelines(chunks)
                # On a bucket's mount the file exists only once it has been closed.
                with open(fd := parent.open_file(partial), "rb"):
                    _take_after(like, top.path / key, fd, parent.path / partial)
                    # Out of the page cache, so that it is the stored bytes that are read back.
                    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
                parent.move(partial, parent, key.rpartition("/")[2])
            finally:
                parent.delete(partial)

    def copy(self, source: Store, source_key: str, key: str, size: int) -> bool:
        self.put(key, parts_of(source, source_key, size), size, [Path(source.location, source_key)])
        return False

    def names(self) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self._path) as listing:
            return [each.name for each in listing if each.is_dir()]
        return []

    def checks(self, size: int) -> bool:
        return False

    def read(self, key: str, start: int, end: int) -> Chunk:
        try:
            with Directory.open(self._path) as top, open(top.open_file(key), "rb") as file:
                file.seek(start)
                return file.read(end - start)
        except FileNotFoundError as error:
            raise FileNotFoundError(error.errno, error.strerror, str(self._path / key)) from None

    def entry(self, key: str) -> Entry | None:
        with suppress(FileNotFoundError), Directory.open(self._path) as top:
            status = top.status(key)
            return _entry(status) if status else None
        return None

    def entries(self, directory: str = "") -> dict[str, Entry]:
        found: dict[str, Entry] = {}
        pending = [f"{directory}/" if directory else ""]
        while pending:
            prefix = pending.pop()
            with suppress(FileNotFoundError), os.scandir(self._path / prefix) as listing:
                for each in listing:
                    if each.is_dir(follow_symlinks=False):
                        pending.append(f"{prefix}{each.name}/")
                        continue
                    with suppress(FileNotFoundError):
                        found[prefix + each.name] = _entry(each.stat(follow_symlinks=False))
        return found

    def delete(self, keys: Sequence[str]) -> None:
        with suppress(FileNotFoundError), Directory.open(self._path) as top:
            for key in keys:
                with suppress(FileNotFoundError), top.parent_of(key) as (parent, name):
                    os.unlink(name, dir_fd=parent.fd)
            # A directory that is left empty would pass for a checkpoint.
            above = {str(parent) for key in keys for parent in Path(key).parents[:-1]}
            for path in sorted(above, reverse=True):
                with suppress(OSError), top.parent_of(path) as (parent, name):
                    os.rmdir(name, dir_fd=parent.fd)

    def abort(self, sizes: dict[str, int]) -> None:
        self.delete(list(map(_partial, sizes)))
