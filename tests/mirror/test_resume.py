"""A real Transformers run loses its node, and goes on elsewhere as if nothing had happened."""

import json
import shutil

import pytest

from tests import support
from tests.inprocess import configured
from tests.trainers.process import Script

pytestmark = pytest.mark.slow

SCORES = [0.9, 0.2, 0.7, 0.6, 0.5, 0.4]


class NodeLostError(Exception):
    pass


def losses(run):
    history = json.loads((run / "checkpoint-12/trainer_state.json").read_text())["log_history"]
    return {each["step"]: each["eval_loss"] for each in history if "eval_loss" in each}


def test_a_killed_run_resumes_from_fetch_with_the_loss_of_an_unbroken_one(run, bucket, watch, tmp_path):
    script, new = Script("with_transformers"), tmp_path / "elsewhere/run"
    policy = (
        'average = []\nsettle_for = "0.2s"\nkeep = { max_save = 1 }\n'
        f'[watch.mirror]\nto = "{bucket.url}"\nkeep = {{ max_save = 1, best_by = "eval_wer" }}'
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
            script.call("train", run, SCORES, on_save=until_the_node_is_lost)
        shutil.rmtree(run.parent)

        path = support.ckptd("fetch", f"{bucket.url}/run", new).stdout.strip()
        assert path == str(new / "checkpoint-6")
        resumed, unbroken = {}, {}
        script.call("train", new, SCORES, resume=True, on_save=resumed.__setitem__)
        script.call("train", tmp_path / "unbroken", SCORES, on_save=unbroken.__setitem__)
    finally:
        script.close()
    assert list(resumed) == [8, 10, 12]
    assert losses(new) == losses(tmp_path / "unbroken")
    assert len(set(losses(new).values())) == len(SCORES)

    # The best was saved on the node that is gone.
    support.once("-c", configured(new, policy))
    assert {key.split("/")[2] for key in bucket.objects()} == {
        ".ckptd-copies",
        "checkpoint-4",
        "checkpoint-12",
    }
