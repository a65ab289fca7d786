import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from ckptd import formats
from ckptd.averaging import average, check
from ckptd.model.errors import CkptdError, DamagedError, UnsupportedError
from ckptd.model.run import State
from tests.formats.containers import assert_never_complete_when_cut, flip_bit, fuzz, running_mean

INDEX = "model.safetensors.index.json"
STATE = {"optimizer.pt", "scheduler.pt", "trainer_state.json"}


def weights(value):
    return {
        "a.weight": torch.full((2, 3), value),
        "b.A_log": torch.full((4,), value),
        "c.n": torch.tensor(int(value)),
    }


def directory(path, value, shards=(("a.weight",), ("b.A_log", "c.n")), kind="safetensors"):
    path.mkdir()
    stem, write = ("model", save_file) if kind == "safetensors" else ("pytorch_model", torch.save)
    weight_map = {}
    for number, names in enumerate(shards, 1):
        file = f"{stem}-{number:05d}-of-{len(shards):05d}.{kind}" if len(shards) > 1 else f"{stem}.{kind}"
        write({name: weights(value)[name] for name in names}, path / file)
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        (path / f"{stem}.{kind}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for name in ("config.json", "tokenizer.json", "trainer_state.json"):
        (path / name).write_text(json.dumps({"value": value}))
    moments = {"exp_avg": torch.full((8,), 7.0), "step": torch.tensor(value)}
    torch.save({"state": {0: moments}, "param_groups": [{"lr": 0.1, "params": [0]}]}, path / "optimizer.pt")
    torch.save({"last_epoch": value}, path / "scheduler.pt")
    return path


def loaded(path):
    files = [*map(load_file, path.glob("*model*.safetensors")), *map(torch.load, path.glob("*model*.bin"))]
    return {name: tensor.flatten()[0].item() for file in files for name, tensor in file.items()}


@pytest.mark.parametrize("kind", ["safetensors", "bin"])
@pytest.mark.parametrize("mean", [average, running_mean])
def test_inputs_that_are_stored_differently_average(tmp_path, kind, mean):
    inputs = [
        directory(tmp_path / "1", 1.0, [tuple(weights(0.0))]),
        directory(tmp_path / "2", 2.0, [("a.weight", "b.A_log"), ("c.n",)], "bin"),
        directory(tmp_path / "6", 6.0, kind=kind),
    ]
    mean(inputs, tmp_path / "out")
    assert loaded(tmp_path / "out") == {"a.weight": 3, "b.A_log": 3, "c.n": 6}
    assert formats.inspect(tmp_path / "out").state is State.COMPLETE


@pytest.mark.parametrize(
    ("contents", "left_out"),
    [("full", set()), ("model", STATE), ("weights", {*STATE, "config.json", "tokenizer.json"})],
)
def test_contents_choose_the_files(tmp_path, contents, left_out):
    inputs = [directory(tmp_path / str(value), value) for value in (1.0, 3.0)]
    average(inputs, tmp_path / "out", contents=contents)
    assert set(os.listdir(tmp_path / "out")) == set(os.listdir(inputs[1])) - left_out
    for path in (tmp_path / "out").glob("*.json"):
        assert path.read_text() == (inputs[1] / path.name).read_text()


def test_every_model_is_averaged_and_no_stale_copy_is_passed_on(tmp_path):
    inputs = [directory(tmp_path / str(value), value) for value in (1.0, 3.0)]
    for path, value in zip(inputs, (1.0, 3.0), strict=True):
        save_file(weights(value * 10), path / "ema.safetensors")
        torch.save(weights(value), path / "pytorch_model.bin")
        (path / "model.onnx").write_text("stale")
    average(inputs, tmp_path / "out")
    assert load_file(tmp_path / "out/ema.safetensors")["b.A_log"][0] == 20
    assert not {"pytorch_model.bin", "model.onnx"} & set(os.listdir(tmp_path / "out"))


def test_a_pipeline_with_a_model_in_each_subdirectory(tmp_path):
    for value in (1.0, 3.0):
        for part, factor in (("unet", 1), ("vae", 10)):
            (path := tmp_path / str(value) / part).mkdir(parents=True)
            save_file(weights(value * factor), path / "diffusion_pytorch_model.safetensors")
            (path / "config.json").write_text("{}")
        (path.parent / "model_index.json").write_text("{}")
    average([tmp_path / "1.0", tmp_path / "3.0"], tmp_path / "out")
    assert [loaded(tmp_path / "out" / part)["a.weight"] for part in ("unet", "vae")] == [2, 20]
    assert (tmp_path / "out/vae/config.json").exists()


def test_a_run_that_ended_with_a_final_model_is_no_checkpoint(tmp_path):
    run = directory(tmp_path / "run_3", 1.0)
    assert formats.inspect(run).has_weights
    directory(run / "checkpoint-5", 1.0)
    assert not formats.inspect(run).has_weights
    average([run, run], tmp_path / "out", contents="full")
    assert not (tmp_path / "out/checkpoint-5").exists()


@pytest.mark.parametrize("name", ["epoch_3.safetensors", "step_100/model.safetensors"])
def test_a_run_with_numbered_saves_beside_its_model_is_no_checkpoint(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    for path in (tmp_path / "model.safetensors", tmp_path / "model.fp16.safetensors"):
        save_file(weights(1.0), path)
    assert formats.inspect(tmp_path).has_weights
    save_file(weights(1.0), tmp_path / name)
    assert not formats.inspect(tmp_path).has_weights


def test_it_is_incomplete_if_the_save_ended_inside_the_optimizer(tmp_path):
    path = directory(tmp_path / "1", 1.0)
    for size in (900, 0):
        os.truncate(path / "optimizer.pt", size)
        assert formats.inspect(path).state is State.INCOMPLETE


@pytest.mark.parametrize("name", [INDEX, "model-00002-of-00002.safetensors"])
def test_it_is_incomplete_while_a_file_is_short_or_missing(tmp_path, name):
    path = directory(tmp_path / "1", 1.0)
    assert_never_complete_when_cut(path, path / name)
    (path / name).unlink()
    assert formats.inspect(path).state is State.INCOMPLETE
    with pytest.raises(DamagedError, match=r"no index|is missing"):
        average([path, path], tmp_path / "out")


@pytest.mark.parametrize("shard", ["../other.safetensors", "{root}/other.safetensors", "..", "", "a\0b"])
def test_an_index_may_name_no_file_outside(tmp_path, shard):
    path = directory(tmp_path / "1", 1.0)
    save_file(weights(1.0), tmp_path / "other.safetensors")
    (path / INDEX).write_text(json.dumps({"weight_map": {"a.weight": shard.format(root=tmp_path)}}))
    found = formats.inspect(path)
    assert found.state is State.UNREADABLE and "not a file beside it" in found.problem


def test_a_shard_that_lacks_a_tensor_is_named(tmp_path):
    path = directory(tmp_path / "1", 1.0)
    save_file({"c.n": torch.tensor(1)}, path / "model-00002-of-00002.safetensors")
    with pytest.raises(CkptdError, match=r"00002-of-00002.safetensors: it lacks 'b.A_log'"):
        average([path, path], tmp_path / "out")


def test_a_fifo_in_the_directory_is_passed_over(tmp_path):
    path = directory(tmp_path / "1", 1.0)
    os.mkfifo(path / "pipe.bin")
    average([path, path], tmp_path / "out", contents="full")
    assert not (tmp_path / "out/pipe.bin").exists()


def test_check_reads_every_shard_and_with_full_the_optimizer(tmp_path):
    path = directory(tmp_path / "1", 1.0)
    save_file({"a.weight": torch.full((2, 3), torch.inf)}, path / "model-00001-of-00002.safetensors")
    health = check(path, full=True)
    assert (health.tensors, health.non_finite, health.damage) == (2, {"a.weight": "inf"}, "")
    flip_bit(path / "optimizer.pt", torch.full((8,), 7.0).numpy().tobytes())
    assert not check(path).damage
    assert "optimizer.pt" in check(path, full=True).optimizer_damage


def test_a_damaged_index(tmp_path):
    path = directory(tmp_path / "1", 1.0)
    fuzz(path, path / INDEX)


@pytest.mark.parametrize(
    ("files", "error", "why"),
    [
        (
            ["mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_optim_states.pt"],
            UnsupportedError,
            "rank files are not averaged",
        ),
        (["layer_01-model_00-model_states.pt"], UnsupportedError, "rank files are not averaged"),
        (["mp_rank_00_000/model_optim_rng.pt"], UnsupportedError, "Megatron's legacy and zarr layouts"),
        (["common.pt", "metadata.json", "__0_0.distcp"], DamagedError, "it has no .metadata"),
    ],
)
def test_rank_files_that_cannot_be_read_exactly_are_declined(tmp_path, files, error, why):
    for name in files:
        (path := tmp_path / "step" / name).parent.mkdir(exist_ok=True, parents=True)
        torch.save(weights(1.0), path)
    with pytest.raises(error, match=why):
        average([tmp_path / "step"] * 2, tmp_path / "out")


def test_full_is_refused_where_the_trainer_would_resume_from_rank_files(tmp_path):
    path = directory(tmp_path / "1", 1.0)
    (path / "global_step5").mkdir()
    with pytest.raises(UnsupportedError, match="global_step5"):
        average([path, path], tmp_path / "out", contents="full")
    average([path, path], tmp_path / "out")
    assert not (tmp_path / "out/global_step5").exists()


def gpt2(seed):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    config = GPT2Config(
        vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    return GPT2LMHeadModel(config)


def assert_is_mean(model, first, second):
    for name, tensor in model.state_dict().items():
        torch.testing.assert_close(tensor, (first.state_dict()[name] + second.state_dict()[name]) / 2)


@pytest.mark.slow
def test_from_pretrained_reads_the_average(tmp_path):
    models = gpt2(1), gpt2(2)
    models[0].save_pretrained(tmp_path / "1")
    models[1].save_pretrained(tmp_path / "2", max_shard_size="2KB")
    average([tmp_path / "1", tmp_path / "2"], tmp_path / "out")
    assert (tmp_path / "out" / INDEX).exists()
    model = type(models[0]).from_pretrained(tmp_path / "out")
    assert_is_mean(model, *models)
    assert model.lm_head.weight is model.transformer.wte.weight


@pytest.mark.slow
@pytest.mark.parametrize("safe", [True, False])
def test_peft_reads_the_average(tmp_path, safe):
    from peft import LoraConfig, PeftModel, get_peft_model

    models = []
    for seed in (1, 2):
        base = gpt2(0)
        torch.manual_seed(seed)
        config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
        models.append(get_peft_model(base, config))
        models[-1].save_pretrained(tmp_path / str(seed), safe_serialization=safe)
    average([tmp_path / "1", tmp_path / "2"], tmp_path / "out")
    assert_is_mean(PeftModel.from_pretrained(gpt2(0), tmp_path / "out"), *models)


@pytest.mark.slow
def test_the_trainer_resumes_from_a_full_average(tmp_path):
    from transformers import Trainer, TrainingArguments

    def trainer(steps):
        data = [{"input_ids": [n, 2, 3], "labels": [n, 2, 3]} for n in range(8)]
        options = {"save_steps": 2, "learning_rate": 0.1, "use_cpu": True, "report_to": []}
        return Trainer(gpt2(0), TrainingArguments(tmp_path, max_steps=steps, **options), train_dataset=data)

    trainer(4).train()
    inputs = [tmp_path / "checkpoint-2", tmp_path / "checkpoint-4"]
    average(inputs, tmp_path / "out", contents="full")
    assert check(tmp_path / "out", full=True).damage == ""
    resumed = trainer(5)
    resumed.train(resume_from_checkpoint=str(tmp_path / "out"))
    assert {int(state["step"]) for state in resumed.optimizer.state.values()} == {5}
