"""A series is shown by its files, and what only looks like one stays."""

import os
import shutil
import time

import pytest
import torch

from tests.discovery.runs import age, save, scan, steps, write
from tests.support import once, plan

SCORES = [0.412, 0.538, 0.611, 0.657, 0.702]


def draws(seed):
    return torch.randn(6, 32, 16, generator=torch.Generator().manual_seed(seed))


def one_training():
    return [{"fc.weight": draws(0)[0] + 0.02 * each} for each in draws(1).cumsum(0)]


def fine_tunes():
    return [{"fc.weight": draws(0)[0] + 0.02 * each} for each in draws(1)]


def seeds():
    return [{"fc.weight": each} for each in draws(1)]


def lay_out(path, form, numbers, states, stored=None):
    for index, (n, state) in enumerate(zip(numbers, states(), strict=False)):
        name = form.format(n=n, score=SCORES[index], other=(70, 20, 55, 31, 64)[index], seen=n * 64, at=n * 4)
        save(path / name, {"model": state, **({"epoch": stored(n)} if stored else {})})
        age(path / name.partition("/")[0], 6000 - 600 * index)


def log(path, numbers):
    write(path / "log.csv", "epoch,val_loss\n" + "".join(f"{n},{1 / (n + 1):.3f}\n" for n in numbers))


def found(path):
    return list(steps(scan(path)).values())


@pytest.mark.parametrize(
    "form",
    [
        "agent_{n}.pt",
        "ckpt-best-{n:03}.pth",
        "CP{n}.pth",
        "x.checkpoint.{score}_{n}",
        "net_{n}_{other}.pt",
        "epoch_{n}_acc{other}_{other}.pt",
        "{n}/model.pt",
        "model_{n}/weights.pt",
    ],
)
@pytest.mark.parametrize("evidence", ["counter", "log"])
@pytest.mark.thorough
def test_a_counter_or_a_log_makes_a_series_whatever_the_words(tmp_path, form, evidence):
    numbers = [2, 4, 6, 8, 10]
    lay_out(tmp_path, form, numbers, one_training, (lambda n: n + 1) if evidence == "counter" else None)
    if evidence == "log":
        log(tmp_path, numbers)
    assert found(tmp_path) == [numbers]
    once(tmp_path, "--max-save", 1, "--average", "none")
    (tmp_path / "log.csv").unlink(missing_ok=True)
    (run,) = plan(tmp_path)
    assert ([each["step"] for each in run["checkpoints"]], run["hints"]) == ([10], [])


@pytest.mark.parametrize("form", ["net_e{n}_loss_0_{other}.pt", "epoch{n}-acc9p{other}.pt"])
def test_a_score_may_have_another_mark_for_its_point(tmp_path, form):
    for states, series in ((one_training, 1), (fine_tunes, 0), (seeds, 0)):
        lay_out(tmp_path, form, [1, 2, 5, 9], states, lambda n: n)
        assert found(tmp_path).count([1, 2, 5, 9]) == series
        assert series or all(len(each) == 1 for each in found(tmp_path))


def test_three_counters_in_one_name_are_one_series(tmp_path):
    lay_out(tmp_path / "a", "epoch_{n}_train_step_{at}_eval_step_{seen}/net.pt", [1, 2, 3], one_training)
    lay_out(tmp_path / "b", "epoch{n}_iter{seen}_step{at}.pt", [1, 2, 3], one_training)
    assert found(tmp_path / "a") == found(tmp_path / "b") == [[4, 8, 12]]


@pytest.mark.parametrize(
    "form", ["CP{n}.pth", "best_model_{n}.pth", "net_{score}_{n}.pt", "{score}_epoch{n}.pt"]
)
def test_with_neither_an_unknown_word_is_a_bare_number(tmp_path, form):
    for states, series in ((one_training, [[0, 3, 4]]), (fine_tunes, []), (seeds, [])):
        lay_out(tmp_path, form, [0, 3, 4], states)
        assert found(tmp_path) == series


@pytest.mark.parametrize("word", ["fold", "seed", "task", "stage", "lr", "agent"])
@pytest.mark.parametrize("states", [one_training, fine_tunes, seeds])
@pytest.mark.parametrize("stored", [None, lambda n: 30, lambda n: 30 * n])
def test_a_word_that_counts_something_else_means_no_series(tmp_path, word, states, stored):
    lay_out(tmp_path, word + "_{n}.pt", range(1, 6), states, stored)
    log(tmp_path, range(1, 6))
    assert found(tmp_path) == []


