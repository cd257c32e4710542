"""The Hopper backward kernel and its launcher.

A program keeps a block of keys, and the gradients of its K and V, on chip. It sweeps the query tiles of its heads and
adds each one's share of dQ to fp32 sums in L2; in a fixed order of key blocks, if the bits must repeat.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from rapt.kernels.common.arguments import View, band_reach, constants, locate, opaque, view
from rapt.kernels.common.chain import launch_options
from rapt.kernels.common.lengths import batch_record
from rapt.kernels.common.stats import Stats, stats_record
from rapt.kernels.hopper.backward.consumer import consume
from rapt.kernels.hopper.backward.sums import top_row
from rapt.kernels.hopper.backward.transfer import Channels, Turns, add_query_gradients, stream_stats, stream_tiles
from rapt.kernels.hopper.backward.work import TOKENS, Block, Grid, own_block
from rapt.kernels.hopper.boxes import bounded_descriptor
from rapt.kernels.hopper.channel import UNSWIZZLED, arm, open_inlet, open_outlet, open_ring, open_statistics
from rapt.kernels.hopper.compat import thread_barrier
from rapt.kernels.hopper.scoring import Scoring, scoring_record
from rapt.problem.places import key_places, query_places
from rapt.problem.spec import Operands, Problem
from rapt.problem.tiling import KeySweep, backward_widths

# The sums are added as rows of the widest TMA box.
_SUM_COLUMNS = 256


class Shape(NamedTuple):
    """Compile-time constants. TMA pads the head dims with zeros to the widths."""

    KEYS: Any
    DIM: Any
    V_DIM: Any
    K_WIDTH: Any
    V_WIDTH: Any
    Q_STAGES: Any
    D_OUT_STAGES: Any
    D_Q_STAGES: Any
    WINDOWED: Any


@gluon.jit(do_not_specialize=["share_rows"])
def hopper_backward(
    grid: Grid,
    scoring: Scoring,
    stats: Stats,
    turns: Turns,
    d_k: View,
    d_v: View,
    share_rows: gl.tensor,
    scale: gl.tensor,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    sums: tma.tensor_descriptor,
    S: Shape,
) -> None:
    DTYPE: gl.constexpr = k.dtype
    channels = Channels(
        arm(open_inlet(DTYPE, 1, S.KEYS, S.K_WIDTH)),
        arm(open_inlet(DTYPE, 1, S.KEYS, S.V_WIDTH)),
        arm(open_ring(DTYPE, S.Q_STAGES, TOKENS, S.K_WIDTH, 0)),
        arm(open_ring(DTYPE, S.D_OUT_STAGES, TOKENS, S.V_WIDTH, S.Q_STAGES)),
        arm(open_statistics(2, TOKENS, S.Q_STAGES + S.D_OUT_STAGES)),
        arm(open_outlet(S.D_Q_STAGES, sums.block_shape[0], sums.block_shape[1], sums.block_shape[2])),
    )
    block = own_block(grid, S.KEYS, turns.counters is not None)
    gl.warp_specialize(
        [
            (_consume_and_store, (block, grid, scoring, channels, d_k, d_v, share_rows, scale, S)),
            (stream_tiles, (block, channels, q, k, v, d_out)),
            (stream_stats, (block, channels.stats, stats)),
            (add_query_gradients, (block, channels.d_q, sums, turns, 0, S.KEYS)),
            (add_query_gradients, (block, channels.d_q, sums, turns, 1, S.KEYS)),
        ],
        [1, 1, 1, 1],
        [24, 24, 24, 24],
    )


@gluon.jit
def _consume_and_store(
    block: Block,
    grid: Grid,
    scoring: Scoring,
    channels: Channels,
    d_k: View,
    d_v: View,
    share_rows: gl.tensor,
    scale: gl.tensor,
    S: Shape,
) -> None:
    k_sums, v_sums = consume(block, grid.band, scoring, channels, S.WINDOWED)
    if scoring.dropout.seed is not None:
        v_sums = v_sums * scoring.dropout.gain
    thread_barrier()
    _store(d_k, share_rows, k_sums * scale, channels.k.buffers.index(0), block, S.DIM)
    _store(d_v, share_rows, v_sums, channels.v.buffers.index(0), block, S.V_DIM)


@gluon.jit
def _store(
    target: View,
    share_rows: gl.tensor,
    sums: gl.tensor,
    staging: gl.shared_memory_descriptor,
    block: Block,
    DIM: gl.constexpr,
) -> None:
    if target.data.dtype.element_ty != gl.float32:
        # Through shared memory, so that each thread stores 16 bytes at a time.
        staging.store(sums.to(staging.dtype))
        thread_barrier()
        sums = staging.load(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
    LAYOUT: gl.constexpr = sums.type.layout
    KEYS: gl.constexpr = sums.shape[0]
    key = top_row(block.key, block.sequence.kv_len, KEYS) + gl.arange(0, KEYS, gl.SliceLayout(1, LAYOUT))
    starts = locate(target, block.request, block.sequence.kv_start + key, block.kv_head)
    starts = gl.multiple_of(starts + block.share.to(gl.int64) * share_rows * DIM, 16)
    columns = gl.arange(0, sums.shape[1], gl.SliceLayout(0, LAYOUT))
    gl.store(starts[:, None] + columns[None, :], sums, (key >= block.key)[:, None] & (columns < DIM)[None, :])


def _sums_descriptor(sums: Tensor, dim: int, width: int) -> TensorDescriptor:
    """A row holds 16 columns of one warp's tokens. Rows of padding lie outside it: these additions can saturate L2."""
    box = [TOKENS.value // 16, width // 16, _SUM_COLUMNS]
    real = sums.view(-1, *box[1:])[:, : -(-dim // 16)]
    return TensorDescriptor.from_tensor(real, box, UNSWIZZLED.value)


def launch(
    problem: Problem,
    sweep: KeySweep,
    operands: Operands,
    stats: Tensor,
    sums: Tensor,
    counters: Tensor | None,
    shares: tuple[Tensor, Tensor] | None,
) -> None:
    """`sums` and `counters` start at zero. With `shares`, which have a leading axis for them, dK and dV go there."""
    gradients = operands.gradients
    assert gradients is not None
    entries = problem.kv_entries
    lanes, places = problem.kv_heads * sweep.shares, key_places(problem, sweep.keys) // entries
    counts = entries * lanes, lanes, places, sweep.closing, sweep.shares, problem.group
    d_k, d_v = (gradients.k, gradients.v) if shares is None else (part[0] for part in shares)
    widths = backward_widths(problem)
    hopper_backward[(entries * lanes * places,)](
        Grid(batch_record(problem, operands.lengths), band_reach(problem), *map(opaque, counts)),
        scoring_record(problem, operands),
        stats_record(problem, operands, stats),
        Turns(counters, opaque(query_places(problem, TOKENS.value))),
        view(d_k),
        view(d_v),
        gradients.k.numel() // problem.dim,
        problem.scale,
        bounded_descriptor(operands.q, TOKENS.value),
        bounded_descriptor(operands.k, sweep.keys),
        bounded_descriptor(operands.v, sweep.keys),
        bounded_descriptor(gradients.out, TOKENS.value),
        _sums_descriptor(sums, problem.dim, widths[0]),
        constants(Shape, sweep.keys, problem.dim, problem.v_dim, *widths, *sweep.stages, problem.band.left is not None),
        num_warps=8,
        **launch_options(chained=False, registers=168),
    )
