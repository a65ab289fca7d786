"""A daemon's right to act on one run, and its record of who acts under which policy."""

import os
import socket
import time
from pathlib import Path

from ckptd.config.policy import Policy
from ckptd.daemon.run_log import RunLog
from ckptd.model.stored import Owner
from ckptd.policy.describe import describe, is_stricter
from ckptd.store import locks, records, state
from ckptd.store.directory import Directory, unless_full
from ckptd.survey.surveyor import recorded_policies


class RunLease:
    def __init__(self, log: RunLog) -> None:
        self.acting = False
        # The policies of the daemons that this one took over from.
        self.inherited: list[Policy] = []
        # `status` holds the lease for an instant to test it, so only a second refusal means a daemon.
        self.refusals = 0
        self._log = log
        self._lease = locks.Lease()
        self.recorded = Policy.model_construct()
        # The disk had no room for the lock, so the daemon acts without holding it.
        self.is_nominal = False

    @property
    def standing_by(self) -> bool:
        return self.refusals > 1

    def _acquire(self, run: Directory) -> bool:
        # With no room even for a lock file, freeing some matters more than excluding a second daemon.
        acquired = self.is_nominal = True
        with unless_full():
            acquired = self._lease.acquire(run)
            self.is_nominal = False
        return acquired

    def still_holds(self, run: Directory) -> bool:
        return self._acquire(run) if self.is_nominal else self._lease.held(run)

    def take(self, run: Directory, policy: Policy) -> bool:
        """Start acting on the run, or stand by if another daemon does."""
        try:
            acquired = self._acquire(run)
            owner = state.read_owner(run)
            recorded = recorded_policies(owner, run.path) if owner else []
            if not acquired:
                self._stand_by(owner, recorded, policy)
                return False
        except BaseException:
            self.release()
            raise
        if self.standing_by:
            self.inherited = [each for each in recorded if each.as_table() != policy.as_table()]
            self._log.say("info", "took over")
        self.recorded = recorded[0] if recorded else Policy.model_construct()
        self.acting, self.refusals = True, 0
        return True

    def _stand_by(self, owner: Owner | None, recorded: list[Policy], policy: Policy) -> None:
        self.refusals += 1
        if not self.standing_by:
            return
        acting = f"process {owner.pid} on {owner.host}" if owner else "another daemon"
        self._log.say_once("role", "info", "standing by", reason=f"{acting} acts on this run")
        if any(is_stricter(policy, each) for each in recorded):
            reason = (
                "this daemon's policy is stricter than the acting one's. After a takeover it also honours "
                f"that one, until it is restarted: {describe(recorded[0])}"
            )
            self._log.say_once("stricter", "warning", "stricter policy", reason=reason)

    def is_stricter(self, policy: Policy) -> bool:
        """Whether the policy may remove what the one on record keeps."""
        return policy is not self.recorded and is_stricter(policy, self.recorded)

    def record(self, run: Directory, policy: Policy, depth: int, relative: Path) -> None:
        if policy is self.recorded:
            return
        owner = Owner(
            host=socket.gethostname(),
            pid=os.getpid(),
            since=time.time(),
            policy=policy.as_table(),
            inherited=tuple(each.as_table() for each in self.inherited),
            depth=depth,
            relative=str(relative),
        )
        with unless_full():
            records.write(run, state.OWNER, owner)
            self.recorded = policy

    def release(self) -> None:
        self.acting = False
        self._lease.release()
