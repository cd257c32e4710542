"""Autocast, applied before a call is described so that eager and traced calls agree."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt.problem.hardware import real_device
from rapt.problem.tensors import COMPUTE_DTYPES


def autocast(tensors: tuple[Any, ...], cache: object = None) -> tuple[Any, ...]:
    if not torch._C._is_any_autocast_enabled():
        return tensors
    return tuple(cast_to(tensor, autocast_dtype(tensor, cache)) for tensor in tensors)


def autocast_dtype(tensor: object, cache: object) -> torch.dtype | None:
    """As SDPA casts. A cache is never cast, so tensors that meet one take its dtype, unless that is FP8."""
    if not torch._C._is_any_autocast_enabled() or not isinstance(tensor, Tensor):
        return None
    device_type = real_device(tensor.device).type
    if not torch.is_autocast_enabled(device_type):
        return None
    if isinstance(cache, Tensor) and cache.dtype in COMPUTE_DTYPES:
        return cache.dtype
    return torch.get_autocast_dtype(device_type)


def autocast_kernel(operator: Any, key: str) -> Callable[..., Any]:
    """Casts as the public call does, for a program that was traced without autocast and runs under it."""
    names = [argument.name for argument in operator._schema.arguments]
    this_key = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

    def kernel(*arguments: Any) -> Any:
        named = dict(zip(names, arguments, strict=True))
        for name in named.keys() & {"q", "k", "v", "kv", "extra_kv"}:
            (named[name],) = autocast((named[name],), named.get("k_cache"))
        with torch._C._ExcludeDispatchKeyGuard(this_key):
            return operator(*named.values())

    return kernel


def cast_to(tensor: Any, dtype: torch.dtype | None) -> Any:
    """What cannot be cast is left for the call's checks to refuse."""
    is_cast = dtype is not None and isinstance(tensor, Tensor) and tensor.dtype in COMPUTE_DTYPES
    return tensor.to(dtype) if is_cast else tensor
