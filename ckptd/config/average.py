"""`[[watch.average]]`: which checkpoints to average, how, and when."""

import math
import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from ckptd.config.values import AnyCase, Count, Duration, MetricName, OutputDirectory, Size, Table
from ckptd.model.errors import SettingsError
from ckptd.model.metric import Metric
from ckptd.model.run import Contents, Export, ExportType, Output, Running

Scheme = Literal["uniform", "linear", "ema", "one_minus_sqrt"]
_WEIGHTS = "must be finite and not negative, and one must be above zero"


class Average(Table):
    last: Annotated[Count | Literal["auto"] | None, AnyCase] = None
    """Average the newest N. "auto" tries several N with `evaluate`, and publishes the best."""
    best: Count | None = None
    """Average the N best."""
    by: MetricName | None = None
    """The metric for `best`, `soup` and `last = "auto"`. By default the first of `best_by`."""
    running: Annotated[Running | None, AnyCase] = None
    """Fold every checkpoint into one accumulator, which holds no inputs."""
    soup: Annotated[Literal["greedy"] | None, AnyCase] = None
    """Try the candidates in score order, and keep each that does not hurt."""
    max_evaluations: Count = 10
    """The most evaluations that one search may use."""

    weights: Scheme | tuple[float, ...] = "uniform"
    """A scheme, or one number for each input, oldest first."""
    decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    """For "ema": the share that the older inputs keep at each step."""
    gamma: Annotated[float, Field(ge=0, le=1000)] = 17.0
    """For "power": a step weighs as its power gamma, so a higher one gives a shorter window."""
    stride: Count | None = None
    """The least number of steps between inputs."""
    from_step: int | None = None
    """Use no checkpoint before this step."""
    to_step: int | None = None
    """Use no checkpoint after this step."""

    every: Count = 1
    """Regenerate after this many new checkpoints."""
    min_interval: Duration = 0.0
    """Regenerate no sooner than this after the last time."""
    when: Annotated[Literal["change", "done"], AnyCase] = "change"
    """With "done", wait until the run is done."""
    min_count: Count = 2
    """With fewer inputs, wait."""

    contents: Annotated[Contents, AnyCase] = "model"
    """The newest input less its optimizer, the bare state dict, or everything."""
    format: Annotated[Literal["native", "safetensors"] | None, AnyCase] = None
    """With "safetensors", write plain weights under the model's own names, with its config and tokenizer."""
    dtype: Annotated[ExportType | None, AnyCase] = None
    """The type of exported weights: "float32", "bfloat16" or "float16". It implies "safetensors"."""
    max_shard_size: Size = Field("5GB", validate_default=True)
    """The size of an export's files."""
    merge: bool = False
    """Merge a LoRA adapter into its base, and write the whole model. It implies "safetensors"."""
    name: Annotated[str, Field(pattern=r"^[^/.\x00][^/\x00]*$")] | None = None
    """The output's name, without the suffix."""
    output_dir: OutputDirectory | None = None
    """Overrides the watch's `output_dir`."""

    @field_validator("weights", mode="before")
    @classmethod
    def _scheme_is_known(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value.lower() not in get_args(Scheme):
            raise ValueError(f"{value!r} must be {', '.join(get_args(Scheme))}, or a list of numbers")
        return value.lower()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        chosen = [key for key in ("last", "best", "running") if getattr(self, key) is not None]
        if len(chosen) > 1 or not (chosen or self.soup):
            raise SettingsError(
                "an average takes exactly one of last, best and running, or soup",
                "an average takes exactly one of --last, --best and --running, or --soup",
            )
        if self.soup and (self.running or self.last == "auto"):
            raise SettingsError(
                'soup goes with best = N or last = N, not with running or last = "auto"',
                "--soup goes with --best N or --last N, not with --running or --last auto",
            )
        if (self.running or self.soup) and self.weights != "uniform":
            raise SettingsError(
                "weights does not apply to a running average or a soup",
                "--weights does not apply to --running or --soup",
            )
        if ("ema" in (self.weights, self.running)) != (self.decay is not None):
            raise SettingsError(
                '"ema" and decay go together, as in decay = 0.9',
                "ema and --decay go together, as in --decay 0.9",
            )
        if "gamma" in self.model_fields_set and self.running != "power":
            raise SettingsError('gamma goes with running = "power"', "--gamma goes with --running power")
        if self.from_step is not None and self.to_step is not None and self.from_step > self.to_step:
            raise SettingsError("from_step is after to_step", "--from-step is after --to-step")
        if isinstance(self.weights, tuple):
            self._check_weights(self.weights)
        if self.dtype and self.format == "native":
            raise SettingsError('dtype needs format = "safetensors"', "--dtype needs --format safetensors")
        if self.merge and self.format == "native":
            raise SettingsError('merge needs format = "safetensors"', "--merge needs --format safetensors")
        if self.contents == "full" and (self.dtype or self.merge or self.format == "safetensors"):
            raise SettingsError(
                'an export holds only weights, so it does not go with contents = "full"',
                "an export holds only weights, so it does not go with --contents full",
            )
        if "min_count" in self.model_fields_set and self.count and self.min_count > self.count:
            raise ValueError(f"min_count = {self.min_count} is never reached with {self.count} inputs")
        return self

    def _check_weights(self, weights: tuple[float, ...]) -> None:
        if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
            raise SettingsError(f"weights {_WEIGHTS}", f"--weights {_WEIGHTS}")
        if self.last == "auto" or len(weights) != self.count:
            misfit = f"do not fit {self.last or self.best} inputs"
            raise SettingsError(f"{len(weights)} weights {misfit}", f"{len(weights)} --weights {misfit}")

    def export(self, name: str, is_safetensors: bool, output: Output) -> Export | None:
        """How to write an average of this name, given what the newest input is, if not in its format."""
        one_file = name.lower().endswith(".safetensors")
        is_usual = output != "native" and not self._wants_native
        if (
            self.format == "safetensors"
            or self.dtype
            or self.merge
            or (one_file and not is_safetensors)
            or is_usual
        ):
            # The default average is built without validation, so its size is still text.
            sizes = {key: getattr(self, key) for key in {"max_shard_size"} & self.model_fields_set}
            return Export(one_file=one_file, dtype=self.dtype, merge=self.merge, **sizes)
        return None

    def refusal(self, output: Output) -> str:
        """Why inputs of this kind cannot give what it asks for, if they cannot."""
        if output != "export" or not self._wants_native:
            return ""
        setting = 'format "native"' if self.format == "native" else 'contents "full"'
        return f"ckptd does not write this layout, and can only export its weights: leave out the {setting}"

    @property
    def _wants_native(self) -> bool:
        return self.format == "native" or self.contents == "full"

    def covers(self, step: int) -> bool:
        return (self.from_step is None or step >= self.from_step) and (
            self.to_step is None or step <= self.to_step
        )

    @property
    def searches(self) -> bool:
        return self.soup is not None or self.last == "auto"

    @property
    def count(self) -> int | None:
        """The most inputs, or candidates, that it takes. A running average has no bound."""
        if self.running:
            return None
        return self.last if isinstance(self.last, int) else self.best or self.max_evaluations

    @property
    def least(self) -> int:
        """The fewest inputs that it is made from."""
        if isinstance(self.weights, tuple):
            return len(self.weights)
        return min(self.min_count, self.count or self.min_count)

    @property
    def metric(self) -> Metric | None:
        return Metric.parse(self.by) if self.by else None

    @property
    def ranked(self) -> bool:
        """Whether its inputs are chosen by score."""
        return self.last is None and self.running is None

    @property
    def title(self) -> str:
        """The output's name, without the series in front or the suffix."""
        if self.name:
            return self.name
        if self.running:
            return f"running.{self.running}"
        if self.last == "auto":
            return "last.auto"
        kind = "soup" if self.soup else "last" if self.last else "best"
        parts = [f"{kind}{self.last or self.best or ''}"]
        if self.ranked and self.metric:
            parts.append(re.sub(r"[^\w.@+=-]", "_", self.metric.name))
        return ".".join(parts)
