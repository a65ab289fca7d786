"""Finds the directories that may be runs, by names alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from ckptd.config.policy import Policy
from ckptd.discovery.layout import (
    MAX_DEPTH,
    Exclusions,
    bare_directories,
    inner_families,
    is_environment,
    is_inside_a_save,
    is_joined,
    is_save,
    may_be_save,
    numbered_directory,
)
from ckptd.discovery.siblings import holds_state, paired_directories
from ckptd.model.layout import LOCAL_CONFIG, STATE, home_beside, is_home_name, run_named_by
from ckptd.model.vocabulary import TENSOR_SUFFIXES, holds_checkpoints, is_leftover, may_hold_tensors
from ckptd.system.disk import (
    GONE,
    Listing,
    cached_by_directory,
    describe,
    is_real_directory,
    list_directory,
)

PolicyAt = Callable[[Path], Policy]
OnTrouble = Callable[[Path, str], None]


def find_runs(
    root: Path, policy_at: PolicyAt, *, below: Path | None = None, on_trouble: OnTrouble = lambda *_: None
) -> Iterator[Path]:
    """Each candidate run at or under `below`, once. A candidate may turn out to hold no checkpoint.

    A run that has a home beside it is one, also when the run itself is gone.
    """
    start = below or root
    if _is_excluded(root, policy_at):
        on_trouble(start, f"the exclude of a {LOCAL_CONFIG} above it leaves it alone")
        return
    if _has_home_alone(root, start, policy_at):
        yield start
        return
    owner = _owner(root, start, policy_at)
    if owner != start:
        yield from [_joined_run(root, owner, policy_at)] if owner else []
        return
    found = set()
    pending = [start]
    while pending:
        directory = pending.pop()
        try:
            listing = list_directory(directory)
        except GONE:
            continue
        except OSError as error:
            on_trouble(directory, f"it cannot be listed: {describe(error)}")
            continue
        if directory != root and is_environment(listing):
            continue
        is_candidate, children = _classify(root, directory, listing, policy_at(directory))
        if is_candidate and (run := _joined_run(root, directory, policy_at)) not in found:
            found.add(run)
            yield run
        for run in (run_named_by(directory / name) for name in listing.directories if is_home_name(name)):
            if _has_home_alone(root, run, policy_at):
                yield run
        if directory == root and not is_candidate:
            for link in _links_to_runs(root, listing, policy_at(root)):
                on_trouble(link, "it is a symlink, and ckptd follows none; give it as a path of its own")
        if children and len(directory.parts) - len(root.parts) >= MAX_DEPTH:
            on_trouble(directory, f"directories more than {MAX_DEPTH} levels below the root are not searched")
        else:
            pending += (directory / name for name in sorted(children, reverse=True))


def _is_excluded(root: Path, policy_at: PolicyAt) -> bool:
    return Exclusions(root, root, policy_at(root)).excludes("")


def _has_home_alone(root: Path, run: Path, policy_at: PolicyAt) -> bool:
    if os.path.lexists(run) or not _has_home_beside(run):
        return False
    return run == root or Exclusions(root, run.parent, policy_at(run.parent)).enters(run.name)


def _has_home_beside(run: Path) -> bool:
    return os.path.isdir(home_beside(run) / STATE)


def _links_to_runs(root: Path, listing: Listing, policy: Policy) -> Iterator[Path]:
    """Links out of the root whose targets look like runs. A link to a data set needs no warning."""
    for name in filter(Exclusions(root, root, policy).enters, listing.links):
        with suppress(OSError):
            target = Path(os.path.realpath(root / name))
            entries = [] if target.is_relative_to(root) else os.listdir(target)
            if any(map(holds_checkpoints, entries)) or any(
                family.says_progress for family in inner_families(entries)
            ):
                yield root / name


def is_run(directory: Path) -> bool:
    """Whether a directory holds weights, itself or in its `checkpoints`, so that its logs are about those."""
    try:
        return (
            _holds_weights(str(directory))
            or _has_home_beside(directory)
            or any(_holds_weights(str(directory / name)) for name in _checkpoint_directories(str(directory)))
        )
    except OSError:
        return False


@cached_by_directory
def _checkpoint_directories(directory: str) -> list[str]:
    return list(filter(holds_checkpoints, list_directory(directory).directories))


@cached_by_directory
def _holds_weights(directory: str) -> bool:
    listing = list_directory(directory)
    return (
        STATE in listing.directories
        or any(name.endswith((*TENSOR_SUFFIXES, ".index")) for name in listing.files)
        or any(family.says_progress for family in inner_families(listing.files))
        or any(_is_save_at(Path(directory), name, Policy.model_construct()) for name in listing.directories)
    )


def run_of(root: Path, directory: Path, policy_at: PolicyAt) -> Path | None:
    """The candidate run that a change in `directory` concerns."""
    owner = _owner(root, directory, policy_at)
    if owner is None:
        return None
    try:
        is_candidate = (
            owner != directory or _classify(root, owner, list_directory(owner), policy_at(owner))[0]
        )
    except GONE:
        is_candidate = False
    except OSError:
        # Its scan will report the trouble.
        is_candidate = True
    run = _joined_run(root, owner, policy_at)
    return run if is_candidate or run != owner else None


def _owner(root: Path, directory: Path, policy_at: PolicyAt) -> Path | None:
    """The directory itself, or the one that holds the save it is part of. None if it is left alone."""
    if not directory.is_relative_to(root) or _is_excluded(root, policy_at):
        return None
    parent = root
    for depth, name in enumerate(directory.relative_to(root).parts):
        policy = policy_at(parent)
        if not Exclusions(root, parent, policy).enters(name) or depth >= MAX_DEPTH:
            return None
        try:
            if not is_real_directory(parent, name):
                family = numbered_directory(name, policy.pattern)
                was_save = family and family.says_progress and not (parent / name).is_symlink()
                return parent if was_save else None
            if _is_environment_at(str(parent / name)):
                return None
        except OSError:
            return None
        if _is_save_at(parent, name, policy):
            return parent
        parent /= name
    return parent


@cached_by_directory
def _is_environment_at(directory: str) -> bool:
    try:
        return is_environment(list_directory(directory))
    except PermissionError:
        return False


def _is_save_at(parent: Path, name: str, policy: Policy) -> bool:
    if not may_be_save(name, policy.pattern):
        return False
    try:
        listing = list_directory(parent / name)
    except OSError:
        listing = Listing()
    return is_save(name, listing, policy.pattern)


def _classify(root: Path, directory: Path, listing: Listing, policy: Policy) -> tuple[bool, list[str]]:
    """Whether a directory is a candidate, and the subdirectories in which to look for more."""
    exclusions = Exclusions(root, directory, policy)
    entered = [name for name in listing.directories if exclusions.enters(name)]
    children = [name for name in entered if not _is_save_at(directory, name, policy)]
    if len(children) < len(entered) or STATE in listing.directories or _has_home_beside(directory):
        return True, children
    if policy.capture and policy.capture.partition("/")[0] in (*listing.files, *children):
        return True, children
    is_candidate = any(
        (may_hold_tensors(name) or policy.pattern) and not is_leftover(name) and not exclusions.excludes(name)
        for name in listing.files
    )
    if not is_candidate and len(children) > 2:
        with suppress(OSError):
            families = bare_directories(children, lambda name: list_directory(directory / name))
            is_candidate = any(len(each.members) > 2 for each in families)
    return is_candidate and not is_inside_a_save(listing.files), children


def _joined_run(root: Path, directory: Path, policy_at: PolicyAt) -> Path:
    """The siblings' parent, if `join` names this directory or the one whose checkpoints it holds.

    Also the parent of a directory of weights and one of training state.
    """
    for sibling in (directory, directory.parent)[: 1 + holds_checkpoints(directory.name)]:
        if len(sibling.parts) > len(root.parts) and is_joined(sibling.name, policy_at(sibling.parent)):
            return sibling.parent
    name, parent = directory.name, directory.parent
    if directory != root and (holds_checkpoints(name) or holds_state(name)):
        return (
            parent
            if name in paired_directories(parent, Exclusions(root, parent, policy_at(parent)).enters)
            else directory
        )
    return directory
