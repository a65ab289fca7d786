"""Checkpoints and averages as plain safetensors."""

import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import ckptd
from ckptd.model.errors import CkptdError, CkptdWarning, UsageError
from tests import support
from tests.averaging.saving import SAVERS, accuracy, bits, network, save_all, training
from tests.averaging.test_roles import gradual_pruning
from tests.formats.test_sharded import gpt2
from tests.inprocess import reconcile


def exported(tmp_path, tree, **options):
    return load_file(ckptd.export(*save_all(tmp_path, [tree]), tmp_path / "out.safetensors", **options))


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_an_export_has_the_models_own_names_and_bits(tmp_path, save):
    (state,) = training(0, 1)
    tree = {f"module._orig_mod.{name}": tensor for name, tensor in state.items()}
    if save is not SAVERS["safetensors"]:
        tree = {"net": {name: t.t().contiguous().t() for name, t in tree.items()}, "noise": torch.ones(3)}
    result = load_file(ckptd.export(*save_all(tmp_path, [tree], save), tmp_path / "out.safetensors"))
    assert {name: bits(t) for name, t in result.items()} == {name: bits(t) for name, t in state.items()}


@pytest.mark.parametrize("options", [{}, {"running": "mean"}], ids=["plain", "running"])
@pytest.mark.slow
def test_an_output_named_safetensors_is_safetensors_and_its_roles_hold(tmp_path, options):
    states = gradual_pruning()
    result = load_file(
        ckptd.average(save_all(tmp_path, states), tmp_path / "a.safetensors", dtype="float16", **options)
    )
    assert torch.equal(result["2.weight_mask"], states[-1]["2.weight_mask"])
    assert accuracy(network(lambda layer: torch.nn.utils.prune.identity(layer, "weight")), result) > 0.85
    assert (
        load_file(ckptd.average(save_all(tmp_path, states), tmp_path / "b.safetensors")).keys()
        == result.keys()
    )


@pytest.mark.parametrize(("dtype", "step"), [("bfloat16", 2**-7), ("float16", 2**-10)])
def test_the_mean_is_rounded_once(tmp_path, dtype, step):
    # The mean lies just above a tie, by less than float32 can tell.
    values = [1 + step / 2, 1 + step / 2, 1 + step / 2 + 2**-23]
    paths = save_all(tmp_path, [{"fc.weight": torch.tensor([value, -value])} for value in values])
    result = load_file(ckptd.average(paths, tmp_path / "out.safetensors", dtype=dtype))["fc.weight"]
    assert (result.dtype, result.tolist()) == (getattr(torch, dtype), [1 + step, -1 - step])


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (torch.tensor([1e5]), "'b.weight' has a value that float16 cannot hold"),
        (torch.ones(2, dtype=torch.complex128), "complex128, which safetensors cannot hold"),
        (torch.eye(2).to_sparse(), "sparse"),
    ],
)
def test_what_the_output_cannot_hold_is_an_error(tmp_path, tensor, words):
    with pytest.raises(CkptdError, match=words):
        exported(tmp_path, {"a.weight": torch.tensor([65504.0]), "b.weight": tensor}, dtype="float16")
    assert not (tmp_path / "out.safetensors").exists()


def test_of_several_models_one_is_chosen(tmp_path):
    tree = {"G": {"model.fc.weight": torch.ones(2)}, "D": {"fc.weight": torch.zeros(2)}}
    with pytest.raises(CkptdError, match=r"several models \(G.*D\)"):
        exported(tmp_path, tree)
    assert list(exported(tmp_path, tree, weights_key="G")) == ["model.fc.weight"]
    assert list(exported(tmp_path, tree, weights_key="G/model")) == ["fc.weight"]


def test_a_key_that_matches_nothing_is_an_error_that_lists_the_keys(tmp_path):
    tree = {"model": {"fc.weight": torch.ones(2)}, "ema": {"shadow": [torch.zeros(2)]}}
    paths = save_all(tmp_path, [tree, tree])
    with pytest.raises(UsageError, match=r"under 'ema_model'\. Its keys are ema, model, ema/shadow"):
        ckptd.export(paths[0], tmp_path / "out.safetensors", weights_key="ema_model")
    with pytest.raises(UsageError, match="under 'model/f'"):
        ckptd.average(paths, tmp_path / "out.pt", weights_key=["ema", "model/f"])
    assert not list(tmp_path.glob("out*"))


