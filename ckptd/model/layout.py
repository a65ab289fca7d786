"""The names that ckptd owns inside a run."""

STATE = ".ckptd"
AVERAGED = "averaged"
LOCAL_CONFIG = "ckptd.toml"

# Hard links that outlive a trainer's rotation, under the paths that the originals had in the run.
HELD = f"{STATE}/held"
# Copies of a file that the trainer overwrites, as `<file name>/<stem>-<number><suffix>`.
CAPTURED = f"{STATE}/captured"
