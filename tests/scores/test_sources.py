"""Where scores are looked for, which source counts, and what a long log costs."""

import errno
import os
import tracemalloc

import pytest

from ckptd.scores.clues import Logs
from ckptd.scores.own import parse_scores_in_name
from tests.logs.support import Trial, bytes_read, csv_text, write_events

LOGGED = {1: 0.5, 2: 0.25}


@pytest.fixture
def trial(tmp_path):
    trial = Trial(tmp_path / "root" / "run", root=tmp_path / "root")
    trial.save(1, 2)
    return trial


@pytest.mark.parametrize(
    ("name", "scores"),
    [
        ("epoch=0-val_loss=0.912.ckpt", {"val_loss": 0.912}),
        ("model-epoch=03-step=40-val_acc=0.90-loss=-1.5e-05-v1.ckpt", {"val_acc": 0.9, "loss": -1.5e-05}),
        ("model_epoch=3_val_loss=0.25.pt", {"val_loss": 0.25}),
        ("trained_model_epoch_3.000000_loss_0.250000", {"loss": 0.25}),
        ("net_7_val_loss_0.25_acc0.93.pth", {"val_loss": 0.25, "acc": 0.93}),
        ("net-7-loss-0.25.pth", {"loss": 0.25}),
        ("net_7_f1_0.75.pth", {"f1": 0.75}),
        ("ckpt-01-0.912.weights.h5", {}),
        ("L0.1_QF10.pth", {}),
        ("loss_3.pt", {}),
    ],
)
def test_scores_in_names(name, scores):
    assert parse_scores_in_name(name) == scores


def test_config_beats_log_beats_fields_beat_name(trial):
    trial.save(1, name_scores={"val_loss": 4.0})
    assert trial.scan() == {1: 4.0}
    trial.save(1, name_scores={"val_loss": 4.0}, fields={"val_loss": 3.0})
    assert trial.scan() == {1: 3.0}
    trial.write("log.csv", csv_text({1: 2.0}))
    assert trial.scan() == {1: 2.0}
    trial.write("mine.tab", csv_text({1: 1.0}))
    trial.configure(metrics=[{"file": "mine.tab"}])
    assert trial.scan() == {1: 1.0}


def test_a_missing_row_never_falls_back_to_the_next_source(trial):
    trial.save(1, 2, fields={"val_loss": 9.0})
    path = trial.write("log.csv", csv_text({1: 0.5}, "Epoch,Val Loss"))
    assert trial.scan() == {1: 0.5}
    path.unlink()
    trial.restart()
    assert trial.scan() == {1: 0.5}


def test_counters_settings_and_running_bests_are_no_scores_unless_named(trial):
    fields = {
        "epoch": 1,
        "acc": 0.5,
        "best_loss": 0.1,
        "config/maxacc": 0.9,
        "args/loss_weight": 2,
        "time": 5,
    }
    trial.save(1, fields=fields)
    trial.scan()
    assert trial.found[1].metrics == {"acc": 0.5}
    trial.configure("best_loss")
    assert trial.scan() == {1: 0.1}


def test_a_history_scores_only_the_save_at_which_it_ends(trial):
    trial.configure("test_losses")
    for step in (100, 150):
        trial.save(step, histories={"test_losses": (0.9, 0.5), "test_cnts": (50, 100)})
    assert trial.scan() == {100: 0.5}


def test_logs_that_agree_but_for_rounding_are_fine(trial):
    trial.write("log.csv", csv_text({1: 0.51234, 2: 0.25678}))
    trial.write("a.log", "epoch 1 val_loss 0.512\nepoch 2 val_loss 0.257\n")
    assert (trial.scan(), trial.warnings) == ({1: 0.51234, 2: 0.25678}, "")


def test_logs_that_disagree_give_no_score_until_one_is_named(trial):
    trial.write("fold1.csv", csv_text(LOGGED))
    trial.write("fold2.csv", csv_text({1: 0.1, 2: 0.9}))
    assert trial.scan() == {}
    assert trial.found[1].readings == {"val_loss": (0.5, 0.1)}
    first, second = trial.scored.hints
    assert first.flags == ("--log", str(trial.path / "fold1.csv"))
    assert (trial.follow(second), trial.warnings) == ({1: 0.1, 2: 0.9}, "")
    trial.configure("fold1/val_loss")
    assert (trial.scan(), trial.warnings) == (LOGGED, "")


