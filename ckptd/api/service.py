"""The systemd units as shipped, with this installation's executable and a config filled in."""

import os
import re
import sys
from pathlib import Path
from typing import Literal

from ckptd.config.location import default_config_path
from ckptd.config.setup import Setup
from ckptd.model.errors import CkptdError, UsageError

Scope = Literal["system", "template", "user"]

UNITS = Path(__file__).parents[1] / "units"
SYSTEM_CONFIG = Path("/etc/ckptd/config.toml")
SYSTEM_UNITS = Path("/etc/systemd/system")
_TIMER = "ckptd-once.timer"
_COMMAND = re.compile(r"=/usr/bin/env ckptd (.*) -c \S+$", re.MULTILINE)
_HIDDEN = ("/tmp", "/var/tmp")


class Service:
    def __init__(self, scope: Scope, *, timer: bool, config: Path | None) -> None:
        if timer and scope == "template":
            raise UsageError(
                "the timer has no template: each user can run `ckptd service install --user --timer`"
            )
        self._scope = scope
        default = default_config_path() if scope == "user" else SYSTEM_CONFIG
        self._config = Path(os.path.abspath(config or default))
        name = "ckptd-once.service" if timer else "ckptd@.service" if scope == "template" else "ckptd.service"
        self._files = [
            UNITS / ("user" if scope == "user" else "") / name,
            *([UNITS / _TIMER] if timer else []),
        ]

    def units(self) -> dict[str, str]:
        """Each file's text, by its name."""
        if not sys.executable.isprintable() or re.search(r"""["'\\]""", sys.executable):
            raise UsageError(
                f"systemd cannot run {sys.executable}: install ckptd under a path with no quotes"
            )
        # systemd expands variables in a command's arguments, and not in its path. -P keeps the working
        # directory, which for a user is their home, from shadowing modules.
        program, config = f"{_word(sys.executable)} -P -m ckptd", _word(str(self._config).replace("$", "$$"))
        return {
            file.name: _COMMAND.sub(
                lambda found: f"={program} {found[1]} -c {config}", file.read_text("utf-8")
            )
            for file in self._files
        }

    def check(self) -> list[str]:
        """Refuse a config that the service could not start with, and return warnings."""
        if not os.path.exists(self._config):
            raise UsageError(f"{self._config} does not exist: write it, or name your config with -c FILE")
        watches = Setup((), self._config).config.watch
        warnings = [
            f"the unit runs as root, and skips other users' runs in {watch.path}: "
            "set other_users = true in that watch, or install with --template"
            for watch in watches
            if self._scope == "system" and not watch.other_users
        ]
        return warnings + [
            f"the unit has a /tmp of its own, and cannot see {path}: move it, or override PrivateTmp"
            for path in (self._config, *(watch.path for watch in watches))
            if self._scope != "user" and any(map(path.is_relative_to, _HIDDEN))
        ]

    def install(self, directory: Path | None, *, force: bool) -> list[Path]:
        """Returns the units' paths. Nothing is written if one of them is in the way."""
        own = default_config_path().parents[1] / "systemd" / "user"
        directory = directory or (own if self._scope == "user" else SYSTEM_UNITS)
        units = {directory / name: text.encode() for name, text in self.units().items()}
        for path, data in units.items():
            if not force and os.path.lexists(path) and not (path.is_file() and path.read_bytes() == data):
                raise UsageError(
                    f"{path} exists and differs: compare it with `ckptd service show`, then pass --force"
                )
        try:
            directory.mkdir(parents=True, exist_ok=True)
            for path, data in units.items():
                # It may be a link, to /dev/null or to a file that is not ours to change.
                path.unlink(missing_ok=True)
                path.write_bytes(data)
        except PermissionError:
            raise CkptdError(f"cannot write to {directory}: run this as root, or pass --user") from None
        return list(units)

    def commands(self) -> list[str]:
        """What starts it once it is installed."""
        systemctl = "systemctl --user" if self._scope == "user" else "systemctl"
        unit = self._files[-1].name.replace("@", "@NAME")
        linger = ["loginctl enable-linger"] if self._scope == "user" else []
        return [f"{systemctl} daemon-reload", f"{systemctl} enable --now {unit}", *linger]


def _word(text: str) -> str:
    """One word of a command line in a unit. Its bytes stay as they are, whatever the encoding."""
    escaped = re.sub(rb"""[^ -~]|["'\\]""", lambda found: b"\\x%02x" % found[0][0], os.fsencode(text))
    word = escaped.decode("ascii").replace("%", "%%")
    return f'"{word}"' if " " in word else word
