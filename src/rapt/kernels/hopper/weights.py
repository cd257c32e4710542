"""A warpgroup's steps from a block of scores to its weights, which the forward kernels share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.dropout import Dropout, column_codes, kept, row_codes
from rapt.kernels.common.results import tile_rows
from rapt.kernels.common.work import Job


@gluon.jit
def row_maxima(scores: gl.tensor) -> gl.tensor:
    """In two stages, since one would be a single chain of dependent instructions for each row."""
    maxima = gl.max(gl.max(scores.reshape([scores.shape[0], scores.shape[1] // 16, 16]), 1), 1)
    return gl.convert_layout(maxima, gl.SliceLayout(1, scores.type.layout), assert_trivial=True)


@gluon.jit
def column_sums(weights: gl.tensor) -> gl.tensor:
    """[rows, 8]: each thread adds its own columns, and the threads meet once, at the job's end."""
    sums = gl.sum(weights.reshape([weights.shape[0], weights.shape[1] // 8, 8]), 1)
    return gl.convert_layout(sums, weights.type.layout, assert_trivial=True)


@gluon.jit
def drop(
    weights: gl.tensor, dropout: Dropout, job: Job, block: gl.tensor, FIRST_ROW: gl.constexpr, G: gl.constexpr
) -> gl.tensor:
    LAYOUT: gl.constexpr = weights.type.layout
    in_tile = FIRST_ROW + gl.arange(0, weights.shape[0], gl.SliceLayout(1, LAYOUT))
    rows = tile_rows(job.row, in_tile, job.head, job.sequence, G)
    keys = column_codes(dropout, job.request, block * G.KEYS + gl.arange(0, G.KEYS, gl.SliceLayout(0, LAYOUT)))
    tokens = row_codes(dropout, job.request, rows.head, rows.token)
    return gl.where(kept(dropout, tokens[:, None], keys[None, :]), weights, 0.0)
