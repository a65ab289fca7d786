"""A metric to rank by, and its direction."""

import math
import re
from collections.abc import Mapping
from functools import cache

from msgspec import Struct

from ckptd.model.errors import UsageError

_LOWER = {"loss", "losses", "wer", "cer", "ter", "error", "err", "perplexity", "ppl", "nll", "fid", "eer"}
_LOWER |= {"mse", "rmse", "mae"}
_HIGHER = {"acc", "accuracy", "bleu", "sacrebleu", "f1", "auc", "auroc", "rouge", "psnr", "ssim", "reward"}
_HIGHER |= {"iou", "miou", "dice", "precision", "prec", "recall"}
# The max_save handler's log gives its score no name, and lower is better.
UNNAMED = "eval_metric"


class Metric(Struct, frozen=True):
    name: str
    maximize: bool

    @classmethod
    @cache
    def parse(cls, text: str) -> "Metric":
        """Read `NAME`, `NAME:min` or `NAME:max`."""
        name, colon, direction = (part.strip() for part in text.rpartition(":"))
        if name and colon and direction.lower() in ("min", "max"):
            return cls(name, direction.lower() == "max")
        name = text.strip()
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
        words = {*re.findall(r"[a-z]+", spaced), *re.findall(r"[a-z0-9]+", spaced)}
        lower, higher = bool(words & _LOWER) or name.lower() == UNNAMED, bool(words & _HIGHER)
        if lower == higher:
            raise UsageError(
                f"cannot tell whether a lower or a higher {name!r} is better: "
                f"check its spelling, or write {name}:min or {name}:max"
            )
        return cls(name, higher)

    def __str__(self) -> str:
        return f"{self.name}:{'max' if self.maximize else 'min'}"

    def score(self, metrics: Mapping[str, float]) -> float | None:
        """The value under this name, in any letter case if only one spelling is there."""
        if self.name in metrics:
            return metrics[self.name]
        wanted = self.name.casefold()
        found = [value for name, value in metrics.items() if name.casefold() == wanted]
        return found[0] if len(found) == 1 else None

    def badness(self, score: float) -> tuple[bool, float]:
        """A sort key that puts the best score first and NaN last."""
        if math.isnan(score):
            return True, 0.0
        return False, -score if self.maximize else score
