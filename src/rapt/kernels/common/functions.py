"""Evaluates a lowered score or mask function in a kernel. Its code is a constant, and is unrolled at compile time.

Inputs are scalars, or blocks with two axes of which one or both may be 1, so a step costs only what it depends on.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import MaybeNone, Opaque, Pointer, opaque, reveal
from rapt.kernels.common.softmax import fma, tanh
from rapt.problem.functions.code import Function


class Captured(NamedTuple):
    data: Pointer
    sizes: tuple[Opaque, ...]
    # Opaque but for the last, which is mostly 1: neighbouring keys then share one address register.
    strides: tuple[int, ...]


class _Code(str):
    """Triton unwraps a record's constants to compare it with None, and then asks each field for its type."""

    @property
    def type(self) -> tl.constexpr_type:
        return tl.constexpr_type(self)


class Lowered(NamedTuple):
    """A kernel may pass it on, but not assign it or a record that holds it: that would make the code a tensor."""

    CODE: tl.constexpr
    tensors: tuple[Captured, ...]
    integers: tuple[int, ...]  # as 4 x + 2, on which Triton specialises nothing
    floats: tuple[float, ...]
    EARLY: tl.constexpr  # the steps that `early_steps` runs


class Indices(NamedTuple):
    """A function's inputs after the score."""

    batch: tl.tensor
    head: tl.tensor
    row: tl.tensor
    key: tl.tensor
    shift: tl.tensor


def _captured(tensor: Tensor) -> Captured:
    strides = tensor.stride()
    return Captured(tensor, tuple(map(opaque, tensor.shape)), (*map(opaque, strides[:-1]), *strides[-1:]))


def lowered(function: Function | None, early: int = 0) -> Lowered | MaybeNone:
    if function is None:
        return None
    integers = tuple(4 * integer + 2 for integer in function.integers)
    tensors = tuple(map(_captured, function.tensors))
    return Lowered(tl.constexpr(_Code(function.code)), tensors, integers, function.floats, tl.constexpr(early))


@triton.constexpr_function
def _count_steps(code: str) -> int:
    return code.count(";") + 1


@triton.constexpr_function
def _step(code: str, place: int) -> str:
    return code.split(";")[place]


@triton.constexpr_function
def _count_operands(code: str, place: int) -> int:
    return code.split(";")[place].count(" ") - 2


@triton.constexpr_function
def _operand(code: str, place: int, position: int) -> int:
    return int(code.split(";")[place].split()[3 + position])


@triton.constexpr_function
def _op(step: str) -> str:
    return step.split()[0]


@triton.constexpr_function
def _dtype(step: str) -> tl.dtype:
    return {"bool": tl.int1, "i32": tl.int32, "i64": tl.int64, "f32": tl.float32}[step.split()[1]]


@triton.constexpr_function
def _detail(step: str, part: int) -> int:
    return int(step.split()[2].split(":")[part])


@triton.constexpr_function
def _literal(step: str) -> float:
    _, kind, text = step.split()
    return float(text) if kind == "f32" else int(text)


@triton.jit
def modified(scores: tl.tensor, score_mod: Lowered, indices: Indices) -> tl.tensor:
    return tl.broadcast(_result(score_mod, _inputs(scores, indices, scores, False), ()), scores)[0]


@triton.jit
def early_steps(function: Lowered, indices: Indices) -> tl.tuple:
    """The values of those steps of a function from `columns.py` that all its columns share."""
    return _run_steps(function, _inputs(0.0, indices, 0.0, False), (), function.EARLY)


@triton.jit
def late_steps(scores: tl.tensor, score_mod: Lowered, early: tl.tuple, offset: tl.tensor) -> tl.tensor:
    inputs = scores, offset, offset, offset, offset, offset, offset, offset, offset  # of which it reads two
    return tl.broadcast(_result(score_mod, inputs, early), scores)[0]


@triton.jit
def at_indices(function: Lowered, indices: Indices, early: tl.tuple) -> tl.tensor:
    """The result of a function that takes no score, after any `early_steps`."""
    return _result(function, _inputs(0.0, indices, 0.0, False), early)


@triton.jit
def score_gradient(
    grad: tl.tensor, scores: tl.tensor, derivative: Lowered, indices: Indices, scatters: tl.tensor
) -> tl.tensor:
    """The gradient of the scores that went into a score function, from that of its result."""
    return tl.broadcast(_result(derivative, _inputs(scores, indices, grad, scatters), ()), grad)[0]


@triton.jit
def _inputs(score: tl.tensor, indices: Indices, grad: tl.tensor, scatters: tl.tensor) -> tl.tuple:
    rest = tl.cast(grad, tl.float32), tl.cast(scatters, tl.int1)
    return tl.cast(score, tl.float32), indices[0], indices[1], indices[2], indices[3], indices[4], rest[0], rest[1]


@triton.jit
def _result(function: Lowered, inputs: tl.tuple, earlier: tl.tuple) -> tl.tensor:
    values = _run_steps(function, inputs, earlier, _count_steps(function.CODE))
    return values[len(values) - 1]


