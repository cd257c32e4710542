"""Keys and values that a kernel addresses row by row, and the scales of an FP8 cache."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import MaybeNone, Opaque, Scalar, Table, View, entry, opaque, table, view
from rapt.problem.spec import Operands


class Cache(NamedTuple):
    k: View
    v: View
    pages: Opaque
    k_scale: Table | tuple[Scalar] | MaybeNone
    v_scale: Table | tuple[Scalar] | MaybeNone


def _scale(scale: Tensor | float | None) -> tuple[Any, ...] | None:
    if isinstance(scale, Tensor):
        return table(scale)
    return None if scale is None else (scale,)


def cache_record(operands: Operands) -> Cache:
    scales = _scale(operands.k_scale), _scale(operands.v_scale)
    return Cache(view(operands.k), view(operands.v), opaque(operands.k.shape[0]), *scales)


@triton.jit
def head_scale(scale: Table | tl.tensor | None, head: tl.tensor) -> tl.tensor:
    """An FP8 cache's scale, which may be absent, a number or a table."""
    if scale is None:
        value = 1.0
    elif len(scale) == 1:
        value = scale[0]
    else:
        value = tl.load(entry(scale, (head,))).to(tl.float32)
    return value
