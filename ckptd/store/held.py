"""Hard links that let a checkpoint outlive its trainer's rotation."""

from ckptd.model.layout import HELD
from ckptd.model.plan import Plan
from ckptd.model.run import State
from ckptd.store.directory import Directory


def synchronise(run: Directory, plan: Plan) -> None:
    """Link what the plan holds. A link is dropped only while its whole original is still in the run."""
    if not plan.hold and not run.names(HELD):
        return
    wanted = {checkpoint.name for checkpoint in plan.hold}
    for checkpoint in plan.run.checkpoints:
        if checkpoint.held_only or checkpoint.state is not State.COMPLETE or checkpoint.name.startswith("."):
            continue
        links = {
            (file.path.removeprefix(f"{HELD}/"), file.inode)
            for member in checkpoint.members
            for file in run.files(f"{HELD}/{member}")
        }
        originals = {(file.path, file.inode) for file in checkpoint.files if checkpoint.name in wanted}
        if links - originals and all(map(run.has, checkpoint.files)):
            for member in checkpoint.members:
                run.delete(f"{HELD}/{member}")
            links = set()
        for path, _ in sorted(originals - links):
            run.link(path, run, f"{HELD}/{path}")
