"""A directory is complete only with the parts that the saves before it have."""

import pytest
import torch

import ckptd
from tests.support import backdate

OPTIMIZER = {"state": {0: {"exp_avg": torch.zeros(500)}}, "param_groups": [{"params": [0], "lr": 0.1}]}


def write(run, step, parts, size=2000):
    for name in parts:
        path = run / f"step_{step}" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        weights = {f"{path.parent.name if '/' in name else path.stem}.weight": torch.ones(size)}
        torch.save(OPTIMIZER if "optim" in name else weights, path)
        backdate(path, 1e9 + step)


def incomplete(run):
    [report] = ckptd.plan(run, max_save=1).runs
    return {each.step: each.reasons[0] for each in report.checkpoints if "incomplete" in each.reasons[0]}


@pytest.mark.parametrize(
    "parts",
    [
        ["actor/model.pt", "critic/model.pt"],
        ["model_part_0.pt", "model_part_1.pt"],
        ["model.pt", "optimizer_0.pt", "optimizer_1.pt"],
    ],
)
def test_a_save_that_lacks_a_part_counts_for_nothing(tmp_path, parts):
    for step in (1, 2, 3):
        write(tmp_path, step, parts[:-1] if step == 3 else parts)
    assert incomplete(tmp_path) == {3: f"incomplete: it lacks {parts[-1]}, which the saves before it have"}
    assert ckptd.latest(tmp_path).name == "step_2"

    write(tmp_path, 4, parts[:-1])
    assert incomplete(tmp_path) == {}


def test_fewer_ranks_with_larger_shares_are_complete_at_once(tmp_path):
    for step, ranks in ((1, 4), (2, 4), (3, 2)):
        write(tmp_path, step, [f"model_part_{rank}.pt" for rank in range(ranks)], 8000 // ranks)
    assert incomplete(tmp_path) == {}


def test_a_save_without_its_optimizer_or_without_one_earlier_saves_export_is_complete(tmp_path):
    for step, others in (
        (1, ["optimizer.pt"]),
        (2, ["optimizer.pt"]),
        (3, []),
        (4, ["optimizer.pt", "onnx.pt"]),
    ):
        write(tmp_path, step, ["model.pt", *others])
    write(tmp_path, 5, ["model.pt", "optimizer.pt"])
    assert incomplete(tmp_path) == {}
