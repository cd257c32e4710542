"""Tiny random models from transformers, and their eager attention as the judge of Rapt's."""

import copy
from typing import NamedTuple

import pytest
import torch

import rapt

VOCABULARY, WINDOW = 48, 5
DECODER = {
    **{"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 64},
    **{"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None, "tie_word_embeddings": False},
    "initializer_range": 0.2,  # the default leaves attention almost uniform, and so blind to most faults
}
ENCODER = {
    **{"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.3, "pad_token_id": 0},
}
CONFIGS = {
    "llama": DECODER,
    "qwen3": DECODER | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "gemma2": DECODER | {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24},
    # Every token goes to both experts: a choice between them could be tipped by rounding.
    "gpt_oss": DECODER
    | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "bert": {
        **{"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 2},
        **{"num_attention_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.1},
    },
    "esmc": {
        **{"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1},
        **{"num_attention_heads": 2, "initializer_range": 0.2},
    },
    **dict.fromkeys(["roberta", "distilbert", "layoutlm"], ENCODER),
    "modernbert": ENCODER | {"local_attention": 4, "initializer_cutoff_factor": 3.0},
    "opt": DECODER | {"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.2},
    "gpt_bigcode": DECODER | {"head_dim": 8},
    "stablelm": DECODER | {"head_dim": 8},
    "llama4_text": DECODER | {"intermediate_size_mlp": 32, "moe_layers": [], "no_rope_layers": [1, 1]},
    "t5": {
        **{"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 64, "d_ff": 32, "num_layers": 2, "num_heads": 2},
        **{"decoder_start_token_id": 0, "eos_token_id": None},
        "feed_forward_proj": "gated-gelu",  # rounding can tip a ReLU, and one such unit outweighs all other errors
    },
}
DECODERS = ("llama", "qwen3", "gemma2", "gpt_oss")
HEADS = dict.fromkeys(["bert", "esmc", "roberta", "distilbert", "modernbert", "layoutlm"], "AutoModelForMaskedLM")
HEADS["t5"] = "AutoModelForSeq2SeqLM"


class Setting(NamedTuple):
    device: str
    dtype: torch.dtype


CPU = Setting("cpu", torch.float32)
# fp32 takes the portable kernels and has to give eager's very tokens. bf16 takes Hopper's, where there is one.
EXACT = [
    pytest.param(CPU, id="cpu"),
    pytest.param(Setting("cuda", torch.float32), id="cuda-fp32", marks=pytest.mark.gpu),
]
SETTINGS = [*EXACT, pytest.param(Setting("cuda", torch.bfloat16), id="cuda-bf16", marks=pytest.mark.gpu)]


def build(kind, setting=CPU, implementation="rapt", **changes):
    transformers = pytest.importorskip("transformers")
    rapt.integrations.transformers.register()
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(CONFIGS.get(kind, DECODER) | changes))
    torch.manual_seed(0)
    head = getattr(transformers, HEADS.get(kind, "AutoModelForCausalLM"))
    model = head.from_config(config, attn_implementation=implementation)
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(parameter, 1.0, 2.0)
    return model.to(setting.device, setting.dtype).eval()


def release():
    """That of transformers, as (5, 17)."""
    return tuple(int(part) for part in pytest.importorskip("transformers").__version__.split(".")[:2])


def compiled(model, device="cpu", dynamic=None, fullgraph=True):
    """Inductor needs a C++ compiler on a CPU, and minutes."""
    torch.compiler.reset()
    return torch.compile(
        model, fullgraph=fullgraph, dynamic=dynamic, backend="eager" if device == "cpu" else "inductor"
    )


def tokens(batch, length, device="cpu"):
    return torch.randint(1, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(1)).to(device)


def padding(*rows, device="cpu"):
    """A 2D attention mask from rows such as "..xxx", where a dot is padding."""
    return torch.tensor([[int(mark == "x") for mark in row] for row in rows], device=device)


def positions(*rows, device="cpu"):
    """Position ids from each row's sequence lengths."""
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows]).to(device)


def with_gradients(model, outputs):
    """The outputs, and all parameters' gradients for a fixed random loss on them."""
    weights = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(2)).to(outputs.device)
    gradients = torch.autograd.grad((outputs * weights).sum(), list(model.parameters()), allow_unused=True)
    named = {name: g for (name, _), g in zip(model.named_parameters(), gradients, strict=True) if g is not None}
    results = {"outputs": outputs.detach(), "gradients": torch.cat([g.flatten() for g in named.values()])}
    # These would vanish among the others.
    own = [g.flatten() for name, g in named.items() if "sinks" in name or "relative_attention_bias" in name]
    return results | ({"gradients of sinks or biases": torch.cat(own)} if own else {})


def error(got, exact):
    return float((got.float() - exact).norm() / exact.norm())


def assert_like_eager(kind, setting, run, *, eager_run=None, **changes):
    """`run` maps a model to named tensors. In 16 bits Rapt may err twice as much as eager does in that type."""
    eager_run = eager_run or run
    got = run(build(kind, setting, **changes))
    judge = build(kind, setting, "eager", **changes)
    plain = None if setting.dtype == torch.float32 else eager_run(judge)
    exact = eager_run(judge.float())
    assert got.keys() == exact.keys()
    for name in exact:
        allowed = 5e-5 if plain is None else 2 * error(plain[name], exact[name]) + 2 * torch.finfo(setting.dtype).eps
        found = error(got[name], exact[name])
        assert found <= allowed, f"{name} err by {found:.3g}, and {allowed:.3g} is allowed"


class Recorded(NamedTuple):
    fn: object
    args: tuple
    kwargs: dict

    def explain(self):
        return rapt.explain(self.fn, *self.args, target="sm90", **self.kwargs)


def record(monkeypatch):
    """The list that Rapt's public attention calls and plans are added to from now on."""
    calls = []

    def recording(fn):
        def call(*args, **kwargs):
            calls.append(Recorded(fn, args, kwargs))
            return fn(*args, **kwargs)

        return call

    for name in ("attention", "varlen_attention", "paged_attention", "plan_paged"):
        monkeypatch.setattr(rapt, name, recording(getattr(rapt, name)))
    return calls
