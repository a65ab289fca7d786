"""Checks on the files that a checkpoint's index names."""

from pathlib import Path

from ckptd.formats.limits import CutShortError
from ckptd.model.text import printable


def is_file_name(name: str) -> bool:
    """Whether a name from an index stays inside the index's directory."""
    return name not in ("", ".", "..") and "/" not in name and name.isprintable() and len(name.encode()) < 256


def require_size(path: Path, least: int) -> None:
    if not path.is_file():
        raise CutShortError(f"{printable(path.name)} is missing")
    if (size := path.stat().st_size) < least:
        raise CutShortError(f"{printable(path.name)} is cut short: {size:,} bytes of at least {least:,}")
