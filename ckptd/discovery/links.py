"""Finds the checkpoints that symlinks in and around a run point to."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ckptd.discovery.disk import GONE, cached_by_directory, list_directory
from ckptd.discovery.entries import Place
from ckptd.model.run import Checkpoint

# A run with more subdirectories than this has links looked for only in those with the shortest names.
MAX_SUBDIRECTORIES = 32


def _resolve(link: str) -> str:
    try:
        return os.path.realpath(link)
    except (*GONE, RecursionError):
        return link


@cached_by_directory
def _links_in(directory: str) -> dict[str, list[tuple[str, str]]]:
    """A directory's links and their targets, under each directory above the target."""
    found = defaultdict(list)
    for name in sorted(list_directory(directory).links):
        target = _resolve(f"{directory}/{name}")
        for parent in Path(target).parents:
            found[str(parent)].append((name, target))
    return dict(found)


def _links_into(run: str, directory: str) -> list[tuple[str, str]]:
    try:
        return _links_in(directory).get(run, [])
    except (*GONE, PermissionError):
        return []


def link_targets(run: Path, places: Sequence[Place], inner_links: Iterable[str]) -> list[tuple[str, str]]:
    """Each link that leads into the run, and its target, both relative to the run."""
    base = str(run)
    found = []
    for link in (*(place.prefix + name for place in places for name in place.listing.links), *inner_links):
        target = _resolve(f"{base}/{link}")
        if not target.startswith(f"{base}/") and not os.path.lexists(target):
            # An absolute link in a run that has been moved.
            target = os.path.join(base, os.path.dirname(link), os.path.basename(target))
        found.append((link, target))
    others = sorted((place.prefix + name for place in places for name in place.others), key=len)
    listed = {place.prefix for place in places}
    for directory in [name for name in others if f"{name}/" not in listed][:MAX_SUBDIRECTORIES]:
        found += ((f"{directory}/{name}", to) for name, to in _links_into(base, f"{base}/{directory}"))
    found += ((f"../{name}", target) for name, target in _links_into(base, str(run.parent)))
    return sorted((link, to[len(base) + 1 :]) for link, to in found if to.startswith(f"{base}/"))


def needed_by_links(
    checkpoints: Iterable[Checkpoint], targets: Sequence[tuple[str, str]]
) -> list[tuple[str, str]]:
    """The name of each checkpoint that is or holds a target, with the reason."""
    if not targets:
        return []
    owners = {path: each.name for each in checkpoints for path in (each.name, each.path, *each.members)}
    return [
        (owner, f"target of the symlink {link}")
        for link, target in targets
        for owner in {owners[str(path)] for path in (target, *Path(target).parents) if str(path) in owners}
    ]
