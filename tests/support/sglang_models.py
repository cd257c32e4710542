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
_MODELS = {
    "Llama": {"head_dim": 64},
    "Gemma2": {"head_dim": 64, "sliding_window": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24},
    "GptOss": {"head_dim": 64, "sliding_window": 8, "num_local_experts": 2, "num_experts_per_tok": 2, **_ROPE},
    "DeepseekV3": {
        **{"num_key_value_heads": 4, "q_lora_rank": None, "kv_lora_rank": 96, "first_k_dense_replace": 2},
        **{"qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 48, **_ROPE},
    },
}


@cache
def _saved(name):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        config = getattr(transformers, f"{name}Config")(**_COMMON | _MODELS[name], attn_implementation="eager")
        model = getattr(transformers, f"{name}ForCausalLM")(config).eval().requires_grad_(False)
    folder = tempfile.TemporaryDirectory()
    model.save_pretrained(folder.name)
    return model, folder


def reference(name):
    return _saved(name)[0]


def checkpoint(name):
    return _saved(name)[1].name
