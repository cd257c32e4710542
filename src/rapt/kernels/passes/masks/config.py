"""The scratch of a call that skips hidden blocks, and the order of its passes. Host arithmetic only."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.dispatch.impl import Impl
from rapt.problem.arithmetic import ceil_div
from rapt.problem.functions.code import CELL
from rapt.problem.functions.combined import all_of
from rapt.problem.spec import Operands, Problem
from rapt.runtime.workspace import Workspace


class Walk(NamedTuple):
    """How a kernel cuts the scores, and which axis it walks."""

    rows: int
    keys: int
    group: int  # the heads that its rows interleave
    over_rows: bool = False  # it holds a block of keys
    is_ranked: bool = False  # it wants its tiles by rising count


class MaskScratch(NamedTuple):
    states: Tensor | None  # None if the block mask's are all that is needed
    lists: tuple[Tensor | None, ...]  # for each walk


def _requests(problem: Problem) -> int:
    return problem.batch if problem.masks_by_request else 1


def lay_out(problem: Problem, workspace: Workspace, *walks: Walk) -> MaskScratch:
    if not problem.skips_blocks:
        return MaskScratch(None, (None,) * len(walks))
    states, lists = None, []
    if problem.has_mask or problem.has_mask_mod:
        cells = ceil_div(problem.q_rows, CELL), ceil_div(problem.kv_rows, CELL)
        heads = problem.heads if problem.masks_by_head else 1
        states = workspace.take("cell_states", (_requests(problem), heads, *cells), torch.uint8)
    for place, walk in enumerate(walks):
        counts = ceil_div(problem.q_rows * walk.group, walk.rows), ceil_div(problem.kv_rows, walk.keys)
        tiles, blocks = counts[::-1] if walk.over_rows else counts
        lanes = _requests(problem), problem.kv_heads if problem.masks_by_head else 1
        lists.append(workspace.take(f"block_lists_{place}", (*lanes, tiles, 2 * blocks + 3), torch.int32))
    return MaskScratch(states, tuple(lists))


def launch(problem: Problem, scratch: MaskScratch, operands: Operands, *walks: Walk) -> list[Operands]:
    """Returns the operands for each walk."""
    if problem.skips_blocks:
        from rapt.kernels.passes.masks import classify, listing

        states = None if operands.block_mask is None else operands.block_mask.states
        if scratch.states is not None:
            function = all_of(operands.mask, operands.mask_mod)
            assert function is not None
            classify.for_call(problem, function, operands.lengths, states, scratch.states)
            states = scratch.states
        for walk, words in zip(walks, scratch.lists, strict=True):
            assert states is not None and words is not None
            listing.launch(problem, walk, states, words)
    return [operands._replace(block_lists=words) for words in scratch.lists]


def _classify(call: Any, config: None, scratch: None, states: Tensor) -> None:
    from rapt.kernels.passes.masks import classify

    classify.for_lengths(call.exact, call.q_len, call.kv_len, states)


CLASSIFY = Impl("portable.classify", _classify)
