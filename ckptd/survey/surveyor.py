"""One look at a run: the scan, the stored facts and the plan. It writes nothing.

`watch`, `--dry-run` and every command that reads a run go through here, so they always agree.
"""

import os
import pwd
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from msgspec.structs import replace

from ckptd.config.policy import Keep, Policy, Watch
from ckptd.config.validate import validate
from ckptd.discovery import Scanner
from ckptd.model.context import Context, Pressure
from ckptd.model.errors import CkptdError
from ckptd.model.jobs import AnyJob
from ckptd.model.plan import Plan
from ckptd.model.run import Run
from ckptd.model.stored import Facts, Owner, TrashEntry
from ckptd.policy import limits
from ckptd.policy.averages import output_directory
from ckptd.policy.planner import plan
from ckptd.policy.takeover import honouring
from ckptd.store import accumulators, outputs, pins, state, trash
from ckptd.store.directory import Directory
from ckptd.store.room import Room, room_of


class Survey:
    def __init__(
        self,
        run: Run,
        context: Context,
        policy: Policy,
        inherited: Sequence[Policy],
        room: Room | None,
        last: "Survey | None" = None,
    ) -> None:
        self.run = run
        self.context = context
        self.policy = policy
        self.inherited = inherited
        self.room = room
        self.taken_at = time.monotonic()
        self._basis: tuple[Run, Context] = run, context
        # The watch's limits are shared out by the plans that ignore them.
        self.unpressed: Plan
        if last and self._is_at_rest_since(last):
            # The old plan holds on to the old records, so the equal new ones are let go.
            self.run, self.context = self._basis = last._basis
            self.unpressed = last.unpressed
        else:
            self.unpressed = self._plan()
        self.plan = self.unpressed

    def _is_at_rest_since(self, last: "Survey") -> bool:
        """Nothing has changed, and the last plan called for nothing. So reusing it can remove nothing."""
        was = last.unpressed
        return (
            last.policy is self.policy
            and not (self.inherited or last.inherited or was.jobs)
            and (was.wake_at is None or time.time() < was.wake_at)
            and last._basis == self._basis
            and not any(each.remove or each.slim for each in was.decisions)
        )

    def _plan(self) -> Plan:
        now = time.time()
        result = plan(self.run, self.context, self.policy, now)
        for policy in self.inherited:
            result = honouring(result, plan(self.run, self.context, policy, now))
        return result

    @property
    def keep(self) -> Keep:
        """The rules that apply now."""
        return self.policy.keep if self.plan.done_at is None else self.policy.keep_when_done

    def press(self, pressure: Pressure) -> None:
        if pressure != self.context.pressure:
            self.context = replace(self.context, pressure=pressure)
            self.plan = self._plan()


def limits_of(watch: Watch, surveys: Sequence[Survey]) -> list[limits.Limit]:
    """The watch's budget, and each of its disks as the latest survey on it found it."""
    budget = limits.budget_limit(watch, [survey.unpressed for survey in surveys])
    return [*_disk_limits(watch, surveys), *([budget] if budget else [])]


def has_room(watch: Watch, surveys: Sequence[Survey], everything: Callable[[], Sequence[Survey]]) -> bool:
    """Whether these runs have the room that they want, even with no trash emptied anywhere."""
    rooms = [limit.room for limit in _disk_limits(watch, surveys)]
    if watch.budget is not None:
        rooms.append(watch.budget - sum(survey.unpressed.used for survey in everything()))
    wanted = max((survey.unpressed.room_wanted for survey in surveys), default=0)
    return all(room >= wanted for room in rooms)


def _disk_limits(watch: Watch, surveys: Sequence[Survey]) -> list[limits.Limit]:
    rooms: dict[int, Room] = {}
    plans: dict[int, list[Plan]] = {}
    for survey in sorted(surveys, key=lambda each: each.taken_at):
        if survey.room:
            rooms[survey.room.device] = survey.room
            plans.setdefault(survey.room.device, []).append(survey.unpressed)
    return [limits.disk_limit(watch, plans[device], room.free, room.total) for device, room in rooms.items()]


def pressures_of(shared: Sequence[limits.Limit], surveys: Sequence[Survey]) -> dict[Path, Pressure]:
    return limits.pressures(shared, {survey.run.path: survey.policy.evict for survey in surveys})


def recorded_policies(owner: Owner, run: Path) -> list[Policy]:
    """The acting daemon's policy, then those that it inherited. Their commands are never run."""
    origin = f"the policy recorded in {run}"
    return [validate(Policy, table, origin) for table in (owner.policy, *owner.inherited)]


def foreign(directory: Directory, watch: Watch) -> str:
    """Why the run is not this user's to change, if so."""
    owner = directory.home.st_uid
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
        self._trash: dict[str, TrashEntry] = {}
        self._last: Survey | None = None

    def open(self) -> Directory:
        return Directory.open(self.path, root=self.root)

    def look(
        self,
        directory: Directory,
        policy: Policy,
        *,
        facts: Facts | None = None,
        inherited: Sequence[Policy] = (),
        in_flight: Sequence[AnyJob] = (),
        renamed: Collection[Path] = (),
        doubt: str = "",
    ) -> Survey:
        """`facts` are the acting daemon's. Anyone else reads them from the disk."""
        try:
            context = self._stored(directory, policy, facts)
            pinned = pins.read(directory)
        except (CkptdError, PermissionError) as error:
            # Unknown pins or scores might be all that holds a checkpoint.
            context, pinned, doubt = Context(relative=self.relative), {}, str(error)
        facts = context.facts
        if self.scanner is None:
            self.scanner = Scanner(self.path, self.root, state.read_cache(directory))
        inode = state.inode(directory)
        while True:
            restored = {name: sighting for name, sighting in pinned.items() if sighting}
            copied = facts.inode not in (0, inode)
            run = self.scanner.scan(
                policy,
                restored | facts.sightings,
                copied=copied,
                remote=self.remote,
                read_logs=self._read_logs,
                renamed=renamed,
            )
            # A restore during the scan brings a checkpoint whose sighting is in its pin.
            if doubt or (latest := pins.read(directory)) == pinned:
                break
            pinned = latest
        if not run.doubt:
            facts = replace(_updated(facts, run, context.trash), inode=inode)
        context = replace(context, facts=facts, pins=frozenset(pinned), in_flight=tuple(in_flight))
        run = replace(run, doubt=doubt or run.doubt)
        self._last = Survey(run, context, policy, inherited, room_of(directory), self._last)
        return self._last

    def _stored(self, directory: Directory, policy: Policy, facts: Facts | None) -> Context:
        entries = trash.entries(directory, self._trash)
        self._trash = {entry.id: entry for entry in entries}
        shelves = [output_directory(self.path, self.relative, name) for name in policy.output_dirs]
        return Context(
            facts=facts or state.read_facts(directory) or Facts(),
            outputs=outputs.read(directory, shelves),
            accumulators=accumulators.read(directory),
            accumulator_bytes=accumulators.size(directory),
            trash=tuple(entries),
            relative=self.relative,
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
        health={stamp: health for stamp, health in facts.health.items() if stamp in stamps},
        archived={identity: path for identity, path in facts.archived.items() if identity in identities},
        rotated=facts.rotated or bool(vanished) or any(each.held_only for each in checkpoints),
    )
