"""A partition's own copy of the arguments. Arithmetic on them is otherwise hoisted to the entry, and spills."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import Table, View
from rapt.kernels.common.lengths import Axis
from rapt.kernels.common.results import Results
from rapt.kernels.common.sparse_rows import Lists, Pool, SparseParams
from rapt.kernels.common.sparse_scheduler import Shares
from rapt.kernels.common.tile_scheduler import Partials
from rapt.kernels.gluon.ptx import from_here


@gluon.jit
def _own(code: gl.tensor) -> gl.tensor:
    return from_here(code) if code.dtype == gl.int32 else code


@gluon.jit
def _own_rows(rows: View) -> View:
    strides: gl.tuple = [_own(gl.to_tensor(stride)) for stride in rows.strides]
    return View(rows.data, strides)


@gluon.jit
def _own_table(table: Table) -> Table:
    return Table(table.data, [_own(stride) for stride in table.strides])


@gluon.jit
def with_own_arguments(MAINLOOP: gl.constexpr, args: SparseParams, shares: Shares, others: gl.tuple) -> None:
    """In one expression, since Triton turns constexpr fields into tensors when a record is assigned or returned."""
    MAINLOOP(
        SparseParams(
            _own_rows(args.q),
            Results(
                _own_rows(args.results.out),
                None if args.results.lse is None else _own_table(args.results.lse),
                args.results.sinks,
            ),
            Lists(
                View(args.lists.indices.data, (_own(args.lists.indices.strides[0]), args.lists.indices.strides[1])),
                Axis(
                    None if args.lists.spans.offsets is None else _own_table(args.lists.spans.offsets),
                    None,
                    _own(args.lists.spans.step),
                    _own(args.lists.spans.longest),
                ),
                args.lists.tokens,
            ),
            Pool(
                args.pool.kv,
                args.pool.extra,
                _own(args.pool.kv_rows),
                _own(args.pool.rows),
                args.pool.known,
                args.pool.format,
            ),
            _own(args.heads),
            args.key_stats,
        ),
        Shares(
            _own(shares.workers),
            shares.split_cost,
            shares.slot_tokens,
            Partials(
                shares.partials.out, shares.partials.lse, _own(shares.partials.rows), _own(shares.partials.stride)
            ),
        ),
        *others,
    )
