"""Files that `torch.save` writes, read and written without torch."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ckptd.formats import zips
from ckptd.formats.files import InputFile
from ckptd.formats.limits import CutShortError
from ckptd.formats.protocol import Inspection, Probe
from ckptd.formats.pytorch.containers import Container, is_legacy, open_container, pickle_folder
from ckptd.formats.pytorch.fields import Fields
from ckptd.formats.pytorch.source import TorchSource, weights_bytes
from ckptd.formats.pytorch.survey import Survey
from ckptd.formats.pytorch.views import View
from ckptd.model.errors import DamagedError
from ckptd.model.run import State

__all__ = ["NAME", "claims", "inspect", "open_container", "open_source"]

NAME = "torch"

_RECORD = re.compile(r"[^/]+/(?:|data/\d*|byteorder|version|\.format_version|\.storage_alignment|\.data/\w*)")
# How far into a compressed storage a score is looked for.
_MAX_INFLATED = 1 << 17


def claims(probe: Probe) -> bool:
    first, _ = zips.first_entry(probe.head) or (None, 0)
    if first is None:
        return is_legacy(probe.head)
    if pickle_folder([first]):
        return True
    if not _RECORD.fullmatch(first):
        return False
    # Zipped again in another order, or interrupted before the pickle was written.
    try:
        with InputFile(probe.path) as file:
            names = zips.Archive(file).entries
    except DamagedError:
        return False
    return pickle_folder(names) is not None or (
        not first.endswith("/") and all(map(_RECORD.fullmatch, names))
    )


def inspect(path: Path, weights_key: Sequence[str]) -> Inspection:
    with InputFile(path, may_change=True) as file:
        container = open_container(file)
        survey = Survey(container.tree, weights_key)
        fields = Fields(container.tree, survey, lambda view: _read_small(container, view))
    return Inspection(
        format=container.name,
        state=State.INCOMPLETE if container.missing else State.COMPLETE,
        problem=container.missing,
        has_weights=survey.has_weights,
        has_tensors=bool(container.storages),
        has_optimizer=survey.has_optimizer,
        weights_bytes=weights_bytes(container, survey),
        fields=fields.numbers,
        histories=fields.histories,
        texts=fields.texts,
        keys=fields.keys,
    )


def open_source(path: Path, weights_key: Sequence[str], stack: ExitStack) -> TorchSource:
    container = open_container(stack.enter_context(InputFile(path)))
    if container.missing:
        raise CutShortError(container.missing)
    return TorchSource(container, weights_key)


def _read_small(container: Container, view: View) -> bytes | None:
    if container.missing:
        return None
    blob, offset, _ = container.locate(view.key)
    if blob.sequential and view.end > _MAX_INFLATED:
        return None
    data = bytearray(view.end - view.start)
    blob.read_into(offset + view.start, memoryview(data))
    return bytes(data)
