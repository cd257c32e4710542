"""Keeps each warp partition's arithmetic inside it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import Reach
from rapt.kernels.common.call import Call
from rapt.kernels.common.work import DenseList, Work


@gluon.jit
def _copies(values: gl.tuple) -> gl.tuple:
    return [gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, False, 1) for value in values]


@gluon.jit
def partition(ROLE: gl.constexpr, call: Call, arguments: gl.tuple) -> None:
    """Runs a role on a copy of the call, made by moves that LLVM cannot see through.

    It would otherwise hoist what all partitions derive from the call to the kernel's entry, where that has to outlive
    the partition with the fewest registers, and spills.
    """
    work = call.work
    if call.work.dense is not None:
        work = Work(None, None, DenseList(*_copies(call.work.dense)))
    band = Reach(*_copies(call.band))
    ROLE(Call(call.q, call.results, work, band, call.page_table, call.tree, call.tree_width), *arguments)
