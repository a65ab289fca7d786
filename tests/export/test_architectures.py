"""An export computes what the model did, and one that would not is refused."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptd
from ckptd.model.errors import CkptdError
from tests import support
from tests.export.models import ARCHITECTURES, account_of, build, computed

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_export_computes_what_the_model_does(tmp_path, name):
    model = build(name)
    model.save_pretrained(saved := tmp_path / "saved")
    # These are the names in memory, which for some models are not those in their files.
    state = {f"module._orig_mod.{key}": each for key, each in model.state_dict().items()}
    torch.save({"model": state, "step": 3}, tmp_path / "state.pt")
    for source, like in ((saved, None), (tmp_path / "state.pt", saved)):
        out = ckptd.export(source, tmp_path / "out", like=like, max_shard_size="20kB")
        # The last bits depend on how the weights are aligned in memory.
        torch.testing.assert_close(computed(type(model).from_pretrained(out)), computed(model))
        assert account_of(out).checked.startswith("Checked")


@pytest.fixture
def llama(tmp_path):
    torch.save((model := build()).state_dict(), tmp_path / "state.pt")
    return model


@pytest.mark.parametrize(
    "save",
    [lambda m, path: m.save_pretrained(path), lambda m, path: m.config.save_pretrained(path)],
    ids=["weights", "config"],
)
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"intermediate_size": 32}, r"down_proj.weight has the shape \[16, 24\], not \[16, 32\]"),
        ({"num_hidden_layers": 3}, "layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, "layers.1.input_layernorm.weight is unexpected"),
    ],
)
def test_a_model_of_another_size_is_refused_unless_forced(tmp_path, llama, save, changes, words):
    save(build(**changes), tmp_path / "other")
    with pytest.raises(CkptdError, match=words):
        ckptd.export(tmp_path / "state.pt", tmp_path / "out", like=tmp_path / "other")
    assert sorted(os.listdir(tmp_path)) == ["other", "state.pt"]
    out = ckptd.export(tmp_path / "state.pt", tmp_path / "out", like=tmp_path / "other", force=True)
    assert account_of(out).checked.startswith("Forced")


def test_a_checkpoint_keeps_its_own_config_and_must_still_fit_like(tmp_path):
    model = build(rope_parameters={"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4})
    model.save_pretrained(saved := tmp_path / "saved")
    build().save_pretrained(tmp_path / "base")
    out = ckptd.export(saved, tmp_path / "out", like=tmp_path / "base")
    torch.testing.assert_close(computed(type(model).from_pretrained(out)), computed(model))
    build(intermediate_size=32).config.save_pretrained(tmp_path / "other")
    with pytest.raises(CkptdError, match="has the shape"):
        ckptd.export(saved, tmp_path / "out", like=tmp_path / "other")


def test_weights_are_loaded_in_their_own_type_and_not_in_that_of_like(tmp_path, llama):
    build().bfloat16().save_pretrained(tmp_path / "base")
    out = ckptd.export(tmp_path / "state.pt", tmp_path / "out", like=tmp_path / "base")
    torch.testing.assert_close(computed(type(llama).from_pretrained(out)), computed(llama))


def test_a_missing_head_is_noticed_where_the_config_names_no_class(tmp_path, llama):
    llama.config.save_pretrained(tmp_path)
    torch.save({k: v for k, v in llama.state_dict().items() if "lm_head" not in k}, tmp_path / "state.pt")
    with pytest.raises(CkptdError, match="is missing"):
        ckptd.export(tmp_path / "state.pt", tmp_path / "out")


def test_experts_that_cannot_be_fused_are_refused(tmp_path):
    build("MixtralForCausalLM").save_pretrained(tmp_path / "saved")
    state = load_file(file := tmp_path / "saved/model.safetensors")
    save_file({name: each for name, each in state.items() if "experts.1.w1" not in name}, file)
    with pytest.raises(CkptdError, match="does not fit Transformers' MixtralForCausalLM"):
        ckptd.export(tmp_path / "saved", tmp_path / "out")


def test_the_last_line_says_what_was_checked_and_no_code_of_the_models_runs(tmp_path, llama):
    llama.save_pretrained(saved := tmp_path / "saved")
    done = support.ckptd("export", tmp_path / "state.pt", "--like", saved, "-o", tmp_path / "out")
    assert done.stderr.splitlines()[-1].endswith(
        f"21 tensors against the weights in {saved} and Transformers' LlamaForCausalLM"
    )
    (saved / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((saved / "config.json").read_text()) | {"auto_map": {"AutoConfig": "mine.Config"}}
    (saved / "config.json").write_text(json.dumps(config))
    out = ckptd.export(saved, tmp_path / "out")
    assert "not checked" in account_of(out).checked and (out / "mine.py").exists()
    assert not (tmp_path / "ran").exists()


def test_a_head_that_has_drifted_from_its_embedding_is_not_tied_again(tmp_path):
    model = build("Qwen3ForCausalLM")
    model.config.save_pretrained(tmp_path)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    loaded = type(model).from_pretrained(ckptd.export(tmp_path / "state.pt", tmp_path / "out"))
    assert torch.equal(computed(loaded), computed(model)) and not loaded.config.tie_word_embeddings


def test_a_shared_layer_that_the_loader_does_not_tie_is_stored_twice(tmp_path, llama):
    llama.config.save_pretrained(tmp_path)
    llama.model.layers[1].mlp = llama.model.layers[0].mlp
    torch.save(llama.state_dict(), tmp_path / "state.pt")
    out = ckptd.export(tmp_path / "state.pt", tmp_path / "out")
    assert torch.equal(computed(type(llama).from_pretrained(out)), computed(llama))


@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16])
def test_a_routers_biases_stay_float32(tmp_path, saved_as):
    model = build("DeepseekV3ForCausalLM").to(saved_as)
    gate = model.model.layers[1].mlp.gate
    gate.e_score_correction_bias = 7 + torch.arange(4) / 1000
    model.save_pretrained(tmp_path / "saved")
    loaded = type(model).from_pretrained(
        out := ckptd.export(tmp_path / "saved", tmp_path / "out", dtype="bfloat16")
    )
    assert torch.equal(loaded.model.layers[1].mlp.gate.e_score_correction_bias, gate.e_score_correction_bias)
    assert load_file(out / "model.safetensors")["lm_head.weight"].dtype == loaded.dtype == torch.bfloat16
    assert ("lm_head.weight" in account_of(out).cast) == (saved_as == torch.float32)
