"""Each suffix, score word and directory word of the vocabulary behaves like every other."""

import pytest

from ckptd.model.vocabulary import DIRECTIONS, DIRECTORY_WORDS, TENSOR_SUFFIXES
from tests.discovery.runs import age, optimizer, save, scan, scores, states, steps, weights, write

VALUES = [0.52, 0.31, 0.47]
ROWS = list(enumerate(VALUES, 1))
SCORE_WORDS = sorted(word for pair in DIRECTIONS for words in pair for word in words)
DIRECTORIES = [word + ending for word in sorted(DIRECTORY_WORDS) for ending in ("", "s")]


def lay_out(path, form):
    for n, value in ROWS:
        save(path / form.format(n=n, value=value), {"model": weights(n), "epoch": n}, ago=2400 - 600 * n)
    return path


def log(path, form, head=""):
    age(write(path, head + "".join(form.format(n=n, value=value) + "\n" for n, value in ROWS)), 600)


def ranked(path, metric, root=None):
    run = scan(path, root=root, keep={"best_by": f"{metric}:min"})
    return list(steps(run).values()), scores(run, metric)


# A `.distcp` file is a rank's part of a save, and never one by itself.
@pytest.mark.parametrize("suffix", [each for each in TENSOR_SUFFIXES if each != ".distcp"])
class TestASuffix:
    @pytest.mark.parametrize("form", ["epoch_{n}_loss_{value}", "loss={value}-epoch={n}", "net_loss_{value}"])
    def test_ends_a_name_with_a_score(self, tmp_path, suffix, form):
        assert ranked(lay_out(tmp_path, form + suffix), "loss") == ([[1, 2, 3]], VALUES)

    @pytest.mark.parametrize(
        ("head", "form"),
        [("", "Evaluating net_{n}SUFFIX\nloss: {value}"), ("save,loss\n", "net_{n}SUFFIX,{value}")],
    )
    def test_ends_a_name_in_a_log(self, tmp_path, suffix, head, form):
        log(tmp_path / ("log.csv" if head else "log.txt"), form.replace("SUFFIX", suffix), head)
        assert ranked(lay_out(tmp_path, "net_{n}" + suffix), "loss") == ([[1, 2, 3]], VALUES)

    def test_keeps_a_log_to_its_own_run(self, tmp_path, suffix):
        log(lay_out(tmp_path / "runs/other", "epoch_{n}" + suffix) / "log.csv", "{n},{value}", "epoch,loss\n")
        assert ranked(lay_out(tmp_path, "epoch_{n}" + suffix), "loss") == ([[1, 2, 3]], [None] * 3)


@pytest.mark.parametrize("word", SCORE_WORDS)
class TestAScoreWord:
    @pytest.mark.parametrize(
        "form", ["WORD_{value}_epoch_{n}", "epoch{n}_WORD_{value}.pt", "epoch={n}-WORD={value}.ckpt"]
    )
    @pytest.mark.thorough
    def test_names_a_score_in_a_name(self, tmp_path, word, form):
        lay_out(tmp_path, form.replace("WORD", word))
        assert list(steps(run := scan(tmp_path)).values()) == [[1, 2, 3]]
        assert scores(run, word) == VALUES

    @pytest.mark.parametrize(
        ("name", "form"), [("log.txt", "epoch {n} WORD: {value}"), ("WORD.dat", "{n} {value}")]
    )
    @pytest.mark.thorough
    def test_names_a_log_or_a_score_in_one(self, tmp_path, word, name, form):
        log(tmp_path / name.replace("WORD", word), form.replace("WORD", word))
        assert scores(scan(lay_out(tmp_path, "epoch_{n}.pt")), word) == VALUES


@pytest.mark.parametrize("name", DIRECTORIES)
class TestADirectoryWord:
    def test_has_its_log_and_its_done_marker_beside_it(self, tmp_path, name):
        run = lay_out(tmp_path / name, "epoch_{n}.pt")
        log(tmp_path / "log.csv", "{n},{value}", "epoch,loss\n")
        write(tmp_path / "done")
        assert ranked(run, "loss", tmp_path) == ([[1, 2, 3]], VALUES)
        assert scan(run, root=tmp_path, done={"marker": "done"}).marker_time

    def test_has_its_training_state_beside_it(self, tmp_path, name):
        lay_out(tmp_path / name, "net_{n}.pt")
        for n, _ in ROWS:
            save(tmp_path / f"training_states/{n}.state", optimizer())
        assert [len(each.members) for each in scan(tmp_path).checkpoints] == [2, 2, 2]

    def test_with_a_series_inside_is_no_part_of_one_save(self, tmp_path, name):
        for setting in (100, 200):
            lay_out(tmp_path / f"epoch_{setting}/{name}", "net_{n}.pt")
        assert "COMPLETE" not in states(scan(tmp_path))

    def test_is_joined_with_its_namesakes(self, tmp_path, name):
        for n, _ in ROWS:
            save(tmp_path / f"job_{n}/{name}/epoch_{n}.pt")
        assert list(steps(scan(tmp_path, join="job_*")).values()) == [[1, 2, 3]]
