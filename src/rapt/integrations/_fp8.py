"""When a drop-in multiplies FP8 queries, keys and values as they are. Otherwise it widens them."""

from typing import Any

import torch
from torch import Tensor

from rapt.problem.eight_bit import MAX_QUANTIZED_DIM
from rapt.problem.hardware import device_hardware
from rapt.problem.tensors import FP8, requires_grad


def has_fp8_products(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    """Only on Hopper are they known to gain. Decode gains nothing, but rounds as the same call's prefill does."""
    if not q.dtype == k.dtype == v.dtype == FP8 or options.get("invariant") or options.get("dropout_p"):
        return False
    if torch.is_grad_enabled() and any([requires_grad(x) for x in (q, k, v, *options.values())]):
        return False
    return all([0 < x.shape[-1] <= MAX_QUANTIZED_DIM and x.shape[-1] % 16 == 0 for x in (k, v)]) and _is_hopper(
        q.device
    )


@torch.compiler.assume_constant_result
def _is_hopper(device: torch.device) -> bool:
    hardware = device_hardware(device)
    return hardware.arch == "sm90" and hardware.has_triton


def output_for(q: Tensor, v: Tensor, out: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A call with FP8 queries takes its output's dtype from `out`."""
    if isinstance(out, Tensor) and out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}; it must be {dtype}")
    return q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=dtype) if out is None else out
