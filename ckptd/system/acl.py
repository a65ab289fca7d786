"""Who may read a file, by its mode and its POSIX access control list."""

import os
import stat
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_ACCESS, _DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
# From linux/posix_acl_xattr.h: a version, and then a tag, permission bits and an ID for each entry.
_VERSION, _ENTRY, _NO_ID = struct.pack("<I", 2), struct.Struct("<HHI"), 2**32 - 1
_OWNER, _NAMED_USER, _OWN_GROUP, _NAMED_GROUP, _MASK, _OTHERS = 1, 2, 4, 8, 16, 32


class Readers(NamedTuple):
    # The file's type, and what its owner, everyone in its group and everyone else may do.
    mode: int
    uid: int
    gid: int
    # The further users and groups that its list lets in, each as a tag and an ID.
    named: frozenset[tuple[int, int]] = frozenset()

    @property
    def read_bits(self) -> int:
        """Those who may not enter a directory cannot read what is in it."""
        return (self.mode & 0o111) << 2 if stat.S_ISDIR(self.mode) else self.mode & 0o444

    @property
    def is_open_to_all(self) -> bool:
        return self.read_bits & 0o044 == 0o044


def _entries(file: Path | str | int, name: str) -> list[tuple[int, int, int]]:
    with suppress(OSError):
        return list(_ENTRY.iter_unpack(os.getxattr(file, name)[len(_VERSION) :]))
    return []


def named_by_default(directory: Path | int) -> frozenset[tuple[int, int]]:
    """The further readers that a new file in a directory gets, unless its group's bits are cleared."""
    entries = _entries(directory, _DEFAULT)
    return frozenset(
        (tag, who) for tag, bits, who in entries if tag in (_NAMED_USER, _NAMED_GROUP) and bits & 4
    )


def readers_of(file: Path | str | int) -> Readers:
    status = os.stat(file)
    if not (entries := _entries(file, _ACCESS)):
        return Readers(status.st_mode, status.st_uid, status.st_gid)
    # With a list, the group's bits in the mode are only a mask on the group and on those who are named.
    mask, others = status.st_mode >> 3 & 7, status.st_mode & 7
    group, needed, named = mask, 1 if stat.S_ISDIR(status.st_mode) else 4, set()
    for tag, bits, who in entries:
        if tag in (_OWN_GROUP, _NAMED_USER):
            group &= bits
        if tag in (_NAMED_USER, _NAMED_GROUP):
            # An entry may also shut out someone whom the mode alone would let in.
            others &= bits & mask
            named |= {(tag, who)} if bits & mask & needed else set()
    return Readers(
        status.st_mode & ~0o077 | group << 3 | others, status.st_uid, status.st_gid, frozenset(named)
    )


def set_readers(fd: int, mode: int, named: frozenset[tuple[int, int]]) -> None:
    """Give a file this mode and these further readers, in place of a list that it has inherited."""
    for name in (_ACCESS, _DEFAULT):
        with suppress(OSError):
            os.removexattr(fd, name)
    with suppress(PermissionError):
        os.fchmod(fd, mode)
    if named:
        reads, group = mode >> 6 & 5, mode >> 3 & 7
        entries = [(_OWNER, mode >> 6 & 7), (_OWN_GROUP, group), (_MASK, group | reads), (_OTHERS, mode & 7)]
        rows = [*((*each, _NO_ID) for each in entries), *((tag, reads, who) for tag, who in named)]
        with suppress(OSError):
            os.setxattr(fd, _ACCESS, _VERSION + b"".join(_ENTRY.pack(*row) for row in sorted(rows)))


def copy_lists(source: int, target: int) -> None:
    """Give a directory the lists of another, in place of those that it has inherited."""
    for name in (_ACCESS, _DEFAULT):
        with suppress(OSError):
            os.removexattr(target, name)
        with suppress(OSError):
            os.setxattr(target, name, os.getxattr(source, name))
