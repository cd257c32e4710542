"""What the portable sparse kernels share: the constants of the head dims, and the scoring of a block of listed rows."""

import triton
import triton.language as tl

from rapt.kernels.common.arguments import constants
from rapt.kernels.common.softmax import score_unit
from rapt.kernels.common.sparse_rows import Pool, SparseParams, is_row, row_starts
from rapt.kernels.common.tiling import BlockConfig
from rapt.kernels.portable.blocking import held_chunks
from rapt.kernels.portable.blocks import Block, Width, load_block, row_products
from rapt.kernels.portable.scores import Scoring, cap, operand_dtype
from rapt.kernels.portable.sparse.fp8_rows import find_rows, load_columns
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
    if args.pool.format is None:
        kv = load_block(args.pool.kv, row_starts(args.pool, index, PAGE_SIZE), real, K)
        products = head_products(q, kv, K)  # S = Q K^T
    else:
        kv, products = _fp8_products(args.pool, q, index, real, PAGE_SIZE, K)
    scores, slope = cap(products, scoring.scale, scoring)
    return kv, tl.where(real[None, :], scores, float("-inf")), slope


@triton.jit
def _fp8_products(
    pool: Pool, q: Block, index: tl.tensor, real: tl.tensor, PAGE_SIZE: tl.constexpr, K: tl.constexpr
) -> tl.tuple:
    """The dequantised rows in this program's columns, and Q K^T."""
    rows = find_rows(pool, index, PAGE_SIZE)
    chunks: tl.tuple = (load_columns(pool, rows, tl.program_id(1) * K.CHUNK if K.STEP > 0 else 0, K.CHUNK, K),)
    if K.REST > 0:
        chunks = (chunks[0], load_columns(pool, rows, K.CHUNK, K.REST, K))
    kv = Block(rows.starts, 1, real, chunks)
    if K.STEP > 0:
        products = tl.zeros([q.starts.shape[0], index.shape[0]], tl.float32)
        for first in range(0, K.DIM, K.STEP):
            left = _load_step(q, (tl.arange(0, K.STEP) + first)[None, :], K).to(tl.dtype(K.OPERAND))
            products = _add_step(products, left, load_columns(pool, rows, first, K.STEP, K))
    else:
        products = row_products(q, kv, K)
    return kv, products


@triton.jit
def head_products(a: Block, b: Block, W: tl.constexpr) -> tl.tensor:
    """`row_products`, but in fp32 each step sums from 0: a GPU would add the whole head in one chain, and err more."""
    if W.STEP > 0 and W.OPERAND == "fp32":
        products = tl.zeros([a.starts.shape[0], b.starts.shape[0]], tl.float32)
        for first in range(0, W.DIM, W.STEP):
            columns = (tl.arange(0, W.STEP) + first)[None, :]
            products = _add_step(products, _load_step(a, columns, W), _load_step(b, columns, W))
    else:
        products = row_products(a, b, W)
    return products


@triton.jit
def _add_step(products: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    step = tl.dot(left, right.T, input_precision="ieee")
    # Triton would fold a plain addition back into the product.
    return tl.fma(step, tl.full(step.shape, 1.0, tl.float32), products)


@triton.jit
def _load_step(block: Block, columns: tl.tensor, W: tl.constexpr) -> tl.tensor:
    stored = block.wanted[:, None] & (columns < W.DIM)
    return tl.load(block.starts[:, None] + columns * block.stride, stored, 0.0).to(tl.float32)
