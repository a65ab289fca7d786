"""Restarts, copies and wrong clocks."""

import os
import random
import time

import pytest

from tests.discovery.runs import DAY, HOUR, age, save, scan, weights, write
from tests.support import examples


class Saves:
    """Writes saves at given intervals. If it `watches`, each is followed by a scan, as under a daemon."""

    def __init__(self, path, watches, form="epoch_{}.pt"):
        self.path, self.watches, self.form = path, watches, form
        self.clock, self.run = time.time() - 10 * DAY, None

    def add(self, *steps, apart=120):
        for step in steps:
            self.clock += apart
            os.utime(save(self.path / self.form.format(step), weights(self.clock % 997)), (self.clock,) * 2)
            if self.watches:
                self.look()
        return self

    def remove(self, *steps):
        for step in steps:
            (self.path / self.form.format(step)).unlink()

    def look(self):
        """The steps of each series, the live one last."""
        self.run = scan(self.path, self.run)
        assert [each.superseded for each in self.run.series[-1:]] != [True]
        return [[one.step for one in each.checkpoints] for each in self.run.series]


@pytest.fixture(params=[False, True], ids=["found", "watched"])
def saves(request, tmp_path):
    return Saves(tmp_path, request.param)


@pytest.mark.parametrize("apart", [0.01, 2, 120, DAY / 2])
@pytest.mark.parametrize(
    ("order", "series"),
    [
        ([49, 50, 1, 2, 3], [[49, 50], [1, 2, 3]]),
        ([500, 600, 700, 100], [[500, 600, 700], [100]]),
        ([100, 200, 300, 50], [[100, 200, 300], [50]]),
        ([10, 11, 12, 2], [[10, 11, 12], [2]]),
        ([1, 2, 3, 4, 5, 1, 2], [[3, 4, 5], [1, 2]]),
        ([10, 20, 30, 40, 25, 35, 45], [[30, 40], [10, 20, 25, 35, 45]]),
        ([80, 90, 40, 50, 10, 20], [[80, 90], [40, 50], [10, 20]]),
        ([10, 20, 30, 40, 50, 15, 5], [[20, 30, 40, 50], [10, 15], [5]]),
    ],
)
@pytest.mark.thorough
def test_a_lower_step_that_was_written_later_is_a_restart_however_soon(saves, order, series, apart):
    assert saves.add(*order, apart=apart).look() == series == saves.look()
    assert "rewind" in saves.run.warnings[0]


@pytest.mark.parametrize("apart", [0.01, 120, 500])
@pytest.mark.parametrize(
    "order",
    [
        [60, 40, 20],
        [3, 7, 1, 5, 2, 8, 4, 6],
        [1, 10, 11, 12, 2],
        sorted(range(1, 13), key=str),
        sorted(range(1, 23), key=lambda step: f"{step}pt"),
        sorted(range(100, 2600, 100), key=str),
        [1000, 200, 400, 600, 800],
    ],
    ids=str,
)
@pytest.mark.thorough
def test_an_order_in_which_no_training_saves_is_a_copy(saves, order, apart):
    assert saves.add(*order, apart=apart).look() == [sorted(order)]
    assert (saves.run.warnings, saves.run.series[0].rewinds) == ((), ())


@pytest.mark.parametrize(
    ("apart", "series"), [(0.01, [[500, 1000, 1500, 1572]]), (120, [[1000, 1500, 1572], [500]])]
)
def test_an_order_that_fits_both_is_a_copy_only_at_a_copys_speed(saves, apart, series):
    assert saves.add(1000, 1500, 1572, 500, apart=apart).look() == series


def test_two_falls_that_are_slower_than_a_copy_are_two_restarts(saves):
    assert saves.add(110, 99, 88, apart=700).look() == [[110], [99], [88]]


def test_a_shells_order_is_a_copy_however_slow(saves):
    assert saves.add(1, 10, 11, 12, 2, apart=HOUR).look() == [[1, 2, 10, 11, 12]]


def test_a_training_goes_on_from_a_copy_and_may_then_restart(saves):
    saves.add(*sorted(range(1, 13), key=str), apart=1).add(13, 14, apart=3)
    assert saves.look() == [list(range(1, 15))]
    assert saves.add(1, 2, apart=3).look() == [list(range(3, 15)), [1, 2]]


@pytest.mark.parametrize("first", [50, 1])
def test_two_trainings_that_write_at_once_are_two_series(saves, first):
    second = 51 - first
    saves.add(*(start + n for n in range(4) for start in (first, second)))
    left, live = saves.look()
    assert (left[-3:], live[-4:]) == ([first + n for n in (1, 2, 3)], [second + n for n in range(4)])


