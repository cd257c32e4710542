"""Tiny seeded checkpoints, with weights large enough that attention is far from uniform."""

import tempfile
from functools import cache

import torch
import transformers

VOCABULARY = 128
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 2.0, "original_max_position_embeddings": 64}
_MODELS = {
    "Llama": {"head_dim": 64},
    "Granite": {"attention_multiplier": 0.6},
    "Gemma2": {
        **{"head_dim": 64, "sliding_window": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24},
        **{"hidden_act": "gelu_pytorch_tanh", "final_logit_softcapping": None},
    },
    "Llama4": {
        **{"head_dim": 64, "attention_chunk_size": 8, "num_hidden_layers": 4, "use_qk_norm": False},
        **{"interleave_moe_layer_step": 8, "intermediate_size_mlp": 64, "attn_temperature_tuning": False, **_ROPE},
    },
    "GptOss": {
        **{"head_dim": 64, "sliding_window": 8, "num_local_experts": 2, "num_experts_per_tok": 2},
        **{"swiglu_limit": 7.0, **_ROPE},
    },
    "DeepseekV3": {
        **{"num_key_value_heads": 4, "q_lora_rank": None, "kv_lora_rank": 96, "first_k_dense_replace": 2},
        **{"qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 48, "moe_layer_freq": 1},
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
}


@cache
def _saved(name):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        build = getattr(transformers, f"{name}ForCausalLM")
        model = (
            build(build.config_class(**_COMMON | _MODELS[name], attn_implementation="eager"))
            .eval()
            .requires_grad_(False)
        )
    folder = tempfile.TemporaryDirectory()
    model.save_pretrained(folder.name)
    return model, folder


def reference(name):
    return _saved(name)[0]


def checkpoint(name):
    return _saved(name)[1].name
