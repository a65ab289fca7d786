"""One look at a run: the scan, the stored facts and the plan. It writes nothing.

`watch`, `--dry-run` and every command that reads a run go through here, so they always agree.
"""

import os
import pwd
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec.structs import replace

from ckptd.config.policy import Policy, Watch
from ckptd.config.validate import validate
from ckptd.discovery import Scanner
from ckptd.model.context import Context, FailedWrite
from ckptd.model.errors import CkptdError, explained
from ckptd.model.jobs import AnyJob
from ckptd.model.run import Run
from ckptd.model.stored import Facts, Owner, TrashEntry
from ckptd.policy.averages import output_directory
from ckptd.store import accumulators, outputs, pins, state, trash
from ckptd.store.directory import Directory
from ckptd.survey.survey import Survey
from ckptd.system.room import room_of


def recorded_policies(owner: Owner, run: Path) -> list[Policy]:
    """The acting daemon's policy, then those that it inherited. Their commands are never run."""
    origin = f"the policy recorded in {run}"
    return [validate(Policy, table, origin) for table in (owner.policy, *owner.inherited)]


def foreign(directory: Directory, watch: Watch) -> str:
    """Why the run is not this user's to change, if so."""
    owner = directory.owner.st_uid
    if owner == os.geteuid() or watch.other_users:
        return ""
    try:
        name = pwd.getpwuid(owner).pw_name
    except KeyError:
        name = f"user {owner}"
    return f"it belongs to {name}; set other_users = true in the watch to act on it"


class Surveyor:
    """Looks at one run again and again, with the caches that make that cheap."""

    def __init__(self, path: Path, root: Path, relative: Path, remote: bool, read_logs: bool = True) -> None:
        self.path = path
        self.root = root
        self.relative = relative
        self.remote = remote
        self._read_logs = read_logs
        self.scanner: Scanner | None = None
        self.facts = state.StoredFacts()
        self._trash: dict[str, TrashEntry] = {}
        self._last: Survey | None = None

    def open(self) -> Directory:
        return Directory.open(self.path, root=self.root)

    def look(
        self,
        directory: Directory,
        policy: Policy,
        *,
        stricter: bool = False,
        inherited: Sequence[Policy] = (),
        in_flight: Sequence[AnyJob] = (),
        renamed: Collection[Path] = (),
        failed_write: FailedWrite | None = None,
        doubt: str = "",
    ) -> Survey:
        """`stricter`: this policy may remove what the one on record keeps."""
        try:
            if not self.facts.owned:
                self.facts.load(directory)
            context, pinned, unreadable = self._stored(directory, policy), pins.read(directory), ""
        except (CkptdError, PermissionError) as error:
            # Unknown pins or scores might be all that holds a checkpoint.
            context, pinned, unreadable = Context(relative=self.relative), {}, explained(error)
        if self.scanner is None:
            self.scanner = Scanner(self.path, self.root, state.read_cache(directory))
        facts, inode = self.facts.current, state.inode(directory)
        while True:
            restored = {name: sighting for name, sighting in pinned.items() if sighting}
            run = self.scanner.scan(
                policy,
                restored | facts.sightings,
                facts.histories,
                copied=facts.inode not in (0, inode),
                remote=self.remote,
                read_logs=self._read_logs,
                renamed=renamed,
            )
            # A restore during the scan brings a checkpoint whose sighting is in its pin.
            if unreadable or (latest := pins.read(directory)) == pinned:
                break
            pinned = latest
        if not (run.doubt or unreadable):
            self.facts.current = replace(_updated(facts, run, context.trash), inode=inode)
            if stricter or _has_new_series(facts, run):
                self.facts.update(first_pass_at=time.time())
        context = replace(
            context,
            facts=self.facts.current,
            pins=frozenset(pinned),
            in_flight=tuple(in_flight),
            failed_write=failed_write,
        )
        run = replace(run, doubt=unreadable or doubt or run.doubt)
        self._last = Survey(
            run, context, policy, inherited, room_of(directory.fd, directory.owner), self._last
        )
        return self._last

    def _stored(self, directory: Directory, policy: Policy) -> Context:
        entries = trash.entries(directory, self._trash)
        self._trash = {entry.id: entry for entry in entries}
        places = [output_directory(self.path, self.relative, name) for name in policy.output_dirs]
        return Context(
            outputs=outputs.read(directory, places),
            accumulators=accumulators.read(directory),
            accumulator_bytes=accumulators.size(directory),
            trash=tuple(entries),
            relative=self.relative,
        )


def _has_new_series(facts: Facts, run: Run) -> bool:
    """Whether a series already has several saves when ckptd first sees it, which makes this a first pass."""
    return any(
        len(series.checkpoints) > 1
        and facts.sightings.keys().isdisjoint(each.name for each in series.checkpoints)
        for series in run.series
    )


def _updated(facts: Facts, run: Run, entries: Sequence[TrashEntry]) -> Facts:
    """Take in a scan, and forget what was known of checkpoints that are gone."""
    checkpoints = run.checkpoints
    stamps = {stamp for sighting in run.sightings.values() for stamp in sighting.stamps}
    stamps |= {checkpoint.stamp for checkpoint in checkpoints}
    identities = {checkpoint.identity for checkpoint in checkpoints}
    vanished = facts.sightings.keys() - run.sightings.keys() - {entry.name for entry in entries}
    return replace(
        facts,
        sightings=run.sightings,
        histories=run.histories,
        health={stamp: health for stamp, health in facts.health.items() if stamp in stamps},
        archived={identity: path for identity, path in facts.archived.items() if identity in identities},
        rotated=facts.rotated or bool(vanished) or any(each.held_only for each in checkpoints),
    )
