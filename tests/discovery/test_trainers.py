"""Each trainer's layout, written here as its source writes it."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.discovery.runs import (
    age,
    by_name,
    cut,
    needed,
    optimizer,
    runs_below,
    save,
    save_all,
    scan,
    scores,
    states,
    steps,
    weights,
    write,
)


def lightning(step, *, best="", monitor=None, at="epoch end"):
    at_end = at == "epoch end"
    loop = {
        "epoch_loop.state_dict": {"_batches_that_stepped": step if at_end else step - 1},
        "epoch_loop.batch_progress": {"current": {"processed": 5, "completed": 5 - (at == "batch end")}},
        "epoch_progress": {"current": {"processed": int(at_end), "completed": 0}},
    }
    return {
        # Two optimizers make it count double.
        "global_step": 2 * step,
        "pytorch-lightning_version": "2.6.0",
        "state_dict": weights(),
        "loops": {"fit_loop": loop},
        "callbacks": {"ModelCheckpoint{}": {"monitor": monitor, "best_model_path": best}},
    }


@pytest.mark.parametrize("at", ["epoch end", "validation end", "batch end"])
def test_lightning_scores_come_from_the_loggers_own_counter(tmp_path, at):
    write(tmp_path / "metrics.csv", "step,val_loss\n4,0.9\n5,7\n9,0.7\n10,7\n")
    for step in (5, 10):
        save(tmp_path / f"checkpoints/epoch=0-step={2 * step}.ckpt", lightning(step, at=at))
    run = scan(tmp_path / "checkpoints", root=tmp_path)
    assert (run.trainer, scores(run, "val_loss")) == ("Lightning", [0.9, 0.7])


def test_lightning_names_are_stale_when_it_saves_before_validating(tmp_path):
    save(tmp_path / "step=5-val_loss=0.000.ckpt", lightning(5, at="batch end"))
    save(tmp_path / "step=10-val_loss=0.700.ckpt", lightning(10))
    assert scores(scan(tmp_path), "val_loss") == [None, 0.7]


@pytest.mark.parametrize(("monitor", "kept"), [("val_loss", {"step=2.ckpt"}), (None, set())])
def test_lightning_needs_the_best_that_its_newest_checkpoint_names(tmp_path, monitor, kept):
    for step, best in ((1, 1), (2, 2), (3, 2)):
        save(
            tmp_path / f"step={step}.ckpt", lightning(step, best=f"/moved/step={best}.ckpt", monitor=monitor)
        )
    assert needed(scan(tmp_path)) == kept


def fit_lightning(losses, callbacks, after_each_epoch):
    import lightning as pl

    class Scripted(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.fc = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.fc(batch).sum()

        def validation_step(self, batch):
            self.log("valid/loss", losses[self.current_epoch])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def look(*_):
        after_each_epoch()

    data = torch.utils.data.DataLoader(torch.ones(1, 1))
    saving = [pl.pytorch.callbacks.ModelCheckpoint(**each) for each in callbacks]
    looking = pl.pytorch.callbacks.LambdaCallback(on_train_epoch_start=look, on_train_end=look)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    pl.Trainer(max_epochs=len(losses), callbacks=[*saving, looking], **quiet).fit(Scripted(), data, data)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("losses", [[0.5, 0.1, 0.9, 0.2, 0.3, 0.8], [0.6, 0.5, 0.4, 0.3, 0.2, 0.1]])
@pytest.mark.parametrize("layout", ["full", "weights and last", "ESPnet"])
def test_what_lightning_keeps_of_its_own_accord_is_needed_at_every_epoch(tmp_path, losses, layout):
    best = {"dirpath": tmp_path, "monitor": "valid/loss", "save_top_k": 3}
    last = {"dirpath": tmp_path, "filename": "step{step}", "auto_insert_metric_name": False}
    espnet = {"filename": "epoch{epoch}_step{step}_valid.loss", "auto_insert_metric_name": False}
    callbacks = {
        "full": [best],
        "weights and last": [
            best | {"save_weights_only": True},
            last | {"filename": "last", "enable_version_counter": False},
        ],
        "ESPnet": [last | {"save_last": "link"}, best | espnet | {"save_weights_only": True}],
    }
    counts = []

    def look():
        kept = {path.name for path in tmp_path.glob("epoch*")}
        assert needed(scan(tmp_path)) >= kept
        counts.append(len(kept))

    fit_lightning(losses, callbacks[layout], look)
    assert counts == [0, 1, 2, 3, 3, 3, 3]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_lightning_list_of_every_save_protects_only_the_best(tmp_path):
    found = []
    every = {"dirpath": tmp_path, "monitor": "valid/loss", "save_top_k": -1}
    fit_lightning([0.5, 0.1, 0.9, 0.2], [every], lambda: found.append(needed(scan(tmp_path))))
    assert found[2:] == [{"epoch=1-step=2.ckpt"}] * 3
    (tmp_path / "epoch=2-step=3.ckpt").unlink()
    assert needed(scan(tmp_path)) == {"epoch=1-step=2.ckpt"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_lightning_list_of_every_save_protects_no_more_in_another_callbacks_save(tmp_path):
    every = {"dirpath": tmp_path, "monitor": "valid/loss", "save_top_k": -1}
    newest = {"dirpath": tmp_path, "filename": "newest-{epoch}"}
    fit_lightning([0.5, 0.1, 0.9, 0.2, 0.3], [every, newest], lambda: None)
    assert {name for name in needed(scan(tmp_path)) if name.startswith("epoch")} == {"epoch=1-step=2.ckpt"}


def test_a_slash_in_a_metrics_name_still_gives_one_run(tmp_path):
    names = ["epoch=0-val/loss=0.90.ckpt", "epoch=1-val/loss=0.70.ckpt", "epoch=1-val/loss=0.60.ckpt"]
    for step, name in enumerate(names, 1):
        save(tmp_path / name, lightning(step), ago=9 - step)
    (tmp_path / "epoch=2-val").mkdir()
    run = scan(tmp_path)
    assert runs_below(tmp_path) == ["."]
    assert (len(run.series), [each.path for each in run.checkpoints]) == (1, names)
    assert [each.members for each in run.checkpoints] == [("epoch=0-val",), (names[1],), (names[2],)]
    assert scores(run, "val/loss") == [0.9, 0.7, 0.6]


def transformers(run, step, history=(), best=None):
    directory = run / f"checkpoint-{step}"
    write(directory / "config.json", "{}")
    shards = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(weights(), 1)}
    for name, shard in shards.items():
        save_file({name: weights()[name]}, directory / shard)
    write(directory / "model.safetensors.index.json", json.dumps({"weight_map": shards}))
    save(directory / "optimizer.pt", optimizer())
    state = {"global_step": step, "log_history": list(history), "best_model_checkpoint": best}
    write(directory / "trainer_state.json", json.dumps(state))
    return directory


def test_transformers_scores_and_best_come_from_trainer_state(tmp_path):
    history = [{"step": 10, "eval_loss": 0.5}, {"step": 20, "loss": float("nan")}]
    transformers(tmp_path, 10, history[:1], best="elsewhere/checkpoint-10")
    transformers(tmp_path, 20, history, best="elsewhere/checkpoint-10")
    run = scan(tmp_path)
    assert (run.trainer, run.series[0].suffix, runs_below(tmp_path)) == ("Transformers", "", ["."])
    assert (scores(run, "eval_loss"), needed(run)) == ([0.5, None], {"checkpoint-10"})
    assert [each.scores_final for each in run.checkpoints] == [False, True]
    assert run.checkpoints[0].optimizer_members == ("checkpoint-10/optimizer.pt",)


@pytest.mark.parametrize("name", ["model-00002-of-00002.safetensors", "trainer_state.json"])
@pytest.mark.parametrize("damage", [cut, lambda path: path.unlink()])
def test_a_transformers_save_needs_every_shard_and_its_state(tmp_path, name, damage):
    transformers(tmp_path, 10)
    damage(transformers(tmp_path, 20) / name)
    assert states(scan(tmp_path)) == ["COMPLETE", "INCOMPLETE"]


def test_output_directories_with_a_final_model_are_runs_and_not_checkpoints(tmp_path):
    for name in ("bert_1", "bert_epoch_3"):
        transformers(tmp_path, 99).rename(tmp_path / name)
        transformers(tmp_path / name, 10)
    assert (scan(tmp_path).series, runs_below(tmp_path)) == ((), ["bert_1", "bert_epoch_3"])
    assert steps(scan(tmp_path / "bert_1")) == {"checkpoint-{step}": [10]}


def test_the_numbered_models_of_one_accelerate_save_are_no_series(tmp_path):
    for name in ("checkpoint_0", "checkpoint_1", "final"):
        save(tmp_path / name / "random_states_0.pkl", {"step": 0})
        for model in ("model", "model_1", "model_2"):
            save_file(weights(), tmp_path / name / f"{model}.safetensors")
    assert (states(scan(tmp_path)), runs_below(tmp_path)) == (["COMPLETE"] * 2, ["."])
    assert scan(tmp_path / "final").series == ()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_is_complete_once_it_has_its_metadata(tmp_path):
    from torch.distributed import checkpoint

    for step in (10, 20):
        checkpoint.save({"model": weights()}, checkpoint_id=tmp_path / str(step))
    (tmp_path / "20/.metadata").unlink()
    assert (states(scan(tmp_path)), runs_below(tmp_path)) == (["COMPLETE", "INCOMPLETE"], ["."])


@pytest.mark.parametrize(
    ("trainer", "form", "inner", "pointer", "text"),
    [
        ("DeepSpeed", "global_step{}", "mp_rank_00_model_states.pt", "latest", "global_step20"),
        (
            "Megatron",
            "iter_{:07}",
            "mp_rank_00/model_optim_rng.pt",
            "latest_checkpointed_iteration.txt",
            "20\n",
        ),
    ],
)
def test_rank_files_are_complete_up_to_the_pointer(tmp_path, trainer, form, inner, pointer, text):
    for step in (10, 20, 30):
        save(tmp_path / form.format(step) / inner, {"module": weights()}, ago=100 - step)
    age(write(tmp_path / pointer, text), 75)
    run = scan(tmp_path)
    assert (run.trainer, states(run)) == (trainer, ["COMPLETE", "COMPLETE", "INCOMPLETE"])
    assert (needed(run), runs_below(tmp_path)) == ({form.format(20)}, ["."])
    assert "not averaged" in run.series[0].not_averaged


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("own_file", ["metadata.json", None])
def test_megatrons_distributed_formats_obey_its_pointer(tmp_path, own_file):
    from torch.distributed import checkpoint

    for step in (10, 20, 30):
        checkpoint.save({"model": weights()}, checkpoint_id=tmp_path / f"iter_{step:07}")
        if own_file:
            write(tmp_path / f"iter_{step:07}" / own_file, '{"sharded_backend": "torch_dist"}')
        age(tmp_path / f"iter_{step:07}", 100 - step)
    age(write(tmp_path / "latest_checkpointed_iteration.txt", "20"), 75)
    run = scan(tmp_path)
    assert (run.trainer, states(run)) == ("Megatron", ["COMPLETE", "COMPLETE", "INCOMPLETE"])
    assert needed(run) == {"iter_0000020"}


def test_deepspeed_needs_the_universal_checkpoint_that_it_resumes_from(tmp_path):
    for step in (10, 20):
        save(tmp_path / f"global_step{step}_universal/mp_rank_00_model_states.pt", {"module": weights()})
    write(tmp_path / "latest_universal", "global_step10_universal")
    assert needed(scan(tmp_path)) == {"global_step10_universal"}


def test_espnet1_snapshots_take_the_row_of_their_epoch(tmp_path):
    for epoch in (2, 3):
        save(tmp_path / f"snapshot.ep.{epoch}", {"trainer": {}, "model": weights(), "optimizer": optimizer()})
    save(tmp_path / "model.acc.best")
    write(tmp_path / "log", json.dumps([{"epoch": n, "validation/main/acc": n / 10} for n in (1, 2)]))
    run = scan(tmp_path)
    assert (scores(run, "validation/main/acc"), run.series[0].suffix) == ([0.2, None], ".pt")


@pytest.mark.parametrize(
    ("settings", "epochs"),
    [
        ("use_valbest_average=true  # or the last\naverage_checkpoints.py", [2, 3]),
        ("use_valbest_average=true\nmetric=loss\naverage_checkpoints.py", [1, 4]),
        ("use_valbest_average=false\naverage_checkpoints.py", [4, 5]),
        ("use_valbest_average=true\nckptd compat espnet", []),
    ],
)
def test_espnet1_needs_what_its_recipe_will_average(tmp_path, settings, epochs):
    run, values = tmp_path / "exp/train/results", [0.1, 0.9, 0.8, 0.2, 0.3]
    save_all(run, *(f"snapshot.ep.{n}" for n in range(1, 6)), content={"trainer": {}, "model": weights()})
    rows = [
        {"epoch": n, "validation/main/acc": x, "validation/main/loss": x} for n, x in enumerate(values, 1)
    ]
    write(run / "log", json.dumps(rows))
    write(tmp_path / "run.sh", f"n_average=2 # models\n{settings}\n")
    assert needed(scan(run)) == {f"snapshot.ep.{n}" for n in epochs}


def espnet2(run, accuracies):
    stats = {n: {"valid": {"acc": np.float64(acc)}} for n, acc in enumerate(accuracies, 1)}
    save(run / "checkpoint.pth", {"model": weights(), "reporter": {"stats": stats, "epoch": len(stats)}})
    save_all(run, *(f"{n}epoch.pth" for n in stats), "valid.acc.ave_2best.pth")
    (run / "latest.pth").symlink_to(f"{len(stats)}epoch.pth")
    settings = "best_model_criterion:\n-   - valid\n    - acc\n    - max\nkeep_nbest_models: 2\n"
    write(run / "config.yaml", f"seed: 0\n{settings}token_list:\n- <blank>\n")


def test_espnet2_needs_its_own_n_best(tmp_path):
    espnet2(tmp_path, [0.1, 0.50001, 0.5, 0.6, 0.2])
    run = scan(tmp_path)
    assert (run.trainer, scores(run, "valid.acc")) == ("ESPnet2", [0.1, 0.50001, 0.5, 0.6, 0.2])
    assert needed(run) == {"2epoch.pth", "4epoch.pth", "5epoch.pth"}


def test_espnet2_under_deepspeed_needs_its_n_best_too(tmp_path):
    stats = {}
    for epoch, acc in enumerate([0.1, 0.7, 0.5, 0.6, 0.2], 1):
        stats[epoch] = {"valid": {"acc": acc}}
        state = {"module": weights(), "reporter": {"stats": stats, "epoch": epoch}}
        save(tmp_path / f"checkpoint_{epoch}/{epoch}/mp_rank_00_model_states.pt", state)
        write(tmp_path / f"checkpoint_{epoch}/latest", str(epoch))
    write(tmp_path / "config.yaml", "best_model_criterion:\n- [valid, acc, max]\nkeep_nbest_models: [1, 2]\n")
    run = scan(tmp_path)
    assert (scores(run, "valid.acc"), runs_below(tmp_path)) == ([0.1, 0.7, 0.5, 0.6, 0.2], ["."])
    assert needed(run) == {"checkpoint_2", "checkpoint_4"}


def test_espnet2_keeps_everything_while_its_ranking_is_unknown(tmp_path):
    espnet2(tmp_path, [0.1, 0.2, 0.3, 0.4])
    write(tmp_path / "checkpoint.pth")
    assert len(needed(scan(tmp_path))) == 4


def test_fairseq_has_two_series_with_the_score_inside(tmp_path):
    losses = {"1": 3.0, "2": 2.0, "_1_500": None, "_2_1500": 2.5, "_last": 2.0, ".best_loss_2.0004": 2.0}
    for name, loss in losses.items():
        extra = {"val_loss": loss, "best": 0.1}
        save(
            tmp_path / f"checkpoint{name}.pt",
            {"model": weights(), "optimizer_history": [], "extra_state": extra},
        )
    run = scan(tmp_path)
    assert (run.trainer, scores(run, "val_loss")) == ("fairseq", [None, 2.5, 3.0, 2.0])


def test_timm_counts_epochs_as_its_summary_does(tmp_path):
    for name, epoch in {"checkpoint-1": 1, "checkpoint-2": 2, "milestone-2": 1}.items():
        content = {
            "epoch": epoch,
            "arch": "vit",
            "version": 2,
            "state_dict": weights(),
            "metric": 70.0 + epoch,
        }
        save(tmp_path / f"{name}.pth.tar", content)
    (tmp_path / "last.pth.tar").hardlink_to(tmp_path / "checkpoint-2.pth.tar")
    write(tmp_path / "summary.csv", "epoch,eval_top1\n0,70\n1,71\nepoch,eval_top1\n2,72\n")
    run = scan(tmp_path)
    assert scores(run, "eval_top1") == scores(run, "metric") == [71, 72, 71]
    assert (needed(run), run.checkpoints[1].files[0].links) == ({"milestone-2.pth.tar"}, 2)


def test_icefall_has_no_scores(tmp_path):
    content = {"model": weights(), "sampler": None, "batch_idx_train": 9, "train_loss": 0.3}
    save_all(tmp_path, "epoch-1.pt", "checkpoint-8000.pt", "best-valid-loss.pt", content=content)
    write(tmp_path / "log.csv", "epoch,valid_loss\n1,0.5\n")
    run = scan(tmp_path)
    assert (run.trainer, [each.metrics for each in run.checkpoints]) == ("icefall", [{}, {}])
    assert len(run.series) == 2


def test_returnn_resumes_only_from_a_model_with_its_optimizer(tmp_path):
    for epoch in (1, 2):
        save(tmp_path / f"model.00{epoch}.pt", {"model": weights(), "epoch": epoch, "step": 10 * epoch})
    save(tmp_path / "model.001.opt.pt", {"optimizer": optimizer(), "epoch": 1, "step": 10})
    run = scan(tmp_path)
    assert (run.trainer, [each.resumable for each in run.checkpoints]) == ("RETURNN", [True, False])
    assert run.checkpoints[0].members == ("model.001.pt", "model.001.opt.pt")


def test_returnn_keeps_two_optimizers_and_its_scores_beside_the_models_directory(tmp_path):
    for epoch in range(1, 9):
        save(tmp_path / f"models/epoch.00{epoch}.pt", {"model": weights(), "epoch": epoch, "step": epoch})
    for epoch in (6, 7):
        save(tmp_path / f"models/epoch.00{epoch}.opt.pt", {"optimizer": optimizer(), "epoch": epoch})
    meta = "':meta:device': 'cpu',\n':meta:distributed': None,\n':meta:global_train_step': 0,\n"
    rows = (
        f"{n}: EpochData(learningRate=0.5, error={{\n{meta}'dev_loss_ce': {n},\n}}),\n" for n in range(1, 8)
    )
    write(tmp_path / "learning_rates", f"{{\n{''.join(rows)}}}\n")
    run = scan(tmp_path / "models", root=tmp_path)
    assert scores(run, "dev_loss_ce") == [*range(1, 8), None]
    assert [each.step for each in run.checkpoints if each.resumable] == [6, 7]


@pytest.mark.slow
def test_a_tensorflow_checkpoint_is_its_group_of_files(tmp_path):
    import tensorflow as tf

    state = tf.train.Checkpoint(step=tf.Variable(0), kernel=tf.Variable([[1.0, 2.0]]))
    manager = tf.train.CheckpointManager(state, str(tmp_path), max_to_keep=None)
    for _ in range(3):
        state.step.assign_add(100)
        manager.save()
    write(tmp_path / "log.csv", "step,loss\n1,9\n2,9\n100,0.5\n200,0.4\n")
    (tmp_path / "ckpt-3.index").unlink()
    run = scan(tmp_path)
    assert (states(run), scores(run, "loss")[:2]) == (["COMPLETE", "COMPLETE", "INCOMPLETE"], [0.5, 0.4])
    assert by_name(run)["ckpt-1"].members == ("ckpt-1.data-00000-of-00001", "ckpt-1.index")
    assert needed(run) == {"ckpt-3"}


@pytest.mark.slow
@pytest.mark.parametrize("first", [1, 0])
def test_keras_names_are_one_ahead_of_the_log_unless_they_start_at_zero(tmp_path, first):
    import keras

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    for epoch in range(3):
        model.save_weights(tmp_path / f"net-{epoch + first}.weights.h5")
    write(tmp_path / "log.csv", "epoch,val_loss\n0,0.9\n1,0.8\n2,0.7\n")
    run = scan(tmp_path)
    assert (run.trainer, scores(run, "val_loss")) == ("Keras", [0.9, 0.8, 0.7])
    (tmp_path / f"net-{first}.weights.h5").unlink()
    assert scores(scan(tmp_path, run.sightings), "val_loss") == [0.8, 0.7]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("saving", "training"),
    [({}, {}), ({}, {"val_check_interval": 2}), ({"every_n_train_steps": 2}, {"val_check_interval": 2})],
)
def test_real_lightning_scores_match_their_weights_across_a_resume(tmp_path, saving, training):
    import lightning as pl

    class Counting(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.fc = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.fc(batch).sum()

        def validation_step(self, batch):
            self.log("val_loss", float(self.global_step))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    run, data, resume = (
        tmp_path / "version_0/checkpoints",
        torch.utils.data.DataLoader(torch.ones(4, 1)),
        None,
    )
    for epochs in (2, 4):
        pl.Trainer(
            max_epochs=epochs,
            logger=pl.pytorch.loggers.CSVLogger(tmp_path, name=""),
            callbacks=pl.pytorch.callbacks.ModelCheckpoint(run, save_top_k=-1, **saving),
            enable_progress_bar=False,
            **training,
        ).fit(Counting(), data, data, ckpt_path=resume)
        found = scan(run, root=tmp_path, keep={"best_by": "val_loss"})
        resume = run / found.checkpoints[-1].path
        assert scores(found, "val_loss") == [each.step for each in found.checkpoints]
    assert found.checkpoints[-1].step == 16