@pytest.mark.parametrize("form", ["seed_{n}.pt", "{n}/model.pt", "best_{n}.pt"])
@pytest.mark.parametrize("states", [fine_tunes, seeds])
def test_a_counter_and_a_log_that_fit_by_chance_make_no_series_of_seeds(tmp_path, form, states):
    lay_out(tmp_path, form, range(1, 6), states, lambda n: n)
    log(tmp_path, range(1, 6))
    assert found(tmp_path) == []


@pytest.mark.parametrize("form", ["fold{other}_epoch{n}.pt", "lr{score}_epoch{n}.pt", "epoch{n}_{other}.pt"])
def test_the_best_epochs_of_several_trainings_stay_apart(tmp_path, form):
    lay_out(tmp_path, form, [9, 14, 22], one_training, lambda n: n)
    assert sorted(found(tmp_path)) == [[9], [14], [22]]


@pytest.mark.parametrize(
    ("states", "count", "stay"),
    [(fine_tunes, 2, 2), (fine_tunes, 3, 3), (fine_tunes, 4, 4), (one_training, 2, 2), (one_training, 3, 0)],
)
def test_a_few_bare_numbers_all_stay_until_three_have_moved_on(tmp_path, states, count, stay):
    lay_out(tmp_path, "model_{n}.pt", range(count), states)
    run = scan(tmp_path)
    assert (len(run.checkpoints), sum(bool(each.needed) for each in run.checkpoints)) == (count, stay)
    assert [each.flags for each in run.hints] == [("--pattern", "model_{step}.pt")] * bool(stay)
    assert not any(each.needed for each in scan(tmp_path, run, pattern="model_{step}.pt").checkpoints)
    # What pruning leaves of a series is still one.
    (tmp_path / "model_0.pt").unlink()
    assert bool(scan(tmp_path, run).hints) == (stay > 2)


def test_five_bare_numbers_must_move_on(tmp_path):
    lay_out(tmp_path, "model_{n}.pt", range(5), fine_tunes)
    run = scan(tmp_path)
    assert (run.series, run.hints[0].flags) == ((), ("--pattern", "model_{step}.pt"))
    assert len(scan(tmp_path, run, pattern="model_{step}.pt").checkpoints) == 5


@pytest.mark.parametrize("form", ["agent_{n}.pt", "net_{n}_{other}.pt", "{n}/model.pt"])
def test_in_doubt_all_stay_and_the_hint_makes_the_series(tmp_path, form):
    lay_out(tmp_path, form, [10, 20, 30], one_training)
    run = scan(tmp_path)
    (hint,) = run.hints
    assert run.series == ()
    assert list(steps(scan(tmp_path, run, pattern=hint.flags[1])).values()) == [[10, 20, 30]]


def test_numbered_experiments_get_no_hint_and_one_with_a_log_is_no_save(tmp_path):
    lay_out(tmp_path / "a", "{n}/model.pt", range(3), seeds)
    assert scan(tmp_path / "a").hints == ()
    shutil.rmtree(tmp_path / "a")
    lay_out(tmp_path, "{n}/model.pt", range(3), one_training, lambda n: n)
    write(tmp_path / "1/train.log")
    assert found(tmp_path) == []


def test_thousands_that_count_classes_are_no_steps(tmp_path):
    for name, classes in (("convnext_base_1k.pth", 10), ("convnext_base_22k.pth", 22)):
        save(tmp_path / name, {"head.weight": draws(0)[0][:classes]})
    assert found(tmp_path) == []


@pytest.mark.parametrize("form", ["best_model_{score}.pth", "net_{score}.pth"])
def test_names_that_differ_only_in_a_score_go_by_the_stored_counter(tmp_path, form):
    lay_out(tmp_path, form, [1, 2, 5, 9], one_training, lambda n: n)
    assert found(tmp_path) == [[1, 2, 5, 9]]


@pytest.mark.parametrize("form", ["agent_{n}.pt", "CP{n}.pth", "net_{score}_{n}.pt", "{n}/model.pt"])
@pytest.mark.thorough
def test_a_series_that_is_pruned_as_it_grows_stays_one(tmp_path, form):
    run = tmp_path / "run"
    for index, (n, state) in enumerate(zip([2, 4, 6, 8, 10], one_training(), strict=False)):
        name = form.format(n=n, score=SCORES[index])
        save(run / name, {"model": state, "epoch": n})
        age(run / name.partition("/")[0], 6000 - 600 * index)
        once(run, "--max-save", 1, "--average", "none")
    assert [each.name for each in run.iterdir() if each.name != ".ckptd"] == [name.partition("/")[0]]


