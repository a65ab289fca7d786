"""What Tensor2Tensor's `avg_checkpoints.py`, and RETURNN's copy of it, select and write."""

import filecmp
import glob
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from ckptd.api.compat.output import staged_average
from ckptd.formats.tensorflow.bundle import OUTPUT_PREFIX, STATE_FILE, Bundle, state_text
from ckptd.model.errors import DamagedError, UsageError
from ckptd.model.text import listed, printable
from ckptd.model.vocabulary import is_average
from ckptd.store.averages.publishing import publish
from ckptd.store.files.directory import Directory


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
    outs = directory / name, directory / f"{name}-0"
    for out in outs:
        if Path(f"{out}.index").exists() and not _is_earlier_average(out, prefixes):
            raise UsageError(
                f"{printable(out)} is a checkpoint, and is never replaced: name another --output_path"
            )
    with (
        staged_average(prefixes, outs[0], "full", scopes) as (staged, place),
        Directory.open(staged) as staging,
    ):
        parts = [part for part in staging.names() if part.startswith(f"{OUTPUT_PREFIX}.")]
        # A checkpoint exists once its index does, so the old index goes first and the new one comes last.
        endings = sorted((part.removeprefix(OUTPUT_PREFIX) for part in parts), key=".index".__eq__)
        new = staged / "new"
        new.mkdir()
        for out in outs:
            old_data = directory.glob(f"{glob.escape(out.name)}.data-?????-of-?????")
            for old in (Path(f"{out}.index"), Path(f"{out}.meta"), *old_data):
                old.unlink(missing_ok=True)
            for ending in endings:
                _link(staged / f"{OUTPUT_PREFIX}{ending}", new / f"{out.name}{ending}")
                _publish(new, place, f"{out.name}{ending}")
        if _holds_only_averages(directory, prefixes):
            with open(staged / STATE_FILE, "w") as state:
                state.write(state_text(name))
                state.flush()
                os.fsync(state.fileno())
            _publish(staged, place, STATE_FILE)


def _is_earlier_average(prefix: Path, inputs: Sequence[Path]) -> bool:
    """Whether an existing checkpoint is what this command, or one of the scripts, wrote before."""
    index, stem = Path(f"{prefix}.index"), str(prefix).removesuffix("-0")
    twins = Path(f"{stem}.index"), Path(f"{stem}-0.index")
    if any(index.samefile(f"{each}.index") for each in inputs):
        return False
    if is_average(prefix.name) or (all(map(Path.exists, twins)) and filecmp.cmp(*twins, shallow=False)):
        return True
    # Tensor2Tensor's script writes the step 0, and RETURNN's no step, into a directory of their own.
    is_alone = {each.name for each in prefix.parent.glob("*.index")} <= {each.name for each in twins}
    return is_alone and not re.search(r"-\d+$", stem)


def _holds_only_averages(directory: Path, inputs: Sequence[Path]) -> bool:
    """Otherwise the state file is a trainer's, which resumes from the checkpoint that it names."""
    prefixes = [str(index.with_suffix("")) for index in directory.glob("*.index")]
    if os.path.lexists(directory / STATE_FILE):
        try:
            prefixes += (each for each in _recorded(directory) if os.path.exists(f"{each}.index"))
        except (UsageError, UnicodeError):
            return False
    return all(_is_earlier_average(Path(prefix), inputs) for prefix in prefixes)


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


def _publish(staged: Path, place: Directory, name: str) -> None:
    """The caller has made sure that the name is free, or an earlier average's."""
    with Directory.open(staged) as staging:
        publish(staging, place, name, None, lambda found: True)
