"""Bytes from an accumulator, four to a word: the form that an e4m3 product takes from registers.

A thread holds columns 2 b + c and 8 + 2 b + c of each 16, where the operand has 4 b to 4 b + 3. The columns are not
moved: the other operand is stored in that order.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def in_quads(values: gl.tensor) -> gl.tensor:
    """[rows, columns / 4] words of the values, rounded to unsigned bytes. LLVM would carry bytes one by one.

    ptxas makes two instructions of this.
    """
    ROUND: gl.constexpr = (
        "{ .reg .s32 a, b, c, d; cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; "
        "cvt.rni.s32.f32 d, $4; cvt.pack.sat.u8.s32.b32 c, d, c, 0; cvt.pack.sat.u8.s32.b32 $0, b, a, c; }"
    )
    ROWS: gl.constexpr = values.shape[0]
    COLUMNS: gl.constexpr = values.shape[1]
    quads = values.reshape([ROWS, COLUMNS // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4)).reshape([ROWS, COLUMNS // 4, 2, 2])
    even, odd = quads.split()
    first, third = even.split()
    second, fourth = odd.split()
    return gl.inline_asm_elementwise(ROUND, "=r,f,f,f,f", [first, second, third, fourth], gl.int32, False, 1)


@gluon.jit
def quads_as_operand(quads: gl.tensor, OUT: gl.constexpr) -> gl.tensor:
    """The A operand of a product whose result has the layout OUT, at the cost of no instruction."""
    even = gl.join(quads.to(gl.int8), (quads >> 16).to(gl.int8))
    odd = gl.join((quads >> 8).to(gl.int8), (quads >> 24).to(gl.int8))
    values = gl.join(even, odd).reshape([quads.shape[0], 4 * quads.shape[1]]).to(gl.float8e4nv, bitcast=True)
    return gl.convert_layout(values, gl.DotOperandLayout(0, OUT, 4), assert_trivial=True)
