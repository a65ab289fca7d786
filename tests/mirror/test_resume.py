"""A real trainer loses its node, and goes on elsewhere as if nothing had happened."""

import json
import shutil

import numpy
import pytest

from tests import support
from tests.inprocess import configured
from tests.trainers.process import Script

pytestmark = pytest.mark.slow

SCORES = [0.9, 0.2, 0.7, 0.6, 0.5, 0.4]


LOAD_BEST = {"load_best_model_at_end": True, "metric_for_best_model": "wer", "greater_is_better": False}


class NodeLostError(Exception):
    pass


def losses(run):
    history = json.loads((run / "checkpoint-12/trainer_state.json").read_text())["log_history"]
    return {each["step"]: each["eval_loss"] for each in history if "eval_loss" in each}


def test_a_killed_run_resumes_from_fetch_with_the_loss_of_an_unbroken_one(run, bucket, watch, tmp_path):
    script, new = Script("with_transformers"), tmp_path / "elsewhere/run"
    policy = (
        'average = []\nsettle_for = "0.2s"\nkeep = { max_save = 1 }\n'
        f'[watch.mirror]\nto = "{bucket.url}"\nkeep = {{ max_save = 1 }}'
    )
    daemon = watch("-c", configured(run, policy))

    def until_the_node_is_lost(step, weights):
        daemon.wait_for_event("mirrored", step=step)
        if step == 6:
            daemon.stop(9)
            # The script's process is killed where it stands.
            raise NodeLostError

    try:
        with pytest.raises(NodeLostError):
            script.call("train", run, SCORES, on_save=until_the_node_is_lost, **LOAD_BEST)
        shutil.rmtree(run.parent)

        path = support.ckptd("fetch", f"{bucket.url}/run", new).stdout.strip()
        assert path == str(new / "checkpoint-6")
        resumed, unbroken = {}, {}
        script.call("train", new, SCORES, resume=True, on_save=resumed.__setitem__, **LOAD_BEST)
        script.call("train", tmp_path / "unbroken", SCORES, on_save=unbroken.__setitem__, **LOAD_BEST)
    finally:
        script.close()
    assert list(resumed) == [8, 10, 12]
    assert losses(new) == losses(tmp_path / "unbroken")
    assert len(set(losses(new).values())) == len(SCORES)

    # The best was saved on the node that is gone.
    final = (new / "model.safetensors").read_bytes()
    assert final == (tmp_path / "unbroken/checkpoint-4/model.safetensors").read_bytes()
    support.once("-c", configured(new, policy))
    names = {key.split("/")[2] for key in bucket.objects()}
    assert {name for name in names if name.startswith("checkpoint")} == {"checkpoint-4", "checkpoint-12"}
    assert bucket.read("lab/run/model.safetensors") == final


def test_lightning_with_only_a_last_ckpt_ends_as_an_unbroken_run_does(run, disk, new, tmp_path):
    script, resumed, unbroken = Script("with_lightning"), {}, {}

    def train(root, on_save, resume=None):
        saving = {"dirpath": root, "filename": "last", "enable_version_counter": False}
        script.call("train", root, SCORES, resume=resume, saving=saving, seed=0, on_save=on_save)

    def until_the_node_is_lost(step, weights):
        support.once(run, "--mirror", disk, "--set", "settle_for=0.1s")
        if step == 6:
            raise NodeLostError

    try:
        with pytest.raises(NodeLostError):
            train(run, until_the_node_is_lost)
        shutil.rmtree(run.parent)
        train(new, resumed.__setitem__, support.ckptd("fetch", f"{disk}/run", new).stdout.strip())
        train(tmp_path / "unbroken", unbroken.__setitem__)
    finally:
        script.close()
    assert list(resumed) == [8, 10, 12]
    numpy.testing.assert_equal(resumed[12], unbroken[12])
