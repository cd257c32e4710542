"""Lowers the options that are functions and block masks to tensors, numbers and strings, as all else takes them."""

from typing import Any

from torch import Tensor

from rapt.problem.functions.code import Cells, Function
from rapt.problem.functions.tracer import lower
from rapt.problem.scalars import wrong_type


def with_lowered(options: dict[str, Any], like: object) -> dict[str, Any]:
    """`like` is on the call's device. Options that are lowered already stay as they are."""
    device, lowered = like.device if isinstance(like, Tensor) else None, dict(options)
    for name in ("score_mod", "mask_mod"):
        if (function := options.get(name)) is not None and not isinstance(function, Function):
            lowered[name] = lower(name, function, device)
    if (block_mask := options.get("block_mask")) is not None and not isinstance(block_mask, Cells):
        lowered["block_mask"] = _cells(block_mask)
    return lowered


def has_callables(options: dict[str, Any]) -> bool:
    """Dynamo cannot follow their lowering: it fails on comparing a stand-in with a tensor or a dynamic size."""
    is_pytorchs = hasattr(options.get("block_mask"), "kv_num_blocks")
    return is_pytorchs or callable(options.get("score_mod")) or callable(options.get("mask_mod"))


def _cells(block_mask: Any) -> Cells:
    if isinstance(cells := getattr(block_mask, "_cells", None), Cells):
        return cells
    if not hasattr(block_mask, "kv_num_blocks"):
        raise wrong_type("block_mask", block_mask, "a rapt.BlockMask, PyTorch's BlockMask, or None")
    from rapt.ops.flex_masks import flex_cells  # it declares an operation, and operations call this module

    return flex_cells(block_mask)
