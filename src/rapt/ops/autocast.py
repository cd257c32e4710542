"""Autocast, applied before a call is described so that eager and traced calls agree."""

from typing import Any

import torch
from torch import Tensor

from rapt.problem.tensors import COMPUTE_DTYPES


def autocast(tensors: tuple[Any, ...], cache: object = None) -> tuple[Any, ...]:
    """Casts as SDPA does. A cache is never cast, so tensors that meet one take its dtype, unless that is FP8."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    return tuple(_cast(tensor, cache) for tensor in tensors)


def _cast(tensor: object, cache: object) -> object:
    if not isinstance(tensor, Tensor) or tensor.dtype not in COMPUTE_DTYPES:
        return tensor
    device_type = tensor.device.type
    if tensor.is_meta or not torch.is_autocast_enabled(device_type):
        return tensor
    if isinstance(cache, Tensor) and cache.dtype in COMPUTE_DTYPES:
        return tensor.to(cache.dtype)
    return tensor.to(torch.get_autocast_dtype(device_type))
