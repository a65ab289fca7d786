"""A score belongs to a checkpoint by its exact number, or the checkpoint stays unscored."""

import json

import pytest

from ckptd.model.layout import CAPTURED
from tests.logs.support import Trial, csv_text, write_events


@pytest.fixture
def trial(tmp_path):
    return Trial(tmp_path / "run")


def score_of(row):
    return 1 + row / 1024


def log(trial, rows, counter="epoch"):
    trial.write("log.csv", csv_text({row: score_of(row) for row in rows}, f"{counter},val_loss"))


@pytest.mark.parametrize(
    ("steps", "counter", "rows"),
    [
        ([1, 2, 3], "epoch", [1, 2, 3]),
        ([1, 2, 3], "epoch", [1, 2]),
        ([1, 2, 7], "epoch", range(1, 50)),
        ([3, 4, 5], "epoch", range(1, 6)),
        ([3, 4, 5], "epoch", range(6)),
        ([5, 10, 15], "epoch", range(1, 18)),
        ([4, 9, 14], "epoch", range(15)),
        (range(1, 11), "epoch", [5, 10]),
        (range(10), "epoch", [4, 9]),
        ([100, 200, 300], "step", range(1, 350)),
        ([300, 400], "iteration", range(0, 500, 50)),
        ([200], "step", [100, 200, 300]),
        ([100, 200, 300], "step", [200]),
        ([100, 200, 300, 333], "step", [100, 200, 300, 333]),
    ],
)
def test_an_ordinary_log_needs_no_config_and_no_times(trial, steps, counter, rows):
    trial.are_timed = False
    trial.save(*steps)
    log(trial, rows, counter)
    assert trial.scan() == {step: score_of(step) for step in steps if step in rows}
    assert trial.warnings == ""


@pytest.mark.parametrize(
    ("steps", "counter", "rows", "offsets"),
    [
        ([1, 2, 3], "epoch", [0, 1, 2], [0, 1]),
        ([1, 2, 3], "epoch", [0, 1, 2, 3], [0, 1]),
        ([0, 1, 2], "epoch", [0, 1, 2, 3], [0, -1]),
        ([0, 1, 2], "epoch", [1, 2, 3], [0, -1]),
        ([0, 1, 2], "epoch", [1, 2], [0, -1]),
        ([2, 4, 6], "step", range(8), [0, 1, -1]),
        ([100, 200, 300], "step", range(350), [0, 1]),
        ([0, 100, 200], "step", range(1, 250), [0, -1]),
    ],
)
def test_each_offset_that_survives_is_a_reading_with_a_hint(trial, steps, counter, rows, offsets):
    trial.are_timed = False
    trial.save(*steps)
    log(trial, rows, counter)
    assert trial.scan() == {}
    assert trial.found[steps[1]].readings == {"val_loss": tuple(score_of(steps[1] - n) for n in offsets)}
    for hint, offset in zip(trial.scored.hints, offsets, strict=True):
        trial.configure()
        assert trial.follow(hint) == {n: score_of(n - offset) for n in steps if n - offset in rows}
        assert trial.warnings == ""
    trial.configure("acc")
    trial.scan()
    assert trial.warnings == ""


@pytest.mark.parametrize(
    ("steps", "counter", "rows", "offset"),
    [([100, 200, 300], "step", [99, 199, 299], 1), ([4, 9, 14], "epoch", [5, 10, 15], -1)],
)
def test_rows_that_only_one_offset_meets_need_no_times(trial, steps, counter, rows, offset):
    trial.are_timed = False
    trial.save(*steps)
    log(trial, rows, counter)
    assert trial.scan() == {step: score_of(step - offset) for step in steps}


def test_rows_beside_the_saves_give_no_score_and_say_so(trial):
    trial.save(100, 200, 300)
    log(trial, [95, 205, 290], "step")
    assert trial.scan() == {}
    assert "no row of log.csv" in trial.warnings


