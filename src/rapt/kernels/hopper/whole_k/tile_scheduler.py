"""A program finds its own tile and clears a share of the padding: the planner would take as long as the attention."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import entry, reveal
from rapt.kernels.common.lengths import Batch, load_sequences
from rapt.kernels.common.mask import Sequence, tile_blocks
from rapt.kernels.common.ownership import owned
from rapt.kernels.common.params import FwdParams
from rapt.kernels.common.results import Rows
from rapt.kernels.common.tile_scheduler import NONE, WorkTile
from rapt.kernels.common.tiles import tile_at
from rapt.kernels.gluon.ptx import pinned, pinned_table
from rapt.kernels.gluon.row_copy import clear_strip, strip_rows


@gluon.jit
def _entry(S: gl.constexpr) -> gl.tensor:
    return gl.program_id(2 if S.CROWDED else 1)


@gluon.jit
def _place(S: gl.constexpr) -> gl.tensor:
    """This program's place. The last tiles go first, since under a causal window they take longest."""
    AXIS: gl.constexpr = 1 if S.CROWDED else 2
    return gl.num_programs(AXIS) - 1 - gl.program_id(AXIS)


@gluon.jit
def own_work_tile(args: FwdParams, batch: Batch, G: gl.constexpr, S: gl.constexpr) -> WorkTile:
    """This program's work tile, whose rows may lie past the request's end."""
    if batch.queries.offsets is None:
        request, m_block = _entry(S), _place(S)
    else:
        lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        request, m_block = tile_at(batch, batch.queries, _place(S), G.BLOCK_M, G.GROUP, lanes)
    sequence, none = load_sequences(batch, request, MARK_OVERLONG=S.HAS_LENGTHS), gl.to_tensor(NONE)
    if S.HAS_LENGTHS:  # pinned, to spare the main loop's registers
        request, m_block, sequence = pinned(request), pinned(m_block), Sequence(*[pinned(field) for field in sequence])
    first, end = tile_blocks(m_block, sequence, args.window, G)
    return WorkTile(request, gl.program_id(0), m_block * G.BLOCK_M, first, end, sequence, none, none, none)


@gluon.jit
def clear_padding(args: FwdParams, batch: Batch, tile: WorkTile, G: gl.constexpr, S: gl.constexpr) -> None:
    """Clears the padding in one tile's worth of the stored rows, whichever requests they belong to."""
    if batch.queries.offsets is not None or batch.queries.lens is not None:
        stored = Sequence(0, reveal(batch.queries.longest), 0, 0)
        # Pinned, or the addresses would be kept through the main loop for the results, and spill.
        request, head = pinned(_entry(S)), pinned(tile.head)
        rows = strip_rows(_place(S) * G.BLOCK_M, head, stored, 0, G.BLOCK_M, G)
        if batch.queries.offsets is None:
            is_padding = rows.token >= tile.sequence.q_len
        else:
            is_padding = ~owned(batch, batch.queries, rows.token)
        padding = Rows(rows.in_tile, rows.token, rows.head, rows.real & is_padding)
        clear_strip(args.results.out, request, padding, S.V_DIM)
        if args.results.lse is not None:
            at = entry(pinned_table(args.results.lse), (request, rows.token, rows.head))
            gl.store(at, float("-inf"), padding.real)
