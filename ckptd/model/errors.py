"""The errors that users are meant to see. Each message names the cause and, where there is one, the fix."""


class CkptdError(Exception):
    """Some work failed. The command line prints the message and exits with status 1."""


class UsageError(CkptdError, ValueError):
    """The call or the config is wrong. The command line exits with status 2."""


class DamagedError(CkptdError):
    """A file's bytes were read, and they are not what its format promises."""


class UnsupportedError(CkptdError):
    """The file may be fine, but its tensors cannot be read: an extra is missing, or no reader exists."""
