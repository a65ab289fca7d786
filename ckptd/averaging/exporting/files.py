"""Finds a model's config and the other files that its loader may need."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath

from ckptd import formats
from ckptd.formats.sharded.layout import ADAPTER_CONFIG, CONFIG, WEIGHTS, ModelFiles, read_config

# A directory of this name is a save, or holds a run's saves, so the run is further up.
_BELOW_A_RUN = re.compile(r"checkpoint.*|.*(?:step|iter|iteration|epoch|ckpt)[-_=]?\d+")
_LOG = re.compile(r".*\.(?:log|out|err|csv|tsv|jsonl|db)|.*tfevents.*|latest.*")
# Beside a run's saves, a larger file is its data. The largest tokenizers have half this size.
_LARGEST = 64 << 20


class Places:
    """The directories around a checkpoint, nearest first."""

    def __init__(self, path: Path, model: str) -> None:
        self._path = path
        # All that these hold is the model's. verl keeps its configs in the last two.
        self.own = [
            (path / model).parent if "/" in model else path,
            path / "huggingface",
            path / "lora_adapter",
        ]
        if WEIGHTS.fullmatch(path.name):
            self.own = [path.parent]
        # These hold a run's other saves and its logs too.
        self._above = [path.parent]
        while _BELOW_A_RUN.fullmatch(self._above[-1].name):
            self._above.append(self._above[-1].parent)

    def holding(self, name: str) -> Path | None:
        return next((place for place in (*self.own, *self._above) if (place / name).is_file()), None)

    def files(self, directories: Iterable[Path | None]) -> dict[PurePath, Path]:
        """These directories' files by their place in an export. A later directory outranks an earlier."""
        found: dict[PurePath, Path] = {}
        for directory in filter(None, directories):
            found |= self._files_in(directory) if directory.is_dir() else {}
        # A save may have its config, while only its run has the tokenizer. Two tokenizers are never mixed.
        if found and not _has_tokenizer(found):
            further = (place for place in self._above if _has_tokenizer(list(place.glob("tokenizer*"))))
            found = next(map(self._files_in, further), {}) | found
        return found

    def _files_in(self, directory: Path) -> dict[PurePath, Path]:
        """All but weights and training state."""
        # The checkpoint's own directory is a model's only if its weights are in a model's files.
        is_mixed = directory in self._above and directory not in self.own
        is_mixed |= directory == self._path and not any(map(WEIGHTS.fullmatch, os.listdir(directory)))
        names = ModelFiles(directory, without_weights=True, is_flat=is_mixed).others
        files = {name: directory / name for name in names}
        if not is_mixed:
            return files
        is_a_models = "model_type" in read_config(directory / CONFIG) or PurePath(ADAPTER_CONFIG) in files
        if not (is_a_models or _has_tokenizer(files)):
            # A `config.json` is then the training script's, and the directory may hold anything.
            return {name: file for name, file in files.items() if file.name == CONFIG}
        return {
            name: file
            for name, file in files.items()
            if not (_LOG.fullmatch(file.name) or file.stat().st_size > _LARGEST or formats.format_of(file))
        }


def _has_tokenizer(files: Collection[PurePath]) -> bool:
    return any(each.name.startswith("tokenizer") for each in files)