def test_a_training_that_goes_back_to_what_it_left_makes_that_the_live_series(saves):
    assert saves.add(70, 80, 90, 10, 20, 100).look() == [[10, 20], [70, 80, 90, 100]]
    assert saves.run.series[-1].rewinds == ()


def test_a_requeued_job_that_went_back_is_a_restart(tmp_path):
    for index, name in enumerate(["job_1/10.pt", "job_1/20.pt", "job_1/30.pt", "job_2/25.pt"]):
        save(tmp_path / name, ago=HOUR - 60 * index)
    assert [len(each.checkpoints) for each in scan(tmp_path, join="job_*").series] == [1, 3]


def test_a_restart_is_noticed_when_the_earlier_saves_are_only_remembered(tmp_path):
    saves = Saves(tmp_path, True).add(49, 50)
    saves.remove(49, 50)
    assert saves.look() == []
    assert saves.add(1, apart=2).look() == [[1]]
    assert [each.step for each in saves.run.series[0].rewinds] == [1]


def test_sightings_alone_remember_enough_for_that(tmp_path):
    saves = Saves(tmp_path, True).add(49, 50)
    saves.remove(49, 50)
    save(tmp_path / "epoch_1.pt")
    assert [each.step for each in scan(tmp_path, saves.run.sightings).series[0].rewinds] == [1]


def test_a_checkpoint_that_comes_back_from_before_a_restart_is_left_behind(tmp_path):
    saves = Saves(tmp_path, True).add(48, 49)
    sighting = saves.run.sightings["epoch_48.pt"]
    (tmp_path / "epoch_48.pt").rename(tmp_path / ".trash")
    saves.add(1, 2)
    (tmp_path / ".trash").rename(tmp_path / "epoch_48.pt")
    saves.run.sightings["epoch_48.pt"] = sighting
    assert saves.look() == [[48, 49], [1, 2]]


@pytest.mark.parametrize("seed", range(examples(12)))
@pytest.mark.thorough
def test_the_last_save_is_the_newest_under_random_restarts_and_pruning(tmp_path, seed):
    rng, saves = random.Random(seed), Saves(tmp_path, False)
    pace, step = rng.choice([1, 5, 100]), 0
    for _ in range(5):
        for _ in range(rng.randint(3, 14)):
            step += pace
            *_, live = saves.add(step, apart=rng.choice([0.01, 2, 600])).look()
            assert live[-1] == step
            saves.remove(*(each for each in live[:-1] if rng.random() < 0.6))
        step = pace * rng.randrange(step // pace)


@pytest.mark.parametrize("wrong", [[1], [3], [3, 4], [6], [1, 2, 3, 4, 5, 6]])
def test_a_save_dated_in_the_future_is_no_restart_and_not_the_newest_time(saves, wrong):
    for step in range(1, 7):
        save(saves.path / f"epoch_{step}.pt", ago=-DAY + step if step in wrong else 0)
        if saves.watches:
            saves.look()
    assert (saves.look(), saves.run.warnings) == ([[1, 2, 3, 4, 5, 6]], ())
    times = [each.time for each in saves.run.checkpoints]
    assert times == sorted(times) and times[-1] < time.time() + 1


def test_a_known_save_that_is_touched_to_tomorrow_is_the_same_save(tmp_path):
    saves = Saves(tmp_path, True).add(1, 2, 3)
    before = saves.run.checkpoints
    age(tmp_path / "epoch_2.pt", -DAY)
    assert saves.look() == [[1, 2, 3]]
    assert [(each.identity, each.time) for each in saves.run.checkpoints] == [
        (each.identity, each.time) for each in before
    ]


@pytest.mark.parametrize(
    ("step", "ago", "series"), [(1, -DAY, [[49, 50], [1]]), (51, 99 * DAY, [[49, 50, 51]])]
)
def test_what_was_seen_to_arrive_outranks_its_date(tmp_path, step, ago, series):
    saves = Saves(tmp_path, True).add(49, 50)
    save(tmp_path / f"epoch_{step}.pt", ago=ago)
    assert saves.look() == series


def test_a_marker_dated_in_the_future_is_older_than_the_next_save(tmp_path):
    age(write(tmp_path / "done"), -DAY)
    save(tmp_path / "epoch_1.pt", ago=-1)
    run = scan(tmp_path, done={"marker": "done"})
    assert run.marker_time < run.checkpoints[0].time
