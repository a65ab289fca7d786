"""A real trainer and a real daemon on one directory."""

import time

import numpy as np
import pytest

import ckptd
from tests.support import manifest_of

# The score of each save. The best of the first six are the 1st and the 4th; of all, the 7th and the 1st.
SCORES = (0.2, 0.9, 0.7, 0.3, 0.8, 0.6, 0.1, 0.5)
FIRST = SCORES[:6]
# On a busy machine, a worker at low priority takes minutes to import TensorFlow.
PATIENCE = 400


def names_in(directory, pattern="*"):
    return sorted(path.name for path in directory.glob(pattern) if not path.name.startswith("."))


def is_held(checkpoint):
    """A checkpoint may be a file, a directory, or the prefix of TensorFlow's files."""
    files = (checkpoint, *checkpoint.glob("**/*"), *checkpoint.parent.glob(f"{checkpoint.name}.*"))
    return ".ckptd" in checkpoint.parts or any(each.is_file() and each.stat().st_nlink > 1 for each in files)


class Live:
    """The daemon keeps and averages the best two, or with no metric the newest two. The newest stays too.

    Where `settings` is None, all settings are the defaults.
    """

    def __init__(self, directory, watch, script, metric, settings=""):
        self.root = directory / "exp"
        self.root.mkdir()
        self.config = directory / "config.toml"
        self.config.write_text(
            f'[[watch]]\npath = "exp"\nsettle_for = "0.3s"\n{settings}\nkeep.max_save = 2\n'
            + (f'keep.best_by = "{metric}"\n' if metric else "")
            if settings is not None
            else '[[watch]]\npath = "exp"\n'
        )
        self._holds = settings is not None and "hold = false" not in settings
        self._script = script
        # By step: the weights that the trainer had in memory when it saved.
        self.weights = {}
        self.daemon = watch("-c", self.config)
        self.daemon.wait_for_event("watching")

    def train(self, scores=FIRST, **options):
        """Train up to one save for each score. Returns the weights that the trainer began with."""
        began_with = self._script.call("train", self.root, scores, on_save=self.keep_pace, **options)
        self._wait_until_idle()
        return began_with

    def train_until_killed(self, last_step, **options):
        """The trainer gets SIGKILL once it has saved this step, and the daemon has averaged it."""

        def on_save(step, weights):
            self.keep_pace(step, weights)
            if step == last_step:
                raise InterruptedError

        with pytest.raises(InterruptedError):
            self._script.call("train", self.root, SCORES, on_save=on_save, **options)

    def resume(self, **options):
        """Train on to the eighth save, and check that the trainer began with the weights of its newest."""
        newest = self.weights[max(self.weights)]
        np.testing.assert_equal(self.train(SCORES, **options), newest)

    def keep_pace(self, step, weights):
        """A real run leaves minutes between saves. Here the trainer waits for the daemon instead."""
        self.weights[step] = weights
        self.daemon.wait_for(
            lambda: any("newest" in each["reason"] for each in self.daemon.seen("keep", step=step))
        )
        self._wait_until_idle()

    def plan(self):
        (run,) = (run for run in ckptd.plan(config=self.config).runs if run.checkpoints)
        return run

    def _wait_until_idle(self):
        # Planning without a pause would take a core from the daemon's workers, which run at low priority.
        self.daemon.wait_for(lambda: self._is_idle() or time.sleep(0.2), timeout=PATIENCE)

    def _is_idle(self):
        assert [each for each in self.daemon.events if each["level"] == "error"] == []
        run = self.plan()
        return (
            all(each.action == "keep" for each in run.checkpoints)
            and not any("still changing" in each.reasons for each in run.checkpoints)
            and all(each.state in ("current", "waiting") for each in run.averages)
            and (not self._holds or all(is_held(path) for each in run.averages for path in each.inputs))
        )

    def check_average(self, steps, **options):
        """The trainer's own loader reads the mean of these steps from the average."""
        (average,) = self.plan().averages
        assert manifest_of(average.output)["steps"] == steps
        loaded = self._script.call("load", average.output, **options)
        inputs = [self.weights[step] for step in steps]
        assert loaded.keys() == inputs[0].keys()
        assert any(not np.allclose(inputs[0][name], inputs[1][name]) for name in loaded)
        for name, tensor in loaded.items():
            mean = np.mean([each[name] for each in inputs], axis=0, dtype=np.float64)
            expected = mean if tensor.dtype.kind == "f" else inputs[-1][name]
            np.testing.assert_allclose(tensor, expected, rtol=1e-6, atol=1e-9, err_msg=name)

    def check_rotation(self, resume=dict, **options):
        """It finishes and resumes, and the best is its first save, which it has long since deleted."""
        scores = (0.1, 0.9, 0.8, 0.95, 0.7, 0.85, 0.6, 0.75, 0.5, 0.65, 0.4)
        self.train(scores[:8], **options)
        newest = self.weights[max(self.weights)]
        np.testing.assert_equal(self.train(scores, **options, **resume()), newest)
        best = ckptd.best(self.root, config=self.config)
        assert [each.step for each in self.plan().checkpoints if each.path == best] == [min(self.weights)]
        assert ".ckptd/held" in str(best)

    def starvation(self):
        """What the daemon has said of checkpoints that vanish."""
        return "\n".join(
            each["reason"] for each in self.daemon.seen("warning") if "starves" in each["reason"]
        )

    def check_warned(self, setting):
        self.daemon.wait_for(lambda: setting in self.starvation())
