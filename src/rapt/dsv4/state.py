"""One layer's share of a cache. Nothing is ever cleared, since no row is read before it has been written."""

from typing import NamedTuple

import torch
from torch import Tensor

from rapt.dsv4.config import Config
from rapt.problem.arithmetic import ceil_div
from rapt.problem.dsv4.formats import FORMATS
from rapt.problem.dsv4.records import Geometry
from rapt.problem.memory import VECTOR_BYTES
from rapt.problem.tensors import FP8


class CompressorState(NamedTuple):
    kv_state: Tensor  # fp32 [slots, size, width]
    score_state: Tensor
    pool: Tensor  # [blocks, capacity, dim], or bytes like `LayerState.rows`
    scales: Tensor | None = None  # fp32 [blocks, capacity], for the indexer's e4m3 keys


class LayerState(NamedTuple):
    """With a format, each row is a page of its own, padded to whole vectors, so rings and blocks may be any size."""

    rows: Tensor  # [rows, dim]: the rings, then the first compressor's pool, so that attention needs only row numbers
    ring: Tensor  # [slots, size, dim]
    compressors: tuple[CompressorState, ...]  # attention's, then the indexer's
    kv: Tensor  # `rows`, as attention takes them

    def tensors(self) -> list[Tensor]:
        return [self.ring, *(tensor for compressor in self.compressors for tensor in compressor if tensor is not None)]

    def whole_tensors(self) -> list[Tensor]:
        """Without the views of `rows`, in the order of stored caches. e4m3 goes as bytes: pickle cannot load it."""
        rings = [ring for compressor in self.compressors for ring in (compressor.kv_state, compressor.score_state)]
        keys = [tensor for indexer in self.compressors[1:] for tensor in (indexer.pool, indexer.scales)]
        return [self.rows, *rings, *(x.view(torch.uint8) if x.dtype == FP8 else x for x in keys if x is not None)]


def geometry(config: Config, kind: str, block_tokens: int, max_drafts: int) -> Geometry:
    window = config.sliding_window
    if kind == "sliding":
        return Geometry(window, window + max_drafts)
    ratio, pooled = (config.csa_ratio, 2 * config.csa_ratio) if kind == "csa" else (config.hca_ratio,) * 2
    return Geometry(window, window + max_drafts, ratio, pooled, pooled + max_drafts, block_tokens // ratio)


def pool_rows(shape: Geometry, slots: int, blocks: int) -> int:
    return slots * shape.ring + blocks * shape.capacity


def as_pool(rows: Tensor, kv_format: str | None) -> Tensor:
    """Rows like `LayerState.rows`, as `sparse_attention` and `write_rows` take them."""
    return rows if kv_format is None else rows[:, None, : FORMATS[kv_format].row_bytes]


def allocate(
    config: Config,
    kind: str,
    shape: Geometry,
    slots: int,
    blocks: int,
    dtype: torch.dtype,
    kv_format: str | None,
    device: torch.device,
) -> LayerState:
    width, key_dtype = config.head_dim, dtype
    if kv_format is not None:
        width, dtype, key_dtype = ceil_div(FORMATS[kv_format].row_bytes, VECTOR_BYTES) * VECTOR_BYTES, torch.uint8, FP8
    rows = torch.empty((pool_rows(shape, slots, blocks), width), dtype=dtype, device=device)
    ring, entries = rows[: slots * shape.ring], rows[slots * shape.ring :]

    def compressor(dim: int, pool: Tensor, scales: Tensor | None = None) -> CompressorState:
        size = slots, shape.state_ring, shape.pooled // shape.ratio * dim
        kv_state, score_state = (rows.new_empty(size, dtype=torch.float32) for _ in range(2))
        return CompressorState(kv_state, score_state, pool, scales)

    compressors = (
        [] if kind == "sliding" else [compressor(config.head_dim, entries.view(blocks, shape.capacity, width))]
    )
    if kind == "csa":
        keys = rows.new_empty((blocks, shape.capacity, config.index_head_dim), dtype=key_dtype)
        scales = None if kv_format is None else keys.new_empty(keys.shape[:2], dtype=torch.float32)
        compressors.append(compressor(config.index_head_dim, keys, scales))
    return LayerState(rows, ring.view(slots, shape.ring, width), tuple(compressors), as_pool(rows, kv_format))
