"""The rules and every command give one answer to which model is best."""

import json
import math
import random
import warnings

import pytest
from msgspec.structs import replace
from safetensors.torch import load_file

import ckptd
from ckptd.api.evaluate.all_runs import evaluate
from ckptd.api.runs import one_run
from ckptd.api.scoring import best_of
from ckptd.model.metric import Metric
from ckptd.model.run import stand_in
from ckptd.policy.best_models import best_of_scores
from tests.inprocess import reconcile
from tests.logs.support import write_events
from tests.support import ckptd as command
from tests.support import home_of, make_run, steps_in, weight_of

STEPS = [10, 20, 30, 40, 50]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.thorough
def test_whatever_each_scale_has_scored(run, tmp_path, seed):
    chance = random.Random(seed)
    logged, evaluated = ([each / 100 for each in chance.sample(range(1, 99), 6)] for _ in range(2))
    make_run(
        run, STEPS, [each if chance.random() < 0.7 or not at else "" for at, each in enumerate(logged[:5])]
    )
    for step, score in zip(STEPS, evaluated, strict=False):
        if chance.random() < 0.8:
            (tmp_path / f"ckpt_{step}.pt.score").write_text(str(score))
    (tmp_path / "last2.pt.score").write_text(str(evaluated[5]))
    words = ["sh", "-c", 'cat "$(basename "$0").score"', "{checkpoint}"]
    evaluate([run], words, by="val_loss")
    config = f'mirror.to = "{tmp_path}/m"\naverage = {{ last = 2 }}\n'
    config += "".join(
        f'{key} = {{ max_save = 1, best_by = "val_loss" }}\n' for key in ("keep", "mirror.keep")
    )
    before = ckptd.best(run, "val_loss")
    reconcile(run, config)
    assert ckptd.best(run) == before
    evaluate([run], words, by="val_loss", average=["last:2"])
    reconcile(run, config)
    best, winner = ckptd.best(run), ckptd.best(run, include_averages=True)
    assert ckptd.top(run)[0].path == winner
    assert run / best_of(one_run(run), Metric.parse("val_loss")).path == best
    assert json.loads(command("status", run, "--json").stdout)["runs"][0]["best"]["path"] == str(best)
    for name, expected in {"a": best, "b": winner}.items():
        options = {"best": "val_loss", "include_averages": name == "b"}
        with warnings.catch_warnings(record=True, action="always") as said:
            exported = ckptd.export(run, tmp_path / f"{name}.safetensors", **options)
            fetched = ckptd.fetch(tmp_path / "m/run", tmp_path / name, **options)
        assert (
            next(iter(load_file(exported).values())).flatten()[0] == weight_of(fetched) == weight_of(expected)
        )
        assert sum("--include-averages" in str(each.message) for each in said) == 2 * (
            name == "a" and winner.parent != run
        )


def test_the_winner_of_eval_stays_and_is_named_where_the_trainer_scored_all(run, script):
    make_run(run, STEPS, [0.9, 0.8, 0.1, 0.7, 0.6])
    assert evaluate([run], script.command(), by="val_loss").winner.row.path == run / "ckpt_10.pt"
    ckptd.prune(run, max_save=1, best_by="val_loss", now=True)
    assert steps_in(run) == [10, 30, 50]
    said = command("best", run, "--by", "val_loss")
    assert said.stdout == f"{run}/ckpt_30.pt\n"
    assert "by those of evaluate, ckpt_10.pt is" in said.stderr


def test_a_checkpoint_that_only_evaluate_gives_a_finite_score_can_be_the_best():
    scores = {"metrics": {"val_loss": math.nan}, "evaluated": {"val_loss": 0.5}}
    only = replace(stand_in("a.pt"), goes_by_evaluate=True, **scores)
    best = best_of_scores([only], (), (), Metric.parse("val_loss"))
    assert (best.by_trainer, best.by_evaluate.score) == (None, 0.5)


def test_evaluations_get_the_tag_of_the_trainers_own_chart(run, script):
    make_run(run, STEPS)
    write_events(run / "logs", [("eval/loss", step, 1.0) for step in STEPS])
    evaluate([run], script.command("eval_loss"))
    [events] = home_of(run).glob("averaged/tensorboard/checkpoint/*")
    assert b"eval/loss" in events.read_bytes()


def test_the_very_name_from_a_command_outranks_another_spelling_of_the_trainers(run, script):
    make_run(run, STEPS)
    (run / "log.csv").write_text("step,eval_loss\n" + "".join(f"{step},{100 - step}\n" for step in STEPS))
    assert ckptd.best(run, "val_loss").name == "ckpt_50.pt"
    evaluate([run], script.command())
    assert [ckptd.best(run, by).name for by in ("val_loss", "eval_loss")] == ["ckpt_10.pt", "ckpt_50.pt"]


@pytest.mark.parametrize(("other", "is_named"), [(45.0, True), (0.45, False)])
def test_a_share_beside_a_percentage_is_named(tmp_path, other, is_named):
    for name, score in (("a", 0.77), ("b", other)):
        (make_run(tmp_path / name, [1, 2]) / "log.csv").write_text(
            f"step,val_acc\n1,{score / 2}\n2,{score}\n"
        )
    for name in ("best", "top"):
        said = command(name, tmp_path, "--by", "val_acc")
        assert ("a percentage in" in said.stdout + said.stderr) == is_named
