"""How a sparse call is cut into work, as its kernels and their scratch must agree on it. Host arithmetic only.

The tokens' lists are laid end to end, each lengthened by what a token costs beyond its rows, and every worker takes an
equal stretch of that line. A cut moves to the nearest end of a token, unless the token is so long that splitting pays.
So a worker continues at most one token and leaves at most one unfinished, and the workers bound the scratch.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rapt.kernels.common.tiling import BlockConfig
from rapt.problem.arithmetic import ceil_div
from rapt.problem.sparse import SparseProblem
from rapt.runtime.workspace import Workspace

# In rows: bringing a token's queries and taking away its output; the least work worth a worker; and a combine.
TOKEN_COST = 128
LEAST_SHARE = 128
SPLIT_COST = 256
# Ranges of exponents, in each of which a deterministic backward pass adds up magnitudes.
BOUND_BINS = 16


class SparseTiling(NamedTuple):
    blocking: BlockConfig  # a tile's rows are heads of one token
    workers: int  # for each tile of heads
    splits: bool  # whether any token may be split
    pdl: bool
    most_workers: int  # of any call on this GPU, so that the combine kernel is compiled once
    combiners: int  # that kernel's programs
    converts_fp8: bool = False  # e4m3 is widened by an instruction, and not by hand


class SplitResults(NamedTuple):
    """Worker w has slot w for the token that it leaves unfinished, and slot workers + w for the one it continues."""

    tokens: Tensor  # [slots]; -1 in an unused slot
    out: Tensor  # [slots, heads, v_dim], fp32
    lse: Tensor  # [slots, heads], fp32


class SparseSums(NamedTuple):
    """The scratch of a backward pass."""

    stats: Tensor  # [2, heads, tokens]; see `kernels.common.stats`
    kv: Tensor  # [rows, words]: fp32, or int64 in fixed point if deterministic; see `passes.sparse_sums`
    bins: Tensor | None  # [rows, BOUND_BINS], if deterministic
    bounds: Tensor | None  # [rows], likewise: each row's sums are under 2 to this power
    packed: bool


def lay_out_sums(
    problem: SparseProblem, blocking: BlockConfig, workspace: Workspace, packed: bool = False
) -> SparseSums:
    stats, rows = workspace.take("stats", (2, problem.heads, problem.tokens), torch.float32), problem.rows
    if not problem.deterministic:
        return SparseSums(stats, workspace.take("kv_sums", (rows, problem.dim), torch.float32), None, None, packed)
    return SparseSums(
        stats,
        workspace.take("kv_sums", (rows, problem.dim // 2 if packed else problem.dim), torch.int64),
        workspace.take("kv_bins", (rows, BOUND_BINS), torch.int64),
        workspace.take("kv_bounds", (rows,), torch.int32),
        packed,
    )


def head_tiles(problem: SparseProblem, blocking: BlockConfig) -> int:
    return ceil_div(problem.heads, blocking.rows)


def share_out(problem: SparseProblem, blocking: BlockConfig, programs: int) -> tuple[int, bool]:
    """The workers that this many resident programs make up, and whether they may split a token."""
    line = problem.entries + TOKEN_COST * problem.tokens
    workers = max(min(programs // (head_tiles(problem, blocking) * blocking.slices), ceil_div(line, LEAST_SHARE)), 1)
    # With offsets, the lists may be far shorter than their storage.
    share = LEAST_SHARE if problem.ragged else max(ceil_div(line, workers), LEAST_SHARE)
    pays = workers > 1 and problem.longest + TOKEN_COST > share + max(share // 2, SPLIT_COST)
    return workers, pays and not (problem.invariant or problem.key_stats)
