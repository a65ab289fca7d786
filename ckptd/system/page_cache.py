"""Asks what the page cache holds, and keeps ckptd's own reads and writes from filling it."""

import mmap
import os
from contextlib import suppress
from functools import cache
from typing import Any


@cache
def _libc() -> Any:
    import ctypes

    libc = ctypes.CDLL(None)
    address, size = ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = (address, size, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    libc.mincore.argtypes, libc.munmap.argtypes = (address, size, address), (address, size)
    return libc, ctypes.c_ubyte * 1


def is_cached(fd: int, offset: int, is_owner: bool) -> bool:
    """True also where there is no telling, so that nobody else's pages are dropped."""
    # `mincore` works on every file system and starts no read, but it answers only a file's owner and root.
    if is_owner:
        libc, one_byte = _libc()
        # The page is never touched, so it does no harm if the file shrinks.
        page = libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, fd, offset - offset % mmap.PAGESIZE)
        if page != -1:
            answer = one_byte(1)
            libc.mincore(page, 1, answer)
            libc.munmap(page, 1)
            return bool(answer[0] & 1)
    try:
        # A Python built against an old C library, as conda's is, lacks this flag.
        if hasattr(os, "RWF_NOWAIT"):
            os.preadv(fd, [bytearray(1)], offset, os.RWF_NOWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def request(fd: int, offset: int, size: int) -> None:
    """Start reading a short range, without waiting for it."""
    with suppress(OSError):
        os.posix_fadvise(fd, offset, size, os.POSIX_FADV_WILLNEED)


def drop(fd: int, offset: int = 0, size: int = 0) -> None:
    """Drop a range, by default all from `offset` on. Pages that are not written yet start on their way."""
    # Linux keeps a page that the range covers only in part. The range that follows then takes it along.
    before = offset % mmap.PAGESIZE
    with suppress(OSError):
        os.posix_fadvise(fd, offset - before, size and size + before, os.POSIX_FADV_DONTNEED)
