"""How a policy stands to the one that a run's last daemon recorded."""

from pathlib import Path
from typing import NamedTuple

from ckptd.config.policy import Policy
from ckptd.config.roots import Root
from ckptd.config.validate import validate
from ckptd.model.layout import LOCAL_CONFIG, run_named_by
from ckptd.model.stored import Owner
from ckptd.policy.describe import describe, is_stricter
from ckptd.policy.takeover import differ, dropped_archive
from ckptd.store.files.run_directory import RunDirectory


def recorded_policy(owner: Owner, run: Path) -> Policy:
    """Its commands are never run."""
    return validate(Policy, owner.policy, f"the policy recorded in {run}").under(owner.limits)


class Succession(NamedTuple):
    stricter: bool = False
    # Where an earlier policy archived, if this one does not. Nothing is removed then.
    owed_archive: str = ""


class Predecessor(NamedTuple):
    """What the daemon that last acted on a run has left on record."""

    policy: Policy = Policy.model_construct()
    owed_archive: str = ""
    # It had another config. Whoever changes a daemon's own config knew the policy before.
    is_foreign: bool = False

    @classmethod
    def of(cls, owner: Owner | None, run: Path, root: Root, *, stood_by: bool = False) -> "Predecessor":
        if owner is None:
            return cls()
        return cls(recorded_policy(owner, run), owner.owed_archive, stood_by or owner.config != root.config)

    def succeeded_by(self, policy: Policy) -> Succession:
        if policy is self.policy:
            return Succession(owed_archive=self.owed_archive)
        takeover = self.is_foreign and differ(policy, self.policy)
        owed = dropped_archive(policy, self.policy) if takeover else ""
        return Succession(
            takeover or is_stricter(policy, self.policy),
            "" if policy.keep.archive_to else owed or self.owed_archive,
        )


def conflict(run: RunDirectory, holder: Owner, other: Owner, local_config: Path | None) -> str:
    """Tells of two daemons that want one run under different policies, and how to give them one."""
    inner_root = max(holder.root_of(run.path), other.root_of(run.path))
    if not (local_config and run_named_by(local_config.parent).is_relative_to(inner_root)):
        local_config = (run.home_path if inner_root == run.path else inner_root) / LOCAL_CONFIG
    return (
        f"process {holder.pid} on {holder.host} watches {holder.root_of(run.path)}, and acts on {run.path} "
        f"under its own policy: {describe(recorded_policy(holder, run.path))} "
        f"That of process {other.pid} on {other.host} does not apply. Stop one of them, or set the policy "
        f"for both in {local_config} and start them without policy flags"
    )
