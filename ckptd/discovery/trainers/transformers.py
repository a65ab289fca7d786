"""The `Trainer` of Hugging Face Transformers, with whole, sharded or PEFT weights."""

import json
import re
from collections.abc import Collection, Iterable

from ckptd.discovery.disk import read_record
from ckptd.discovery.trainers.base import Look, Need, Notes, Trainer, View
from ckptd.model.errors import DamagedError

_STATE = "trainer_state.json"
_UNSEALED = f"it has no {_STATE}, which is written last"


class Transformers(Trainer):
    name = "Transformers"
    rotation_setting = "save_total_limit=None"

    def marks(self, name: str, entries: Collection[str]) -> bool:
        is_named = re.fullmatch(r"checkpoint-\d+", name) is not None
        return is_named and (_STATE in entries or "training_args.bin" in entries)

    def notes(self, look: Look) -> Notes:
        if _STATE not in look.entries:
            raise DamagedError(_UNSEALED)
        try:
            # Not msgspec: a diverged run writes NaN, which is not JSON.
            state = json.loads(read_record(look.path / _STATE))
            step = int(state["global_step"])
            scores = {
                key: float(value)
                for row in state.get("log_history") or ()
                if row.get("step") == step
                for key, value in row.items()
                if type(value) in (int, float) and key not in ("step", "epoch")
            }
            best = state.get("best_model_checkpoint")
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise DamagedError(f"its {_STATE} is cut short or damaged") from None
        return Notes(
            row={"step": step},
            own_scores=scores,
            # It evaluates before it saves.
            scores_final=not any(key.startswith("eval_") for key in scores),
            best=(best,) if isinstance(best, str) else (),
            sealed=True,
        )

    def unfinished(self, view: View) -> dict[str, str]:
        return {name: _UNSEALED for name, (_, _, notes) in view.saves.items() if not notes.sealed}

    def needed(self, view: View) -> Iterable[Need]:
        return view.recorded_best("Transformers' best_model_checkpoint")
