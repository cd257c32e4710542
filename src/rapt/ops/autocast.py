"""Autocast, applied before a call is described so that eager and traced calls agree."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rapt.problem.hardware import real_device
from rapt.problem.tensors import COMPUTE_DTYPES


def autocast(tensors: tuple[Any, ...], cache: object = None) -> tuple[Any, ...]:
    if not torch._C._is_any_autocast_enabled():
        return tensors
    dtype = autocast_dtype(tensors[0], cache)
    return tuple([cast_to(tensor, dtype) for tensor in tensors])


def autocast_dtype(tensor: object, cache: object) -> torch.dtype | None:
    """As SDPA casts. A cache is never cast, so tensors that meet one take its dtype, unless that is FP8."""
    if not isinstance(tensor, Tensor):
        return None
    device_type = "cuda" if tensor.is_cuda else real_device(tensor.device).type
    if not torch.is_autocast_enabled(device_type):
        return None
    if cache is not None and isinstance(cache, Tensor) and cache.dtype in COMPUTE_DTYPES:
        return cache.dtype
    return torch.get_autocast_dtype(device_type)


def autocast_kernel(operator: Any, key: str, cast: Callable[[Sequence[Any]], Sequence[Any]]) -> Callable[..., Any]:
    """Casts as the public call does, for a program that was traced without autocast and runs under it."""
    this_key = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

    def kernel(*arguments: Any) -> Any:
        narrowed = cast(arguments)
        with torch._C._ExcludeDispatchKeyGuard(this_key):
            return operator(*narrowed)

    return kernel


def cast_to(tensor: Any, dtype: torch.dtype | None) -> Any:
    """What cannot be cast is left for the call's checks to refuse."""
    if dtype is None or getattr(tensor, "dtype", dtype) == dtype:
        return tensor
    return tensor.to(dtype) if isinstance(tensor, Tensor) and tensor.dtype in COMPUTE_DTYPES else tensor
