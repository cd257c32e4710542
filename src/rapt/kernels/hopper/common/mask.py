"""The window and the tree mask, for a block that its rows do not see whole."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from rapt.kernels.common.mask import Sequence, end_key, first_key, in_tree, in_window
from rapt.kernels.common.params import FwdParams
from rapt.kernels.gluon.pipeline import PANEL, Pipeline, consumer_wait
from rapt.kernels.gluon.ptx import pinned_window
from rapt.kernels.gluon.smem_views import strip
from rapt.kernels.hopper.common.int8 import hidden_score
from rapt.kernels.hopper.common.mask_bits import hide_bits, key_origin
from rapt.runtime.gluon_compat import thread_barrier


@gluon.jit
def mask_scores(
    scores: gl.tensor, args: FwdParams, sequence: Sequence, row: gl.tensor, keys: gl.tuple, G: gl.constexpr
) -> gl.tensor:
    LAYOUT: gl.constexpr = scores.type.layout
    token = (row + gl.arange(0, scores.shape[0], gl.SliceLayout(1, LAYOUT))).to(gl.uint32) // G.GROUP
    column = gl.arange(0, G.BLOCK_N, gl.SliceLayout(0, LAYOUT))[None, :]
    # Bits 1 and 2 of a column come from the lane. Without them it is an immediate, and takes no register.
    origin = key_origin(keys, column) + (column & 6)
    seen = in_window(token.to(gl.int32)[:, None], column & ~6, origin, sequence, pinned_window(args), G)
    scores = gl.where(seen, scores, hidden_score(scores.dtype))
    if args.tree is not None:
        scores = _mask_tree(scores, args, sequence, row, keys[0], G)
    return scores


@gluon.jit
def _mask_tree(
    scores: gl.tensor, args: FwdParams, sequence: Sequence, row: gl.tensor, key: gl.tensor, G: gl.constexpr
) -> gl.tensor:
    """Reads the tree mask eight columns at a time into one bit each, since a whole block of it would spill."""
    ROWS: gl.constexpr = scores.shape[0]
    octets = scores.reshape([ROWS, G.BLOCK_N // 8, 8])
    OCTET: gl.constexpr = gl.SliceLayout(1, octets.type.layout)
    token = (row + gl.arange(0, ROWS, gl.SliceLayout(1, OCTET)))[:, None] // G.GROUP
    column = gl.arange(0, 8, gl.SliceLayout(0, OCTET))[None, :]
    hidden = gl.zeros([ROWS, 8], gl.int32, OCTET)
    first = gl.maximum(sequence.kv_len - sequence.q_len - key, 0) // 8
    for octet in range(first, gl.cdiv(gl.minimum(sequence.kv_len - key, G.BLOCK_N), 8)):
        seen = in_tree(token, key + octet * 8 + column, sequence, args.tree, args.tree_width)
        hidden |= gl.where(seen, 0, 1 << octet)
    return hide_bits(scores, hidden)


@gluon.jit
def clear_foreign_values(
    values: Pipeline, count: gl.tensor, args: FwdParams, sequence: Sequence, keys: gl.tuple, G: gl.constexpr
) -> None:
    """Zeroes the rows of a V block that hold no key that any of the request's rows sees.

    Two warpgroups that share the block both do this, each before its own product, and write the same bytes.
    """
    window = pinned_window(args)
    first = first_key(0, sequence, window) if G.WINDOWED else 0
    end = end_key(sequence.q_len - 1, sequence, window)
    top = keys[len(keys) - 1]
    if (G.WINDOWED and first > gl.minimum(keys[0], top)) | (end < top + G.BLOCK_N // len(keys)):
        consumer_wait(values, count)
        _clear_keys_outside(values, count, keys, first, end)


@gluon.jit
def _clear_keys_outside(pipeline: Pipeline, count: gl.tensor, keys: gl.tuple, first: gl.tensor, end: gl.tensor) -> None:
    """Zeroes all of a full buffer but keys `first` to `end`: a zero weight would not stop their NaN."""
    ROWS: gl.constexpr = 4 * gl.num_warps()
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    for index in range(pipeline.buffers.shape[1] // ROWS):
        top = key_origin(keys, index * ROWS) + index * ROWS
        if (top < first) | (top + ROWS > end):
            row = top + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
            for panel in gl.static_range(pipeline.buffers.shape[2] // PANEL):
                rows = strip(pipeline, count, panel, index, ROWS)
                rows.store(gl.where((row >= first) & (row < end), rows.load(LAYOUT), 0.0))
    fence_async_shared()
    thread_barrier()
