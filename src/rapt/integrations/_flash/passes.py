"""The forward and backward passes as separate calls, for callers with an autograd function or a ring of their own."""

import math
from typing import Any

import torch
from torch import Tensor

from rapt.integrations._flash.arguments import heads_first
from rapt.ops.unpaged import ATTENTION, with_seed
from rapt.problem.call import VARLEN
from rapt.problem.options import Options
from rapt.problem.spec import Lengths
from rapt.problem.tensors import COMPUTE_DTYPES, check_shape, check_tensor
from rapt.problem.tracing import is_traced
from rapt.problem.unpaged import Inputs

Layer = tuple[Tensor, Tensor, Tensor]  # q, k and v


def forward_pass(layer: Layer, lengths: Lengths, options: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE with the heads first, and the random state: dropout's seed as two int64."""
    inputs = with_seed(_inputs(layer, lengths), Options(**options))
    out, lse = ATTENTION(inputs, options | {"return_lse": True})
    seed = inputs.dropout_seed
    return out, heads_first(lse), out.new_empty(2, dtype=torch.int64) if seed is None else seed.view(torch.int64)


def backward_pass(
    dout: Tensor,
    layer: Layer,
    out: Tensor,
    softmax_lse: Tensor,
    gradients: tuple[Tensor | None, Tensor | None, Tensor | None],
    lengths: Lengths,
    options: dict[str, Any],
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes dq, dk and dv, and returns an empty tensor in place of FlashAttention's `softmax_d`.

    `out` and `softmax_lse` may be merged over more keys than these, which then get their share of the gradient.
    """
    inputs, device = _inputs(layer, lengths), check_tensor("q", layer[0], COMPUTE_DTYPES).device
    if options.get("dropout_p"):
        check_shape("rng_state", check_tensor("rng_state", rng_state, (torch.int64,), device), (2,), "the forward's")
        inputs = inputs._replace(dropout_seed=rng_state.view(torch.int32))  # type: ignore[union-attr]
    for name, x, gradient in zip("qkv", layer, gradients, strict=True):
        if gradient is not None:
            check_shape(f"d{name}", check_tensor(f"d{name}", gradient, (x.dtype,), device), x.shape, f"that of {name}")
    *batch, tokens, heads, _ = layer[0].shape
    check_tensor("softmax_lse", softmax_lse, (torch.float32,), device)
    check_shape("softmax_lse", softmax_lse, (*batch, heads, tokens), "as the forward pass returns it")

    with torch.no_grad():
        lse = softmax_lse.masked_fill(softmax_lse == math.inf, -math.inf).transpose(-1, -2)  # version 2's empty rows
        arguments = dout, None, out, lse, (False,) * 5, inputs
        if not is_traced(dout) and all(gradient is not None for gradient in gradients):
            ATTENTION.backward.run(arguments, options | {"out": (*gradients, None, None, None)})
        else:
            for gradient, found in zip(gradients, ATTENTION.backward(arguments, options), strict=False):
                if gradient is not None:
                    gradient.copy_(found)
    return softmax_lse.new_empty(0)


def _inputs(layer: Layer, lengths: Lengths) -> Inputs:
    if (lengths.q_offsets is None) != (lengths.kv_offsets is None):
        raise ValueError("only one of cu_seqlens_q and cu_seqlens_k was given; this call takes both or neither")
    return Inputs(*layer, "bshd" if lengths.q_offsets is None else VARLEN, *lengths)
