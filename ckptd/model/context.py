"""All that a plan needs to know beside the run, the policy and the time."""

from pathlib import Path

from msgspec import Struct

from ckptd.model.jobs import AnyJob
from ckptd.model.stored import Accumulator, Facts, Manifest, TrashEntry


class Output(Struct, frozen=True):
    """A published average."""

    manifest: Manifest
    # The file is the one that the manifest describes.
    intact: bool
    size: int


class Pressure(Struct, frozen=True, kw_only=True):
    """What the limits of the whole watch mean for one run."""

    # Bytes that can be written once the trash is emptied. None where there is plenty.
    room: int | None = None
    # Checkpoints to evict, each with the limit that calls for it.
    evict: dict[str, str] = {}
    warning: str = ""


class Context(Struct, frozen=True, kw_only=True):
    facts: Facts = Facts()
    pins: frozenset[str] = frozenset()
    # By absolute path.
    outputs: dict[Path, Output] = {}
    # By the name of the output.
    accumulators: dict[str, Accumulator] = {}
    accumulator_bytes: int = 0
    trash: tuple[TrashEntry, ...] = ()
    in_flight: tuple[AnyJob, ...] = ()
    pressure: Pressure = Pressure()
    # The run's path below its root. It names the run under an absolute `output_dir` or `archive_to`.
    relative: Path = Path()
