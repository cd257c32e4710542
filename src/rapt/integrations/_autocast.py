"""FlashAttention and FlashInfer take no notice of autocast, so their callers have picked the dtypes that they want."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def without_autocast(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        if torch._C._is_any_autocast_enabled():
            for x in (*args, *kwargs.values()):
                if isinstance(x, Tensor) and not x.is_meta:
                    with torch.autocast(x.device.type, enabled=False):
                        return function(*args, **kwargs)
        return function(*args, **kwargs)

    return run
