"""`ckptd.export`: one checkpoint as plain safetensors."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ckptd.api import average_inputs, picks
from ckptd.api.averages import average
from ckptd.api.runs import PathLike
from ckptd.model.errors import UsageError
from ckptd.model.run import ExportType


def export(
    checkpoint: PathLike,
    out: PathLike,
    *,
    best: str | None = None,
    dtype: ExportType | None = None,
    max_shard_size: int | str | None = None,
    like: PathLike | None = None,
    weights_key: str | Sequence[str] = (),
    series: str | None = None,
    config: PathLike | None = None,
    progress: Callable[[int, int], None] | None = None,
    force: bool = False,
) -> Path:
    """Write a checkpoint's weights as safetensors, under the model's own names. Returns `out`.

    With `best`, `checkpoint` is a run, whose best checkpoint by that metric is exported. `out` is one file if
    its name ends in `.safetensors`, and otherwise a directory with the config and the tokenizer.
    """
    path = picks.best(checkpoint, best, series=series, config=config) if best else Path(checkpoint)
    if average_inputs.is_run(average_inputs.resolved(path), run_expected=False):
        raise UsageError(f"{path} is not a checkpoint. If it is a run, add --best METRIC")
    return average(
        [path],
        out,
        format="safetensors",
        dtype=dtype,
        max_shard_size=max_shard_size,
        like=like,
        weights_key=weights_key,
        config=config,
        progress=progress,
        force=force,
    )
