"""A daemon's right to act on one run, and the stored state that it owns while it has that right."""

import os
import socket
import time
from pathlib import Path

from msgspec.structs import replace

from ckptd.config.policy import Policy
from ckptd.daemon.run_log import RunLog
from ckptd.model.stored import Facts, Owner
from ckptd.policy.describe import describe, is_stricter
from ckptd.store import locks, state
from ckptd.store.directory import Directory, unless_full
from ckptd.survey.surveyor import recorded_policies


class RunLease:
    def __init__(self, log: RunLog) -> None:
        self.acting = False
        self.facts = self._saved = Facts()
        # The policies of the daemons that this one took over from.
        self.inherited: list[Policy] = []
        # `status` holds the lease for an instant to test it, so only a second refusal means a daemon.
        self.refusals = 0
        self._log = log
        self._lease = locks.Lease()
        self._recorded: Policy | None = None
        self._leaseless = False

    @property
    def standing_by(self) -> bool:
        return self.refusals > 1

    def _acquire(self, run: Directory) -> bool:
        # With no room even for a lock file, freeing some matters more than excluding a second daemon.
        acquired = self._leaseless = True
        with unless_full():
            acquired = self._lease.acquire(run)
            self._leaseless = False
        return acquired

    def still_holds(self, run: Directory) -> bool:
        return self._acquire(run) if self._leaseless else self._lease.held(run)

    def take(self, run: Directory, policy: Policy) -> bool:
        """Start acting on the run, or stand by if another daemon does."""
        try:
            acquired = self._acquire(run)
            owner = state.read_owner(run)
            recorded = recorded_policies(owner, run.path) if owner else []
            if not acquired:
                self._stand_by(owner, recorded, policy)
                return False
            facts = state.read_facts(run) or Facts()
            with unless_full(), locks.editing(run):
                state.sweep(run)
        except BaseException:
            self.release()
            raise
        if self.standing_by:
            self.inherited = [each for each in recorded if each.as_table() != policy.as_table()]
            self._log.say("info", "took over")
        self._saved, self._recorded = facts, recorded[0] if recorded else None
        # A new daemon may have the extra, or the fix, that the last one lacked.
        health = {stamp: each for stamp, each in facts.health.items() if not each.unread}
        self.facts = replace(facts, health=health, failures={})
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

    def record(self, run: Directory, policy: Policy, depth: int, relative: Path) -> None:
        """Note the policy in force. A first one, or a stricter one, engages the brake."""
        if policy is self._recorded:
            return
        if self._recorded is None or is_stricter(policy, self._recorded):
            self.facts = replace(self.facts, braked_at=time.time())
            # Before the policy, or a crash would lose the brake.
            self.save(run)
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
            state.write_owner(run, owner)
            self._recorded = policy

    def save(self, run: Directory) -> None:
        """On a full disk the facts stay in memory, so that the daemon can still free space."""
        if self.facts != self._saved:
            with unless_full():
                state.write_facts(run, self.facts)
                self._saved = self.facts

    def release(self) -> None:
        self.acting = False
        self._lease.release()
