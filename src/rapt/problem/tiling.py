"""How a problem is cut into work, as the planner and the kernels must agree on it. Host arithmetic only.

A request's *rows* are its (token, query head of one group) pairs, token-major, so that a tile of rows reads one KV
head whatever the group size. Its keys are cut into *blocks* at multiples of `Tiling.keys`.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor

from rapt.problem.spec import MAX_ROWS, Problem

# A work item's int32 words, padded to a multiple of 16 bytes.
ITEM_WORDS = 12
# The query tokens of a step of the Hopper backward kernel.
BACKWARD_TOKENS = 64
# The rows of a program of the Hopper sparse and latent kernels, the keys of their blocks, and their values' width.
RELAY_ROWS, RELAY_KEYS, RELAY_V_DIM = 64, 64, 512
# The blocks that they hold at once.
RELAY_STAGES = 2
# The rows of a tile of either whole-K pipeline.
WHOLE_K_ROWS = 64
# Invariant calls fold keys in fixed segments: SEGMENT_KEYS long at first, then SEGMENTS_PER_OCTAVE to each doubling.
SEGMENT_KEYS = 1024
OCTAVE_BITS = 3
SEGMENTS_PER_OCTAVE = 1 << OCTAVE_BITS


class Tiling(NamedTuple):
    rows: int
    keys: int
    workers: int  # programs that the GPU holds at once
    # What a tile costs beyond its key blocks, in blocks.
    overhead: int = 1
    # The time of a stream's block, in sixteenths of a full tile's: with bandwidth to spare, and with none.
    stream_costs: tuple[int, int] = (16, 16)
    # Kernels are chained by programmatic dependent launch.
    chained: bool = False
    # A limit for the planner's threads, where an NVIDIA SM must hold two of its programs.
    planner_registers: int | None = None


class Tuning(NamedTuple):
    """The portable kernel's settings that the planner need not know."""

    warps: int
    stages: int
    native_fp8: bool
    registers: int | None  # a thread's limit, so that all workers are resident; NVIDIA only


class KeySweep(NamedTuple):
    """The Hopper backward kernel's settings. See `kernels.hopper.backward.work`."""

    keys: int
    stages: tuple[int, int, int]
    shares: int
    closing: int


class DenseOrder(NamedTuple):
    """The work list of equal requests, which is computed and needs no planner. See `kernels.common.work`."""

    workers: int
    paired_heads: int  # leading (request, KV head) pairs whose tiles go out two by two, a long with a short
    section: int  # the others go out this many at a time, longest tile first


class WorkLists(NamedTuple):
    """The scratch memory of a planned call. `kernels.common.work` describes items and partial results."""

    items: Tensor  # [capacity, ITEM_WORDS]
    # [3, workers]: the item with which a worker starts a split tile, or -1; and the first and end segment of the tile
    # that it continues, which are both 0 if it continues none, and 0 and 1 if the call is not invariant.
    cuts: Tensor
    dealt: Tensor  # [requests]; the planner's own
    padded: Tensor  # [1]; whether any query token belongs to no request
    # [requests + 1, 2]: `kv_lens` and `q_offsets`, as they were planned. None unless the call is paged.
    planned_for: Tensor | None
    partial_out: Tensor
    partial_lse: Tensor


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def head_chunks(dim: int) -> tuple[int, int]:
    """Two powers of two that cover a head dim, as 64 and 16 for 80. The second is 0 where one wastes no more."""
    whole = max(next_power_of_2(dim), 16)  # no matrix product is narrower
    rest = max(next_power_of_2(dim - whole // 2), 16)
    return (whole, 0) if rest >= whole // 2 else (whole // 2, rest)


def padded_widths(problem: Problem) -> tuple[int, int, int]:
    """What the Hopper forward kernel pads head dims to: the key's in two parts, and the value's, or a slice of it."""
    if 128 < problem.dim <= 192 and problem.v_dim <= 128:
        return 128, 64, 128
    width = max(next_power_of_2(max(problem.dim, min(problem.v_dim, 256))), 64)
    return width, 0, min(width, 256)


def backward_widths(problem: Problem) -> tuple[int, int, int]:
    """Likewise for the backward kernel. With the key in two parts, it has no registers for a soft cap or dropout."""
    first, rest, value = padded_widths(problem)
    is_plain = problem.softcap is None and not problem.dropout_p
    return (first, rest, value) if is_plain else (whole_width(problem), 0, value)


def key_part_widths(problem: Problem) -> list[int]:
    """Of the one or two padded parts that the backward kernel gives the key."""
    return [width for width in backward_widths(problem)[:2] if width]


def key_parts(problem: Problem) -> list[range]:
    """The key's real columns in each of those."""
    edges = accumulate(key_part_widths(problem), initial=0)
    return [range(start, min(end, problem.dim)) for start, end in pairwise(edges)]


def key_width(problem: Problem) -> int:
    """Both parts of the padded key together."""
    return sum(padded_widths(problem)[:2])


def whole_width(problem: Problem) -> int:
    """The whole-K kernel has one width for keys and values."""
    return next_power_of_2(key_width(problem))


def value_slices(problem: Problem) -> int:
    """A warpgroup's registers hold 256 columns of output, so wider values are shared among programs."""
    return ceil_div(problem.v_dim, padded_widths(problem)[2])


def reach(bound: int | None) -> int:
    """One side of a band, as kernels take it."""
    return MAX_ROWS if bound is None else bound


def mean_keys(problem: Problem) -> int:
    """Stored for each request of an unpaged call."""
    return ceil_div(problem.kv_rows * problem.kv_entries, max(problem.batch, 1))


def tiles_per_head(problem: Problem, tiling: Tiling) -> int:
    """Of the longest request."""
    return ceil_div(problem.longest_query * problem.group, tiling.rows)


def most_tiles(problem: Problem, tiling: Tiling) -> int:
    """A bound on the tiles of any batch that fits the problem's storage."""
    all_longest = problem.batch * tiles_per_head(problem, tiling)
    each_ragged = problem.tokens * problem.group // tiling.rows + problem.batch
    return problem.kv_heads * min(all_longest, each_ragged)


def segment_count(keys: int) -> int:
    """The segments of an invariant call that hold the first `keys` keys; at least one."""
    last = max(keys - 1, 0) // SEGMENT_KEYS
    octave = max(last.bit_length() - 1 - OCTAVE_BITS, 0)
    return (last >> octave) + octave * SEGMENTS_PER_OCTAVE + 1


def slots_per_worker(problem: Problem) -> int:
    """The slots for partial results that a worker has beside the one for the tile that it starts."""
    return 1 + segment_count(problem.kv_rows) if problem.invariant else 1
