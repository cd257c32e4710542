"""What the portable sparse kernels share: the constants of the head dims, and the scoring of a block of listed rows."""

import triton
import triton.language as tl

from rapt.kernels.common.arguments import constants
from rapt.kernels.common.softmax import score_unit
from rapt.kernels.common.sparse_rows import SparseParams, is_row, row_starts
from rapt.kernels.common.tiling import BlockConfig
from rapt.kernels.portable.blocking import held_chunks
from rapt.kernels.portable.blocks import Block, Width, load_block, row_products
from rapt.kernels.portable.scores import Scoring, cap, operand_dtype
from rapt.problem.sparse import SparseProblem


def sparse_widths(problem: SparseProblem, blocking: BlockConfig) -> tuple[Width, Width]:
    """The widths of the key and of the value, which is cut into the key's chunks, as far as it reaches."""
    chunk, rest = held_chunks(problem.dim, blocking)
    facts = blocking.step, operand_dtype(problem)
    key = constants(Width, problem.dim, chunk, rest, *facts)
    return key, constants(Width, problem.v_dim, chunk, rest if problem.v_dim > chunk else 0, *facts)


def sparse_scoring(problem: SparseProblem) -> Scoring:
    plain = problem.scale > 0 and problem.softcap is None and problem.dtype.itemsize == 2
    return Scoring(score_unit(problem.scale) if plain else None, problem.scale, problem.softcap, None, None, None, None)


@triton.jit
def score_rows(
    args: SparseParams, scoring: Scoring, q: Block, index: tl.tensor, PAGE_SIZE: tl.constexpr, K: tl.constexpr
) -> tl.tuple:
    """The rows that `index` names, their scores, and the soft cap's derivative."""
    real = is_row(args.pool, index)
    kv = load_block(args.pool.kv, row_starts(args.pool, index, PAGE_SIZE), real, K)
    scores, slope = cap(head_products(q, kv, K), scoring.scale, scoring)  # S = Q K^T
    return kv, tl.where(real[None, :], scores, float("-inf")), slope


@triton.jit
def head_products(a: Block, b: Block, W: tl.constexpr) -> tl.tensor:
    """`row_products`, but in fp32 each step sums from 0: a GPU would add the whole head in one chain, and err more."""
    if W.STEP > 0 and W.OPERAND == "fp32":
        products = tl.zeros([a.starts.shape[0], b.starts.shape[0]], tl.float32)
        for first in range(0, W.DIM, W.STEP):
            columns = (tl.arange(0, W.STEP) + first)[None, :]
            left, right = _load_step(a, columns, W), _load_step(b, columns, W)
            step = tl.dot(left, right.T, input_precision="ieee")
            # Triton would fold a plain addition back into the product.
            products = tl.fma(step, tl.full(step.shape, 1.0, tl.float32), products)
    else:
        products = row_products(a, b, W)
    return products


@triton.jit
def _load_step(block: Block, columns: tl.tensor, W: tl.constexpr) -> tl.tensor:
    stored = block.wanted[:, None] & (columns < W.DIM)
    return tl.load(block.starts[:, None] + columns * block.stride, stored, 0.0).to(tl.float32)
