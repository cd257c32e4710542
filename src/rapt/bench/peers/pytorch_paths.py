"""The peers that ship with PyTorch: SDPA's back ends, cuDNN among them, and FlexAttention."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from rapt.bench.cases import Shape
from rapt.bench.contenders import Contender
from rapt.bench.inputs import Inputs
from rapt.bench.patterns import BLOCK_SIZES
from rapt.problem.spec import Addressing

FLEX_BLOCK_SIZE = 128


def _swap_heads_and_tokens(tensor: Tensor) -> Tensor:
    return tensor.transpose(-3, -2)


def _heads_first(inputs: Inputs) -> list[Tensor]:
    """q, k and v as [batch, heads, tokens, dim]. Requests of equal lengths are gathered into that form beforehand."""
    tensors = [inputs.q, inputs.k, inputs.v]
    if inputs.shape.addressing is not Addressing.DENSE:
        requests = [(inputs.queries(index), *inputs.keys_and_values(index)) for index in range(inputs.shape.batch)]
        tensors = [torch.stack(parts) for parts in zip(*requests, strict=True)]
    return [_swap_heads_and_tokens(tensor) for tensor in tensors]


def sdpa(inputs: Inputs, backend: SDPBackend | None = None) -> Contender:
    shape = inputs.shape
    q, k, v = _heads_first(inputs)
    # SDPA aligns its mask top left; a decoded token sees every key.
    causal = shape.causal and not shape.is_decode
    grouped = shape.heads != shape.kv_heads
    mask = inputs.pattern_options.get("mask", inputs.bias)
    call = partial(scaled_dot_product_attention, q, k, v, mask, shape.dropout_p, is_causal=causal, enable_gqa=grouped)
    if backend is None:
        return Contender(call, unpack=_swap_heads_and_tokens)

    def call_on_backend() -> Tensor:
        with sdpa_kernel(backend):
            return call()

    return Contender(call_on_backend, unpack=_swap_heads_and_tokens)


def sdpa_loop(inputs: Inputs) -> Contender:
    """Causal serving with PyTorch alone: gather each request's pages, then call SDPA on it."""
    from torch.nn.attention.bias import causal_lower_right  # slow to import

    def attend(request: int) -> Tensor:
        tensors = inputs.queries(request), *inputs.keys_and_values(request)
        q, k, v = (_swap_heads_and_tokens(tensor)[None] for tensor in tensors)
        mask = causal_lower_right(q.shape[2], k.shape[2]) if q.shape[2] > 1 else None
        return _swap_heads_and_tokens(scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0])

    return Contender(lambda: [attend(request) for request in range(inputs.shape.batch)], unpack=torch.cat)


def flex_block_mask(inputs: Inputs, block_size: int = FLEX_BLOCK_SIZE) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask  # slow to import

    shape = inputs.shape
    causal, window_left = shape.causal, shape.window_left

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        visible = key <= query if causal else key >= 0
        return visible if window_left is None else visible & (query - key <= window_left)

    sizes = shape.batch, None, shape.q_lens[0], shape.kv_lens[0]
    return create_block_mask(inputs.pattern.mask_mod or is_visible, *sizes, inputs.q.device, block_size)


def flex_settings(shape: Shape) -> list[dict[str, Any]]:
    """A pattern of smaller blocks may be quicker in tiles of their size."""
    size = BLOCK_SIZES.get(shape.pattern or "", FLEX_BLOCK_SIZE)
    return [{}] if size == FLEX_BLOCK_SIZE else [{}, {"block_size": size}]


def flex(inputs: Inputs, block_size: int = FLEX_BLOCK_SIZE) -> Contender:
    """Compiled, and its block mask made beforehand."""
    from torch.nn.attention.flex_attention import flex_attention  # slow to import

    shape, softcap = inputs.shape, inputs.shape.softcap

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score if softcap is None else softcap * torch.tanh(score / softcap)

    torch.compiler.reset()  # after eight variants, Dynamo would leave it uncompiled
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    call = partial(
        compiled,
        *_heads_first(inputs),
        score_mod=inputs.pattern.score_mod or capped,
        block_mask=flex_block_mask(inputs, block_size),
        enable_gqa=shape.heads != shape.kv_heads,
        kernel_options=None if block_size == FLEX_BLOCK_SIZE else {"BLOCK_M": block_size, "BLOCK_N": block_size},
    )
    return Contender(call, unpack=_swap_heads_and_tokens)


def varlen(inputs: Inputs) -> Contender:
    """PyTorch's FlashAttention-2 over packed rows. It runs only on a GPU."""
    from torch.nn.attention.varlen import varlen_attn

    shape = inputs.shape
    window = (-1 if shape.window_left is None else shape.window_left, 0 if shape.causal else -1)
    lengths = inputs.q_offsets, inputs.kv_offsets, max(shape.q_lens), max(shape.kv_lens)
    options: dict[str, Any] = {"window_size": window}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # torch 2.11 takes groups unasked
        options["enable_gqa"] = shape.heads != shape.kv_heads
    return Contender(partial(varlen_attn, inputs.q, inputs.k, inputs.v, *lengths, **options))
