import pytest

import ckptd
from tests.inprocess import reconcile
from tests.support import beside
from tests.trainers.live import names_in

pytestmark = pytest.mark.slow
SCRIPT = "with_lightning"


def saves(*numbers):
    return [f"epoch={number - 1}-step={2 * number}.ckpt" for number in numbers]


def test_without_rotation_the_best_stay_also_across_a_resume(live):
    run = live("val_loss")
    directory = run.root / "checkpoints"
    saving = {"dirpath": directory, "save_top_k": -1, "save_last": True}
    run.train(saving=saving)
    assert names_in(directory) == [*saves(1, 4, 6), "last.ckpt"]
    run.check_average([2, 8])

    run.resume(saving=saving, resume="last")
    assert names_in(directory) == [*saves(1, 7, 8), "last.ckpt"]
    run.check_average([2, 14])
    assert run.daemon.seen("warning") == []


def test_with_no_holds_rotation_starves_the_average_and_the_warning_names_save_top_k(live):
    run = live("val_loss", "hold = false")
    run.train()
    run.check_warned("save_top_k=-1")
    directory = run.root / "lightning_logs/version_0/checkpoints"
    assert names_in(directory, "*.ckpt") == saves(6)

    run.resume(saving={"dirpath": directory}, resume=ckptd.latest(directory))
    # Lightning never rotates the file that it resumed from.
    assert names_in(directory, "*.ckpt") == saves(6, 8)
    run.check_average([12, 16])


def test_held_inputs_outlive_the_default_rotation(live):
    run = live("val_loss")
    run.train()
    directory = run.root / "lightning_logs/version_0/checkpoints"
    assert (names_in(directory, "*.ckpt"), names_in(beside(directory) / ".ckptd/held")) == (
        saves(6),
        saves(1, 4, 6),
    )
    run.check_average([2, 8])

    run.resume(saving={"dirpath": directory}, resume=ckptd.latest(directory))
    assert (names_in(directory, "*.ckpt"), names_in(beside(directory) / ".ckptd/held")) == (
        saves(8),
        saves(1, 7, 8),
    )
    run.check_average([2, 14])
    assert run.starvation() == ""


def test_join_makes_one_run_of_a_requeued_job(live):
    run = live("val_loss", 'join = "version_*"')
    options = {"csv": True, "saving": {"save_top_k": -1}}
    run.train(**options)
    run.resume(**options, resume=ckptd.latest(run.plan().path, config=run.config))
    left = [names_in(run.root / f"lightning_logs/version_{number}/checkpoints") for number in (0, 1)]
    assert left == [saves(1), saves(7, 8)]
    run.check_average([2, 14])
    assert run.daemon.seen("warning") == []


def test_the_versions_of_a_resumed_training_are_one_run_in_top_latest_and_a_sweep(script, tmp_path):
    root, saving = tmp_path / "exp", {"save_top_k": -1, "save_last": True}

    def train(scores, **options):
        script.call("train", root, scores, on_save=lambda *_: None, saving=saving, csv=True, **options)

    train([0.9, 0.5, 0.7])
    train([0.9, 0.5, 0.7, 0.8, 0.6], resume=ckptd.latest(root))
    first, second, third = (root / f"lightning_logs/version_{number}" for number in range(3))
    assert ckptd.latest(root) == second / "checkpoints" / saves(5)[0]
    train([0.4, 0.3])
    assert [(row.step, len(row.parts), row.params) for row in ckptd.top(root)] == [
        (4, 1, {"scores": "[0.4, 0.3]"}),
        (4, 2, {"scores": "[0.9, 0.5, 0.7, 0.8, 0.6]"}),
    ]

    for each in (second, third):
        (each / "DONE").touch()
    reconcile(root, 'done = { marker = "DONE" }\nsweep = { keep_runs = 1, by = "val_loss" }')
    assert [names_in(each / "checkpoints") for each in (first, second, third)] == [
        [],
        [],
        [*saves(1, 2), "last.ckpt"],
    ]
