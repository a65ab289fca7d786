"""Lets a process yield the processor and the disk to the trainer."""

from contextlib import suppress

NICENESS = 10
_LOWEST_IO_PRIORITY = 7


def lower_priority() -> None:
    import psutil

    process = psutil.Process()
    with suppress(psutil.Error):
        process.nice(max(NICENESS, process.nice()))
        if process.ionice().ioclass != psutil.IOPRIO_CLASS_IDLE:
            process.ionice(psutil.IOPRIO_CLASS_BE, _LOWEST_IO_PRIORITY)
