"""What Tensor2Tensor's `avg_checkpoints.py`, and RETURNN's copy of it, select and write."""

import glob
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from ckptd.api.compat_staging import staged_average
from ckptd.formats.tensorflow.bundle import OUTPUT_PREFIX, STATE_FILE, Bundle, state_text
from ckptd.model.errors import DamagedError, UsageError
from ckptd.model.text import listed, printable


def select(checkpoints: str, last: int, prefix: str) -> tuple[list[Path], list[Path]]:
    """The prefixes that the flags ask for: those that exist, in order, and those that do not."""
    if checkpoints:
        names = [prefix + name.strip() for name in checkpoints.split(",") if name.strip()]
    elif last < 1 or not prefix:
        raise UsageError("give --checkpoints=a,b, or --num_last_checkpoints=N with --prefix=DIRECTORY/")
    else:
        names = _recorded(Path(os.path.dirname(prefix)))[-last:]
    found: list[Path] = []
    absent: list[Path] = []
    for name in names:
        (found if os.path.exists(f"{name}.index") else absent).append(Path(name))
    if not found:
        raise UsageError(
            f"none of the checkpoints exists: {printable(listed(absent)) or 'none is named'}; "
            "each is a prefix, with a PREFIX.index beside its data"
        )
    return found, absent


def write_average(prefixes: Sequence[Path], output_path: str) -> None:
    """Write the checkpoint `output_path` as RETURNN names it, and `output_path-0` as Tensor2Tensor does."""
    head, name = os.path.split(output_path)
    if not name:
        raise UsageError(f"--output_path is a prefix, such as {printable(output_path)}averaged.ckpt")
    try:
        # The scripts average the optimizer's slots too.
        scopes = sorted({variable.partition("/")[0] for variable in Bundle(prefixes[-1]).variables})
    except DamagedError as error:
        raise DamagedError(f"{printable(prefixes[-1])}: {error}") from None
    directory = Path(head)
    indexes = [Path(f"{prefix}.index") for prefix in prefixes]
    with staged_average(indexes, directory / name, "full", scopes) as staged:
        endings = [path.name.removeprefix(OUTPUT_PREFIX) for path in staged.glob(f"{OUTPUT_PREFIX}.*")]
        for ending in endings:
            _link(staged / f"{OUTPUT_PREFIX}{ending}", staged / f"twin{ending}")
        with open(staged / STATE_FILE, "w") as state:
            state.write(state_text(name))
            state.flush()
            os.fsync(state.fileno())
        _publish(staged / OUTPUT_PREFIX, directory / name, endings)
        _publish(staged / "twin", directory / f"{name}-0", endings)
        os.replace(staged / STATE_FILE, directory / STATE_FILE)


def _recorded(directory: Path) -> list[str]:
    """What the trainer's state file lists, oldest first."""
    from ckptd.formats.tensorflow.library import tf

    state = tf.train.get_checkpoint_state(str(directory)) if (directory / STATE_FILE).is_file() else None
    if state is None:
        raise UsageError(
            f"{printable(directory / STATE_FILE)} is missing or unreadable; "
            "--prefix must end with a slash if it is a directory"
        )
    return list(state.all_model_checkpoint_paths)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has hard links
        shutil.copy(source, target)


def _publish(staged: Path, prefix: Path, endings: list[str]) -> None:
    """A checkpoint exists once its index does, so the old index goes first and the new one comes last."""
    old_data = prefix.parent.glob(f"{glob.escape(prefix.name)}.data-?????-of-?????")
    for old in (Path(f"{prefix}.index"), Path(f"{prefix}.meta"), *old_data):
        old.unlink(missing_ok=True)
    for ending in sorted(endings, key=lambda ending: ending == ".index"):
        os.replace(f"{staged}{ending}", f"{prefix}{ending}")