def test_of_event_files_with_one_tag_the_evaluation_counts(trial):
    trial.configure("loss")
    write_events(trial.path / "train", [("loss", 1, 9.0), ("loss", 2, 8.0)])
    trial.scan()
    write_events(trial.path / "eval", [("loss", 1, 0.5), ("loss", 2, 0.25)])
    assert (trial.scan(), trial.warnings) == ({1: 0.5, 2: 0.25}, "")
    assert trial.found[1].metrics == {"loss": 0.5, "eval/loss": 0.5, "train/loss": 9.0}


@pytest.mark.parametrize(
    ("run", "log", "found"),
    [
        ("exp", "logs/csv/log.csv", True),
        ("exp", "data/log.csv", True),
        ("exp", "../log.csv", True),
        ("exp/checkpoints", "../log.csv", True),
        ("exp/checkpoints", "../logs/log.csv", True),
        ("exp/checkpoints", "../lightning_logs/version_0/metrics.csv", True),
        ("exp/checkpoints/a", "../../logs/a/log.csv", True),
        ("exp/checkpoints/a", "../../../../log.csv", False),
    ],
)
def test_where_logs_are_looked_for(tmp_path, run, log, found):
    trial = Trial(tmp_path / "root" / run, root=tmp_path / "root")
    trial.save(1, 2)
    path = trial.write(log, csv_text(LOGGED))
    assert trial.scan() == (LOGGED if found else {})
    assert (path.parent.resolve() in trial.scored.log_directories) == found


def test_another_runs_log_is_left_to_it(trial):
    trial.write("runs/other/log.csv", csv_text(LOGGED))
    trial.write("runs/other/model_1.pt", "")
    assert trial.scan() == {}


def test_a_stage_takes_only_the_parents_logs_that_name_it(tmp_path):
    (tmp_path / "ckpt_main").mkdir()
    trial = Trial(tmp_path / "ckpt_pre", root=tmp_path)
    trial.save(1, 2)
    trial.write("../log.csv", csv_text({1: 9, 2: 9}))
    assert trial.scan() == {}
    trial.write("../log_pre.csv", csv_text(LOGGED))
    assert trial.scan() == LOGGED


@pytest.mark.parametrize(("rows", "third"), [({3: 0.1}, {3: 0.1}), ({1: 9, 2: 9, 3: 9}, {})])
def test_a_sibling_version_counts_only_if_it_resumes_this_one(tmp_path, rows, third):
    trial = Trial(tmp_path / "version_0" / "checkpoints", root=tmp_path)
    trial.save(1, 2)
    trial.write("../metrics.csv", csv_text(LOGGED))
    trial.save(3)
    trial.write("../../version_1/metrics.csv", csv_text(rows))
    assert trial.scan() == LOGGED | third


def test_joined_directories_each_score_their_own_checkpoints(tmp_path):
    trial = Trial(tmp_path)
    trial.save(1, 2, name="version_0/checkpoints/{}.ckpt")
    trial.write("version_0/metrics.csv", csv_text(LOGGED))
    trial.save(3, name="version_1/checkpoints/{}.ckpt")
    trial.write("version_1/metrics.csv", csv_text({2: 9, 3: 0.1}))
    assert (trial.scan(), trial.warnings) == (LOGGED | {3: 0.1}, "")


def test_logs_that_do_not_measure_the_checkpoints_are_not_used(trial):
    trial.write("log.csv", csv_text(LOGGED))
    trial.logs = Logs(usable=False)
    assert trial.scan() == {}