@triton.jit
def _run_steps(function: Lowered, inputs: tl.tuple, values: tl.tuple, END: tl.constexpr) -> tl.tuple:
    """Goes on after the steps whose `values` are given."""
    CODE: tl.constexpr = function.CODE
    for place in tl.static_range(len(values), END):
        operands: tl.tuple = ()
        for position in tl.static_range(_count_operands(CODE, place)):
            operands += (values[_operand(CODE, place, position)],)
        values += (_run_step(function, inputs, operands, _step(CODE, place)),)
    return values


@triton.jit
def _run_step(function: Lowered, inputs: tl.tuple, operands: tl.tuple, STEP: tl.constexpr) -> tl.tensor:
    OP: tl.constexpr = _op(STEP)
    DTYPE: tl.constexpr = _dtype(STEP)
    if OP == "input":
        value = inputs[_detail(STEP, 0)]
    elif OP == "literal":
        value = tl.cast(_literal(STEP), DTYPE)
    elif OP == "number":
        value = function.floats[_detail(STEP, 0)] if tl.float32 == DTYPE else function.integers[_detail(STEP, 0)] >> 2
    elif OP == "size":
        value = reveal(function.tensors[_detail(STEP, 0)].sizes[_detail(STEP, 1)])
    elif OP == "load":
        pointers, inside = _locate(function.tensors[_detail(STEP, 0)], operands, 0)
        value = tl.load(pointers, inside, 0)
    elif OP == "scatter":
        value = operands[0]
        _scatter(function.tensors[_detail(STEP, 0)], operands)
    elif OP == "where":
        value = tl.where(operands[0], operands[1], operands[2])
    elif OP == "fma":
        value = fma(operands[0], operands[1], operands[2])
    elif len(operands) == 1:
        value = _unary(operands[0], OP)
    else:
        value = _binary(operands[0], operands[1], OP)
    return tl.cast(value, DTYPE)


@triton.jit
def _locate(tensor: Captured, operands: tl.tuple, FIRST: tl.constexpr) -> tl.tuple:
    """The pointers at the indices from FIRST on, and which of those lie inside the tensor."""
    pointers, inside = tensor.data, tl.cast(True, tl.int1)
    for axis in tl.static_range(len(tensor.sizes)):
        index, size = operands[FIRST + axis], reveal(tensor.sizes[axis])
        if index.dtype == tl.int32 and size.dtype == tl.int32:
            inside = inside & (index.to(tl.uint32) < size.to(tl.uint32))
        else:
            inside = inside & (index >= 0) & (index < size)
        stride = tensor.strides[axis] if axis == len(tensor.sizes) - 1 else reveal(tensor.strides[axis])
        pointers = pointers + index.to(tl.int64) * stride
    return pointers, inside


@triton.jit
def _scatter(tensor: Captured, operands: tl.tuple) -> None:
    """Sums first along any axis that no index follows."""
    pointers, inside = _locate(tensor, operands, 1)
    pointers, values = pointers + tl.zeros([1, 1], tl.int32), operands[0]
    for axis in tl.static_range(2):
        if pointers.shape[axis] == 1:
            values = tl.sum(values, axis, keep_dims=True)
    tl.atomic_add(pointers, values, inside & (values != 0), sem="relaxed")


@triton.jit
def _unary(x: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    if OP == "abs":
        x = tl.abs(x)
    elif OP == "floor":
        x = tl.floor(x)
    elif OP == "exp":
        x = tl.exp(x)
    elif OP == "exp2":
        x = tl.exp2(x)
    elif OP == "log":
        x = tl.log(x)
    elif OP == "log2":
        x = tl.log2(x)
    elif OP == "sqrt":
        x = tl.sqrt_rn(x)
    elif OP == "sin":
        x = tl.sin(x)
    elif OP == "cos":
        x = tl.cos(x)
    elif OP == "tanh":
        x = tanh(x)
    elif OP == "erf":
        x = tl.erf(x)
    elif OP == "least":
        x = tl.min(x, len(x.shape) - 1, keep_dims=len(x.shape) > 1)
    elif OP == "most":
        x = tl.max(x, len(x.shape) - 1, keep_dims=len(x.shape) > 1)
    else:
        tl.static_assert(OP == "cast" or OP == "detach")
    return x


@triton.jit
def _binary(a: tl.tensor, b: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    if OP == "add":
        value = a + b
    elif OP == "sub":
        value = a - b
    elif OP == "mul":
        value = a * b
    elif OP == "div":
        value = tl.div_rn(a, b)
    elif OP == "quotient":
        value = a // b
    elif OP == "and":
        value = a & b
    elif OP == "or":
        value = a | b
    elif OP == "xor":
        value = a ^ b
    elif OP == "shl":
        value = a << b
    elif OP == "shr":
        value = a >> b
    elif OP == "lt":
        value = a < b
    elif OP == "le":
        value = a <= b
    elif OP == "eq":
        value = a == b
    else:
        tl.static_assert(OP == "ne")
        value = a != b
    return value
