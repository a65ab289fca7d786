"""What the runs in a directory have on record of the mirror, and how `--fresh` ends their training there."""

import time
from collections.abc import Iterator
from pathlib import Path

from ckptd.api.runs import homes_around
from ckptd.model.copies import MirrorState
from ckptd.model.errors import CkptdError
from ckptd.store import state
from ckptd.store.files import locks
from ckptd.store.files.run_directory import RunDirectory


def _runs_in(directory: Path) -> Iterator[RunDirectory]:
    """A home may have outlived its run."""
    for run, home in homes_around(directory).items():
        if run.is_relative_to(directory):
            with RunDirectory(run, home) as opened:
                yield opened


def mirror_states(directory: Path) -> Iterator[MirrorState]:
    return (facts.mirror for facts in map(state.read_facts, _runs_in(directory)) if facts and facts.mirror)


def begin_anew(directory: Path) -> None:
    """Record that the training so far has ended, so that the mirror keeps the next one apart from it."""
    for run in _runs_in(directory):
        lease, facts = locks.Lease(), state.StoredFacts()
        if not lease.acquire(run):
            raise CkptdError(f"a daemon acts on {run.path}: stop it before --fresh")
        try:
            facts.load(run)
            facts.update(emptied_at=time.time())
            facts.save(run)
        finally:
            lease.release()
