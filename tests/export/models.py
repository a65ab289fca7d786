"""Small Transformers models, and what they compute."""

import torch

from ckptd.api.average.make import manifest_of

TEXT = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 32, "patch_size": 16}
SEQUENCES = {"vocab_size": 32, "d_model": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQUENCES |= {"decoder_start_token_id": 0} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}

ARCHITECTURES = {
    "LlamaForCausalLM": DECODER,
    "Qwen3ForCausalLM": DECODER | {"tie_word_embeddings": True},
    "Gemma2ForCausalLM": DECODER,
    "Phi3ForCausalLM": DECODER,
    "MixtralForCausalLM": DECODER | {"num_local_experts": 3},
    "Qwen3MoeForCausalLM": DECODER | EXPERTS | {"num_experts": 3},
    "DeepseekV3ForCausalLM": TEXT
    | EXPERTS
    | LATENT
    | {
        "num_key_value_heads": 2,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    },
    "GPT2LMHeadModel": {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16},
    "GPTNeoXForCausalLM": TEXT,
    "OPTForCausalLM": TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "FalconForCausalLM": TEXT,
    "MambaForCausalLM": {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
    "BertForMaskedLM": TEXT,
    "RobertaForSequenceClassification": TEXT,
    "AlbertForMaskedLM": TEXT | {"embedding_size": 8},
    "DebertaV2Model": TEXT,
    "T5ForConditionalGeneration": {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1},
    "BartForConditionalGeneration": SEQUENCES,
    "MarianMTModel": SEQUENCES,
    "WhisperForConditionalGeneration": SEQUENCES | {"num_mel_bins": 4, "max_source_positions": 8},
    "Wav2Vec2ForCTC": TEXT
    | {"conv_dim": [8], "conv_kernel": [4], "conv_stride": [2], "num_conv_pos_embedding_groups": 2},
    "ViTForImageClassification": VISION,
    "ResNetForImageClassification": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "LevitForImageClassification": {"image_size": 32, "hidden_sizes": [16, 16, 16], "depths": [1, 1, 1]}
    | {"num_attention_heads": [1, 1, 1], "key_dim": [4, 4, 4]},
    "CLIPModel": {"text_config": TEXT, "vision_config": VISION, "projection_dim": 8},
    "LlavaForConditionalGeneration": {
        "text_config": DECODER | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
        "image_token_index": 31,
        "vision_feature_layer": -1,
    },
}


def build(name="LlamaForCausalLM", seed=0, **changes):
    """No weight has the value that a loader would give to a missing one."""
    import copy

    import transformers

    kind = getattr(transformers, name)
    torch.manual_seed(seed)
    model = kind(kind.config_class(**copy.deepcopy(ARCHITECTURES.get(name, DECODER)) | changes)).eval()
    return disturbed(model, model.parameters())


def disturbed(model, parameters):
    for each in parameters:
        each.data += 0.05 * torch.randn_like(each) if each.requires_grad else 0
    return model


@torch.no_grad()
def computed(model):
    random = torch.Generator().manual_seed(0)
    tokens, pixels = torch.tensor([[3, 4, 5, 6, 2]]), torch.randn(1, 3, 32, 32, generator=random)
    inputs = {
        "input_ids": tokens,
        "pixel_values": pixels,
        "input_values": torch.randn(1, 40, generator=random),
        "input_features": torch.randn(1, 4, 16, generator=random),
    }
    given = {model.main_input_name: inputs[model.main_input_name]}
    if model.config.is_encoder_decoder:
        given["decoder_input_ids"] = tokens
    if hasattr(model.config, "vision_config"):
        given = {"input_ids": torch.tensor([[3, 31, 31, 31, 31, 2]]), "pixel_values": pixels}
    return model.eval()(**given)[0]


def account_of(out):
    return manifest_of(out).export