def test_no_link_is_followed_out_of_the_root_and_no_fifo_is_opened(trial, tmp_path):
    (tmp_path / "outside.csv").write_text(csv_text({1: 9, 2: 9}))
    (trial.path / "a.csv").symlink_to(tmp_path / "outside.csv")
    (trial.path / "loop.csv").symlink_to("loop.csv")
    os.mkfifo(trial.path / "b.csv")
    (trial.path / "c.csv").symlink_to(trial.write("../inside", csv_text(LOGGED)))
    assert (trial.scan(), trial.scored.doubt) == (LOGGED, "")
    assert "a.csv is not read" in trial.warnings


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"file": "typo.csv"}, "no log matches file = 'typo.csv'"),
        ({"file": "log.tab", "step": "typo"}, "check step"),
        ({"file": "../../outside.csv"}, "leads out of the watched directory"),
    ],
)
def test_a_configured_source_that_gives_nothing_says_why(trial, source, cause):
    trial.write("log.tab", csv_text(LOGGED))
    trial.write("../../outside.csv", csv_text(LOGGED))
    trial.configure(metrics=[source])
    assert trial.scan() == {}
    assert cause in trial.warnings


@pytest.mark.parametrize(("name", "doubts"), [("log.csv", True), ("notes.txt", False)])
def test_a_failed_read_is_a_doubt_only_if_the_log_matters(trial, monkeypatch, name, doubts):
    trial.write("log.csv", csv_text(LOGGED))
    trial.scan()
    path, real_open = trial.append(name, "3,0.1\n"), os.open

    def failing_open(file, *arguments):
        if file == path:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real_open(file, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", failing_open)
        assert trial.scan() == LOGGED
    assert (name in trial.scored.doubt) == doubts
    trial.scan()
    assert trial.scored.doubt == ""


def dense(start, end):
    return "".join(f"{step},{step}.5\n" for step in range(start, end))


@pytest.mark.thorough
def test_a_long_log_costs_neither_memory_nor_a_second_read(tmp_path):
    trial = Trial(tmp_path, "loss")
    trial.save(10_000)
    trial.write("log.csv", "step,loss\n" + dense(1, 20_000))
    tracemalloc.start()
    try:
        trial.scan()
        trial.save(20_000, 50_000)
        trial.append("log.csv", dense(20_000, 70_010))
        trial.scan()
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 70_000 * 8
    trial.save(70_000)
    trial.append("log.csv", dense(70_010, 70_011))
    before = bytes_read()
    assert trial.scan() == {step: step + 0.5 for step in (10_000, 20_000, 50_000, 70_000)}
    assert bytes_read() - before < 20_000


def test_a_checkpoint_that_comes_long_after_its_row_still_gets_it(tmp_path):
    trial = Trial(tmp_path, "loss")
    trial.save(100, row={"step": 100})
    trial.write("log.csv", "step,loss\n" + dense(1, 20_000))
    trial.scan()
    trial.save(200, row={"step": 200})
    trial.append("log.csv", dense(20_000, 20_001))
    assert trial.scan() == {100: 100.5, 200: 200.5}


def test_a_trainers_own_record_makes_a_rounded_score_exact(trial):
    trial.save(1, own_scores={"val_loss": 0.51234, "eval_runtime": 3.0})
    trial.save(2)
    trial.write("train.log", "epoch 1 val_loss 0.512\nepoch 2 val_loss 0.257\n")
    assert trial.scan() == {1: 0.51234, 2: 0.257}
    assert trial.found[1].metrics.keys() == {"val_loss"}


def test_a_checkpoints_trainer_state_beats_the_one_an_earlier_training_left(trial):
    trial.save(1, 2, row={"step": 1}, own_scores={"val_loss": 0.5})
    trial.write("trainer_state.json", '{"log_history": [{"step": 1, "val_loss": 9}]}')
    assert trial.scan() == {1: 0.5, 2: 0.5}


@pytest.mark.slow
def test_the_event_files_of_keras_score_as_its_history_does(tmp_path):
    import keras
    import numpy

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    data = numpy.ones((8, 2)), numpy.ones(8)
    callbacks = [
        keras.callbacks.TensorBoard(tmp_path / "logs"),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    history = model.fit(*data, validation_data=data, epochs=3, callbacks=callbacks, verbose=0).history
    for has_csv in (True, False):
        if not has_csv:
            (tmp_path / "log.csv").unlink()
        for metric in ("loss", "val_loss"):
            trial = Trial(tmp_path, metric)
            for epoch in range(3):
                trial.save(epoch + 1, row={"epoch": epoch})
            assert (list(trial.scan().values()), trial.warnings) == (pytest.approx(history[metric]), "")
