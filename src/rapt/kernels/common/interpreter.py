"""Mends what would stop Triton's interpreter from running the kernels. Compiled kernels never meet this."""

from typing import Any

import triton
import triton.language as tl

from rapt.kernels.common.release import RELEASE


def mend() -> None:
    if triton.knobs.runtime.interpret and RELEASE >= (3, 9):
        _spread_comparisons_as_booleans()


def _spread_comparisons_as_booleans() -> None:
    """A comparison of scalars keeps its operands' type when it meets a block, and a load refuses such a mask."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def splat_by_data(builder: InterpreterBuilder, block_type: tl.block_type, scalar: Any) -> TensorHandle:
        return splat(builder, block_type, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    InterpreterBuilder.create_splat = splat_by_data
