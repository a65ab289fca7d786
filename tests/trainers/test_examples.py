"""The scripts in examples/, run as a user runs them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import home_of, manifest_of, once

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name, *arguments):
    done = subprocess.run([sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def weights(path):
    return torch.load(path, weights_only=True)["model"]


def logged_losses(run):
    rows = [line.split(",") for line in (run / "log.csv").read_text().splitlines()[1:]]
    return {int(epoch): float(loss) for epoch, loss, _ in rows}


@pytest.fixture
def digits(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import digits

    return digits


def test_the_demo_keeps_the_five_best_and_the_newest_and_prints_measured_scores(tmp_path, digits):
    run = tmp_path / "exp"
    printed = example("demo.py", "--keep", run)
    losses = logged_losses(run)
    best = sorted(losses, key=losses.get)[:5]
    assert {path.name for path in run.glob("*.pt")} == {f"epoch_{epoch}.pt" for epoch in (*best, max(losses))}
    assert "best val_loss #1" in printed

    average = home_of(run) / "averaged/best5.val_loss.pt"
    assert manifest_of(average)["steps"] == sorted(best)
    inputs = [weights(run / f"epoch_{epoch}.pt") for epoch in best]
    for name, tensor in weights(average).items():
        if tensor.is_floating_point():
            torch.testing.assert_close(tensor, torch.stack([each[name] for each in inputs]).mean(0))

    models = {
        "last": run / f"epoch_{max(losses)}.pt",
        "best": run / f"epoch_{best[0]}.pt",
        "averaged": average,
    }
    for name, path in models.items():
        loss, accuracy = digits.score(digits.load(path), digits.split("test"))
        shown = re.search(rf"^{name} +{path.relative_to(run)} +([\d.]+) +([\d.]+)%", printed, re.MULTILINE)
        assert (float(shown[1]), float(shown[2])) == pytest.approx((loss, 100 * accuracy), rel=2e-3)
        assert accuracy > 0.9


def test_evaluate_scores_what_the_trainer_did_not_and_the_hook_measures_batchnorm(tmp_path, digits):
    run = tmp_path / "exp"
    example("train_digits.py", run, "--epochs=3")
    losses = logged_losses(run)
    (run / "log.csv").unlink()
    evaluate = json.dumps([sys.executable, str(EXAMPLES / "evaluate.py"), "{checkpoint}"])
    hook = json.dumps([sys.executable, str(EXAMPLES / "recompute_batchnorm.py")])
    (tmp_path / "config.toml").write_text(
        f'[hooks]\non_average = {hook}\n[[watch]]\npath = "exp"\nevaluate = {evaluate}\n'
        'average = [{ last = 3, min_count = 3 }]\nkeep = { best_by = "val_loss" }\n'
    )
    events = once("-c", tmp_path / "config.toml")
    scored = {each["step"]: each["metrics"]["val_loss"] for each in events if each["event"] == "evaluate"}
    assert scored == pytest.approx(losses, rel=1e-4)

    average, measured = (weights(home_of(run) / "averaged" / name) for name in ("last3.pt", "last3.bn.pt"))
    changed = {name.rpartition(".")[2] for name in average if not torch.equal(average[name], measured[name])}
    assert changed == {"running_mean", "running_var", "num_batches_tracked"}
    convolved = digits.load(home_of(run) / "averaged/last3.pt")[0](digits.split("train")[0])
    torch.testing.assert_close(measured["1.running_mean"], convolved.mean((0, 2, 3)))
    # Neither the hook's file nor its run makes more work.
    assert not {"average", "evaluate"} & {each["event"] for each in once("-c", tmp_path / "config.toml")}
