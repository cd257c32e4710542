"""One layer's share of a cache. Nothing is ever cleared, since no row is read before it has been written."""

from typing import NamedTuple

import torch
from torch import Tensor

from rapt.dsv4.config import Config
from rapt.problem.dsv4.records import Geometry


class CompressorState(NamedTuple):
    kv_state: Tensor  # fp32 [slots, size, width]
    score_state: Tensor
    pool: Tensor  # [blocks, capacity, dim]


class LayerState(NamedTuple):
    rows: Tensor  # [rows, dim]: the rings, then the first compressor's pool, so that attention needs only row numbers
    ring: Tensor  # [slots, size, dim]
    compressors: tuple[CompressorState, ...]  # attention's, then the indexer's

    def tensors(self) -> list[Tensor]:
        return [self.ring, *(tensor for compressor in self.compressors for tensor in compressor)]

    def whole_tensors(self) -> list[Tensor]:
        """Without the views of `rows`. Stored caches depend on this order."""
        rings = [ring for compressor in self.compressors for ring in (compressor.kv_state, compressor.score_state)]
        return [self.rows, *rings, *(compressor.pool for compressor in self.compressors[1:])]


def geometry(config: Config, kind: str, block_tokens: int, max_drafts: int) -> Geometry:
    window = config.sliding_window
    if kind == "sliding":
        return Geometry(window, window + max_drafts)
    ratio, pooled = (config.csa_ratio, 2 * config.csa_ratio) if kind == "csa" else (config.hca_ratio,) * 2
    return Geometry(window, window + max_drafts, ratio, pooled, pooled + max_drafts, block_tokens // ratio)


def pool_rows(shape: Geometry, slots: int, blocks: int) -> int:
    return slots * shape.ring + blocks * shape.capacity


def allocate(
    config: Config, kind: str, shape: Geometry, slots: int, blocks: int, dtype: torch.dtype, device: torch.device
) -> LayerState:
    rows = torch.empty((pool_rows(shape, slots, blocks), config.head_dim), dtype=dtype, device=device)
    ring, entries = rows[: slots * shape.ring], rows[slots * shape.ring :]
    pools = [] if kind == "sliding" else [entries.view(blocks, shape.capacity, config.head_dim)]
    if kind == "csa":
        pools.append(rows.new_empty((blocks, shape.capacity, config.index_head_dim)))

    def rings(pool: Tensor) -> Tensor:
        width = shape.pooled // shape.ratio * pool.shape[2]
        return rows.new_empty((slots, shape.state_ring, width), dtype=torch.float32)

    compressors = tuple(CompressorState(rings(pool), rings(pool), pool) for pool in pools)
    return LayerState(rows, ring.view(slots, shape.ring, config.head_dim), compressors)
