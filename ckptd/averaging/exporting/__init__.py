"""Writes any checkpoint's weights as plain safetensors, as `from_pretrained` and servers load them."""

import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path, PurePath
from typing import Any

from ckptd.averaging.engine import Mixture
from ckptd.averaging.exporting.account import OUTSIDE, Account
from ckptd.averaging.exporting.casting import left_wider, to_cast, type_to_state
from ckptd.averaging.exporting.model import ExportedModel
from ckptd.averaging.planning import Inputs
from ckptd.formats import safetensors
from ckptd.formats.common.tensors import Tensor, batches
from ckptd.formats.protocol import TensorSource, Values
from ckptd.formats.sharded import ModelDirectory
from ckptd.formats.sharded.layout import CONFIG, WEIGHTS, read_config
from ckptd.model.errors import UnsupportedError
from ckptd.model.run import Export
from ckptd.model.stored import Exported
from ckptd.model.text import counted, listed, printable
from ckptd.model.vocabulary import names_a_record
from ckptd.system.secrets import why_private, without_credentials


class ExportWriter:
    """Turns the plan of an average in its input's format into that of an export, and writes it."""

    def __init__(
        self, path: Path, source: TensorSource, settings: Export, weights_key: Sequence[str], stack: ExitStack
    ) -> None:
        self._path, self._source, self._settings, self._stack = path, source, settings, stack
        self._account = Account(path, source, weights_key, settings.one_file)
        self._is_chosen = bool(weights_key)

    def converted(self, inputs: Inputs, mixture: Mixture) -> Mixture:
        """Row-major tensors in the type that was asked for. Raises if they are not what a loader expects."""
        account, dtype = self._account, self._settings.dtype
        self._model = model = ExportedModel(
            self._path, self._source, account, self._settings, mixture, self._stack
        )
        checked = model.check()
        cast = to_cast(model.tensors, dtype, lambda: model.loaded) if dtype else set()
        sources = {tensor: name for name, tensor in account.tensors.items()}
        with_role = {inputs.stored[name] for name in inputs.roles}
        self._written: dict[str, Tensor] = {}
        # The output's tensors, by their names in the source where they have one.
        self.tensors = {name: inputs.stored[name] for name in account.further}
        parts = {tensor: mixture.parts[tensor] for tensor in self.tensors.values() if tensor in mixture.parts}
        for name, tensor in model.tensors.items():
            if tensor.kind == "fixed" or tensor.encoding:
                raise UnsupportedError(
                    f"the tensor {name!r} is sparse, packed or lazy, which safetensors cannot hold"
                )
            target = Tensor(dtype=dtype if dtype and name in cast else tensor.dtype, shape=tensor.shape)
            if tensor in mixture.parts:
                parts[target] = inputs.arranged(sources[tensor], mixture.parts[tensor], ())
            elif tensor in model.sums or (target.dtype != tensor.dtype and tensor not in with_role):
                parts[target] = [model.sums.get(tensor, tensor).arranged(())]
            else:
                target = mixture.replacements.get(tensor, tensor).arranged(())
            self._written[name] = self.tensors[sources.get(tensor, name)] = target
        self._private = {
            path: why
            for path, file in model.files.items()
            # Its directories inside the model's must be open too.
            if (
                why := next(
                    filter(None, map(why_private, (file, *file.parents[: len(path.parts) - 1]))), None
                )
            )
        }
        if dtype and (wider := left_wider(self._written, dtype)):
            checked += f". {counted(len(wider), 'tensor')} stayed wider than {dtype}: {listed(wider, 3)}"
        self.record = Exported(
            dropped=dict(sorted((account.dropped | model.dropped).items())),
            renamed={name: own for name, own in model.names.items() if name != own},
            cast={name: t.dtype for name, t in self._written.items() if t.dtype != model.tensors[name].dtype},
            private_files={str(path): why for path, why in self._private.items()},
            base=str(model.base.directory) if model.base and model.uses_base else "",
            checked=checked,
        )
        return Mixture(parts, mixture.weights, mixture.replacements)

    @property
    def also_read(self) -> tuple[str, ...]:
        """What went into the output beside the inputs. It must be no more readable than these."""
        copied = (file for path, file in self._model.files.items() if path not in self._private)
        base = Path(self.record.base).iterdir() if self.record.base else ()
        return tuple(map(str, (*copied, *(each for each in base if WEIGHTS.fullmatch(each.name)))))

    @property
    def warning(self) -> str:
        found = list(self._model.warnings)
        outside = [
            name
            for name, why in self._account.dropped.items()
            if why == OUTSIDE
            and not self._is_chosen
            and (self._account.tensors[name].shape[1:] or not names_a_record(name))
        ]
        if outside:
            found.append(f"tensors outside the model were left out: {listed(sorted(outside), 5)}")
        if self._private:
            found.append(f"private files were left out: {listed(map(str, self._private), 5)}")
        return printable("; ".join(found))

    def write(self, out: Path, values: Values) -> None:
        tensors, metadata = self._written, self._metadata()
        if self._settings.one_file:
            safetensors.write_file(out, tensors, metadata, values)
            return
        out.mkdir()
        self._write_other_files(out, values)
        if self._model.is_adapter:
            safetensors.write_file(out / "adapter_model.safetensors", tensors, metadata, values)
            return
        stem = "diffusion_pytorch_model" if "_diffusers_version" in self._model.config else "model"
        sizes = {name: tensor.nbytes for name, tensor in tensors.items()}
        shards = batches(sizes, self._settings.max_shard_size)
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            file = (
                f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors"
                if shards[1:]
                else f"{stem}.safetensors"
            )
            safetensors.write_file(out / file, {name: tensors[name] for name in shard}, metadata, values)
            weight_map |= dict.fromkeys(shard, file)
        if shards[1:]:
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
            (out / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def _metadata(self) -> dict[str, str]:
        """That of the source's headers, in which torchao describes its tensors."""
        source, metadata = self._source, dict[str, str]()
        files = (
            {source.file_of(name)[1] for name in self._account.names}
            if isinstance(source, ModelDirectory)
            else [source]
        )
        for file in files:
            metadata |= (file.metadata or {}) if isinstance(file, safetensors.SafetensorsFile) else {}
        # What torch's distributed writer records is true only of its own files.
        own = {key: text for key, text in metadata.items() if not key.startswith("DCP_")}
        return {"format": "pt"} | {key: without_credentials(key, text) for key, text in own.items()}

    def _write_other_files(self, out: Path, values: Values) -> None:
        def made_room_for(path: PurePath) -> Path:
            (out / path).parent.mkdir(parents=True, exist_ok=True)
            return out / path

        for path, file in self._model.files.items():
            if path not in self._private:
                shutil.copyfile(file, made_room_for(path))
        if isinstance(self._source, ModelDirectory):
            self._source.write_further(self._account.further, made_room_for, values)
        config = self._model.config
        dtype = self._settings.dtype or type_to_state(self._written, config)
        if dtype and "model_type" in config:
            config = _with_dtype({"dtype": None} | config if "torch_dtype" not in config else config, dtype)
        if (out / CONFIG).exists() and config != read_config(out / CONFIG):
            (out / CONFIG).write_text(json.dumps(config, indent=2))


def _with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """Transformers loads in the type that the config states. Its key was `torch_dtype` before 4.56."""
    inner = {
        key: _with_dtype(each, dtype)
        for key, each in config.items()
        if type(each) is dict and "model_type" in each
    }
    return {**config, **inner, **{key: dtype for key in ("dtype", "torch_dtype") if key in config}}
