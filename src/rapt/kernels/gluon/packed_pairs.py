"""16-bit values of an accumulator, two to a word: the form that a product takes from registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def paired(values: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """[rows, columns / 2] words of rounded values. LLVM would put the rounding off, and unpack where paths meet."""
    ROUND: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if DTYPE == gl.float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    halves = values.reshape([values.shape[0], values.shape[1] // 2, 2]).split()
    return gl.inline_asm_elementwise(ROUND, "=r,f,f", [halves[0], halves[1]], gl.int32, False, 1)


@gluon.jit
def unpaired(pairs: gl.tensor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The 16-bit values of `paired` words, at the cost of no instruction."""
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).reshape([pairs.shape[0], 2 * pairs.shape[1]])
    return gl.convert_layout(halves.to(DTYPE, bitcast=True), LAYOUT, assert_trivial=True)


@gluon.jit
def as_operand(pairs: gl.tensor, DTYPE: gl.constexpr, OUT: gl.constexpr) -> gl.tensor:
    """`paired` words as the A operand of a product whose result has the layout OUT."""
    return unpaired(pairs, DTYPE, gl.DotOperandLayout(0, OUT, 2))


@gluon.jit
def as_floats(pairs: gl.tensor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """`paired` words as fp32. Not pure, or LLVM would unpack them as they are made, which doubles their registers."""
    FP16: gl.constexpr = "{ .reg .f16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    WIDEN: gl.constexpr = FP16 if DTYPE == gl.float16 else "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    low, high = gl.inline_asm_elementwise(WIDEN, "=&f,=f,r", [pairs], (gl.float32, gl.float32), False, 1)
    values = gl.join(low, high).reshape([pairs.shape[0], 2 * pairs.shape[1]])
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)
