"""Mends what would stop Triton's interpreter from running the kernels. Compiled kernels never meet this."""

from typing import Any

import triton
import triton.language as tl

from rapt.runtime.releases import triton_is_before


def mend() -> None:
    if not triton.knobs.runtime.interpret:
        return
    _spread_comparisons_as_booleans()
    if triton_is_before(3, 9) and not triton_is_before(3, 7):
        _unwrap_tensors()


def _unwrap_tensors() -> None:
    """A constant plus a tensor comes out as a constant that holds a tensor, which no operation then takes."""
    from triton.runtime.interpreter import interpreter_semantic

    convert = interpreter_semantic.to_tensor

    def unwrap_and_convert(value: Any, check_type: bool = True) -> Any:
        holds_tensor = isinstance(value, tl.constexpr) and isinstance(value.value, tl.tensor)
        return value.value if holds_tensor else convert(value, check_type)

    interpreter_semantic.to_tensor = unwrap_and_convert


def _spread_comparisons_as_booleans() -> None:
    """A comparison of scalars keeps its operands' type when it meets a block, and is then no use as a mask."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def splat_by_data(builder: InterpreterBuilder, block_type: tl.block_type, scalar: Any) -> TensorHandle:
        return splat(builder, block_type, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    InterpreterBuilder.create_splat = splat_by_data
