"""PyTorch Lightning's `ModelCheckpoint`."""

from collections.abc import Iterable

from ckptd.discovery.trainers.base import Look, Need, Notes, Trainer, View, entries_at
from ckptd.formats import read_tree

_LOOP = "loops/fit_loop"


class Lightning(Trainer):
    name = "Lightning"
    rotation_setting = "ModelCheckpoint(save_top_k=-1)"

    def wrote(self, look: Look) -> bool:
        return not look.entries and look.has_keys("pytorch-lightning_version")

    def notes(self, look: Look) -> Notes:
        texts, fields = look.inspection.texts, look.inspection.fields
        # In on_train_batch_end the batch is not yet completed, and the validation that follows has not run.
        processed, completed = (
            look.counter(f"{_LOOP}/epoch_loop.batch_progress/current/{key}")
            for key in ("processed", "completed")
        )
        before_validation = processed != completed
        monitors = {
            key.removesuffix("/monitor"): monitor
            for key, monitor in texts.items()
            if key.startswith("callbacks/") and key.endswith("/monitor")
        }
        scores = {
            monitor: fields[f"{callback}/current_score"]
            for callback, monitor in monitors.items()
            if f"{callback}/current_score" in fields
        }
        row = _logged_step(look)
        return Notes(
            row={} if row is None else {"step": row},
            # Of several callbacks, all but one hold the score of an earlier save.
            own_scores=scores if _is_alone(texts) and not before_validation else {},
            stale_name=before_validation,
            best=_best_paths(look),
        )

    def needed(self, view: View) -> Iterable[Need]:
        return view.recorded_best("Lightning's best_model_path")


def _is_alone(texts: dict[str, str]) -> bool:
    return sum(key.endswith("/best_model_path") for key in texts) == 1


def _best_paths(look: Look) -> tuple[str, ...]:
    """From the file itself: an inspection has room for the texts of only a few callbacks."""
    if _is_alone(look.inspection.texts) and not any(
        key.endswith("/monitor") for key in look.inspection.texts
    ):
        return ()
    states = map(entries_at, entries_at(read_tree(look.path), "callbacks").values())
    paths = (state.get("best_model_path") for state in states if state.get("monitor"))
    return tuple(path for path in paths if isinstance(path, str) and path)


def _logged_step(look: Look) -> int | None:
    """The step under which the logger files the scores of these weights."""
    stepped = look.counter(f"{_LOOP}/epoch_loop.state_dict/_batches_that_stepped")
    if stepped is None:
        step = look.counter("global_step")
        return None if step is None else step - 1
    # Not `started`, which lags for good once a run has resumed from within an epoch.
    processed, completed = (
        look.counter(f"{_LOOP}/epoch_progress/current/{key}") or 0 for key in ("processed", "completed")
    )
    # The counter goes up after a batch's validation, and so before the save at an epoch's end.
    return stepped - (processed > completed)
