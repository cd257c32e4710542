"""What rounding took from each row's LSE, in a call with a bias or a score function.

Beside a bias of -1e9 on all n keys of a row, log(n) rounds to nothing, and each key would weigh 1, not 1/n. Only a tile
with such a row visits its keys. The result is a third plane of `stats`.
"""

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Geometry
from rapt.kernels.common.lengths import load_sequences
from rapt.kernels.common.mask import tile_blocks, token_span
from rapt.kernels.common.places import query_places
from rapt.kernels.common.results import tile_rows
from rapt.kernels.common.softmax import LN_2, LOG2_E
from rapt.kernels.common.tiles import tile_at
from rapt.kernels.common.tiling import BlockConfig
from rapt.kernels.portable.backward.pairs import Inputs, load_keys, load_queries, locate_remainders, shared_arguments
from rapt.kernels.portable.blocks import Width, row_products
from rapt.kernels.portable.scores import Pairs, bias_and_mask, cap, hide
from rapt.problem.spec import Operands, Problem
from rapt.runtime.launch import launch_kernel

# From here on, an LSE's rounding error shows in the weights.
_COARSE = tl.constexpr(2.0**8)
_EPSILON = tl.constexpr(2.0**-23)


@triton.jit(do_not_specialize=["places"])
def backward_remainders(places: tl.tensor, inputs: Inputs, G: Geometry, K: Width, V: Width) -> None:
    work = tl.program_id(0)
    kv_head, place = work // G.GROUP // places, work // G.GROUP % places
    request, token_tile = tile_at(inputs.batch, inputs.batch.queries, place, G.BLOCK_M)
    sequence = load_sequences(inputs.batch, request)
    tile = token_tile * G.GROUP + work % G.GROUP
    rows = tile_rows(tile * G.BLOCK_M, tl.arange(0, G.BLOCK_M), kv_head, sequence, G)
    queries = load_queries(inputs, request, sequence, rows, K, V)
    coarse = (tl.abs(queries.lse) >= _COARSE) & (queries.lse != float("inf"))
    row_sum = tl.zeros([G.BLOCK_M], tl.float32)
    if tl.max(coarse.to(tl.int32)) != 0:
        tokens = token_span(tile * G.BLOCK_M, G.BLOCK_M, sequence, G)
        first_block, end_block = tile_blocks(tile, sequence, inputs.window, G)
        for block in range(first_block, end_block):
            keys = load_keys(
                inputs, request, sequence, kv_head, tl.arange(0, G.BLOCK_N) + block * G.BLOCK_N, tokens, K, V
            )
            scores, _ = cap(row_products(queries.q, keys.k, K), inputs.scoring.scale, inputs.scoring)  # S = Q K^T
            pairs = Pairs(request, sequence, rows, keys.keys)
            scores = bias_and_mask(scores, inputs.scoring, pairs, inputs.window, True, 1, G)
            scores = hide(scores, inputs.scoring, pairs, inputs.window, True, 1)
            row_sum += tl.sum(tl.exp2((scores - queries.lse[:, None]) * LOG2_E), 1)
    remainder = tl.log2(row_sum) * LN_2
    # The LSE may count a sink, or more keys than this call's, so only what rounding can explain is put back.
    remainder = tl.where(coarse & (tl.abs(remainder) <= tl.abs(queries.lse) * _EPSILON), remainder, 0.0)
    tl.store(locate_remainders(inputs.stats, request, sequence, rows), remainder, rows.real)


def launch(problem: Problem, blocking: BlockConfig, operands: Operands, stats: Tensor) -> None:
    if problem.may_offset_rows and (places := query_places(problem, blocking.rows)):
        arguments = shared_arguments(problem, blocking, operands, stats, problem.group)
        launch_kernel(backward_remainders, (places * problem.heads,), places, **arguments)
