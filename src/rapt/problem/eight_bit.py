"""Checks of the calls whose products are 8-bit: those with `quantize`, and those with FP8 queries."""

import torch
from torch import Tensor

from rapt.problem.arithmetic import next_power_of_2
from rapt.problem.cache import Scale
from rapt.problem.call import AttentionCall
from rapt.problem.errors import UnsupportedError
from rapt.problem.memory import check_writable
from rapt.problem.options import EightBit
from rapt.problem.scalars import check_choice, positive_number
from rapt.problem.spec import Problem
from rapt.problem.tensors import FLOAT_DTYPES, FP8, broadcast, check_tensor

MODES = ("qk", "qkv")
MAX_QUANTIZED_DIM = 256
# The format of `quantize`, which `kernels.passes.quantize` describes.
BLOCK_KEYS = 256
SAMPLED_KEYS = 64
ROTATED_COLUMNS = 64
LEAST_MAGNITUDE = 1e-30
# No 8-bit matrix product sums fewer terms.
LEAST_DEPTH = 32
_SCALES = ("q_scale", "k_scale", "v_scale")


def quantized_width(dim: int) -> int:
    return max(next_power_of_2(dim), LEAST_DEPTH)


def check_mode(quantize: object) -> None:
    if quantize is not None:
        check_choice("quantize", quantize, MODES)


def with_eight_bits(call: AttentionCall, asked: EightBit, out: Tensor | None) -> AttentionCall:
    check_mode(asked.quantize)
    problem, dtype = call.problem, call.inputs["q"].dtype
    if dtype != FP8:
        refuse_scales(asked, dtype)
    if asked.quantize is not None:
        _check_quantizable(problem, dtype)
        _refuse_options(problem, "quantize")
        return call._replace(problem=problem._replace(quantize=asked.quantize))
    _refuse_options(problem, "FP8 queries")
    scales = descales(asked, problem, call.device)
    if out is not None:
        check_writable("out", out, scales)
    return call._replace(problem=problem._replace(fp8_queries=True), inputs=call.inputs | scales)


def check_fp8_cache(q: object, k_cache: object) -> None:
    """Before the cache's other checks, which allow more dtypes."""
    if isinstance(q, Tensor) and isinstance(k_cache, Tensor) and q.dtype == FP8 != k_cache.dtype:
        raise TypeError(f"k_cache has dtype {k_cache.dtype}; with FP8 queries it must be {FP8}")


def refuse_scales(asked: EightBit, dtype: torch.dtype) -> None:
    """For a call whose queries, of this dtype, are not FP8."""
    for name in _SCALES:
        if getattr(asked, name) is not None:
            raise ValueError(f"{name} was given with q of dtype {dtype}; it needs q, k and v in {FP8}")


def descales(asked: EightBit, problem: Problem, device: torch.device) -> dict[str, Scale]:
    """The scales of FP8 inputs as operands: floats, or [batch, kv_heads] views."""
    return {name: _descale(name, getattr(asked, name), problem, device) for name in _SCALES}


def _check_quantizable(problem: Problem, dtype: torch.dtype) -> None:
    if dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"q has dtype {dtype}; with quantize it must be torch.float16 or torch.bfloat16")
    if max(problem.dim, problem.v_dim) > MAX_QUANTIZED_DIM:
        raise UnsupportedError(
            f"the head dims are {problem.dim} and {problem.v_dim}; quantize takes up to {MAX_QUANTIZED_DIM}"
        )


def _refuse_options(problem: Problem, subject: str) -> None:
    if problem.dropout_p:
        raise UnsupportedError(f"dropout_p is {problem.dropout_p}; with {subject} it must be 0")
    if problem.invariant:
        raise UnsupportedError(f"invariant=True was given with {subject}; a row's 8-bit rounding depends on its call")


def _descale(name: str, value: Scale | None, problem: Problem, device: torch.device) -> Scale:
    if not isinstance(value, Tensor):
        return 1.0 if value is None else positive_number(name, value)
    shape = problem.batch, problem.kv_heads
    return broadcast(name, check_tensor(name, value, FLOAT_DTYPES, device), shape, "[kv_heads] or [batch, kv_heads]")
