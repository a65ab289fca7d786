"""PEFT's adapters, exported as adapters and merged into their base."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import ckptd
from ckptd.model.errors import CkptdError
from tests import support
from tests.export.models import account_of, build, computed, disturbed
from tests.inprocess import reconcile

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

LLAMA, TIED = "LlamaForCausalLM", "Qwen3ForCausalLM"
KINDS = {
    "plain": (LLAMA, {"target_modules": "all-linear"}),
    "patterns": (LLAMA, {"use_rslora": True, "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"q_proj": 5}}),
    "dora": (LLAMA, {"use_dora": True}),
    "saved modules": (LLAMA, {"modules_to_save": ["norm", "lm_head"]}),
    "embedding": (LLAMA, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied embedding": (TIED, {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied head": (TIED, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    "transposed": ("GPT2LMHeadModel", {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
    "transposed square": ("GPT2LMHeadModel", {"target_modules": ["attn.c_proj"]}),
    "transposed and not": ("GPT2LMHeadModel", {"target_modules": ["c_proj", "lm_head"]}),
    "biases": ("BertForMaskedLM", {"target_modules": ["query"], "lora_bias": True, "bias": "lora_only"}),
    "classifier's biases": ("RobertaForSequenceClassification", {"task_type": "SEQ_CLS", "bias": "all"}),
    "classifier's bias": ("BertForSequenceClassification", {"task_type": "SEQ_CLS", "bias": "all"}),
    "convolution": (
        "ResNetForImageClassification",
        {"target_modules": ["convolution"], "modules_to_save": ["normalization"]},
    ),
    "renamed on disk": ("LlavaForConditionalGeneration", {"target_modules": ["q_proj"]}),
    "experts": ("MixtralForCausalLM", {"target_modules": ["q_proj"]}),
}


def adapted(tmp_path, name=LLAMA, seed=0, dtype=torch.float32, config=None, **settings):
    import peft

    if not (base := tmp_path / "base").exists():
        build(name).to(dtype).save_pretrained(base)
    model = type(build(name)).from_pretrained(base)
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, config or peft.LoraConfig(r=2, lora_alpha=6, **settings))
    return disturbed(model, model.parameters())


def with_adapter(model, base, out):
    import peft

    return peft.PeftModel.from_pretrained(type(model.get_base_model()).from_pretrained(base), out)


def whole(model, out):
    return type(model.get_base_model()).from_pretrained(out)


def as_verl_saves(model, path):
    model.save_pretrained(path / "lora_adapter")
    model.config.save_pretrained(path / "huggingface")
    torch.save(model.state_dict(), path / "model_world_size_1_rank_0.pt")
    return path


def assert_close(found, expected):
    torch.testing.assert_close(computed(found), computed(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_and_its_merge_compute_what_the_trained_model_does(tmp_path, kind):
    model = adapted(tmp_path, KINDS[kind][0], **KINDS[kind][1])
    model.save_pretrained(tmp_path / "adapter")
    for source in (tmp_path / "adapter", as_verl_saves(model, tmp_path / "actor")):
        out = ckptd.export(source, tmp_path / "out")
        assert_close(with_adapter(model, tmp_path / "base", out), model)
        assert not (out / "config.json").exists()
        out = ckptd.export(source, tmp_path / "merged", merge=True)
        assert_close(whole(model, out), model)
        assert account_of(out).checked.startswith("Checked") and not (out / "adapter_config.json").exists()


def test_an_adapter_and_its_merge_come_from_two_ranks_dtensors(tmp_path):
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model = adapted(tmp_path)
    actor = as_verl_saves(model, tmp_path / "run/global_step_1/actor")
    (actor / "model_world_size_1_rank_0.pt").unlink()
    for rank in range(2):
        dist.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
        try:
            mesh = init_device_mesh("cpu", (2,))
            parts = {name: each.chunk(2)[rank].clone() for name, each in model.state_dict().items()}
            state = {name: DTensor.from_local(part, mesh, [Shard(0)]) for name, part in parts.items()}
            torch.save(state, actor / f"model_world_size_2_rank_{rank}.pt")
        finally:
            dist.destroy_process_group()
    support.backdate(actor.parent, support.SETTLED)
    assert_close(with_adapter(model, tmp_path / "base", ckptd.export(actor.parent, tmp_path / "out")), model)
    shutil.rmtree(tmp_path / "base")
    assert_close(whole(model, ckptd.export(actor.parent, tmp_path / "merged", merge=True)), model)


def test_fsdps_shards_of_an_adapter_need_its_config(tmp_path):
    import peft

    model, save = adapted(tmp_path), tmp_path / "checkpoint-1/pytorch_model_fsdp_0"
    dcp.save({"model": peft.get_peft_model_state_dict(model)}, checkpoint_id=save)
    with pytest.raises(CkptdError, match=r"no adapter_config\.json"):
        ckptd.export(save, tmp_path / "out")
    model.peft_config["default"].save_pretrained(save.parent)
    assert_close(with_adapter(model, tmp_path / "base", ckptd.export(save, tmp_path / "out")), model)
    assert_close(whole(model, ckptd.export(save, tmp_path / "merged", merge=True)), model)


def test_a_weight_of_the_base_that_was_trained_too_goes_into_the_adapter(tmp_path):
    model = adapted(tmp_path)
    model.get_base_model().model.norm.weight.data += 1
    out = ckptd.export(as_verl_saves(model, tmp_path / "actor"), tmp_path / "out")
    assert_close(with_adapter(model, tmp_path / "base", out), model)
    assert len(load_file(out / "adapter_model.safetensors")) == 9


def test_a_merge_is_rounded_once(tmp_path):
    model = adapted(tmp_path, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "adapter")
    merged = load_file(ckptd.export(tmp_path / "adapter", tmp_path / "out.safetensors", merge=True))
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    exact = (
        layer.weight.double()
        + 3 * layer.lora_B.default.weight.double() @ layer.lora_A.default.weight.double()
    )
    assert torch.equal(merged["model.layers.0.self_attn.q_proj.weight"], exact.bfloat16())


def test_the_base_is_found_by_like_or_in_the_cache_or_is_asked_for(tmp_path, monkeypatch):
    model = adapted(tmp_path)
    model.peft_config["default"].base_model_name_or_path = "someone/small"
    model.save_pretrained(adapter := tmp_path / "adapter", save_embedding_layers=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(CkptdError, match="someone/small, is not on this machine"):
        ckptd.export(adapter, tmp_path / "out", merge=True)
    assert_close(
        whole(model, ckptd.export(adapter, tmp_path / "out", merge=True, like=tmp_path / "base")), model
    )
    shutil.copytree(tmp_path / "base", snapshot := tmp_path / "hub/models--someone--small/snapshots/abc")
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text("abc")
    assert account_of(ckptd.export(adapter, tmp_path / "out", merge=True)).base == str(snapshot)


@pytest.mark.parametrize(("saved_as", "kind"), [(LLAMA, "Llama"), ("BertModel", "Bert")])
def test_an_adapter_with_a_new_classifier_merges_into_a_classifier(tmp_path, saved_as, kind):
    import peft
    import transformers

    build(saved_as).save_pretrained(tmp_path / "base")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model = peft.get_peft_model(load(tmp_path / "base", num_labels=3), peft.LoraConfig(task_type="SEQ_CLS"))
    disturbed(model, model.parameters()).save_pretrained(tmp_path / "adapter")
    out = ckptd.export(tmp_path / "adapter", tmp_path / "out", merge=True)
    assert_close(load(out), model)
    assert account_of(out).checked.endswith(f"{kind}ForSequenceClassification")


def test_a_whole_classifier_merges_though_its_base_had_another_head(tmp_path):
    import peft
    import transformers

    build("BertForMaskedLM").save_pretrained(tmp_path / "base")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model = peft.get_peft_model(load(tmp_path / "base", num_labels=3), peft.LoraConfig(task_type="SEQ_CLS"))
    disturbed(model, model.parameters()).peft_config["default"].save_pretrained(tmp_path / "run")
    torch.save(model.state_dict(), tmp_path / "run/state.pt")
    assert_close(load(ckptd.export(tmp_path / "run/state.pt", tmp_path / "out", merge=True)), model)


@pytest.mark.parametrize("name", [LLAMA, "BertForMaskedLM"])
def test_an_adapter_of_the_headless_model_merges_into_the_base_with_its_head(tmp_path, name):
    import peft
    import transformers

    build(name).save_pretrained(tmp_path / "base")
    load = transformers.AutoModel.from_pretrained
    model = peft.get_peft_model(load(tmp_path / "base"), peft.LoraConfig(task_type="FEATURE_EXTRACTION"))
    disturbed(model, model.parameters()).save_pretrained(tmp_path / "adapter")
    assert_close(load(ckptd.export(tmp_path / "adapter", tmp_path / "out", merge=True)), model)


@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        (LLAMA, "IA3", {"modules_to_save": ["norm"]}),
        (LLAMA, "PROMPT_TUNING", {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}),
        ("GPT2LMHeadModel", "PREFIX_TUNING", {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}),
    ],
)
def test_only_lora_is_taken_out_of_its_model(tmp_path, name, kind, settings):
    import peft

    model = adapted(tmp_path, name, config=peft.get_peft_config({"peft_type": kind, **settings}))
    with pytest.raises(CkptdError, match=f"{kind} adapter"):
        ckptd.export(as_verl_saves(model, tmp_path / "actor"), tmp_path / "out")


def test_added_tokens_come_with_their_tokenizer(tmp_path):
    import peft

    build().save_pretrained(tmp_path / "base")
    (tmp_path / "base/tokenizer.json").write_text('"old"')
    (tmp_path / "base/chat_template.jinja").write_text("old")
    model = type(build()).from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(40, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    (tmp_path / "adapter/tokenizer.json").write_text('"new"')
    out = ckptd.export(tmp_path / "adapter", tmp_path / "out", merge=True)
    assert_close(whole(model, out), model)
    assert (out / "tokenizer.json").read_text() == '"new"' and not (out / "chat_template.jinja").exists()


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("IA3Config", {}, "it is IA3"),
        ("VeraConfig", {"r": 2}, "it is VERA"),
        ("LoraConfig", {"init_lora_weights": "pissa"}, "pissa"),
        ("LoraConfig", {"trainable_token_indices": [3]}, "trainable_token_indices"),
        ("LoraConfig", {"lora_bias": True}, "sets lora_bias, and .* has no bias"),
        ("PromptTuningConfig", {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}, "it is PROMPT_TUNING"),
    ],
)
def test_what_cannot_be_merged_exactly_is_named_and_still_exports_as_an_adapter(
    tmp_path, kind, settings, words
):
    import peft

    model = adapted(tmp_path, config=getattr(peft, kind)(**settings))
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(CkptdError, match=words):
        ckptd.export(tmp_path / "adapter", tmp_path / "out", merge=True)
    assert_close(
        with_adapter(model, tmp_path / "base", ckptd.export(tmp_path / "adapter", tmp_path / "out")), model
    )


def test_like_must_be_of_the_right_kind_and_size(tmp_path):
    model = adapted(tmp_path)
    model.save_pretrained(adapter := tmp_path / "adapter")
    with pytest.raises(CkptdError, match="is an adapter"):
        ckptd.export(tmp_path / "base", tmp_path / "out", like=adapter)
    with pytest.raises(CkptdError, match="nothing to merge"):
        ckptd.export(tmp_path / "base", tmp_path / "out", merge=True)
    build(hidden_size=32).save_pretrained(tmp_path / "wider")
    for merge, words in ((False, "fits no layer"), (True, "has the shape")):
        with pytest.raises(CkptdError, match=words):
            ckptd.export(adapter, tmp_path / "out", like=tmp_path / "wider", merge=merge)
    out = ckptd.export(adapter, tmp_path / "out", like=tmp_path / "base")
    assert_close(with_adapter(model, tmp_path / "base", out), model)


def test_the_daemon_merges_the_average_of_a_runs_adapters(tmp_path):
    model = adapted(tmp_path)
    for step in (1, 2):
        disturbed(model, model.parameters()).save_pretrained(save := tmp_path / f"run/checkpoint-{step}")
        (save / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": []}))
        support.backdate(save, support.SETTLED + step)
    reconcile(tmp_path / "run", 'average = [{ last = 2 }, { last = 2, merge = true, name = "whole" }]')
    mean, merged = (Path(each.output) for each in ckptd.plan(tmp_path / "run").runs[0].averages)
    assert_close(whole(model, merged), with_adapter(model, tmp_path / "base", mean))


def test_the_merge_of_several_runs_adapters_is_the_mean_of_their_merges(tmp_path):
    merges = []
    for seed in (1, 2):
        (model := adapted(tmp_path, seed=seed)).save_pretrained(tmp_path / f"run{seed}/final")
        merges.append(model.merge_and_unload().state_dict())
    out = ckptd.average([tmp_path / "run1/final", tmp_path / "run2/final"], tmp_path / "out", merge=True)
    torch.testing.assert_close(
        load_file(out / "model.safetensors"),
        {name: (each + merges[1][name]) / 2 for name, each in merges[0].items()},
    )
