"""One warpgroup's fp32 accumulator: how it lies in registers, and how it follows the softmax's `row_max`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.results import Rows
from rapt.kernels.common.tile_scheduler import Partials, partial_rows
from rapt.kernels.gluon.ptx import scheduling_fence

# `row_max` may lag by this much, so that rescaling is rare. Weights may then reach 2**SLACK, which fp16 still holds.
SLACK = gl.constexpr(6)


@gluon.constexpr_function
def accumulator_layout(columns: int, operand_bits: int = 16) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // operand_bits])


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


@gluon.jit
def add_earlier(
    out: gl.tensor,
    shares: gl.tuple,
    partials: Partials,
    slot: gl.tensor,
    rows: Rows,
    FIRST: gl.constexpr,
    MOST_COLUMNS: gl.constexpr,
    V_DIM: gl.constexpr,
) -> gl.tensor:
    """`combine_pair` of the result in a slot and `out`, which has the columns from FIRST on, given their shares.

    A wide accumulator leaves registers to load only MOST_COLUMNS at a time.
    """
    ROWS: gl.constexpr = out.shape[0]
    COLUMNS: gl.constexpr = out.shape[1]
    LAYOUT: gl.constexpr = out.type.layout
    if COLUMNS <= MOST_COLUMNS:
        ROW: gl.constexpr = gl.SliceLayout(1, LAYOUT)
        in_tile, real, earlier_share, share = [
            gl.convert_layout(x, ROW, True)[:, None] for x in (rows.in_tile, rows.real, shares[0], shares[1])
        ]
        columns = FIRST + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
        earlier = gl.load(
            partials.out + partial_rows(partials, slot, in_tile) * V_DIM + columns, real & (columns < V_DIM), 0.0
        )
        # Not pure, or LLVM would put it off, and keep all that was loaded in registers.
        ADD: gl.constexpr = "{ .reg .f32 t; mul.rn.f32 t, $3, $4; fma.rn.f32 $0, $1, $2, t; }"
        combined = gl.inline_asm_elementwise(
            ADD, "=f,f,f,f,f", [out, share, earlier, earlier_share], gl.float32, False, 1
        )
        scheduling_fence(slot)
    else:
        HALF: gl.constexpr = accumulator_layout(COLUMNS // 2)
        left, right = out.reshape([ROWS, 2, COLUMNS // 2]).permute([0, 2, 1]).split()
        left = add_earlier(
            gl.convert_layout(left, HALF, True), shares, partials, slot, rows, FIRST, MOST_COLUMNS, V_DIM
        )
        right = add_earlier(
            gl.convert_layout(right, HALF, True),
            shares,
            partials,
            slot,
            rows,
            FIRST + COLUMNS // 2,
            MOST_COLUMNS,
            V_DIM,
        )
        combined = gl.convert_layout(gl.join(left, right).permute([0, 2, 1]).reshape([ROWS, COLUMNS]), LAYOUT, True)
    return combined
