"""What the mirror's tests share."""

import os

from ckptd.remote.catalogue import catalogue_of
from ckptd.remote.stores import open_store
from tests.support import SETTLED, save


def mirrored(to, keep="", *, local="", mirror=""):
    """The text of a watch with a mirror and no averages."""
    return f'average = []\n{local}\n[watch.mirror]\nto = "{to}"\nkeep = {{ {keep} }}\n{mirror}'


def train(run, losses, *, at=None, value=0, **options):
    """Saves `ckpt_N.pt` for each step N in `losses`, and logs its loss. Each weight is N plus `value`."""
    log = run / "log.csv"
    run.mkdir(parents=True, exist_ok=True)
    if not log.exists():
        log.write_text("step,val_loss\n")
    for step, loss in losses.items():
        save(
            run / f"ckpt_{step}.pt", step + value, at=(SETTLED - 3000 if at is None else at) + step, **options
        )
        with log.open("a") as file:
            file.write(f"{step},{loss}\n" if loss is not None else "")
    return run


def copies(to, kind="checkpoint"):
    found = catalogue_of(open_store(f"{to}/run"))
    assert not found.problems
    return sorted(
        (each.copy for each in found.manifests if each.copy.kind == kind), key=lambda each: each.time
    )


def steps(to):
    """Those of the checkpoints that have a manifest. No other checkpoint may have an object."""
    objects = [key for key in open_store(f"{to}/run").entries() if os.path.basename(key).startswith("ckpt_")]
    assert sorted(objects) == sorted(each.path for each in copies(to) if each.name.startswith("ckpt_"))
    return [each.step for each in copies(to)]


def stored(to, key):
    store = open_store(f"{to}/run")
    return bytes(store.read(key, 0, store.entry(key).size))


def overwrite(to, key, data):
    open_store(f"{to}/run").put(key, iter([data]), len(data), ())
