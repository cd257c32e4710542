"""The scales of FP8 queries, keys and values."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Scalar, Table, entry, table
from rapt.kernels.common.tile_scheduler import WorkTile
from rapt.problem.spec import Operands


class Descales(NamedTuple):
    """A table is [requests, kv_heads]."""

    q: Table | tuple[Scalar]
    k: Table | tuple[Scalar]
    v: Table | tuple[Scalar]


def descales(operands: Operands) -> Descales:
    scales: tuple[Any, ...] = operands.q_scale, operands.k_scale, operands.v_scale
    return Descales(*(table(scale) if isinstance(scale, Tensor) else (scale,) for scale in scales))


@triton.jit
def _descale(scale: Table | tl.tuple, tile: WorkTile) -> tl.tensor:
    if len(scale) == 1:
        value = scale[0]
    else:  # an idle worker's tile has no request
        value = tl.load(entry(scale, (tile.request, tile.head)), tile.sequence.q_len > 0, 0.0).to(tl.float32)
    return value


@triton.jit
def score_descale(scales: Descales, tile: WorkTile) -> tl.tensor:
    return _descale(scales.q, tile) * _descale(scales.k, tile)


@triton.jit
def value_descale(scales: Descales, tile: WorkTile) -> tl.tensor:
    return _descale(scales.v, tile)
