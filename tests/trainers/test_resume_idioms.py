import os

import pytest

from tests.trainers.live import SCORES
from tests.trainers.scripts.with_loop import IDIOMS

pytestmark = pytest.mark.slow
SCRIPT = "with_loop"


@pytest.mark.parametrize("idiom", IDIOMS)
def test_a_loop_is_killed_and_resumes_under_default_settings(live, idiom):
    run = live(None, None)
    run.train_until_killed(6, idiom=idiom)
    run.check_average([2, 3, 4, 5, 6])
    run.resume(idiom=idiom)
    run.check_average([4, 5, 6, 7, 8])


def test_a_loop_starts_afresh_once_its_saves_have_been_deleted(live):
    run, idiom = live(None, None), "the last in sorted order"
    run.train_until_killed(2, idiom=idiom)
    for save in run.root.glob("*.pt"):
        save.unlink()
    assert os.listdir(run.root) == []
    run.train(SCORES[:3], idiom=idiom)
    run.check_average([1, 2, 3])
