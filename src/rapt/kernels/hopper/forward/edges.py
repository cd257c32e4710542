"""What the forward kernel does for a block that its rows do not see whole."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.call import Call
from rapt.kernels.common.mask import Sequence, first_key, in_band, in_tree
from rapt.kernels.hopper.boxes import clear_rows_outside
from rapt.kernels.hopper.channel import Channel, wait_full
from rapt.kernels.hopper.steering import pinned_band


@gluon.jit
def mask_scores(
    scores: gl.tensor, call: Call, sequence: Sequence, row: gl.tensor, key: gl.tensor, G: gl.constexpr
) -> gl.tensor:
    LAYOUT: gl.constexpr = scores.type.layout
    token = (row + gl.arange(0, scores.shape[0], gl.SliceLayout(1, LAYOUT))).to(gl.uint32) // G.GROUP
    column = gl.arange(0, G.KEYS, gl.SliceLayout(0, LAYOUT))[None, :]
    # Bits 1 and 2 of a column come from the lane. Without them it is an immediate, and takes no register.
    seen = in_band(token.to(gl.int32)[:, None], column & ~6, key + (column & 6), sequence, pinned_band(call), G)
    scores = gl.where(seen, scores, float("-inf"))
    if call.tree is not None:
        scores = _mask_tree(scores, call, sequence, row, key, G)
    return scores


@gluon.jit
def _mask_tree(
    scores: gl.tensor, call: Call, sequence: Sequence, row: gl.tensor, key: gl.tensor, G: gl.constexpr
) -> gl.tensor:
    """Reads the tree mask eight columns at a time into one bit each, since a whole block of it would spill."""
    ROWS: gl.constexpr = scores.shape[0]
    octets = scores.reshape([ROWS, G.KEYS // 8, 8])
    OCTET: gl.constexpr = gl.SliceLayout(1, octets.type.layout)
    token = (row + gl.arange(0, ROWS, gl.SliceLayout(1, OCTET)))[:, None] // G.GROUP
    column = gl.arange(0, 8, gl.SliceLayout(0, OCTET))[None, :]
    hidden = gl.zeros([ROWS, 8], gl.int32, OCTET)
    first = gl.maximum(sequence.kv_len - sequence.q_len - key, 0) // 8
    for octet in range(first, gl.cdiv(gl.minimum(sequence.kv_len - key, G.KEYS), 8)):
        seen = in_tree(token, key + octet * 8 + column, sequence, call.tree, call.tree_width)
        hidden |= gl.where(seen, 0, 1 << octet)
    bit = 1 << gl.arange(0, G.KEYS // 8, gl.SliceLayout(0, gl.SliceLayout(2, octets.type.layout)))
    octets = gl.where((hidden[:, None, :] & bit[None, :][:, :, None]) == 0, octets, float("-inf"))
    return gl.convert_layout(octets.reshape([ROWS, G.KEYS]), scores.type.layout, assert_trivial=True)


@gluon.jit
def clear_foreign_values(
    values: Channel, count: gl.tensor, call: Call, sequence: Sequence, key: gl.tensor, G: gl.constexpr
) -> None:
    """Zeroes the rows of a V block that hold none of the request's keys.

    Both warpgroups do this, each before its own product, and write the same bytes.
    """
    first = first_key(0, sequence, pinned_band(call)) - key if G.WINDOWED else 0
    end = sequence.kv_len - key
    if (first > 0) | (end < G.KEYS):
        wait_full(values, count)
        clear_rows_outside(values, count, first, end)
