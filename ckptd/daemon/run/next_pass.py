"""When a run wants another pass, whatever the disk does."""

# A standby tries the lease this often. Whatever had to wait is tried again this often too.
RETRY_AFTER = 5.0


class NextPass:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.seconds: float | None = None
        # Whether `--once` waits for it.
        self.unfinished = False

    def within(self, seconds: float | None, *, unfinished: bool = False) -> None:
        if seconds is not None:
            self.seconds = max(0.0, seconds if self.seconds is None else min(seconds, self.seconds))
            self.unfinished |= unfinished
