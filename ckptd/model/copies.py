"""What is known of the copies in a mirror or an archive. These records are stored: only add fields."""

import re
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from ckptd.model.layout import HELD, STATE
from ckptd.model.run import Checkpoint, digest
from ckptd.model.scores import Packed
from ckptd.model.text import listed

# How the ID of a run begins in an archive.
ARCHIVE_RUN = "archive-"
# The names of the copies of small files: those in a run, and those beside a run that is named `checkpoints`.
SMALL_FILES, FILES_ABOVE = "small files", "small files above"


def is_url(location: object) -> bool:
    return re.match(r"[^/]+://", str(location)) is not None


def below(location: str, *relative: object) -> str:
    """A URL or a directory, with paths added to it."""
    return "/".join([location.rstrip("/"), *(text for text in map(str, relative) if text not in ("", "."))])


def copied_path(relative: str) -> str:
    """The path that a copy gives to a run's file. One that only a held link keeps gets its old path back."""
    return relative.removeprefix(f"{HELD}/").removeprefix(f"{STATE}/")


def contents_of(checkpoint: Checkpoint) -> str:
    """It changes when a save gains or loses a file, which its identity does not."""
    return digest(*sorted((copied_path(file.path), file.size) for file in checkpoint.files))


class Lineage(Struct, frozen=True):
    """Tells the runs that share a prefix apart. A run that resumes from `fetch` goes on from another."""

    run: str
    # By each run that this one goes on from: the time of the last save that the two have in common.
    ancestors: dict[str, float] = {}

    def has(self, copy: "Copy") -> bool:
        """Whether the copy is of this run, or of its past."""
        if copy.lineage.run == self.run:
            return True
        until = self.ancestors.get(copy.lineage.run)
        return until is not None and (copy.kind != "checkpoint" or copy.time <= until)

    def up_to(self, time: float) -> dict[str, float]:
        """The ancestors of a run that goes on from this one's save at `time`."""
        return {run: min(until, time) for run, until in (self.ancestors | {self.run: time}).items()}


class Copy(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One checkpoint, one average, or the small files of a run."""

    id: str = ""
    kind: Literal["checkpoint", "average", "files"]
    # The path that the run knows it by, and the directory that its objects are in if that path was taken.
    name: str
    place: str = ""
    size: int = 0
    # When it was saved, and when the copy was made.
    time: float
    created: float = 0.0
    lineage: Lineage = Lineage("")
    # The host and the directory that it came from.
    origin: str = ""
    identity: str = ""
    contents: str = ""

    step: int = 0
    scores: Packed = {}
    # What `evaluate` said, the names in `scores` that only it gave, and a hash of its commands.
    evaluated: Packed = {}
    only_evaluated: tuple[str, ...] = ()
    evaluated_by: str = ""
    goes_by_evaluate: bool = False
    # The key and the label of its series, and the keys of the other series that saved the same step.
    series: str = ""
    label: str = ""
    partners: tuple[str, ...] = ()
    # Another series has saved with this one each time, and is yet to save this step.
    is_ahead: bool = False
    resumable: bool = False
    # The time of the rewind that left it behind, or 0.
    superseded_at: float = 0.0
    # The run that has pinned it. Only that run can drop the pin, since no other knows of it.
    pinned_by: str = ""
    # It is in no series, as `last.ckpt` is. Its versions share a name.
    unnumbered: bool = False
    # Such a version is from before its run went back or began anew, so no later one pushes it out.
    stays: bool = False
    # Its weights do not go on from those of the versions before it.
    begins_anew: bool = False
    # Its weights are new and its optimizer is that of the version before.
    is_mixed: bool = False
    # As in `Checkpoint`.
    counters: dict[str, int] = {}
    has_optimizer: bool = False
    # By identity: the name of each other save that its trainer will open after a resume from it.
    needs: dict[str, str] = {}
    # Its files that held a credential, which was overwritten in the copy or left out with its file.
    blanked: tuple[str, ...] = ()
    # Of an average: how many checkpoints went into it, and the means of their scores.
    inputs: int = 0
    mean_scores: Packed = {}

    @property
    def path(self) -> str:
        """Below the run's prefix."""
        return "/".join(filter(None, (self.place, copied_path(self.name))))

    @property
    def what_it_lacks(self) -> str:
        return f"the copy of {self.name} lacks the credentials in {listed(self.blanked, 5)}"


class Listed(Struct, frozen=True, omit_defaults=True):
    """A copy, as the last look at the mirror found it."""

    copy: Copy
    # The store's version of its manifest, and a hash of the versions of its objects.
    manifest_tag: str = ""
    objects_tag: str = ""
    # Each of its objects has one of these keys, or lies below one.
    members: tuple[str, ...] = ()
    # Why it no longer counts, if so.
    damage: str = ""
    # It lies in a `place`, and its own path has come free.
    is_displaced: bool = False


class MirrorState(Struct, frozen=True, kw_only=True):
    """What a run's daemon last saw in its mirror. It lets a plan be made without the network."""

    # The run's prefix.
    location: str
    lineage: Lineage
    # Of every run at that prefix.
    listed: tuple[Listed, ...] = ()
    checked_at: float = 0.0
    # False from a daemon's start, and from a cancelled upload, until the next look at the mirror.
    is_current: bool = True
    # The state directory that `lineage` was made for, and the run's `Facts.emptied_at` at the last look.
    state_path: str = ""
    inode: int = 0
    emptied_at: float | None = None
    # The unnumbered weights that have changed under an upload, and so are sent from a snapshot.
    spoiled: tuple[str, ...] = ()
    # By path: why a small file is past a limit.
    left_out: dict[str, str] = {}
    # Manifests that could not be read.
    problems: tuple[str, ...] = ()
    # The mirror's directory, once its marker has been seen.
    marked_root: str = ""
    # `listed` was emptied, since the mirror is not there.
    had_copies: bool = False

    def copy_of(self, identity: str) -> str:
        """Where the verified copy of this run's checkpoint is. Empty if it has none."""
        sound = (each.copy for each in self.listed if not each.damage and self.lineage.has(each.copy))
        found = [each for each in sound if each.identity == identity]
        return below(self.location, max(found, key=lambda each: each.created).path) if found else ""


def shared_ids(lineage: Lineage, copies: Iterable[Copy]) -> set[str]:
    """The copies in this run's past from which another run has gone on too."""
    copies = list(copies)
    others = {
        each.lineage.run: each.lineage
        for each in copies
        if each.kind == "checkpoint" and not lineage.has(each)
    }
    return {each.id for each in copies if any(other.has(each) for other in others.values())}
