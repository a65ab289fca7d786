"""How a policy stands to the one that a run's last daemon recorded."""

from pathlib import Path
from typing import NamedTuple

from ckptd.config.policy import Policy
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


def succession(policy: Policy, recorded: Policy, owed_archive: str, *, takeover: bool) -> Succession:
    """A change to a daemon's own config is no `takeover`: whoever made it knew the policy before."""
    takeover = takeover and differ(policy, recorded)
    owed = dropped_archive(policy, recorded) if takeover else ""
    return Succession(
        takeover or is_stricter(policy, recorded), "" if policy.keep.archive_to else owed or owed_archive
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
