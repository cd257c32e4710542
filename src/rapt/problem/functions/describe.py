"""Checks a call's lowered functions and block mask, and says what follows from them for its `Problem`."""

from typing import Any

import torch
from torch import Tensor

from rapt.problem.errors import UnsupportedError
from rapt.problem.functions.code import ANY_LENGTH, INTEGER_LIMIT, Cells, Function
from rapt.problem.options import Options
from rapt.problem.spec import Problem
from rapt.problem.tensors import check_addressable


def captured(options: Options) -> dict[str, Tensor]:
    """Every tensor that the functions read, by a name for messages."""
    tensors: dict[str, Tensor] = {}
    if (cells := options.block_mask) is not None:
        tensors["block_mask"] = cells.states
    functions: Any = options.score_mod, options.mask_mod, cells and cells.exact
    for name, function in zip(("score_mod", "mask_mod", "block_mask"), functions, strict=True):
        for place, tensor in enumerate(function.tensors if function else ()):
            tensors[f"captured tensor {place + 1} of {name}"] = tensor
    return tensors


def check_captured(tensors: dict[str, Tensor], device: torch.device) -> None:
    for name, tensor in tensors.items():
        check_addressable(name, tensor)
        if tensor.device != device:
            raise ValueError(f"{name} is on device {tensor.device}; it must be on {device}, with the call's others")


def check_integers(*functions: Function | None) -> None:
    """Lowering makes a large integer part of the code, unless it was a symbol then."""
    for number in [number for function in functions if function is not None for number in function.integers]:
        if not -INTEGER_LIMIT < number < INTEGER_LIMIT:
            raise UnsupportedError(
                f"a function captures a dynamic integer that is now {number}; in a graph it must stay below 2**29, "
                "so compute it from the indices with .long(), or capture it as a tensor"
            )


def with_functions(problem: Problem, mask: Tensor | None, options: Options) -> Problem:
    """`mask` is expanded to four axes."""
    mask_mod: Any = options.mask_mod
    by_request = by_head = False
    check_integers(options.score_mod, mask_mod)
    if (cells := options.block_mask) is not None:
        check_integers(cells.exact)
        _check_cells(cells, problem)
        by_request, by_head = cells.states.shape[0] > 1, cells.states.shape[1] > 1
    if mask is not None:
        repeats = tuple(
            [bool(stride == 0 or size == 1) for size, stride in zip(mask.shape, mask.stride(), strict=True)]
        )
        by_request, by_head = by_request or not repeats[0], by_head or not repeats[1]
        problem = problem._replace(mask_repeats=repeats)
    if isinstance(mask_mod, Function):
        by_request, by_head = by_request or mask_mod.reads("batch"), by_head or mask_mod.reads("head")
    if any(
        x is not None for x in (mask, mask_mod, cells)
    ):  # the window and the shift then follow each request's lengths
        by_request = by_request or problem.has_device_lengths
    return problem._replace(
        has_score_mod=options.score_mod is not None,
        has_mask_mod=mask_mod is not None,
        has_block_mask=cells is not None,
        masks_by_request=by_request,
        masks_by_head=by_head,
    )


def _check_cells(cells: Cells, problem: Problem) -> None:
    batch, heads = cells.states.shape[:2]
    is_same = cells.q_len in (problem.q_rows, ANY_LENGTH) and cells.kv_len in (problem.kv_rows, ANY_LENGTH)
    if not (is_same and batch in (1, problem.batch) and heads in (1, problem.heads)):
        raise ValueError(
            f"block_mask was made for {[batch, heads, abs(cells.q_len), abs(cells.kv_len)]}, and the call has "
            f"{[problem.batch, problem.heads, problem.q_rows, problem.kv_rows]}: [batch, heads, queries, keys]; "
            "the lengths must be equal, and the batch and the heads equal or 1"
        )
