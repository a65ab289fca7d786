"""Orbax's saves of arrays that several devices share: python saving_orbax.py (save | restore) ROOT.

Both write what Orbax restores from each save, as `<run>.<step>.safetensors`.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from safetensors.numpy import save_file

HANDLERS = {"zarr3": {"use_zarr3": True}, "plain": {"use_ocdbt": False}}


def state(step, devices):
    random = np.random.default_rng(0)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices]), ("x",))

    def array(shape, dtype, *split):
        values = random.normal(size=shape) + np.random.default_rng(step).normal(size=shape) / 10
        return jax.device_put(
            values.astype(dtype), jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*split))
        )

    def model():
        dense = {"kernel": array((101, 66), "float32", None, "x"), "bias": array((7,), "float32")}
        return {"dense": dense, "embed": {"embedding": array((18, 5), jax.numpy.bfloat16, "x")}}

    return {"params": model(), "opt_state": [{"mu": model(), "nu": model()}, None], "step": step}


def save(root):
    for step, devices in ((1000, 2), (2000, 3)):
        tree = state(step, devices)
        with ocp.CheckpointManager(root / "tree") as manager:
            manager.save(step, args=ocp.args.StandardSave(tree))
        with ocp.CheckpointManager(root / "items") as manager:
            items = {name: ocp.args.PyTreeSave(tree[name]) for name in ("params", "opt_state")}
            manager.save(step, args=ocp.args.Composite(**items))
        for name, settings in HANDLERS.items():
            ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**settings)).save(root / name / str(step), tree)
    tree["params"]["dense"]["kernel"] = np.array([[1, np.nan]], "float32")
    ocp.PyTreeCheckpointer().save(root / "diverged/1000", tree)


def restore(root):
    for name, item in {"tree": "default", "items": "params", "zarr3": "", "plain": ""}.items():
        for step in ("1000", "2000"):
            tree = ocp.PyTreeCheckpointer().restore(root / name / step / item)
            layers = tree.get("params", tree).items()
            flat = {f"{layer}.{key}": np.asarray(each) for layer, own in layers for key, each in own.items()}
            save_file(flat, root / f"{name}.{step}.safetensors")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 3)
    if sys.argv[1] == "save":
        save(Path(sys.argv[2]))
    restore(Path(sys.argv[2]))
