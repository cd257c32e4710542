"""The kernel for dK and dV. A program takes a block of keys and visits the rows that see it, of all the group's heads.

Its scores are [keys, rows], so that both products that follow take them as they lie in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Geometry, Reach, View, locate, view
from rapt.kernels.common.block_lists import block_at, own_positions
from rapt.kernels.common.lengths import load_sequences
from rapt.kernels.common.mask import Sequence, end_token, first_token
from rapt.kernels.common.places import key_places
from rapt.kernels.common.results import tile_rows
from rapt.kernels.common.tiles import tile_at
from rapt.kernels.common.tiling import BlockConfig
from rapt.kernels.portable.backward.pairs import Inputs, differentiate, load_keys, load_queries, shared_arguments
from rapt.kernels.portable.blocks import Width, accumulate, store_sums, zero_sums
from rapt.problem.spec import Operands, Problem
from rapt.runtime.launch import launch_kernel


@triton.jit(do_not_specialize=["places"])
def backward_dkv(dk: View, dv: View, places: tl.tensor, inputs: Inputs, G: Geometry, K: Width, V: Width) -> None:
    kv_head, place = tl.program_id(0) // places, tl.program_id(0) % places
    request, block = tile_at(inputs.batch, inputs.batch.keys, place, G.BLOCK_N)
    sequence = load_sequences(inputs.batch, request)
    if block * G.BLOCK_N < sequence.kv_len:
        key = tl.arange(0, G.BLOCK_N) + block * G.BLOCK_N
        keys = load_keys(inputs, request, sequence, kv_head, key, (0, sequence.q_len - 1), K, V)
        first_row, end_row, inner_first, inner_end = _row_ranges(block * G.BLOCK_N, sequence, inputs.window, G)

        dk_sums, dv_sums = zero_sums(G.BLOCK_N, K), zero_sums(G.BLOCK_N, V)
        STEP: tl.constexpr = G.BLOCK_M if inputs.lists is None else 1
        if inputs.lists is not None:  # which count whole tiles
            first_row, end_row = first_row // G.BLOCK_M, tl.cdiv(end_row, G.BLOCK_M)
        own, positions = own_positions(inputs.lists, request, sequence.kv_start, kv_head, block, (first_row, end_row))
        for position in range(positions[0], positions[1], STEP):
            listed, is_partial = block_at(inputs.lists, own, position)
            row = listed * (G.BLOCK_M // STEP)
            rows = tile_rows(row, tl.arange(0, G.BLOCK_M), kv_head, sequence, G)
            queries = load_queries(inputs, request, sequence, rows, K, V)
            on_edge = (inner_first > row) | (inner_end < row + G.BLOCK_M)
            derivatives = differentiate(inputs, request, sequence, queries, keys, on_edge, is_partial, 0, G, K, V)
            dv_sums = accumulate(dv_sums, derivatives.p, queries.d_out, V)  # dV += P^T dO
            dk_sums = accumulate(dk_sums, derivatives.products, queries.q, K)  # dK += dS^T Q

        stored, real = sequence.kv_start + key, key < sequence.kv_len
        gain = 1.0 if inputs.scoring.dropout.seed is None else inputs.scoring.dropout.gain
        store_sums(dk, locate(dk, request, stored, kv_head), real, dk_sums, inputs.scoring.scale, K)
        store_sums(dv, locate(dv, request, stored, kv_head), real, dv_sums, gain, V)


@triton.jit
def _row_ranges(first: tl.tensor, sequence: Sequence, window: Reach, G: tl.constexpr) -> tl.tuple:
    """The rows that see any of the block of keys from `first` on, and those that see all of it, if all is stored."""
    last = tl.minimum(first + G.BLOCK_N, sequence.kv_len) - 1
    inner_end = tl.where(first + G.BLOCK_N <= sequence.kv_len, end_token(first, sequence, window), 0)
    any_seen = first_token(first, sequence, window) * G.GROUP, end_token(last, sequence, window) * G.GROUP
    return any_seen[0], any_seen[1], first_token(last, sequence, window) * G.GROUP, inner_end * G.GROUP


def launch(problem: Problem, blocking: BlockConfig, operands: Operands, stats: Tensor) -> None:
    gradients = operands.gradients
    assert gradients is not None
    if places := key_places(problem, blocking.keys):
        arguments = shared_arguments(problem, blocking, operands, stats, problem.group)
        grid = places * problem.kv_heads, blocking.slices
        launch_kernel(backward_dkv, grid, view(gradients.k), view(gradients.v), places, **arguments)
