"""The two ways in which host code gives a device work. Nothing else is replayed."""

import contextlib
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rapt.problem.hardware import is_capturing
from rapt.runtime.driver import ensure_context
from rapt.runtime.replay.trace import active


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """`kernel[grid](*arguments, **options)`."""
    _mend_triton()
    if (trace := active.get()) is None:
        kernel[grid](*arguments, **options)
    else:
        trace.launch(kernel, grid, arguments, options)


def before_launches(function: Callable[..., object], *arguments: Any) -> None:
    """Calls a function of PyTorch operators that writes in place. It takes whole tensors, and no views of them."""
    if (trace := active.get()) is None:
        function(*arguments)
    else:
        trace.step(function, arguments)


def overwritten(tensor: Tensor) -> Tensor:
    """Tells autograd, which cannot see a kernel's writes, so that it notices if it had saved the old contents."""
    before_launches(torch.autograd.graph.increment_version, tensor)
    return tensor


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    if device.type == "cuda" and torch.version.hip is None and os.name == "posix":
        ensure_context(device.index)  # a new thread has none, and Triton encodes TMA descriptors before it makes one
    return contextlib.nullcontext()


def captures(device: torch.device) -> bool:
    """Whether work for the device, which need not be the current one, goes into a CUDA graph."""
    with on_device(device):
        return is_capturing(device)


@cache
def _mend_triton() -> None:
    """Before the first kernel is hashed or interpreted."""
    from rapt.runtime import cache_keys, interpreter

    cache_keys.settle()
    interpreter.mend()
