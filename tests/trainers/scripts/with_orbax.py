"""Orbax's `CheckpointManager`, with scores. It resumes from its latest step."""

import jax
import numpy as np
import orbax.checkpoint as ocp


def _manager(root):
    # Without a `best_fn` it stores no scores.
    options = ocp.CheckpointManagerOptions(best_fn=lambda scores: scores["val_loss"], best_mode="min")
    return ocp.CheckpointManager(root, options=options)


def _state(random):
    return {
        "params": {"kernel": jax.device_put(random.normal(size=(8, 8)).astype("float32"))},
        "opt_state": {"mu": jax.device_put(np.zeros((8, 8), "float32"))},
    }


def _weights_of(state):
    return {name: np.array(value) for name, value in state["params"].items()}


def train(root, scores, saved):
    random = np.random.default_rng()
    state = _state(random)
    with _manager(root) as manager:
        if done := manager.latest_step() or 0:
            state = manager.restore(done, args=ocp.args.StandardRestore(state))
        began_with = _weights_of(state)
        for step, score in enumerate(scores[done:], done + 1):
            state["params"]["kernel"] += 0.01 * _state(random)["params"]["kernel"]
            manager.save(step, args=ocp.args.StandardSave(state), metrics={"val_loss": score})
            manager.wait_until_finished()
            saved(step, _weights_of(state))
    return began_with


def load(root):
    """The weights of the step that Orbax takes for the best."""
    with _manager(root) as manager:
        like = ocp.args.StandardRestore(_state(np.random.default_rng()))
        return _weights_of(manager.restore(manager.best_step(), args=like))
