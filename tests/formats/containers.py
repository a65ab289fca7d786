"""What the tests of the formats beyond single torch files share."""

import errno
import os
import random
import resource
from contextlib import ExitStack

import pytest

from ckptd import formats
from ckptd.averaging import average, export, fold
from ckptd.model.errors import CkptdError
from ckptd.model.run import State


def running_mean(inputs, out, **options):
    """The mean as the daemon keeps it: folded in one input at a time, then exported."""
    state = None
    for count, path in enumerate(inputs, 1):
        new = out.with_name(f"accumulator{count}")
        fold(state, [path], [1 / count], new)
        state = new
    export(state, inputs[-1], out, **options)


def assert_never_complete_when_cut(path, file, step=1):
    """Cut `file` shorter and shorter, as a save in progress would have it."""
    assert formats.inspect(path).state is State.COMPLETE
    whole = file.read_bytes()
    for size in range(len(whole) - 1, -1, -step):
        os.truncate(file, size)
        found = formats.inspect(path)
        assert found is None or found.state is State.INCOMPLETE, (size, found)
    file.write_bytes(whole)


def flip_bit(file, marker):
    data = bytearray(file.read_bytes())
    data[data.index(marker)] ^= 1
    file.write_bytes(data)


def fuzz(path, file, rounds=300, opens=True):
    """Damage `file` at random. Its parser may accept or refuse it, but only with one of ckptd's errors."""
    whole = file.read_bytes()
    chance = random.Random(0)
    refused = 0
    for _ in range(rounds):
        data = bytearray(whole)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(data))
            new = chance.choice([chance.randbytes(1), b"\xff", b"\0", b"\xff" * 8, chance.randbytes(4)])
            data[at : at + len(new)] = new
        file.write_bytes(data)
        found = formats.inspect(path)
        assert found is None or "unexpectedly" not in found.problem, found.problem
        refused += found is None or found.state is not State.COMPLETE
        if opens:
            try:
                with ExitStack() as stack:
                    source = formats.open_source(path, (), stack)
                    source.verify(False)
                    source.optimizer_tensors()
                    source.verify(True)
            except CkptdError:
                pass
    assert refused
    file.write_bytes(whole)


def assert_a_failed_write_is_no_damage(path, out):
    """With no room for the output, the error is the system's, and nothing is left."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (0, 40, 150):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
        try:
            with pytest.raises(OSError) as failure:
                average([path, path], out, contents="full")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert failure.value.errno == errno.EFBIG
        assert not out.exists()
