"""`ckptd check`: every policy that a config brings into force."""

import os
from collections.abc import Iterator
from pathlib import Path

from ckptd.config.roots import InForce, Root
from ckptd.discovery import find_runs


def local_configs(root: Root) -> Iterator[InForce]:
    """Each `ckptd.toml` that a watch of this root would read, the outer ones first."""
    found: dict[Path, InForce] = {}

    def look(directory: Path) -> InForce:
        in_force = root.in_force(directory)
        if in_force.file and root.owns(directory):
            found.setdefault(in_force.file, in_force)
        return in_force

    if os.path.isdir(root.below):
        look(root.below)
        for run in find_runs(root.path, lambda directory: look(directory).policy, below=root.below):
            look(run)
    yield from found.values()
