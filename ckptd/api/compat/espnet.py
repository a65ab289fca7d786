"""What ESPnet's `average_checkpoints.py` selects and writes."""

import json
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from ckptd.api.average.scratch import occupant_at
from ckptd.api.compat.output import is_earlier_average, staged_average
from ckptd.model.errors import UsageError
from ckptd.model.text import listed, printable
from ckptd.store.averages.publishing import publish
from ckptd.store.files.directory import Directory

# Each metric's key in the log, and whether higher is better.
METRICS = {
    "acc": ("validation/main/acc", True),
    "bleu": ("validation/main/bleu", True),
    "cer": ("validation/main/cer", False),
    "cer_ctc": ("validation/main/cer_ctc", False),
    "loss": ("validation/main/loss", False),
    "perplexity": ("val_perplexity", False),
}
_UNNAMED = ("acc", "perplexity", "loss")

# Where the script looks for the weights under each backend.
BACKENDS = {"chainer": "updater/model:main", "pytorch": "model"}


class Scored(Struct, frozen=True):
    epoch: int
    score: float


def best_epochs(log: Path, metric: str | None, max_epoch: int | None, count: int) -> tuple[str, list[Scored]]:
    """The metric that was used, and the best epochs by it, best first."""
    rows = [row for row in _rows(log) if max_epoch is None or row["epoch"] <= max_epoch]
    for name in [metric] if metric else _UNNAMED:
        key, higher = METRICS[name]
        scores = [
            Scored(int(row["epoch"]), row[key])
            for row in rows
            if type(row.get(key)) in (int, float) and not math.isnan(row[key])
        ]
        # Of two equal scores the later is the better. An epoch that was scored twice has one snapshot.
        ranked = sorted(
            scores, key=lambda row: (row.score if higher else -row.score, row.epoch), reverse=True
        )
        best: dict[int, Scored] = {}
        for scored in ranked:
            best.setdefault(scored.epoch, scored)
        if best:
            return name, list(best.values())[:count]
    wanted = " or ".join(METRICS[name][0] for name in ([metric] if metric else _UNNAMED))
    found = printable(listed(sorted({key for row in rows for key in row}))) or "nothing"
    raise UsageError(
        f"{printable(log)} has no score for {wanted}; its rows up to --max-epoch hold {found}. "
        "Choose another --metric, or leave out --log to average the newest"
    )


def snapshots_of(epochs: Sequence[Scored], beside: Path) -> list[Path]:
    """Oldest first."""
    return _existing(
        [beside.parent / f"snapshot.ep.{epoch}" for epoch in sorted(row.epoch for row in epochs)]
    )


def newest(snapshots: Sequence[Path], count: int) -> list[Path]:
    """By modification time, oldest first. Where a copy made the times equal, ep.10 follows ep.9."""
    unique = _existing(list(dict.fromkeys(snapshots)))
    return sorted(unique, key=lambda path: (path.stat().st_mtime_ns, len(path.name), path.name))[-count:]


def write_average(snapshots: Sequence[Path], out: Path, backend: str) -> None:
    if out.is_dir():
        raise UsageError(f"--out {printable(out)} is a directory; name the file to write")
    may_replace = partial(is_earlier_average, out, snapshots)
    may_replace(occupant_at(out))
    with (
        staged_average(snapshots, out, "weights", [BACKENDS[backend]]) as (staged, place),
        Directory.open(staged.parent) as staging,
    ):
        publish(staging, place, out.name, None, may_replace)


def _existing(paths: list[Path]) -> list[Path]:
    if absent := [path for path in paths if not path.is_file()]:
        raise UsageError(f"no such snapshot: {printable(listed(absent))}; check --snapshots")
    return paths


def _rows(log: Path) -> list[dict[str, Any]]:
    if not log.is_file():
        raise UsageError(f"--log {printable(log)} is not a file")
    try:
        rows = json.loads(log.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"--log {printable(log)} is not JSON ({error}); name the trainer's `log` file"
        ) from None
    if not isinstance(rows, list) or not all(map(_has_epoch, rows)):
        raise UsageError(f"--log {printable(log)} must be a JSON array of rows that each have an `epoch`")
    return rows


def _has_epoch(row: object) -> bool:
    return isinstance(row, dict) and type(row.get("epoch")) in (int, float) and 0 <= row["epoch"] < 1 << 63
