"""The libraries that Rapt is timed against. Each entry makes a contender from inputs, or raises with the reason."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn.attention import SDPBackend

from rapt.bench.cases import Shape, Task
from rapt.bench.contenders import Build, Contender
from rapt.bench.inputs import Inputs
from rapt.bench.peers import cascade, flash_attention_paths, flashinfer_paths, flashmla_paths, pytorch_paths
from rapt.problem.spec import Addressing

FLASH_ATTENTION_MAX_DIM = 256
DETERMINISTIC_PEERS = ("flash-attn-3-deterministic", "flash-attn-4-deterministic")
SDPA_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
}

PEERS: dict[str, Callable[..., Contender]] = {
    **{name: partial(pytorch_paths.sdpa, backend=backend) for name, backend in SDPA_BACKENDS.items()},
    "torch-varlen": pytorch_paths.varlen,
    "sdpa": pytorch_paths.sdpa,
    "sdpa-loop": pytorch_paths.sdpa_loop,
    "flex": pytorch_paths.flex,
    "fi-fa2": partial(flashinfer_paths.prefill, backend="fa2"),
    "fi-fa3": partial(flashinfer_paths.prefill, backend="fa3"),
    "fi-mixed": flashinfer_paths.mixed,
    "fi-decode": flashinfer_paths.decode,
    "xqa": flashinfer_paths.xqa,
    "fi-mla-fa2": partial(flashinfer_paths.latent, backend="fa2"),
    "fi-mla-fa3": partial(flashinfer_paths.latent, backend="fa3"),
    "cascade": cascade.cascade,
    "flash-attn-3": flash_attention_paths.fa3,
    "flash-attn-3-deterministic": partial(flash_attention_paths.fa3, deterministic=True),
    "flash-attn-4": flash_attention_paths.fa4,
    "flash-attn-4-deterministic": partial(flash_attention_paths.fa4, deterministic=True),
    "vllm-fa3": flash_attention_paths.vllm_fa3,
    **{build: partial(flashmla_paths.latent, build=build) for build in flashmla_paths.BUILDS},
}

# The arguments that a peer's users tune for the forward pass.
_SETTINGS = {
    "flex": pytorch_paths.flex_settings,
    "flash-attn-3": flash_attention_paths.fa3_settings,
    "flash-attn-4": flash_attention_paths.gqa_settings,
    "vllm-fa3": flash_attention_paths.vllm_fa3_settings,
}

# What a peer raises for a case that it, or this build of it, does not take. C++ checks arrive as RuntimeError.
REFUSALS: dict[str, tuple[type[Exception], ...]] = {
    **dict.fromkeys(
        ("flash-attn-3", "flash-attn-3-deterministic", "vllm-fa3", *flashmla_paths.BUILDS), (RuntimeError,)
    ),
    **dict.fromkeys(("flash-attn-4", "flash-attn-4-deterministic"), (AssertionError, NotImplementedError)),
}


def flash_peers(shape: Shape, task: Task) -> tuple[str, ...]:
    """The builds of FlashAttention and FlashMLA that have a kernel for this kind of case."""
    if shape.v_in_k:
        return ("vllm-fa3", *flashmla_paths.BUILDS)
    if shape.pattern is not None:
        return ("flash-attn-4",) if shape.pattern in flash_attention_paths.FA4_PATTERNS else ()
    if shape.has_bias or shape.dim > FLASH_ATTENTION_MAX_DIM:
        return ()
    if shape.addressing is Addressing.PAGED or shape.eight_bit:  # FlashAttention-4 has no FP8 on Hopper
        return ("flash-attn-3", "vllm-fa3")
    return ("flash-attn-3", "flash-attn-4", "vllm-fa3") if task is Task.FORWARD else ("flash-attn-3", "flash-attn-4")


def peer_configs(peer: str, shape: Shape, task: Task) -> dict[str, Build]:
    """A peer at each setting that is worth timing, by names such as 'vllm-fa3 num_splits=1'."""
    choices = _SETTINGS[peer](shape) if peer in _SETTINGS and task is Task.FORWARD else [{}]

    def build(inputs: Inputs, **settings: Any) -> Contender:
        return PEERS[peer](inputs.in_fp8 if shape.eight_bit else inputs, **settings)

    return {
        " ".join([peer, *(f"{name}={value}" for name, value in settings.items())]): partial(build, **settings)
        for settings in choices
    }