def test_a_key_may_name_a_file_of_the_checkpoint(tmp_path):
    for name, value in (("net.pt", 1), ("ema.pt", 2)):
        for step in (1, 2):
            (save := tmp_path / f"run/step_{step}").mkdir(parents=True, exist_ok=True)
            support.save(save / name, value)
            support.backdate(save, support.SETTLED)
    out = ckptd.average(tmp_path / "run", tmp_path / "out.safetensors", last=2, weights_key="ema.pt")
    assert load_file(out)["fc.bias"].tolist() == [2] * 4


def test_numbered_modules_of_a_sentence_encoder_are_parts_of_one_checkpoint(tmp_path):
    for step in (1, 2):
        for module in ("", "1_Pooling", "2_Dense", "3_Normalize"):
            (tmp_path / f"run/checkpoint-{step}" / module).mkdir(parents=True)
        (save := tmp_path / f"run/checkpoint-{step}").joinpath("modules.json").write_text("[]")
        for directory in (save, save / "2_Dense"):
            save_file({"fc.weight": torch.full((2,), float(step))}, directory / "model.safetensors")
        support.backdate(save, support.SETTLED)
    out = ckptd.average(tmp_path / "run", tmp_path / "out", last=2)
    assert load_file(out / "2_Dense/model.safetensors")["fc.weight"].tolist() == [1.5, 1.5]


def test_the_command_exports_a_runs_best(tmp_path):
    run = support.make_run(tmp_path / "run", [1, 2, 3], losses=[0.5, 0.1, 0.3])
    done = support.ckptd(
        "export", run, "--best", "val_loss", "--max-shard-size", "20", "-o", tmp_path / "out"
    )
    assert "no config.json was found" in done.stderr
    shard = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]["fc.bias"]
    assert load_file(tmp_path / "out" / shard)["fc.bias"].tolist() == [2] * 4
    with pytest.raises(UsageError, match="add --best"):
        ckptd.export(run, tmp_path / "other")


@pytest.mark.parametrize("kind", ["last = 3", 'running = "mean"'])
def test_the_daemon_exports_an_average(tmp_path, kind):
    run = support.make_run(tmp_path / "run", [1, 2, 3])
    (run / "config.json").write_text('{"model_type": "mine", "torch_dtype": "float32"}')
    reconcile(run, f'average = [{{ {kind}, dtype = "bfloat16" }}, {{ {kind}, name = "mine.safetensors" }}]')
    directory, file = (Path(each.output) for each in ckptd.plan(run).runs[0].averages)
    assert bits(load_file(directory / "model.safetensors")["fc.bias"]) == bits(
        torch.full((4,), 2.0).bfloat16()
    )
    assert json.loads((directory / "config.json").read_text())["torch_dtype"] == "bfloat16"
    assert (file.name, load_file(file)["fc.bias"].tolist()) == ("mine.safetensors", [2] * 4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "save", [torch.save, lambda tree, path: dcp.save(tree, checkpoint_id=path)], ids=["torch", "dcp"]
)
def test_from_pretrained_loads_an_export(tmp_path, save):
    model = gpt2(1).eval()
    model.config.save_pretrained(tmp_path / "base")
    (tmp_path / "base/tokenizer.json").write_text("{}")
    (tmp_path / "run").mkdir()
    save({"app": {"model": model.state_dict(), "seen": torch.tensor(5)}}, path := tmp_path / "run/save")
    out = ckptd.export(path, tmp_path / "out", like=tmp_path / "base", max_shard_size="2kB")
    names = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert names.keys() == model.state_dict().keys() - {"lm_head.weight"} and "tokenizer.json" in os.listdir(
        out
    )
    tokens = torch.tensor([[1, 2, 3]])
    assert torch.equal(type(model).from_pretrained(out)(tokens).logits, model(tokens).logits)
    with pytest.warns(CkptdWarning, match="no config.json"):
        ckptd.export(path, tmp_path / "bare")
