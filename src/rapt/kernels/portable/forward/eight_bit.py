"""The forward kernel's 8-bit products: on what `kernels.passes.quantize` stored, or on the caller's FP8."""

import triton
import triton.language as tl

from rapt.kernels.common.arguments import locate
from rapt.kernels.common.numbers import INTERPRETING, widen
from rapt.kernels.common.results import Rows
from rapt.kernels.common.softmax import Unit, fma, softmax_step
from rapt.kernels.common.tile_scheduler import WorkTile
from rapt.kernels.passes.quantize.layout import BLOCK_KEYS, QuantizedParams, locate_mean, stored_block, to_e4m3

# A block's largest weight is 2**8, the last power of two that e4m3 has.
_HEADROOM = tl.constexpr(8.0)
_LEAST_EXPONENT = tl.constexpr(-100.0)


@triton.jit
def fp8_operand(x: tl.tensor) -> tl.tensor:
    """Targets without FP8 have it as bytes, and multiply in fp16."""
    if x.dtype == tl.uint8:
        x = widen(x, tl.float16)
    return x


@triton.jit
def load_quantized_queries(stored: QuantizedParams, tile: WorkTile, rows: Rows, S: tl.constexpr) -> tl.tuple:
    """The codes, and each row's scale and product with the keys' mean."""
    token = tile.sequence.q_start + rows.token
    codes = locate(stored.q, tile.request, token, rows.head)[:, None] + tl.arange(0, S.WIDTH)[None, :]
    terms = locate(stored.q_terms, tile.request, token, rows.head)[:, None]
    real = rows.real[:, None]
    return tl.load(codes, real, 0), tl.load(terms, real, 0.0), tl.load(terms + 1, real, 0.0)


@triton.jit
def _locate_block(stored: QuantizedParams, tile: WorkTile, block: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """The stored block that holds one of the kernel's, the keys' places in it, and whether the request has it."""
    key = tl.cast(block, tl.int32) * G.BLOCK_N
    at = stored_block(stored, tile.request, tile.head, tile.sequence.kv_start, key // BLOCK_KEYS)
    return at, tl.multiple_of(key % BLOCK_KEYS, G.BLOCK_N) + tl.arange(0, G.BLOCK_N), key < tile.sequence.kv_len


@triton.jit
def quantized_products(
    q: tl.tuple, stored: QuantizedParams, tile: WorkTile, block: tl.tensor, G: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    at, place, exists = _locate_block(stored, tile, block, G)
    k = tl.load(stored.k + (at * BLOCK_KEYS + place[:, None]) * S.WIDTH + tl.arange(0, S.WIDTH)[None, :], exists, 0)
    k_scales = tl.load(stored.k_scales + at * 4 + ((tl.arange(0, G.BLOCK_N) >> 1) & 3), exists, 0.0)
    products = tl.dot(q[0], k.T, out_dtype=tl.int32)  # S = Q (K - mean)^T
    return fma(products.to(tl.float32) * k_scales[None, :], q[1], q[2])


@triton.jit
def load_quantized_values(
    stored: QuantizedParams, tile: WorkTile, block: tl.tensor, chunks: tl.tuple, G: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """[keys, columns] for each chunk, with the keys in their stored order; and the block's scale."""
    at, place, exists = _locate_block(stored, tile, block, G)
    start = stored.v + at * (S.V_WIDTH * BLOCK_KEYS) + place[None, :]
    v = [tl.load(start + columns[:, None] * BLOCK_KEYS, exists, 0.0).T for columns in chunks]
    return v, tl.load(stored.v_scales + at, exists, 0.0)


@triton.jit
def fp8_softmax_step(scores: tl.tensor, row_max: tl.tensor, unit: Unit | None) -> tl.tuple:
    """As `softmax_step`, but gives the weights in units of each row's own `gain`, which follows this block's maximum.

    Against the running maximum, e4m3 would drop every key that lies 12 nats under a sink.
    """
    block_max = tl.max(scores, 1)
    exponents, row_scale, new_row_max = softmax_step(scores, block_max, row_max, unit)
    origin = tl.maximum(softmax_step(block_max[:, None], block_max, row_max, unit)[0], _LEAST_EXPONENT) - _HEADROOM
    # `max` only drops the axis. A reshape could give every lane all the scores, which would spill.
    return tl.exp2(exponents - origin), tl.exp2(tl.max(origin, 1)), row_scale, new_row_max


@triton.jit
def fp8_weights(p: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.QUANTIZE == "qkv":  # into the values' order, which moves nothing between threads
        p = tl.reshape(tl.permute(tl.reshape(p, (p.shape[0], p.shape[1] // 16, 2, 4, 2)), (0, 1, 3, 2, 4)), p.shape)
    # The interpreter rounds as FP8 tensor cores need it, so that a CPU shows their error.
    return fp8_operand(to_e4m3(p, S.NATIVE_FP8)) if S.NATIVE_FP8 or INTERPRETING else p.to(tl.float16)


@triton.jit
def value_mean(
    stored: QuantizedParams, tile: WorkTile, columns: tl.tensor, row_sum: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """What the normalised output lacks. A row that saw no key lacks nothing."""
    is_stored = (columns < S.V_DIM) & (tile.sequence.kv_len > 0)
    mean = tl.load(locate_mean(stored.v_means, stored, tile.request, tile.head, S.V_DIM) + columns, is_stored, 0.0)
    return tl.where(row_sum[:, None] == 0, 0.0, mean[None, :])
