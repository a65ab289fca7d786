"""Lists what in a run could be a checkpoint: files, directories and TensorFlow's groups of files."""

import re
from collections import defaultdict
from enum import Enum, auto
from pathlib import Path

from msgspec import Struct

from ckptd.config.policy import Policy
from ckptd.discovery.layout import (
    Exclusions,
    is_inside_a_save,
    is_joined,
    is_save,
    may_be_save,
    may_be_slashed,
    slashed_files,
)
from ckptd.discovery.siblings import holds_state, paired_directories
from ckptd.model.layout import HELD
from ckptd.model.vocabulary import TENSOR_SUFFIXES, holds_checkpoints, is_leftover, may_hold_tensors
from ckptd.system.disk import GONE, Listing, find_file, list_below, list_directory

_BUNDLE_PART = re.compile(r"(.+)\.(?:index|meta|data-\d{5}-of-\d{5})", re.DOTALL)
_HIDDEN_AND_NUMBERED = re.compile(r"\.\D*\d")


class Kind(Enum):
    FILE = auto()
    DIRECTORY = auto()
    BUNDLE = auto()


class Entry(Struct, frozen=True, gc=False):
    """One thing with a name. Paths are relative to the run."""

    # Where the trainer put it, and where it is.
    name: str
    path: str
    kind: Kind = Kind.FILE
    # What a removal renames, where that is not `path`.
    members: tuple[str, ...] = ()
    # A directory's listing, if it could be read.
    listing: Listing | None = None


class Place(Struct):
    """One directory of a run. A joined run has several, and so has one with state beside its weights."""

    # Empty, or a path that ends with a slash.
    prefix: str
    listing: Listing
    # By the name that the trainer chose, which carries the step.
    entries: dict[str, Entry]
    # Subdirectories that are no saves.
    others: list[str]
    # For a directory of weights and its siblings with training state: the prefix of the former.
    weights_in: str = ""

    @property
    def scope(self) -> str:
        """What keeps the series of `job_1/ckpt_pre` apart from those of `job_1/ckpt_main`."""
        if self.weights_in:
            return self.prefix
        inner = self.prefix.partition("/")[2]
        return "" if inner == "checkpoints/" else inner


def list_places(run: str, home: str, exclusions: Exclusions, policy: Policy) -> list[Place]:
    top = list_directory(run)

    def place(prefix: str, listing: Listing) -> Place:
        found = _place(run, "", prefix, listing, exclusions, policy)
        if (held := list_below(home, f"{HELD}/{prefix}")) != Listing():
            overlay = _place(home, f"{HELD}/", prefix, held, exclusions, policy)
            taken = {*listing.files, *listing.directories, *listing.links, *listing.special}
            found.entries |= {
                name: entry
                for name, entry in overlay.entries.items()
                if name not in found.entries and name not in taken
            }
            found.others += (name for name in overlay.others if name not in taken)
        return found

    places = [place("", top)]
    for _, name in sorted((len(name), name) for name in places[0].others if is_joined(name, policy)):
        sibling = place(f"{name}/", list_below(run, name))
        inner = [f"{name}/{child}/" for child in sorted(sibling.others) if holds_checkpoints(child)]
        places += [sibling, *(place(prefix, list_below(run, prefix)) for prefix in inner)]
    paired = (
        paired_directories(Path(run), exclusions.enters) if any(map(holds_state, places[0].others)) else []
    )
    for name in paired if not any(is_joined(name, policy) for name in paired) else ():
        places.append(place(f"{name}/", list_below(run, name)))
        places[-1].weights_in = f"{paired[0]}/"
    return places


def _place(
    run: str, overlay: str, prefix: str, listing: Listing, exclusions: Exclusions, policy: Policy
) -> Place:
    place = Place(prefix, listing, {}, [])
    where = overlay + prefix
    bundles = defaultdict(list)
    for name in () if is_inside_a_save(listing.files) else exclusions.files(prefix, listing.files):
        if not (may_hold_tensors(name) or policy.pattern):
            continue
        if is_leftover(name) and not _is_hidden_marker(run, where, name):
            continue
        if part := _BUNDLE_PART.fullmatch(name):
            bundles[part[1]].append(where + name)
        else:
            path = where + name
            place.entries[name] = Entry(prefix + name if overlay else path, path)
    for name, parts in bundles.items():
        # A torch file may have a `.meta` beside it. Then that is no bundle.
        if name not in place.entries and not all(part.endswith(".meta") for part in parts):
            place.entries[name] = Entry(prefix + name, where + name, Kind.BUNDLE, tuple(sorted(parts)))
    for name in listing.directories:
        if exclusions.enters(prefix + name):
            _add_directory(run, where, name, place, exclusions, policy)
    return place


def _is_hidden_marker(run: str, where: str, name: str) -> bool:
    """An empty `.epoch_3.ok`, but no `.epoch_3.pt` that is about to be written."""
    if not _HIDDEN_AND_NUMBERED.match(name) or is_leftover(name[1:]) or name.endswith(TENSOR_SUFFIXES):
        return False
    return (file := find_file(run, where + name)) is not None and not file.size


def _add_directory(
    run: str, where: str, name: str, place: Place, exclusions: Exclusions, policy: Policy
) -> None:
    if not may_be_save(name, policy.pattern):
        place.others.append(name)
        return
    listing: Listing | None
    try:
        listing = list_directory(f"{run}/{where}{name}")
    except GONE:
        return
    except OSError:
        listing = None
    if may_be_slashed(name) and listing and (files := slashed_files(listing)):
        members = (where + name,) if listing == Listing(files[:1]) else ()
        for inner in exclusions.files(place.prefix, [f"{name}/{file}" for file in files]):
            place.entries[inner] = Entry(place.prefix + inner, where + inner, Kind.FILE, members)
    elif listing is None or is_save(name, listing, policy.pattern):
        place.entries[name] = Entry(place.prefix + name, where + name, Kind.DIRECTORY, (), listing)
    else:
        place.others.append(name)
