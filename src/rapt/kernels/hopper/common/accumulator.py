"""One warpgroup's fp32 accumulator: how it lies in registers, and how it follows the softmax's `row_max`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# `row_max` may lag by this much, so that rescaling is rare. Weights may then reach 2**SLACK, which fp16 still holds.
SLACK = gl.constexpr(6)


@gluon.constexpr_function
def accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def _rescale_assembly(registers: int) -> str:
    # An accumulator's registers alternate between a thread's two rows, two at a time.
    first, second = f"${2 * registers}", f"${2 * registers + 2}"
    products = " ".join(f"mul.f32 ${i}, ${i}, {second if i & 2 else first};" for i in range(registers))
    return (
        f"{{ .reg .pred p; setp.eq.f32 p, {first}, 1.0; setp.eq.and.f32 p, {second}, 1.0, p; "
        f"vote.sync.all.pred p, p, 0xffffffff; @p bra.uni unchanged; {products} unchanged: }}"
    )


@gluon.constexpr_function
def _rescale_constraints(registers: int) -> str:
    return ",".join(["=f"] * registers + [str(i) for i in range(registers)] + ["f"] * registers)


@gluon.jit
def rescale(out: gl.tensor, row_scale: gl.tensor) -> gl.tensor:
    """Multiplies the rows, unless all of the warp's factors are 1. Gluon has no branch for a single warp."""
    N: gl.constexpr = out.shape[1] // 2
    operands = [out, row_scale[:, None]]
    return gl.inline_asm_elementwise(_rescale_assembly(N), _rescale_constraints(N), operands, gl.float32, False, N)
