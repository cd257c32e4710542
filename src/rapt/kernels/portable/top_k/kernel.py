"""Top-k of long rows, at a cost that the scores' values hardly change.

One program finds the k best of a *tile* of candidates in its registers, by bisecting for the k-th value. A longer row
is first shrunk to the maxima of its groups of neighbours, level by level, until it fits a tile. The k best scores lie
in the k best groups, ties included, so the program then descends: the members of one level's picks are the next
level's candidates. Picks stay in ascending order throughout.

A value *exceeds* a threshold unless it is at most that, so NaN exceeds all. A *rank* is a float's place among floats.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Pointer, Table, constants, entry, table
from rapt.problem.indexer import TopK, TopKConfig, TopKScratch
from rapt.runtime.launch import launch_kernel

INFINITY_RANK = tl.constexpr(0x7F800000)
# The k-th value is mostly within a factor of 8 of the highest, and trying that first saves the exponent's rounds.
FIRST_STEP = tl.constexpr(3 << 23)
PAST_ANY_ROW = tl.constexpr(1 << 30)


class Level(NamedTuple):
    """Rows of fp32. Triton specialises on these numbers, which lets it vectorise loads."""

    data: Pointer
    row_stride: int
    column_stride: int
    columns: int


class Picks(NamedTuple):
    data: tl.tensor
    stride: tl.tensor
    k: tl.tensor
    words: tl.tensor


class TopKTraits(NamedTuple):
    TILE: tl.constexpr
    GROUP: tl.constexpr
    GROUP_BITS: tl.constexpr
    THREADS: tl.constexpr


@triton.jit
def _length(lengths: Table, row: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(entry(lengths, (row,))), 0), columns).to(tl.int32)


@triton.jit
def _count_at(length: tl.tensor, level: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return ((length - 1) >> level * S.GROUP_BITS) + 1


@triton.jit
def _load(source: Level, row: tl.tensor, first: tl.tensor, count: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The groups that start at `first`. Columns from `count` on read as -inf, and being last they lose every tie."""
    column = first[:, None] + tl.arange(0, S.GROUP)[None, :]
    pointers = source.data + row * source.row_stride + column.to(tl.int64) * source.column_stride
    # The mask admits whole groups, since one that follows `count` would break the vectors up.
    values = tl.load(pointers, (first < count)[:, None] & (column < source.columns))
    return tl.where(column < count, values, float("-inf"))


@triton.jit(do_not_specialize=["columns", "level"])
def maxima_kernel(
    source: Level,
    target: Level,
    lengths: Table,
    columns: tl.tensor,
    level: tl.tensor,
    S: TopKTraits,
    GROUPS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    count = _count_at(_length(lengths, row, columns), level, S)
    end = tl.where(count > S.TILE, tl.cdiv(count, S.GROUP), 0)
    for start in range(tl.program_id(1) * GROUPS, end, tl.num_programs(1) * GROUPS):
        group = start + tl.arange(0, GROUPS)
        values = _load(source, row, group * S.GROUP, count, S)
        best = tl.where(tl.max((values != values).to(tl.int32), 1) > 0, float("nan"), tl.max(values, 1))
        tl.store(target.data + row * target.row_stride + group, best, group < end)


@triton.jit
def _rank(value: tl.tensor) -> tl.tensor:
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(value != value, INFINITY_RANK, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))


@triton.jit
def _value(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank < 0, -rank | -0x80000000, rank).to(tl.float32, bitcast=True)


