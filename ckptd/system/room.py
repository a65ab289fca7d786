"""How much can still be written to a file system."""

import os
import struct
from typing import NamedTuple

# From linux/quota.h. quotactl_fd has this number on every common architecture.
_QUOTACTL_FD = 443
_GET_QUOTA = 0x800007 << 8
_USER, _GROUP = 0, 1
_QUOTA_BLOCK = 1024
_DQBLK = struct.Struct("8QI4x")


class Room(NamedTuple):
    device: int
    # The lesser of free space and what the run's owner and group have left of their quotas.
    free: int
    total: int


def room_of(fd: int, owner: os.stat_result) -> Room | None:
    """None where the file system reports no size, as some FUSE mounts do."""
    disk = os.fstatvfs(fd)
    if not disk.f_blocks:
        return None
    quotas = (_quota_left(fd, _USER, owner.st_uid), _quota_left(fd, _GROUP, owner.st_gid))
    free = min([disk.f_bavail * disk.f_frsize, *(left for left in quotas if left is not None)])
    return Room(owner.st_dev, free, disk.f_blocks * disk.f_frsize)


def _quota_left(fd: int, kind: int, owner: int) -> int | None:
    import ctypes

    answer = ctypes.create_string_buffer(_DQBLK.size)
    arguments = map(ctypes.c_ulong, (_QUOTACTL_FD, fd, _GET_QUOTA | kind, owner))
    if ctypes.pythonapi.syscall(*arguments, answer) != 0:
        return None
    hard, soft, used, *_ = _DQBLK.unpack(answer.raw)
    return max(0, int((soft or hard) * _QUOTA_BLOCK - used)) if soft or hard else None
