"""Dropout on an accumulator, in few instructions. `common.dropout` defines what is dropped."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.dropout import Dropout, least_kept


@gluon.jit
def where_kept(dropout: Dropout, bits: gl.tensor, if_kept: gl.tensor, if_dropped: gl.tensor) -> gl.tensor:
    """`bits` are the products of row and column codes.

    It is assembly, since LLVM would gather the comparisons into bit fields, and take those apart again.
    """
    SELECT: gl.constexpr = "{ .reg .pred p; setp.ge.u32 p, $1, $2; selp.f32 $0, $3, $4, p; }"
    operands = bits, least_kept(dropout), if_kept, gl.to_tensor(if_dropped)
    return gl.inline_asm_elementwise(SELECT, "=f,r,r,f,f", operands, gl.float32, True, 1)
