"""Masking, for a block that its rows do not see whole."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from rapt.kernels.common.functions import Indices, Lowered, is_seen
from rapt.kernels.common.mask import Sequence, end_key, first_key, in_tree, in_window
from rapt.kernels.common.params import FwdParams
from rapt.kernels.gluon.pipeline import PANEL, Pipeline, consumer_wait
from rapt.kernels.gluon.ptx import keep_loop_rolled, pinned, pinned_window
from rapt.kernels.gluon.smem_views import strip
from rapt.runtime.gluon_compat import thread_barrier

# Enough for their loads to overlap.
_OCTETS_AT_A_TIME = gl.constexpr(4)


@gluon.jit
def mask_scores(
    scores: gl.tensor, args: FwdParams, sequence: Sequence, row: gl.tensor, key: gl.tensor, G: gl.constexpr
) -> gl.tensor:
    LAYOUT: gl.constexpr = scores.type.layout
    token = (row + gl.arange(0, scores.shape[0], gl.SliceLayout(1, LAYOUT))).to(gl.uint32) // G.GROUP
    column = gl.arange(0, G.BLOCK_N, gl.SliceLayout(0, LAYOUT))[None, :]
    # Bits 1 and 2 of a column come from the lane. Without them it is an immediate, and takes no register.
    seen = in_window(token.to(gl.int32)[:, None], column & ~6, key + (column & 6), sequence, pinned_window(args), G)
    scores = gl.where(seen, scores, float("-inf"))
    if args.tree is not None:
        scores = _mask_tree(scores, args, sequence, row, key, G)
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
    return _hide_bits(scores, hidden)


@gluon.jit
def _hide_bits(scores: gl.tensor, hidden: gl.tensor) -> gl.tensor:
    """Bit n of `hidden` [rows, 8] is for the n-th eight columns."""
    octets = scores.reshape([scores.shape[0], scores.shape[1] // 8, 8])
    bit = 1 << gl.arange(0, scores.shape[1] // 8, gl.SliceLayout(0, gl.SliceLayout(2, octets.type.layout)))
    octets = gl.where((hidden[:, None, :] & bit[None, :][:, :, None]) == 0, octets, float("-inf"))
    return gl.convert_layout(octets.reshape(scores.shape), scores.type.layout, assert_trivial=True)


@gluon.jit
def hide(scores: gl.tensor, mask_mod: Lowered, at: Indices, KEY_AXIS: gl.constexpr) -> gl.tensor:
    """Applies a mask function a few columns at a time, likewise. Of the columns' index, `at` has only the first."""
    ROWS: gl.constexpr = scores.shape[0]
    OCTETS: gl.constexpr = scores.shape[1] // 8
    OCTET: gl.constexpr = gl.SliceLayout(1, scores.reshape([ROWS, OCTETS, 8]).type.layout)
    head, row, key = _in_layout(at.head, OCTET), _in_layout(at.row, OCTET), _in_layout(at.key, OCTET)
    hidden = gl.zeros([ROWS, 8], gl.int32, OCTET)
    for first in range(0, pinned(OCTETS), _OCTETS_AT_A_TIME):
        keep_loop_rolled()
        for offset in gl.static_range(_OCTETS_AT_A_TIME):
            column = (first + offset) * 8 + gl.arange(0, 8, gl.SliceLayout(0, OCTET))[None, :]
            if KEY_AXIS == 1:
                seen = is_seen(mask_mod, Indices(at.batch, head, row, key + column, at.shift))
            else:
                seen = is_seen(mask_mod, Indices(at.batch, head, row + column, key, at.shift))
            hidden |= gl.where(seen, 0, 1 << (first + offset))
    return _hide_bits(scores, hidden)


@gluon.jit
def _in_layout(index: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return index if len(index.shape) == 0 else gl.convert_layout(index, LAYOUT)


@gluon.jit
def clear_foreign_values(
    values: Pipeline, count: gl.tensor, args: FwdParams, sequence: Sequence, key: gl.tensor, G: gl.constexpr
) -> None:
    """Zeroes the rows of a V block that hold no key that any of the request's rows sees.

    Two warpgroups that share the block both do this, each before its own product, and write the same bytes.
    """
    window = pinned_window(args)
    first = first_key(0, sequence, window) - key if G.WINDOWED else 0
    end = end_key(sequence.q_len - 1, sequence, window) - key
    if (first > 0) | (end < G.BLOCK_N):
        consumer_wait(values, count)
        _clear_rows_outside(values, count, first, end)


@gluon.jit
def _clear_rows_outside(pipeline: Pipeline, count: gl.tensor, first: gl.tensor, end: gl.tensor) -> None:
    """Zeroes all of a full buffer but rows `first` to `end`: a zero weight would not stop their NaN."""
    ROWS: gl.constexpr = 4 * gl.num_warps()
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    for index in range(pipeline.buffers.shape[1] // ROWS):
        top = index * ROWS
        if (top < first) | (top + ROWS > end):
            row = top + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
            for panel in gl.static_range(pipeline.buffers.shape[2] // PANEL):
                rows = strip(pipeline, count, panel, index, ROWS)
                rows.store(gl.where((row >= first) & (row < end), rows.load(LAYOUT), 0.0))
    fence_async_shared()
    thread_barrier()
