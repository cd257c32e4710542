"""Kernels for the operators behind `varlen_attn` that always take flash attention, where PyTorch's may take cuDNN."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt.problem.errors import UnsupportedError


def varlen_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    scale: float | None = None,
    window_size: list[int] | None = None,
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    backend: int | None = None,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, an LSE of [heads, tokens], and a random state that is unused, since there is no dropout."""
    arguments = query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, 0.0, is_causal, False
    optional = {"seqused_k": seqused_k, "block_table": block_table, "num_splits": num_splits}
    given = {name: value for name, value in optional.items() if value is not None}  # older releases lack some
    out, lse, *_ = torch.ops.aten._flash_attention_forward(*arguments, scale=scale, **_bounds(window_size), **given)
    return out, lse, query.new_zeros(2, dtype=torch.uint64)


def varlen_forward_into(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    scale: float | None = None,
    window_size: list[int] | None = None,
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    backend: int | None = None,
) -> Tensor:
    """Returns the LSE."""
    arguments = out, query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, 0.0, is_causal, False
    options = {"scale": scale, "seqused_k": seqused_k, "block_table": block_table, "num_splits": num_splits}
    return torch.ops.aten._flash_attention_forward_no_dropout_inplace(*arguments, **options, **_bounds(window_size))


def varlen_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    is_causal: bool,
    rng_state: Tensor,
    scale: float | None = None,
    window_size: list[int] | None = None,
    backend: int | None = None,
    grad_lse: Tensor | None = None,
) -> tuple[Tensor, ...]:
    if grad_lse is not None:
        raise UnsupportedError("varlen_attn's LSE has no gradient here; detach it, or call rapt.varlen_attention")
    tensors = grad_out, query, key, value, out, lse, cu_seq_q, cu_seq_k
    others = max_q, max_k, 0.0, is_causal, rng_state, query.new_empty(0)
    return tuple(torch.ops.aten._flash_attention_backward(*tensors, *others, scale=scale, **_bounds(window_size)))


def varlen_kernels() -> dict[str, Callable[..., Any]]:
    """By operator name. A release whose operators take other arguments keeps its own kernels."""
    importlib.import_module("torch.nn.attention.varlen")  # defines the operators; slow, as it imports the compiler

    kernels: dict[str, Callable[..., Any]] = {"_varlen_attn": varlen_forward, "_varlen_attn_backward": varlen_backward}
    if hasattr(torch.ops.torch_attn, "_varlen_attn_out"):
        kernels["_varlen_attn_out"] = varlen_forward_into
    for name, kernel in kernels.items():
        if not hasattr(torch.ops.torch_attn, name):
            return {}
        theirs = [argument.name for argument in getattr(torch.ops.torch_attn, name).default._schema.arguments]
        if theirs != list(inspect.signature(kernel).parameters)[: len(theirs)]:
            return {}
    return kernels


def _bounds(window_size: list[int] | None) -> dict[str, Any]:
    if window_size is not None and len(window_size) != 2:
        raise ValueError(f"window_size is {window_size}; it must be a pair (left, right)")
    left, right = window_size or (None, None)
    return {"window_size_left": left, "window_size_right": right}