@pytest.mark.parametrize(
    ("steps", "rows", "offset"),
    [
        (range(5), range(6), -1),
        (range(1, 4), range(1, 5), -1),
        (range(9), range(8), 1),
        (range(2, 10), range(1, 9), 1),
    ],
)
def test_the_last_row_belongs_to_the_save_that_was_written_with_it(trial, steps, rows, offset):
    for step in steps:
        trial.wait(600)
        trial.save(step)
    log(trial, rows)
    assert trial.scan() == {n: score_of(n - offset) for n in steps if n - offset in rows}


def test_a_configured_offset_counts_and_replaces_what_was_stored(trial):
    trial.save(1, 2, 3)
    log(trial, [0, 1, 2, 3])
    trial.configure(metrics=[{"file": "*.csv", "offset": 0}])
    assert trial.scan() == {step: score_of(step) for step in (1, 2, 3)}
    trial.configure(metrics=[{"file": "*.csv", "offset": 1}])
    assert trial.scan() == {step: score_of(step - 1) for step in (1, 2, 3)}
    trial.configure()
    assert trial.scan() == {}


def test_a_configured_column_may_have_any_name(trial):
    trial.save(10, 20)
    trial.write("a.csv", csv_text([(1, 10, 0.5), (2, 20, 0.25)], "step,Round,val_loss"))
    trial.configure(metrics=[{"file": "a.csv", "step": "round"}])
    assert trial.scan() == {10: 0.5, 20: 0.25}


def test_a_trainers_known_row_is_used_as_it_is(trial):
    for step in (10, 20):
        trial.save(step, row={"step": step - 1})
    log(trial, range(25), "step")
    assert trial.scan() == {10: score_of(9), 20: score_of(19)}


