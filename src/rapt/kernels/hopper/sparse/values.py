"""The two warpgroups that multiply the weights by the values, each for half of the columns."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from rapt.kernels.common.arguments import locate
from rapt.kernels.common.results import store_partial
from rapt.kernels.common.sparse_rows import SparseCall, head_rows
from rapt.kernels.common.sparse_work import Shares, Stretch, part_of
from rapt.kernels.common.work import NONE
from rapt.kernels.hopper.accumulator import accumulator_layout, rescale
from rapt.kernels.hopper.channel import buffer, columns_of, release, wait_full
from rapt.kernels.hopper.compat import own_mma_wait, thread_barrier
from rapt.kernels.hopper.sparse.buffers import V_DIM, Buffers
from rapt.kernels.hopper.steering import aligned_rows

_COLUMNS = gl.constexpr(V_DIM // 2)


@gluon.jit
def weigh(
    call: SparseCall,
    shares: Shares,
    stretch: Stretch,
    first_head: gl.tensor,
    buffers: Buffers,
    HALF: gl.constexpr,
    G: gl.constexpr,
) -> None:
    # In two instructions, since ptxas refuses one that needs more registers than a thread has at the kernel's entry.
    OUT: gl.constexpr = accumulator_layout(_COLUMNS // 2)
    ROW: gl.constexpr = gl.SliceLayout(1, OUT)
    count = 0
    for token in range(stretch.first_token, stretch.end_token):
        part = part_of(call.lists, shares, stretch, token, G)
        out = gl.zeros([G.HEADS, _COLUMNS], gl.float32, OUT)
        for _ in range(part.first_block, part.end_block):
            wait_full(buffers.rows[0], count)
            wait_full(buffers.weights, count)
            out = rescale(out, buffer(buffers.decays, count).load(ROW))
            values = columns_of(buffers.rows[0], count, HALF, _COLUMNS)
            out = own_mma_wait(0, deps=[warpgroup_mma(buffer(buffers.weights, count), values, out, is_async=True)])
            thread_barrier()
            release(buffers.rows[0], count)
            release(buffers.weights, count)
            count += 1

        number = token - stretch.first_token
        wait_full(buffers.factors, number)
        out = out * buffer(buffers.factors, number).load(ROW)[:, None]
        thread_barrier()
        release(buffers.factors, number)
        if part.slot == NONE:
            _store_output(call, token, first_head, out, HALF)
        else:
            heads = head_rows(call, token, first_head + gl.arange(0, G.HEADS, ROW))
            columns = HALF * _COLUMNS + gl.arange(0, _COLUMNS, gl.SliceLayout(0, OUT))
            store_partial(shares.partials, part.slot, heads, columns, out, V_DIM)


@gluon.constexpr_function
def _runs_layout(run: int) -> gl.DistributedLinearLayout:
    """Like an accumulator's, in which a thread has runs of 2 columns, but with runs of 4 or 8."""
    lanes = {4: [8, 4], 8: [8, 16]}[run]
    columns = [1 << bit for bit in range(8) if 1 << bit not in lanes]
    registers = [[0, column] for column in columns] + [[8, 0]]
    threads = [[0, column] for column in lanes] + [[1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, threads, [[16, 0], [32, 0]], [], [64, 256])


@gluon.jit
def _store_output(
    call: SparseCall, token: gl.tensor, first_head: gl.tensor, out: gl.tensor, HALF: gl.constexpr
) -> None:
    """No shared memory is left to stage it, so two rounds of shuffles give each thread 16 bytes to store."""
    RUNS: gl.constexpr = _runs_layout(8)
    results = call.results.out
    out = gl.convert_layout(gl.convert_layout(out.to(results.data.dtype.element_ty), _runs_layout(4)), RUNS)
    heads = head_rows(call, token, first_head + gl.arange(0, out.shape[0], gl.SliceLayout(1, RUNS)))
    starts = aligned_rows(locate(results, 0, token, heads.head))
    columns = HALF * _COLUMNS + gl.arange(0, _COLUMNS, gl.SliceLayout(0, RUNS))
    gl.store(starts + columns[None, :], out, heads.real[:, None])
