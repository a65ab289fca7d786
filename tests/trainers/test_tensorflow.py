import pytest

import ckptd
from tests.trainers.live import names_in

pytestmark = pytest.mark.slow
SCRIPT = "with_tensorflow"

SUFFIXES = ("data-00000-of-00001", "index")


def saver_files(*numbers):
    return [f"model.ckpt-{10 * number}.{suffix}" for number in numbers for suffix in (*SUFFIXES, "meta")]


def manager_files(*numbers):
    return [f"ckpt-{number}.{suffix}" for number in numbers for suffix in SUFFIXES]


both_savers = pytest.mark.parametrize(
    ("api", "files", "stride", "rotation"),
    # A Saver keeps five by default. A manager has no default.
    [("saver", saver_files, 10, {}), ("manager", manager_files, 1, {"max_to_keep": 3})],
    ids=["saver", "manager"],
)


@both_savers
def test_without_rotation_the_best_stay_also_across_a_resume(live, api, files, stride, rotation):
    run = live("val_loss")
    run.train(api=api, max_to_keep=None)
    assert names_in(run.root, "*ckpt*") == files(1, 4, 6)
    run.check_average([stride, 4 * stride], api=api)

    run.resume(api=api, max_to_keep=None)
    assert names_in(run.root, "*ckpt*") == files(1, 7, 8)
    run.check_average([stride, 7 * stride], api=api)
    assert run.starvation() == ""


@both_savers
def test_with_no_holds_rotation_takes_the_best_and_a_warning_says_so(live, api, files, stride, rotation):
    run = live("val_loss", "hold = false")
    run.train(api=api, **rotation)
    run.check_warned("max_to_keep=None")
    assert names_in(run.root, "*ckpt*") == files(4, 6)
    run.check_average([4 * stride, 6 * stride], api=api)

    run.resume(api=api, **rotation)
    # A new Saver forgets the earlier saves. A manager takes them up, and rotates the 4th away.
    left, best = {"saver": ((4, 7, 8), (4, 7)), "manager": ((7, 8), (7, 8))}[api]
    assert names_in(run.root, "*ckpt*") == files(*left)
    assert run.daemon.seen("remove", step=4 * stride) == []
    run.check_average([number * stride for number in best], api=api)


@pytest.mark.parametrize("name", ["model-{epoch:02d}.keras", "model-{epoch:02d}.weights.h5"])
def test_the_best_keras_files_stay_also_across_a_resume(live, name):
    run = live("val_wer")
    run.train(api="keras", name=name)
    assert names_in(run.root, "model-*") == [name.format(epoch=epoch) for epoch in (1, 4, 6)]
    run.check_average([1, 4], api="keras")

    run.resume(api="keras", name=name, resume=ckptd.latest(run.root), initial_epoch=6)
    assert names_in(run.root, "model-*") == [name.format(epoch=epoch) for epoch in (1, 7, 8)]
    run.check_average([1, 7], api="keras")
    assert run.starvation() == ""


def test_capture_keeps_the_newest_versions_of_a_keras_file_that_is_overwritten(live):
    run = live(None, 'capture = "model.keras"')
    run.train(api="keras", name="model.keras")
    assert [each.step for each in run.plan().checkpoints] == [5, 6]
    run.check_average([5, 6], api="keras")

    run.resume(api="keras", name="model.keras", resume=run.root / "model.keras", initial_epoch=6)
    assert [each.step for each in run.plan().checkpoints] == [7, 8]
    run.check_average([7, 8], api="keras")