@triton.jit
def _mean(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Mean of two int32, without overflow."""
    return (low & high) + ((low ^ high) >> 1)


@triton.jit
def _threshold(values: tl.tensor, k: tl.tensor, low: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A rank that k values or more reach, and that at most k exceed unless they are NaN. k or more exceed `low`."""
    # Axes 0 and 2 lie within a thread, which counts in floats: that takes two instructions a value, in two pipes.
    values = tl.reshape(values, (values.numel // (4 * S.THREADS), S.THREADS, 4))
    high = tl.maximum(_rank(tl.max(values)), low + 1)
    probe = tl.maximum(_mean(low, high), tl.maximum(high, -INFINITY_RANK + FIRST_STEP) - FIRST_STEP)
    while high > low + 1:
        own = tl.sum(tl.sum(tl.where(values <= _value(probe), 1.0, 0.0), 0), 1)
        exceeding = values.numel - tl.sum(own.to(tl.int32))
        low = tl.where(exceeding > k, probe, tl.where(exceeding == k, probe - 1, low))
        high = tl.where(exceeding > k, high, probe)
        probe = _mean(low, high)
    return high


@triton.jit
def _count_bits_by_half(word: tl.tensor) -> tl.tensor:
    word = (word & 0x55555555) + (word >> 1 & 0x55555555)
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    word = (word + (word >> 4)) & 0x0F0F0F0F
    return (word + (word >> 8)) & 0x00FF00FF


@triton.jit
def _write_picks(picks: Picks, values: tl.tensor, first: tl.tensor, threshold: tl.tensor, S: tl.constexpr) -> None:
    """Takes the values that exceed the threshold, and the leftmost that equal it while there is room."""
    # One word a group, so that the prefix sum and the scatter are over groups: ties low, those that exceed high.
    bit = (1 << tl.arange(0, S.GROUP))[None, :]
    word = tl.sum(tl.where(values < threshold, 0, tl.where(values == threshold, bit, bit << 16)), 1)
    # A sum is left in every thread of its group. Reading it back gives each thread groups of its own to write out.
    words = picks.words + tl.arange(0, word.numel)
    tl.store(words, word)
    tl.debug_barrier()  # also, all have now read the picks that are about to be overwritten
    word = tl.load(words)
    counts = _count_bits_by_half(word)
    room = tl.maximum(picks.k - (tl.sum(counts) >> 16), 0)
    before = tl.cumsum(counts, 0) - counts
    slot = (before >> 16) + tl.minimum(before & 0xFFFF, room)
    room_left = room - (before & 0xFFFF)
    for member in range(S.GROUP):
        ties = word >> member & 1
        taken = (word >> member & 0x10000 != 0) | ((ties != 0) & (room_left > 0))
        tl.store(picks.data + slot.to(tl.int64) * picks.stride, first + member, taken & (slot < picks.k))
        slot += taken.to(tl.int32)
        room_left -= ties


@triton.jit
def _pick(
    scores: Level,
    maxima: Level,
    level_rows: tl.tensor,
    picks: Picks,
    length: tl.tensor,
    level: tl.tensor,
    descending: tl.tensor,
    low: tl.tensor,
    S: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Replaces the picks by the k best candidates of a level. Returns a rank that they all exceed."""
    row, count = tl.program_id(0).to(tl.int64), _count_at(length, level, S)
    place = tl.arange(0, TILE // S.GROUP)
    picked = tl.load(picks.data + place.to(tl.int64) * picks.stride, descending & (place < picks.k))
    first = tl.where(descending, tl.where(place < picks.k, picked, PAST_ANY_ROW // S.GROUP), place) * S.GROUP
    if maxima is None:
        values = _load(scores, row, first, count, S)
    elif level == 0:
        values = _load(scores, row, first, count, S)
    else:
        values = _load(maxima, (level - 1).to(tl.int64) * level_rows + row, first, count, S)
    threshold = _threshold(values, picks.k, low, S)
    _write_picks(picks, values, first, _value(threshold), S)
    tl.debug_barrier()  # the next level reads other threads' picks
    return threshold - 1


@triton.jit(
    do_not_specialize=["level_rows", "out_row_stride", "columns", "k"], do_not_specialize_on_alignment=["words", "out"]
)
def pick_kernel(
    scores: Level,
    maxima: Level,
    level_rows: tl.tensor,
    lengths: Table,
    words: tl.tensor,
    out: tl.tensor,
    out_row_stride: tl.tensor,
    out_column_stride: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    S: TopKTraits,
    SMALL_TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    picks = Picks(out + row * out_row_stride, out_column_stride, k, words + row * (S.TILE // S.GROUP))
    length = _length(lengths, row, columns)
    if length <= k:
        for start in range(0, k, SMALL_TILE):
            slot = start + tl.arange(0, SMALL_TILE)
            tl.store(picks.data + slot.to(tl.int64) * picks.stride, tl.where(slot < length, slot, -1), slot < k)
    else:
        top = tl.full([], 0, tl.int32)
        while _count_at(length, top, S) > S.TILE:
            top += 1
        low = tl.full([], -INFINITY_RANK - 1, tl.int32)
        for step in range(top + 1):
            candidates = tl.where(step > 0, k * S.GROUP, _count_at(length, top, S))
            if candidates <= SMALL_TILE:
                low = _pick(scores, maxima, level_rows, picks, length, top - step, step > 0, low, S, SMALL_TILE)
            elif candidates <= S.TILE // 2:
                low = _pick(scores, maxima, level_rows, picks, length, top - step, step > 0, low, S, S.TILE // 2)
            else:
                low = _pick(scores, maxima, level_rows, picks, length, top - step, step > 0, low, S, S.TILE)


def _level(tensor: Tensor) -> Level:
    return Level(tensor, tensor.stride(0), tensor.stride(1), tensor.shape[1])


def top_k(call: TopK, config: TopKConfig, scratch: TopKScratch, out: Tensor) -> None:
    rows, columns = call.scores.shape
    shape = constants(TopKTraits, config.tile, config.group, config.group.bit_length() - 1, config.threads)
    lengths, levels = table(call.lengths), [_level(call.scores), *map(_level, scratch.maxima.unbind(0))]
    for level in range(len(levels) - 1):
        launch_kernel(
            maxima_kernel,
            (rows, config.readers),
            *levels[level : level + 2],
            lengths,
            columns,
            level,
            shape,
            config.read_block // config.group,
            num_warps=config.read_warps,
            enable_fp_fusion=False,
        )
    launch_kernel(
        pick_kernel,
        (rows,),
        levels[0],
        _level(scratch.maxima.view(-1, scratch.maxima.shape[2])) if len(levels) > 1 else None,
        scratch.maxima.shape[1],
        lengths,
        scratch.words,
        out,
        *out.stride(),
        columns,
        call.k,
        shape,
        config.small_tile,
        num_warps=config.warps,
        num_stages=1,
        enable_fp_fusion=False,
    )
