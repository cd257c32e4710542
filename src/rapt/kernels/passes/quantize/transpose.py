"""The kernel that stores FP8 values as `quantize` would, for FP8 tensor cores. A program takes a block of a head."""

import triton
import triton.language as tl

from rapt.kernels.common.arguments import reveal
from rapt.kernels.passes.quantize.config import key_blocks
from rapt.kernels.passes.quantize.layout import BLOCK_KEYS, QuantizedParams, key_at
from rapt.kernels.passes.quantize.sources import (
    Sources,
    key_block,
    key_counts,
    load_keys,
    owner_of,
    sources_record,
    store_values,
)
from rapt.problem.eight_bit import quantized_width
from rapt.problem.spec import Operands, Problem
from rapt.runtime.launch import launch_kernel


@triton.jit
def transpose_values(sources: Sources, stored: QuantizedParams, DIM: tl.constexpr, WIDTH: tl.constexpr) -> None:
    index, head = tl.program_id(0) // reveal(stored.kv_heads), tl.program_id(0) % reveal(stored.kv_heads)
    request = owner_of(sources.batch.keys, reveal(sources.batch.requests), stored.blocks, index)
    if request >= 0:
        block = key_block(sources, stored, request, index, head)
        key = block.first + key_at(tl.arange(0, BLOCK_KEYS))
        counts = key_counts(sources, block.keys, key)
        store_values(stored, block, load_keys(sources.v, block.keys, key, counts, DIM, WIDTH), WIDTH)


def launch(problem: Problem, operands: Operands, stored: QuantizedParams) -> None:
    arguments = sources_record(problem, operands), stored, problem.v_dim, quantized_width(problem.v_dim)
    launch_kernel(transpose_values, (key_blocks(problem)[0] * problem.kv_heads,), *arguments, num_warps=4, num_stages=1)
