"""Saves with a real library, exports, loads with the real loader and compares: python with_libraries.py ROOT.

It runs apart from the other tests, since Transformers and PEFT import these libraries wherever they see them.
"""

# ruff: noqa: E402
import json
import sys
import traceback
from pathlib import Path

sys.modules |= dict.fromkeys(["deepspeed", "wandb", "tensorflow", "keras", "mlflow", "matplotlib"])

import pytest
import torch
import transformers

import ckptd
from ckptd.averaging import check
from ckptd.model.errors import CkptdError
from tests import support
from tests.export.models import account_of, build, computed
from tests.inprocess import reconcile

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}


def quantized(root, config):
    """The model as its library saved it, after comparing it with its exports."""
    build(**WIDE).save_pretrained(root / "base")
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(root / "base", quantization_config=config, dtype=torch.float32, device_map="cpu")
    model.save_pretrained(root / "saved")
    assert not check(root / "saved").non_finite
    expected = computed(load(root / "saved", device_map="cpu"))
    for dtype, tolerance in ((None, 1e-6), ("bfloat16", 0.05)):
        out = ckptd.export(root / "saved", root / f"out-{dtype}", dtype=dtype, max_shard_size="30kB")
        assert "apart from the quantized layers" in account_of(out).checked
        assert not [name for name in account_of(out).cast if "proj" in name]
        found = computed(load(out, device_map="cpu")).float()
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
    return model


def bitsandbytes_4bit(root):
    quantized(root, transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True))


def bitsandbytes_for_fsdp(root):
    quantized(root, transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage="bfloat16"))


def bitsandbytes_8bit(root):
    quantized(root, transformers.BitsAndBytesConfig(load_in_8bit=True))


def torchao(root):
    from torchao.quantization import Int8WeightOnlyConfig

    quantized(root, transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2)))


def qlora(root):
    import peft

    model = quantized(root, transformers.BitsAndBytesConfig(load_in_4bit=True))
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    model.peft_config["default"].save_pretrained(root / "run")
    torch.save(model.state_dict(), root / "run/state.pt")
    base = transformers.AutoModelForCausalLM.from_pretrained(root / "saved", device_map="cpu")
    out = ckptd.export(root / "run/state.pt", root / "adapter")
    torch.testing.assert_close(computed(peft.PeftModel.from_pretrained(base, out)), computed(model))
    with pytest.raises(CkptdError, match="is quantized in its base"):
        ckptd.export(out, root / "merged", merge=True, like=root / "saved")
    merged = ckptd.export(root / "run/state.pt", root / "merged", merge=True, like=root / "base")
    plain = transformers.AutoModelForCausalLM.from_pretrained
    expected = computed(peft.PeftModel.from_pretrained(plain(root / "base"), out))
    torch.testing.assert_close(computed(plain(merged)), expected)


def sentence_transformers(root):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    build("BertForMaskedLM").bert.save_pretrained(root / "base")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "secret", "password"]
    transformers.BertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained(root / "base")
    layers = [modules.Transformer(str(root / "base")), modules.Pooling(16, "cls"), modules.Dense(16, 4)]
    (model := SentenceTransformer(modules=layers)).save(str(root / "saved"), create_model_card=False)
    loaded = SentenceTransformer(str(ckptd.export(root / "saved", root / "out")))
    torch.testing.assert_close(loaded.encode(["a secret"]), model.encode(["a secret"]))
    narrow = SentenceTransformer(str(ckptd.export(root / "saved", root / "out", dtype="float16")))
    assert abs(narrow.encode(["a secret"]) - model.encode(["a secret"])).max() < 0.01


def marian(root):
    import sentencepiece

    lines = iter(["a small text", "and some more"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=root / "spm", vocab_size=16, minloglevel=2
    )
    pieces = [line.split("\t")[0] for line in (root / "spm.vocab").read_text().splitlines()]
    (root / "vocab.json").write_text(json.dumps({each: at for at, each in enumerate([*pieces, "<pad>"])}))
    tokenizer = transformers.MarianTokenizer(
        *(str(root / name) for name in ("spm.model", "spm.model", "vocab.json"))
    )
    tokenizer.save_pretrained(root / "saved")
    build("MarianMTModel").save_pretrained(root / "saved")
    loaded = transformers.AutoTokenizer.from_pretrained(ckptd.export(root / "saved", root / "out"))
    assert loaded("some text") == tokenizer("some text")


def flax(root):
    """An optimizer that owns its model is slimmed of its moments alone."""
    import numpy as np
    import optax
    import orbax.checkpoint as ocp
    from flax import nnx
    from safetensors.numpy import load_file

    model = nnx.Sequential(nnx.Linear(3, 4, rngs=nnx.Rngs(0)), nnx.Linear(4, 2, rngs=nnx.Rngs(1)))
    state = nnx.state(nnx.ModelAndOptimizer(model, optax.adam(0.1)))
    with ocp.CheckpointManager(root / "run") as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave({"optimizer": state, "epoch": step}))
    for step in (1, 2):
        support.backdate(root / f"run/{step}", support.SETTLED + step)
    reconcile(root / "run", "average = []\nkeep = { optimizer_last = 1 }")
    restored = ocp.PyTreeCheckpointer().restore(root / "run/1/default")["optimizer"]
    assert restored.keys() == {"model", "step"}
    exported = load_file(ckptd.export(root / "run/1", root / "out.safetensors"))
    hidden = inputs = np.ones((1, 3), "float32")
    for layer in range(2):
        hidden = hidden @ exported.pop(f"layers.{layer}.kernel.value") + exported.pop(
            f"layers.{layer}.bias.value"
        )
    assert not exported and np.allclose(hidden, model(inputs), atol=1e-6)


if __name__ == "__main__":
    failures = 0
    for each in (
        bitsandbytes_4bit,
        bitsandbytes_for_fsdp,
        bitsandbytes_8bit,
        torchao,
        qlora,
        sentence_transformers,
        marian,
        flax,
    ):
        (directory := Path(sys.argv[1], each.__name__)).mkdir()
        try:
            each(directory)
        except Exception:
            traceback.print_exc()
            failures += 1
    sys.exit(failures)
