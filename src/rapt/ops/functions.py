"""Lowers the options that are functions and block masks to tensors, numbers and strings, as all else takes them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rapt.problem.functions import tracer
from rapt.problem.functions.code import Cells, Function
from rapt.problem.scalars import wrong_type

T = TypeVar("T")


def with_lowered(options: dict[str, Any], like: object) -> dict[str, Any]:
    """`like` is on the call's device. Options that are lowered already stay as they are."""
    device, lowered = like.device if isinstance(like, Tensor) else None, dict(options)
    for name in ("score_mod", "mask_mod"):
        if (function := options.get(name)) is not None and not isinstance(function, Function):
            lowered[name] = lower(name, function, device)
    if (block_mask := options.get("block_mask")) is not None and not isinstance(block_mask, Cells):
        lowered["block_mask"] = _cells(block_mask, options.get("align", "bottom_right"))
    return lowered


def lower(name: str, function: object, device: torch.device | None, shifted: bool = True) -> Function:
    """`tracer.lower`, in a way that Dynamo can follow."""
    if not is_dynamo_compiling():
        return tracer.lower(name, function, device, shifted)
    from rapt.ops import recorder

    return recorder.lower(name, function, device, shifted)


def folded(recipe: Callable[..., T], *arguments: Any) -> T:
    """Calls a pure function that makes a `Function` or constants. Dynamo steps over it, and so it must not compute
    with tensors or with dynamic integers.
    """
    if not is_dynamo_compiling():
        return recipe(*arguments)
    from rapt.ops.folding import Captures

    captures = Captures()
    return cast(T, captures.fold(recipe, captures.describe(arguments)))


def is_surely(condition: bool) -> bool:
    """Whether it holds for all values of the dynamic sizes in it. Asking plainly would tie a graph to the answer."""
    if not is_dynamo_compiling() and isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # imports SymPy

    return statically_known_true(condition)


def _cells(block_mask: Any, align: object) -> Cells:
    if isinstance(cells := getattr(block_mask, "_cells", None), Cells):
        if block_mask._align is not None and block_mask._align != align:
            raise ValueError(
                f"block_mask was made with align={block_mask._align!r}, and the call counts its queries as "
                f"align={align!r}; give that to BlockMask.from_function"
            )
        return cells
    if not hasattr(block_mask, "kv_num_blocks"):
        raise wrong_type("block_mask", block_mask, "a rapt.BlockMask, PyTorch's BlockMask, or None")
    from rapt.ops.flex_masks import flex_cells  # it declares an operation, and operations call this module

    return flex_cells(block_mask)
