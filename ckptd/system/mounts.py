"""Whether a directory is on a file system that other hosts write to, and so sends no events."""

import re
from pathlib import Path

_REMOTE = re.compile(r"nfs\d?|lustre|gpfs|beegfs|ceph|cifs|smb3|panfs|wekafs|9p|virtiofs|fuse(\..*)?")


class Mounts:
    """The mount table at one moment."""

    def __init__(self) -> None:
        import psutil

        self._types = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}

    def remote_type(self, path: Path) -> str:
        """The type of the path's file system if it is a remote one, else nothing."""
        kind = next((self._types[above] for above in (path, *path.parents) if above in self._types), "")
        return kind if _REMOTE.fullmatch(kind) else ""

    def remote_within(self, path: Path) -> str:
        """The same for the path and every mount below it."""
        below = (point for point in self._types if point.is_relative_to(path))
        return next(filter(None, map(self.remote_type, (path, *below))), "")
