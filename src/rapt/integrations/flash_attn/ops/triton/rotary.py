"""`flash_attn.ops.triton.rotary`: the rotation that all of `layers.rotary` comes down to."""

import math
from typing import Any

import torch
from torch import Tensor

from rapt.integrations._flash.arguments import check_tokens
from rapt.integrations._flash.packing import owners
from rapt.integrations._flash.rotary import Rotary, check_rotary
from rapt.integrations._scalars import count, flag
from rapt.problem.tensors import COMPUTE_DTYPES, check_lengths, count_requests
from rapt.problem.tracing import is_traced


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates x, [batch, tokens, heads, dim] or packed, by tables of [positions, rotary_dim / 2].

    A sequence's first token stands at its `seqlen_offsets`. A position outside the tables is an error, or gives NaN if
    only the GPU knows it. Packed tokens outside `cu_seqlens` are not rotated. The tables get no gradient.
    """
    check_tokens("x", x, COMPUTE_DTYPES, None, cu_seqlens)
    tables = check_rotary(cos, sin, interleaved, x, 0, prefix="")
    if tables is None:
        raise ValueError("cos and sin are None; they must be tensors of [positions, rotary_dim / 2]")
    cos, sin, starts = _rows(x, tables.cos.detach(), tables.sin.detach(), seqlen_offsets, cu_seqlens)
    if x.numel() == 0:
        return x
    batch = x if cu_seqlens is None else x[None]
    rotate = _rotate if is_traced(x) else _Rotate.apply  # a tracer sees operators, which have their own gradients
    rotated = rotate(batch, cos, -sin if flag("conjugate", conjugate) else sin, starts, tables.interleaved)
    rotated = rotated if cu_seqlens is None else rotated[0]
    return _overwrite(x, rotated) if flag("inplace", inplace) else rotated


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, interleaved: bool) -> Tensor:
    return Rotary(cos, sin, interleaved).apply(x, None, starts, True)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin, starts)
        ctx.interleaved = interleaved
        return _rotate(x, cos, sin, starts, interleaved)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, starts = ctx.saved_tensors
        return _Rotate.apply(grad, cos, -sin, starts, ctx.interleaved), None, None, None, None


def _rows(
    x: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Tables in which the tokens of each batch entry have consecutive rows, and each entry's first row."""
    batch = len(x) if cu_seqlens is None else count_requests("cu_seqlens", cu_seqlens, x.device)
    tokens = x.shape[-3]
    if isinstance(offsets, Tensor) and offsets.ndim:
        check_lengths("seqlen_offsets", offsets, batch, x.device)
    else:
        offsets = count("seqlen_offsets", offsets, least=0)
    if cu_seqlens is None and not isinstance(offsets, Tensor):
        if offsets + tokens > len(cos):
            raise ValueError(f"cos has {len(cos)} positions; {tokens} tokens from {offsets} on need {offsets + tokens}")
        rows = slice(offsets, offsets + tokens)
        return cos[rows], sin[rows], x.new_zeros(batch, dtype=torch.int32)

    token = torch.arange(tokens, device=x.device)
    if cu_seqlens is None:
        assert isinstance(offsets, Tensor)
        return *_at(cos, sin, (offsets[:, None] + token).flatten()), torch.arange(batch, device=x.device) * tokens
    if batch:
        cos, sin = _at(cos, sin, token + (offsets - cu_seqlens[:-1])[owners(cu_seqlens, tokens)])
    else:
        cos, sin = _at(cos, sin, token)
    unowned = ((token < cu_seqlens[0]) | (token >= cu_seqlens[-1]))[:, None]
    return cos.masked_fill(unowned, 1), sin.masked_fill(unowned, 0), token.new_zeros(1)


def _at(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    known = positions.clamp(0, len(cos) - 1)
    return cos[known].masked_fill((known != positions)[:, None], math.nan), sin[known]


def _overwrite(x: Tensor, rotated: Tensor) -> Tensor:
    """Writes behind autograd's back, as the original does: x may be a leaf, or one of the views that `unbind` gave."""
    if torch.compiler.is_compiling():
        return x.copy_(rotated)
    x.data.copy_(rotated.detach())
    return rotated if rotated.requires_grad else x
