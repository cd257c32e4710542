"""From a product of queries and keys to logits: scale, soft cap, biases, then masks."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import Table, View, entry
from rapt.kernels.common.call import Call
from rapt.kernels.common.mask import diagonal, in_band, in_tree
from rapt.kernels.common.results import Rows
from rapt.kernels.common.softmax import LOG2_E, fma
from rapt.kernels.common.work import Job


class Scoring(NamedTuple):
    """With `unit`, raw products go to the softmax, and the only other field in use is `mask`."""

    unit: Any
    scale: Any
    softcap: Any
    bias: Any
    mask: Any
    slopes: Any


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


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Never overflows. Near zero, where the exponential form cancels, a series takes over."""
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    far = (1 - decay) / (1 + decay)
    square = x * x
    series = ((62 / 2835 * square - 17 / 315) * square + 2 / 15) * square - 1 / 3
    return tl.where(square < 0.0625, fma(x * square, series, x), tl.where(x < 0, -far, far))


@triton.jit
def _load_pairs(pairs: View, job: Job, rows: Rows, keys: tl.tensor, stored: tl.tensor) -> tl.tensor:
    """A block of a [batch, heads, tokens, keys] tensor."""
    strides = pairs.strides
    start = job.request.to(tl.int64) * strides[0] + rows.head.to(tl.int64) * strides[1]
    start += rows.token.to(tl.int64) * strides[2]
    return tl.load(pairs.data + start[:, None] + keys.to(tl.int64)[None, :] * strides[3], stored, 0)


@triton.jit
def logits(
    products: tl.tensor,
    scale: tl.tensor,
    call: Call,
    scoring: Scoring,
    job: Job,
    rows: Rows,
    keys: tl.tensor,
    ON_EDGE: tl.constexpr,
    G: tl.constexpr,
) -> tl.tensor:
    token, key = rows.token[:, None], keys[None, :]
    stored = rows.real[:, None]
    if ON_EDGE:
        stored = stored & (key < job.sequence.kv_len)
    scores = products
    if scoring.unit is None:
        scores = scores * scale
    if scoring.softcap is not None:
        scores = _tanh(scores * (1 / scoring.softcap)) * scoring.softcap
    if scoring.bias is not None:
        scores += _load_pairs(scoring.bias, job, rows, keys, stored).to(tl.float32)
    if scoring.slopes is not None:
        slopes = tl.load(entry(scoring.slopes, (job.request, rows.head))).to(tl.float32)
        distance = tl.abs(diagonal(token, job.sequence, call.band) - key).to(tl.float32)
        scores = fma(-slopes[:, None], distance, scores)
    if scoring.mask is not None:
        scores = tl.where(_load_pairs(scoring.mask, job, rows, keys, stored) != 0, scores, float("-inf"))
    if ON_EDGE:
        seen = in_band(token, key, 0, job.sequence, call.band, G)
        if call.tree is not None:
            seen = seen & in_tree(token, key, job.sequence, call.tree, call.tree_width)
        scores = tl.where(seen, scores, float("-inf"))
    return scores