def lay_out_records(path, states, losses=(0.91, 0.72, 0.65, 0.44, 0.38)):
    for index, (loss, state) in enumerate(zip(losses, states(), strict=False)):
        save(path / f"model-{loss}.pt", state, ago=6000 - 600 * index)
    rows = (0.91, 0.72, 0.8, 0.65, 0.44, 0.5, 0.38, 0.4, 0.31)[: len(losses) + 3]
    write(path / "log.csv", "epoch,val_loss\n" + "".join(f"{n},{each}\n" for n, each in enumerate(rows)))


def test_records_need_no_suffix_and_their_log_may_lie_above_them(tmp_path):
    lay_out_records(run := tmp_path / "state_dict", one_training)
    for each in run.glob("*.pt"):
        each.rename(run / each.stem.replace("model-", "bert_val_loss_"))
    (run / "log.csv").rename(tmp_path / "log.csv")
    os.utime(tmp_path / "log.csv", (time.time() - 3300,) * 2)
    once(tmp_path, "--max-save", 2, "--best-by", "val_loss", "--average", "none")
    assert sorted(each.name for each in run.glob("bert*")) == ["bert_val_loss_0.38", "bert_val_loss_0.44"]


def test_saves_that_are_named_for_their_records_are_a_series_also_after_pruning(tmp_path):
    lay_out_records(tmp_path, one_training)
    once(tmp_path, "--max-save", 2, "--best-by", "val_loss", "--average", "none")
    assert sorted(each.name for each in tmp_path.glob("*.pt")) == ["model-0.38.pt", "model-0.44.pt"]
    save(tmp_path / "model-0.31.pt", one_training()[5], ago=3000)
    write(tmp_path / "log.csv", (tmp_path / "log.csv").read_text() + "8,0.31\n")
    once(tmp_path, "--max-save", 2, "--best-by", "val_loss", "--average", "none")
    assert sorted(each.name for each in tmp_path.glob("*.pt")) == ["model-0.31.pt", "model-0.38.pt"]


@pytest.mark.parametrize("states", [fine_tunes, seeds])
def test_the_records_of_a_search_over_trainings_are_no_series(tmp_path, states):
    lay_out_records(tmp_path, states)
    assert found(tmp_path) == []


def test_scores_that_set_no_records_are_no_series(tmp_path):
    lay_out_records(tmp_path, one_training, (0.91, 0.65, 0.72, 0.44, 0.38))
    assert found(tmp_path) == []


def test_records_that_no_log_counts_by_epoch_or_step_are_no_series(tmp_path):
    """The trials of a search over the rate, with one seed, drift apart as a training's saves do."""
    lay_out_records(tmp_path, one_training)
    (tmp_path / "log.csv").unlink()
    lines = (f"trial {n} val_loss: {each}\n" for n, each in enumerate((0.91, 0.72, 0.65, 0.44, 0.38)))
    write(tmp_path / "search.log", "".join(lines))
    assert found(tmp_path) == []


@pytest.mark.parametrize(("states", "series"), [(one_training, [[1, 2, 3, 5]]), (seeds, [])])
def test_a_number_before_the_word_epoch_may_be_the_length_of_a_training(tmp_path, states, series):
    lay_out(tmp_path, "bert_{n}epoch.pt", [1, 2, 3, 5], states)
    assert found(tmp_path) == series


@pytest.mark.parametrize(("states", "count"), [(one_training, 1), (seeds, 0)])
def test_unrelated_saves_of_one_step_are_of_two_trainings(tmp_path, states, count):
    lay_out(tmp_path, "epoch_{n}_acc_{score}.pt", [1, 1, 2, 2], states)
    assert len(found(tmp_path)) == count


@pytest.mark.parametrize("starts_over", [False, True])
def test_folds_from_one_start_are_no_epochs(tmp_path, starts_over):
    moves, printed = torch.randn(12, 32, 16, generator=torch.Generator().manual_seed(2)), ""
    for place in range(12):
        fold, epoch = divmod(place, 4)
        moved = moves[4 * fold * starts_over : place + 1].sum(0)
        save(
            tmp_path / f"net_{fold + 1}_{epoch + 1}.pt",
            {"fc.weight": draws(0)[0] + 0.02 * moved},
            ago=9000 - 600 * place,
        )
        printed += f"[{fold + 1}/3][{epoch + 1}/4] val_loss: 0.{place + 10}\n"
    age(write(tmp_path / "train.log", printed), 2400)
    assert len(found(tmp_path)) == (not starts_over)
