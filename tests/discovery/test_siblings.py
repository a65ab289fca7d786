"""What belongs to a save is found from its siblings."""

import pytest
import torch

import ckptd
from tests.inprocess import reconcile
from tests.support import SETTLED, backdate, make_run, save


def directories(run, steps):
    return [save(run / f"step_{step}/model.pt", step).parent for step in steps]


@pytest.mark.parametrize("marker", ["step_{}/STABLE", "step_{}/.committed", "step_{}.ok", ".step_{}.ok"])
@pytest.mark.parametrize("earlier", [[1], [1, 2, 3]])
@pytest.mark.thorough
def test_a_save_that_lacks_the_empty_file_of_its_siblings_is_not_resumed_from(tmp_path, marker, earlier):
    saves = directories(tmp_path / "run", [*earlier, 4])
    for step in earlier:
        (tmp_path / "run" / marker.format(step)).touch()
    backdate(tmp_path, SETTLED)
    assert ckptd.latest(tmp_path / "run") == saves[-2]
    reconcile(tmp_path / "run", max_save=1)
    assert [each for each in saves if each.exists()] == saves[-2:]


@pytest.mark.parametrize(
    ("inner", "goes"),
    [
        ("energon/step_{}/rank_0/dataloader.pt", True),
        ("data_state/{}.pt", True),
        ("predictions/step_{}.pt", False),
        ("hidden_states/step_{}.pt", False),
    ],
)
def test_a_data_loaders_state_in_a_subdirectory_goes_with_its_step(tmp_path, inner, goes):
    run = tmp_path / "run"
    directories(run, [1, 2, 3])
    for step in (1, 2, 3):
        (path := run / inner.format(step)).parent.mkdir(parents=True, exist_ok=True)
        torch.save({"offset": torch.tensor(step)}, path)
    backdate(run, SETTLED)
    reconcile(tmp_path, max_save=2)
    assert [(run / inner.format(step)).exists() for step in (1, 2, 3)] == [not goes, True, True]


@pytest.mark.parametrize("place", ["exp/run", "exp"])
def test_a_pointer_counts_among_any_number_of_small_files(tmp_path, place):
    run = make_run(tmp_path / "exp/run", [1, 2, 3])
    for number in range(300):
        (tmp_path / place / f"{chr(97 + number % 26)}{chr(97 + number // 26)}.txt").write_text("words")
    (tmp_path / place / "model_to_deploy.txt").write_text("run/ckpt_2.pt\n")
    reconcile(run, max_save=1)
    assert sorted(each.name for each in run.glob("*.pt")) == ["ckpt_2.pt", "ckpt_3.pt"]
