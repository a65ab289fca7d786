"""Hard links that let a checkpoint outlive its trainer's rotation."""

from bisect import bisect_left
from collections.abc import Iterable

from ckptd.model.layout import HELD, is_state
from ckptd.model.plan import Plan
from ckptd.model.run import State
from ckptd.store import homes
from ckptd.store.files.directory import Directory


def synchronise(run: Directory, plan: Plan) -> list[str]:
    """Link what the plan holds. Returns the members whose change times that has renewed.

    A link is dropped only while its whole original is still in the run.
    """
    inodes = {file.path.removeprefix(f"{HELD}/"): file.inode for file in run.files(HELD)}
    paths, wanted = sorted(inodes), {checkpoint.name for checkpoint in plan.hold}
    changed: list[str] = []
    for checkpoint in plan.run.checkpoints if wanted or inodes else ():
        if checkpoint.held_only or checkpoint.state is not State.COMPLETE or checkpoint.name.startswith("."):
            continue
        links = {
            (path, inodes[path])
            for member in checkpoint.members
            for path in (member, *paths[bisect_left(paths, f"{member}/") : bisect_left(paths, f"{member}0")])
            if path in inodes
        }
        originals = {(file.path, file.inode) for file in checkpoint.files if checkpoint.name in wanted}
        changed += checkpoint.members if links != originals else ()
        if links - originals and all(map(run.has, checkpoint.files)):
            drop(run, checkpoint.members)
            links = set()
        for path, _ in sorted(originals - links):
            run.link(path, run, f"{HELD}/{path}")
    return changed


def drop_from_parts(run: Directory, members: Iterable[str]) -> None:
    """A directory of a joined run may have been a run of its own, whose home still links these members."""
    for member in members:
        part, _, name = member.rpartition("/")
        home = homes.existing_home(run.path / part) if part and not is_state(member) else None
        if home and home.is_relative_to(run.path):
            link = str(home.relative_to(run.path) / HELD / name)
            if {each.inode for each in run.files(link)} <= {each.inode for each in run.files(member)}:
                run.delete(link)


def drop(run: Directory, members: Iterable[str]) -> None:
    for member in members:
        if not is_state(member):
            run.delete(f"{HELD}/{member}")
