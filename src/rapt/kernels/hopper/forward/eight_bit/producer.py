"""The producer's part: blocks of 8-bit keys and values, and their scales."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from rapt.kernels.common.arguments import reveal
from rapt.kernels.common.tile_scheduler import NONE, WorkTile
from rapt.kernels.gluon.byte_tiles import copy_byte_tile
from rapt.kernels.gluon.pipeline import Pipeline, producer_acquire
from rapt.kernels.gluon.smem_scalars import write_word
from rapt.kernels.hopper.forward.params import KvPipelines
from rapt.kernels.passes.quantize.layout import BLOCK_KEYS, QuantizedParams, first_block
from rapt.runtime.gluon_compat import thread_barrier


@gluon.jit
def place_in_scratch(stored: QuantizedParams, tile: WorkTile, key: gl.tensor) -> gl.tuple:
    """A key's block among its KV head's, and its place there. TMA reads block NONE, of no such key, as zeros."""
    block = first_block(stored.blocks, tile.request, tile.sequence.kv_start) + (key.to(gl.uint32) // BLOCK_KEYS)
    return gl.where(key < tile.sequence.kv_len, block.to(gl.int32), NONE), key & (BLOCK_KEYS - 1)


@gluon.jit
def fill_quantized_keys(
    pipelines: KvPipelines,
    count: gl.tensor,
    source: tma.tensor_descriptor,
    stored: QuantizedParams,
    at: gl.tuple,
    S: gl.constexpr,
) -> None:
    """`at` starts with a KV head and a block. The scales arrive while this waits for the buffer."""
    index = at[0].to(gl.int64) * reveal(stored.blocks.per_head) + at[1]
    scales = [gl.load(stored.k_scales + index * 4 + word, at[1] != NONE, 1.0) for word in (0, 1, 2, 3)]
    if S.FP8_WEIGHTS:
        scales += (gl.load(stored.v_scales + index, at[1] != NONE, 1.0),)
    producer_acquire(pipelines.k[0], count)
    for word in gl.static_range(len(scales)):
        write_word(pipelines.scales, count, word, scales[word])
    thread_barrier()
    copy_byte_tile(pipelines.k[0], count, source, at)


@gluon.jit
def fill_bytes(pipeline: Pipeline, count: gl.tensor, source: tma.tensor_descriptor, at: gl.tuple) -> None:
    producer_acquire(pipeline, count)
    copy_byte_tile(pipeline, count, source, at)
