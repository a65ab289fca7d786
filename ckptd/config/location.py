"""Where the config file is when none is named, and what counts as a path."""

import os
import re
from pathlib import Path

from ckptd.model.errors import UsageError


def default_config_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "ckptd", "config.toml")


def local_path(given: str | os.PathLike[str]) -> Path:
    """Refuse a URL or a `host:/path`, which would otherwise become a directory such as `s3:`."""
    text = os.fspath(given)
    if re.match(r"[^/]+:/", text):
        raise UsageError(f"{text} is a URL, not a path: name a file or directory that is mounted here")
    return Path(text)
