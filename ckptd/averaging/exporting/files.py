"""Finds a model's config and the other files that its loader may need."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePath

from ckptd import formats
from ckptd.formats.sharded.layout import ADAPTER_CONFIG, CONFIG, WEIGHTS, ModelFiles, read_config

# A directory of this name is a save, or holds a run's saves, so the run is further up.
_BELOW_A_RUN = re.compile(r"checkpoint.*|.*(?:step|iter|iteration|epoch|ckpt)[-_=]?\d+")
_LOG = re.compile(r".*\.(?:log|out|err|csv|tsv|jsonl|db)|.*tfevents.*|latest.*")
# Beside a run's saves, a larger file is its data. The largest tokenizers have half this size.
_LARGEST = 64 << 20
_TEMPLATES = "additional_chat_templates"
# Transformers applies each of these to whatever tokenizer it finds beside them.
_AMENDS_A_TOKENIZER = (
    "tokenizer.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    _TEMPLATES,
)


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

    def config_directory(self, like: Path | None) -> Path | None:
        """The checkpoint's or its run's config outranks that of `like`, unless it may be a script's."""
        nearest = self.holding(CONFIG)
        if not (like and (like / CONFIG).is_file()):
            return nearest
        is_own = nearest and (
            _has_models_config(nearest) or (nearest in self.own and not _has_models_config(like))
        )
        return nearest if is_own else like

    def files(self, nearby: Path | None, other: Path | None) -> dict[PurePath, Path]:
        """Files by their place in an export. The checkpoint's outrank `nearby`'s, and those `other`'s."""
        found: dict[PurePath, Path] = {}
        for directory in (None if nearby == other else nearby, *self.own[1::-1]):
            found = _overlaid(found, self._files_in(directory))
        # A save may have its config, while only its run has the tokenizer.
        if (found or other) and not _has_tokenizer(found):
            further = (place for place in self._above if _has_tokenizer(list(place.glob("tokenizer*"))))
            found = self._files_in(next(further, None)) | found
        return _overlaid(self._files_in(other), found)

    def _files_in(self, directory: Path | None) -> dict[PurePath, Path]:
        """All but weights and training state."""
        if not (directory and directory.is_dir()):
            return {}
        # The checkpoint's own directory is a model's only if its weights are in a model's files.
        is_mixed = directory in self._above and directory not in self.own
        is_mixed |= directory == self._path and not any(map(WEIGHTS.fullmatch, os.listdir(directory)))
        names = ModelFiles(directory, without_weights=True, is_flat=is_mixed).others
        files = {name: directory / name for name in names}
        if not is_mixed:
            return files
        if not (_has_models_config(directory) or PurePath(ADAPTER_CONFIG) in files or _has_tokenizer(files)):
            # A `config.json` is then the training script's, and the directory may hold anything.
            return {name: file for name, file in files.items() if file.name == CONFIG}
        templates = filter(Path.is_file, directory.glob(f"{_TEMPLATES}/*.jinja"))
        files |= {file.relative_to(directory): file for file in templates}
        return {
            name: file
            for name, file in files.items()
            if not (_LOG.fullmatch(file.name) or file.stat().st_size > _LARGEST or formats.format_of(file))
        }


def _overlaid(below: dict[PurePath, Path], above: dict[PurePath, Path]) -> dict[PurePath, Path]:
    """Two tokenizers are never mixed."""
    left_out = _AMENDS_A_TOKENIZER if _has_tokenizer(above) else ()
    return {name: file for name, file in below.items() if name.parts[0] not in left_out} | above


def _has_models_config(directory: Path) -> bool:
    return not read_config(directory / CONFIG).keys().isdisjoint(("model_type", "_diffusers_version"))


def _has_tokenizer(files: Collection[PurePath]) -> bool:
    return any(each.name.startswith("tokenizer") for each in files)
