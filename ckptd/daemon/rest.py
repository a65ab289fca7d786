"""Stores a run's survey while it calls for nothing, and takes it up again after a restart."""

import os
import time

from ckptd.config.policy import Policy
from ckptd.config.roots import Root
from ckptd.daemon.lease import RunLease
from ckptd.daemon.next_pass import NextPass
from ckptd.discovery import References
from ckptd.discovery.needs import nearby_links
from ckptd.model.context import Pressure
from ckptd.model.copies import is_url
from ckptd.model.errors import CkptdError
from ckptd.store import homes
from ckptd.store.run_directory import RunDirectory
from ckptd.survey import resting
from ckptd.survey.survey import Survey, calls_for_nothing
from ckptd.survey.surveyor import Surveyor
from ckptd.system.room import room_of


class Rest:
    def __init__(self, surveyor: Surveyor, lease: RunLease, references: References) -> None:
        self._surveyor, self._lease, self._references = surveyor, lease, references
        self._looked_at_ns = 0
        # The last pass called for nothing: its survey, its settings, and when the run is due again.
        self._pass: tuple[Survey, object, float | None] | None = None
        self._is_stored = False

    def _settings(self, policy: Policy, root: Root, stalled_after: float | None) -> object:
        """All that a pass depends on beside the run's files."""
        surveyor = self._surveyor
        links = self._references.into(surveyor.path), nearby_links(surveyor.path, ())
        where = str(root.path), str(surveyor.relative), surveyor.remote
        return policy.as_table(), policy.limits, where, stalled_after, links

    def forget(self) -> None:
        """A look begins, or another daemon may act."""
        self._looked_at_ns, self._pass = time.time_ns(), None

    def end_pass(
        self,
        directory: RunDirectory,
        survey: Survey,
        root: Root,
        stalled_after: float | None,
        next_pass: NextPass,
    ) -> None:
        """A live run is about to change, so its survey is stored only when the daemon stops."""
        if next_pass.unfinished or not (_is_own(directory) and _may_rest(survey)):
            self._is_stored = False
            return
        due_at = None if next_pass.seconds is None else float(int(time.time() + next_pass.seconds))
        self._pass = survey, self._settings(survey.policy, root, stalled_after), due_at
        self._is_stored &= survey.is_unchanged
        if not (self._is_stored or survey.plan.live):
            self.store(directory)

    def store(self, directory: RunDirectory) -> None:
        facts = self._surveyor.facts
        if self._pass and facts.is_saved and not directory.is_gone:
            survey, settings, due_at = self._pass
            record = resting.Resting(plan=survey.plan, context=survey.context, run=survey.run, due_at=due_at)
            resting.store(directory, record, settings, self._looked_at_ns)
            self._is_stored = True

    def resume(self, root: Root, stalled_after: float | None, next_pass: NextPass) -> Survey | None:
        """Take the lease, and give the last daemon's survey, if nothing has changed since."""
        surveyor = self._surveyor
        policy, _, problem = root.in_force(surveyor.path)
        if problem or (home := homes.existing_home(surveyor.path)) is None:
            return None
        try:
            with RunDirectory(surveyor.path, home, surveyor.root) as directory:
                settings = self._settings(policy, root, stalled_after)
                found = resting.load(directory, home, settings) if _is_own(directory) else None
                if not (found and self._lease.resume(directory, policy, root)):
                    return None
                room = room_of(directory.fd, directory.owner)
        except (OSError, CkptdError):
            # The look that follows says what is wrong.
            self._lease.release()
            return None
        surveyor.home, surveyor.has_home = home, True
        surveyor.facts.assume(found.context.facts)
        next_pass.within(None if found.due_at is None else found.due_at - time.time())
        return Survey(found.run or found.plan.run, found.context, policy, room, planned=found.plan)


def _is_own(directory: RunDirectory) -> bool:
    """Another user could write a record that misleads the limits which all runs share."""
    return directory.owner.st_uid == os.geteuid()


def _may_rest(survey: Survey) -> bool:
    plan, context, policy = survey.plan, survey.context, survey.policy
    # A new daemon asks a store again what it holds, and a sweep depends on the other runs.
    depends_on_more = policy.mirror or policy.sweep or any(map(is_url, context.facts.archived.values()))
    has_trouble = plan.failures or context.failed_write or context.pressure != Pressure()
    return calls_for_nothing(plan) and not (depends_on_more or has_trouble or context.in_flight)
