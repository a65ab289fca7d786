"""Where the config file is when none is named."""

import os
from pathlib import Path


def default_config_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "ckptd", "config.toml")
