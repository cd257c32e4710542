"""When prefixes are looked for, and the scratch that this takes. Host arithmetic only."""

import torch

from rapt.kernels.common.tiling import MEMBER_WORDS, PrefixLists, Tiling
from rapt.problem.hardware import MIB
from rapt.problem.spec import Problem
from rapt.runtime.workspace import Workspace

# Tables are compared at this many keys, and at each doubling of it.
LEAST_KEYS, LEVELS = 512, 16
# Merging a row takes about as long as reading this many keys for it.
KEYS_PER_ROW = 64
# The blocks that the members' prefixes must have together, for each worker, or the merge would outlast the gain.
LEAST_BLOCKS = 8
# A request's record: its prefix's blocks, its first place, its group's tokens if it is the first member, its leader.
RECORD_WORDS = 4
# The search takes about as long as reading a tenth of this.
_LEAST_SAVING = 96 * MIB
_MOST_PLACES = 1024
# The fp32 numbers of the members' results, whose offsets must fit int32.
_MOST_KEPT = 1 << 26


def can_share(problem: Problem, tiling: Tiling) -> bool:
    """By a call's form alone: a tile holds two requests, and their scores over a prefix follow no position."""
    by_position = problem.window.left is not None or problem.window.top_left or problem.has_alibi
    is_plain = not (by_position or problem.has_score_mod or problem.has_mask_mod or problem.invariant)
    is_plain = is_plain and not problem.fp8_queries  # whose scales are each request's own
    return problem.page_size > 0 and is_plain and 2 * problem.group <= tiling.rows


def capacity(problem: Problem, tiling: Tiling) -> int:
    """The places of a call, or 0 if it is too small for sharing to pay."""
    key_bytes = problem.kv_heads * (problem.dim + problem.v_dim * (not problem.v_in_k)) * problem.kv_dtype.itemsize
    if not can_share(problem, tiling) or problem.kv_rows <= LEAST_KEYS:
        return 0
    if (problem.batch - 1) * problem.kv_rows * key_bytes < _LEAST_SAVING:
        return 0
    places = min(problem.q_rows, problem.batch * (tiling.rows // 2 // problem.group), max(problem.batch, _MOST_PLACES))
    return min(places, _MOST_KEPT // (2 * problem.heads * problem.v_dim))


def least_blocks(problem: Problem, tiling: Tiling) -> int:
    """Of one head, over all members."""
    return LEAST_BLOCKS * tiling.workers // problem.kv_heads


def most_tiles(problem: Problem, tiling: Tiling) -> int:
    """Upper bound on the groups' tiles."""
    places = capacity(problem, tiling)
    return places and problem.kv_heads * (places * problem.group // tiling.rows + problem.batch // 2)


def lay_out(problem: Problem, tiling: Tiling, workspace: Workspace) -> PrefixLists | None:
    if not can_share(problem, tiling):
        return None
    places = capacity(problem, tiling)
    requests = problem.batch if places else 1
    return PrefixLists(
        workspace.take("matches", (requests, 2), torch.int32),
        workspace.take("prefix_records", (requests, RECORD_WORDS), torch.int32),
        workspace.take("members", (max(places, 1), MEMBER_WORDS), torch.int32),
        workspace.take("places_used", (1,), torch.int32),
        places,
    )
