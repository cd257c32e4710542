"""RMS norm and rotary embedding, in place, of several tensors in one launch. A program takes some heads of a token."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.numbers import narrow
from rapt.kernels.portable.dsv4.quantise import rounded
from rapt.problem.arithmetic import ceil_div, next_power_of_2
from rapt.problem.dsv4.records import NormRope
from rapt.runtime.launch import launch_kernel

TILE_ELEMENTS = 2048


class VectorsView(NamedTuple):
    x: Tensor
    token_stride: int
    head_stride: int
    gamma: Tensor | None
    NORMALISE: tl.constexpr
    ROTATE: tl.constexpr
    ROUNDING: tl.constexpr
    HEADS: tl.constexpr
    DIM: tl.constexpr
    TILE_HEADS: tl.constexpr
    COLUMNS: tl.constexpr
    FIRST: tl.constexpr  # the programs of a token that it takes
    END: tl.constexpr


@triton.jit
def cos_sin(position: tl.tensor, turns: tl.tensor) -> tl.tuple:
    """The product wraps into half a turn either way, so fp32 is as exact at the millionth position as at the first."""
    angle = (position.to(tl.int64) * turns).to(tl.float32) * (6.283185307179586 / 18446744073709551616.0)
    return tl.cos(angle), tl.sin(angle)


@triton.jit
def rotary_pairs(DIM: tl.constexpr, COLUMNS: tl.constexpr, PAIRS: tl.constexpr) -> tl.tuple:
    """For each pair of columns, its number among the last PAIRS of the vector, and whether it is one of them."""
    pair = tl.arange(0, COLUMNS // 2)[None, :] - (DIM // 2 - PAIRS)
    return pair, (pair >= 0) & (pair < PAIRS)


@triton.jit
def rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor, turned: tl.tensor) -> tl.tensor:
    a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(tl.where(turned, a * cos - b * sin, a), tl.where(turned, a * sin + b * cos, b)), x.shape)


@triton.jit
def normalise(x: tl.tensor, eps: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + tl.cast(eps, tl.float32))


@triton.jit
def _transform(view: tl.tuple, rotations: tl.tensor, eps: tl.tensor, PAIRS: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = ((tl.program_id(1) - view.FIRST) * view.TILE_HEADS + tl.arange(0, view.TILE_HEADS))[:, None]
    column = tl.arange(0, view.COLUMNS)[None, :]
    places = view.x + token * view.token_stride + head.to(tl.int64) * view.head_stride + column
    inside = (head < view.HEADS) & (column < view.DIM)
    x = tl.load(places, inside, 0.0).to(tl.float32)
    if view.ROTATE != 0:
        pair, turned = rotary_pairs(view.DIM, view.COLUMNS, PAIRS)
        cos = tl.load(rotations + token * (2 * PAIRS) + pair, turned, 1.0)
        sin = tl.load(rotations + token * (2 * PAIRS) + PAIRS + pair, turned, 0.0) * view.ROTATE
    if view.NORMALISE:
        x = normalise(x, eps, view.DIM)
    if view.gamma is not None:
        x *= tl.load(view.gamma + column, column < view.DIM, 0.0).to(tl.float32)
    if view.ROTATE != 0:
        x = rotate(x, cos, sin, turned)
    x = rounded(narrow(x, view.x.dtype.element_ty), view.ROUNDING, view.DIM - 2 * PAIRS)
    # Several warps hold each element of a small tile, and all must have read it before one overwrites it.
    tl.debug_barrier()
    tl.store(places, x, inside)


@triton.jit
def norm_rope_kernel(
    views: tl.tuple, rotations: tl.tensor, eps: tl.tensor, VIEWS: tl.constexpr, PAIRS: tl.constexpr
) -> None:
    for index in tl.static_range(VIEWS):
        if (tl.program_id(1) >= views[index].FIRST) & (tl.program_id(1) < views[index].END):
            _transform(views[index], rotations, eps, PAIRS)


def norm_rope(call: NormRope) -> None:
    """Transforms `call.vectors` in place. `call` has tokens."""
    tokens, _, pairs = call.rotations.shape
    views, programs = [], 0
    for x, normalised, gamma, sign, rounding in call.vectors:
        if not (normalised or rounding):
            x = x[..., -2 * pairs :]
        _, heads, dim = x.shape
        columns = next_power_of_2(dim)
        tile_heads = min(next_power_of_2(heads), max(1, TILE_ELEMENTS // columns))
        first, programs = programs, programs + ceil_div(heads, tile_heads)
        constants = (normalised, sign, rounding, heads, dim, tile_heads, columns, first, programs)
        views.append(VectorsView(x, x.stride(0), x.stride(1), gamma, *map(tl.constexpr, constants)))
    launch_kernel(
        norm_rope_kernel,
        (tokens, programs),
        tuple(views),
        call.rotations,
        call.eps,
        VIEWS=len(views),
        PAIRS=pairs,
        num_warps=4,
        enable_fp_fusion=False,
    )
