"""The errors that users are meant to see. Each message names the cause and, where there is one, the fix."""

import errno

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class CkptdError(Exception):
    """Some work failed. The command line prints the message and exits with status 1."""


class UsageError(CkptdError, ValueError):
    """The call or the config is wrong. The command line exits with status 2."""


class SettingsError(UsageError):
    """Settings that do not go together. It can be told by their keys in a config, or by their flags."""

    def __init__(self, by_keys: str, by_flags: str) -> None:
        super().__init__(by_keys)
        self.by_flags = by_flags


class NewerStateError(CkptdError):
    """A later release has written the record, so this one must leave it as it is."""


class DamagedError(CkptdError):
    """A file's bytes were read, and they are not what its format promises."""


class UnsupportedError(CkptdError):
    """The file may be fine, but its tensors cannot be read: an extra is missing, or no reader exists."""


class CkptdWarning(UserWarning):
    """The work was done, but its result is probably not what the user wants."""


def explained(error: BaseException) -> str:
    """An error in a sentence."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) if isinstance(error, CkptdError) else f"{type(error).__name__}: {error}"


class ScriptChangedError(CkptdError):
    """A file that an evaluation command names was edited after the evaluation was planned."""
