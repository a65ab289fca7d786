"""The `Trainer` of Hugging Face Transformers, with whole, sharded or PEFT weights."""

import json
import re
from collections.abc import Collection, Iterable

from ckptd.discovery.disk import read_record
from ckptd.discovery.trainers.base import InspectedSave, Need, Notes, RunView, Trainer
from ckptd.model.errors import DamagedError

_STATE = "trainer_state.json"
_UNFINISHED = f"it has no {_STATE}, which is written last"


class Transformers(Trainer):
    name = "Transformers"
    rotation_setting = "save_total_limit=None"

    def marks(self, name: str, entries: Collection[str]) -> bool:
        is_named = re.fullmatch(r"checkpoint-\d+", name) is not None
        return is_named and (_STATE in entries or "training_args.bin" in entries)

    def notes(self, save: InspectedSave) -> Notes:
        if _STATE not in save.entries:
            raise DamagedError(_UNFINISHED)
        try:
            # Not msgspec: a diverged run writes NaN, which is not JSON.
            state = json.loads(read_record(save.path / _STATE))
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
            has_last_file=True,
        )

    def unfinished(self, view: RunView) -> dict[str, str]:
        return {name: _UNFINISHED for name, (_, _, notes) in view.saves.items() if not notes.has_last_file}

    def needed(self, view: RunView) -> Iterable[Need]:
        return view.recorded_best("Transformers' best_model_checkpoint")
