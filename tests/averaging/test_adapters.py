"""Adapters of different runs, trained and loaded by PEFT."""

import json

import pytest
import torch

import ckptd
from ckptd.averaging import average
from ckptd.model.errors import CkptdError
from tests.averaging.saving import network, task
from tests.support import SETTLED, backdate

pytestmark = pytest.mark.slow


def base():
    torch.manual_seed(0)
    return network()


def adapter(path, seed, kind="LoraConfig", **settings):
    import peft

    model = base()
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, getattr(peft, kind)(**{"target_modules": ["0", "2"], **settings}))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(20):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(task()[0]), task()[1]).backward()
        optimizer.step()
    model.save_pretrained(path)
    return model


def merged(path):
    from peft import PeftModel

    return PeftModel.from_pretrained(base(), path).merge_and_unload()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"r": 2}, {"r": 2}),
        (
            {"r": 2, "lora_alpha": 5, "use_rslora": True},
            {"r": 4, "rank_pattern": {"2": 1}, "alpha_pattern": {"0": 3}},
        ),
        ({"modules_to_save": ["4"], "lora_bias": True},) * 2,
    ],
    ids=["alike", "other ranks and scales", "head and bias"],
)
def test_the_joined_adapter_computes_what_the_mean_of_the_merged_models_does(tmp_path, first, second):
    paths = [tmp_path / "a", tmp_path / "b"]
    adapter(paths[0], 1, **first), adapter(paths[1], 2, **second)
    average(paths, tmp_path / "out", weights=[1, 3], several_runs=True)
    one, other = (merged(path).state_dict() for path in paths)
    expected = base()
    expected.load_state_dict({name: 0.25 * one[name] + 0.75 * other[name] for name in one})
    torch.testing.assert_close(merged(tmp_path / "out")(task()[0]), expected(task()[0]), atol=1e-4, rtol=1e-4)


def test_an_adapter_and_its_negation_average_to_that_adapter(tmp_path):
    model = adapter(tmp_path / "a", 1, r=2)
    for name, parameter in model.named_parameters():
        parameter.data *= -1 if "lora_" in name else 1
    model.save_pretrained(tmp_path / "b", safe_serialization=False)
    average([tmp_path / "a", tmp_path / "b"], tmp_path / "out", several_runs=True)
    torch.testing.assert_close(merged(tmp_path / "out")(task()[0]), model(task()[0]), atol=1e-4, rtol=1e-4)
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["r"] == 4
    files = [tmp_path / "a/adapter_model.safetensors", tmp_path / "b/adapter_model.bin"]
    with pytest.raises(CkptdError, match="LoRA factors of different runs"):
        average(files, tmp_path / "other", several_runs=True)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"kind": "LoHaConfig"}, "LOHA"),
        ({"target_modules": ["0"]}, "same modules"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_adapters_whose_ranks_cannot_be_joined_are_refused(tmp_path, settings, words):
    adapter(tmp_path / "a", 1, **settings), adapter(tmp_path / "b", 2)
    with pytest.raises(CkptdError, match=words):
        average([tmp_path / "a", tmp_path / "b"], tmp_path / "out", several_runs=True)
    assert not (tmp_path / "out").exists()


def test_an_adapter_that_is_linear_in_its_weights_gets_the_plain_mean(tmp_path):
    for seed in (1, 2):
        adapter(tmp_path / str(seed), seed, "IA3Config", feedforward_modules=[])
    average([tmp_path / "1", tmp_path / "2"], tmp_path / "out", several_runs=True)
    torch.testing.assert_close(merged(tmp_path / "out")[0].weight, merged(tmp_path / "1")[0].weight)


@pytest.mark.filterwarnings("error::ckptd.model.errors.CkptdWarning")
def test_the_command_joins_the_adapters_of_several_runs_and_not_those_of_one(tmp_path):
    for run, seed in (("a", 1), ("b", 2)):
        model = adapter(tmp_path / run / "checkpoint-1", seed, r=2)
        model.save_pretrained(tmp_path / run / "checkpoint-2")
        for step in (1, 2):
            backdate(tmp_path / run / f"checkpoint-{step}", SETTLED + step)

    def rank(*paths, **options):
        out = ckptd.average([tmp_path / path for path in paths], tmp_path / "out", **options)
        return json.loads((out / "adapter_config.json").read_text())["r"]

    assert rank("a", last=2) == rank("a/checkpoint-1", "a/checkpoint-2") == 2
    assert rank("a", "b", last=1) == rank("a/checkpoint-1", "b/checkpoint-1", running="mean") == 4