@pytest.mark.parametrize("steps", [[1, 2, 3], [10, 20, 30]])
def test_the_column_is_the_one_that_the_numbers_fit(trial, steps):
    trial.save(*steps)
    rows = [((step + 9) // 10, step, score_of(step)) for step in range(1, 31)]
    trial.write("log.csv", csv_text(rows, "epoch,step,val_loss"))
    assert list(trial.scan().values()) == [score_of(10), score_of(20), score_of(30)]


def test_steps_that_start_over_in_each_epoch_are_no_restart(trial):
    trial.save(1, 2)
    trial.write("log.csv", csv_text([(1, 1, 9), (1, 2, 0.5), (2, 1, 9), (2, 2, 0.25)], "epoch,step,val_loss"))
    assert trial.scan() == {1: 0.5, 2: 0.25}


def test_a_checkpoints_own_epoch_shows_the_offset(trial):
    for epoch in range(3):
        trial.save(epoch + 1, fields={"epoch": epoch})
    log(trial, range(3))
    assert trial.scan() == {epoch + 1: score_of(epoch) for epoch in range(3)}


def test_a_checkpoints_own_score_shows_the_offset_even_against_the_start(trial):
    for step, acc in [(1, 0.62), (2, 0.73)]:
        trial.save(step, name_scores={"acc": acc})
    trial.write(
        "log.csv", csv_text([(1, 0.511, 0.9), (2, 0.622, 0.8), (3, 0.733, 0.7)], "epoch,acc,val_loss")
    )
    assert trial.scan() == {1: 0.8, 2: 0.7}


def test_an_alignment_outlives_the_checkpoints_that_showed_it(trial):
    trial.save(0, 1)
    log(trial, range(2))
    trial.scan()
    trial.remove(0)
    trial.save(2)
    trial.wait(1)
    log(trial, range(4))
    trial.restart()
    assert trial.scan() == {1: score_of(1), 2: score_of(2)}


def test_saves_at_just_the_rows_that_set_records_show_the_offset(trial):
    trial.are_timed = False
    losses = dict(enumerate([0.9, 0.8, 0.85, 0.7, 0.75, 0.72, 0.6, 0.65, 0.7], 1))
    trial.save(0, 1, 3, 6)
    trial.write("log.csv", csv_text(losses, "epoch,val_loss"))
    assert trial.scan() == {0: 0.9, 1: 0.8, 3: 0.7, 6: 0.6}


def test_a_checkpoints_own_score_shows_the_offset_in_a_log_of_per_cent(trial):
    trial.are_timed = False
    trial.configure("val_acc")
    for step, score in {1: 0.5125, 2: 0.625, 3: 0.6}.items():
        trial.save(step, name_scores={"acc": score})
    trial.write("log.csv", csv_text({1: 10.0, 2: 51.25, 3: 62.5, 4: 60.0}, "epoch,val_acc"))
    assert trial.scan() == {1: 51.25, 2: 62.5, 3: 60.0}


def test_a_scale_must_meet_more_than_the_last_row(trial):
    for epoch in range(10):
        trial.wait(600)
        trial.append("train.log", f"step {500 * epoch} val_loss {score_of(epoch)}\n")
        trial.save(epoch)
    assert trial.scan() == {epoch: score_of(epoch) for epoch in range(10)}


def test_times_place_sparse_epochs_among_rows_that_are_called_steps(trial):
    for epoch in range(36):
        trial.wait(600)
        trial.append("log.csv", "step,val_loss\n" * (not epoch) + f"{epoch},{score_of(epoch)}\n")
        if epoch % 10 == 0:
            trial.save(epoch, unit="epoch")
    assert trial.scan() == {epoch: score_of(epoch) for epoch in (0, 10, 20, 30)}


def test_times_outweigh_equal_ends(trial):
    trial.save(3)
    log(trial, range(1, 5))
    trial.wait(100)
    trial.save(4)
    assert trial.scan() == {3: score_of(4)}


@pytest.mark.parametrize("steps", [[0, 1, 2], [1, 2, 3], [100, 200, 300]])
def test_bare_numbers_go_to_the_saves_in_order(trial, steps):
    trial.save(*steps)
    trial.write("val_loss.txt", "0.5\n0.25\n0.75\n")
    assert trial.scan() == dict(zip(steps, [0.5, 0.25, 0.75], strict=True))


def test_bare_numbers_of_another_count_belong_to_no_save(trial):
    trial.save(1, 2, 3)
    trial.write("val_loss.txt", "0.5\n" * 300)
    assert trial.scan() == {}
    assert "offset" in trial.warnings


def test_event_tags_that_count_iterations_are_not_given_to_epochs(trial):
    trial.save(1, 2, 3, unit="epoch")
    scalars = [("Loss/train", step, 9.0) for step in range(1, 90)]
    scalars += [("Loss/test", epoch, epoch + part) for epoch in (1, 2, 3) for part in (0.25, 0.75)]
    write_events(trial.path / "runs" / "Jan02_10-00-01_host", scalars)
    trial.scan()
    assert [each.metrics for each in trial.found.values()] == [{"Loss/test": n + 0.5} for n in (1, 2, 3)]


def test_captured_checkpoints_go_by_their_own_counters(trial):
    trial.save(1, name=CAPTURED + "/last.pt/last-{}.pt", fields={"step": 300})
    trial.save(2, name=CAPTURED + "/last.pt/last-{}.pt")
    trial.write("log.jsonl", "".join(json.dumps({"step": n, "val_loss": n}) + "\n" for n in (100, 200, 300)))
    assert trial.scan() == {1: 300}


def test_skipped_means_scores_on_both_sides(trial):
    trial.save(1, 2, 3, 4)
    trial.write(
        "log.csv", csv_text([(1, 9, ""), (2, 9, 0.5), (3, 9, ""), (4, 9, 0.4)], "epoch,loss,val_loss")
    )
    trial.scan()
    assert {step: each.skipped for step, each in trial.found.items() if each.skipped} == {3: ("val_loss",)}


def test_a_configured_epoch_column_is_set_against_the_checkpoints_epoch(trial):
    for epoch in (1, 2):
        trial.save(100 * epoch, unit="step", fields={"epoch": epoch})
    log(trial, [1, 2])
    trial.configure(metrics=[{"file": "log.csv", "step": "epoch", "offset": 0}])
    assert trial.scan() == {100: score_of(1), 200: score_of(2)}
