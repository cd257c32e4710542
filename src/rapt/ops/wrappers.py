"""Finds the tensor subclasses that a call takes apart. What handles them is imported only once one is seen."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def is_dtensor(value: object) -> bool:
    """Without importing DTensor, which is slow."""
    return isinstance(value, Tensor) and type(value) is not Tensor and hasattr(value, "device_mesh")


def is_jagged(value: object) -> bool:
    return isinstance(value, Tensor) and type(value) is not Tensor and value.layout is torch.jagged


def unwrapper(name: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> Callable[..., Any] | None:
    """What runs the operation of this name on plain tensors, if these arguments need that."""
    for value in (*arguments, *options.values()):
        if is_dtensor(value) or (isinstance(value, list) and any([is_dtensor(item) for item in value])):
            from rapt.ops.dtensors import call_on_shards

            return call_on_shards
    if name.startswith("attention") and any([is_jagged(value) for value in arguments[:3]]):
        from rapt.ops.jagged import call_on_values

        return call_on_values
    return None
