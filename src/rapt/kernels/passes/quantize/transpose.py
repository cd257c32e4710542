"""The kernel that stores FP8 values as `quantize` would, for FP8 tensor cores. A program takes one block of one head."""

import triton
import triton.language as tl

from rapt.kernels.common.arguments import reveal
from rapt.kernels.passes.quantize.config import key_blocks
from rapt.kernels.passes.quantize.layout import BLOCK_KEYS, QuantizedParams, first_block, key_at, stored_block
from rapt.kernels.passes.quantize.sources import Sources, key_counts, keys_of, load_keys, owner_of, sources_record
from rapt.problem.eight_bit import quantized_width
from rapt.problem.spec import Operands, Problem
from rapt.runtime.launch import launch_kernel


@triton.jit
def transpose_values(sources: Sources, stored: QuantizedParams, DIM: tl.constexpr, WIDTH: tl.constexpr) -> None:
    index, head = tl.program_id(0) // reveal(stored.kv_heads), tl.program_id(0) % reveal(stored.kv_heads)
    request = owner_of(sources.batch.keys, reveal(sources.batch.requests), stored.blocks, index)
    if request >= 0:
        keys = keys_of(sources, request, head)
        block = index - first_block(stored.blocks, request, keys.sequence.kv_start)
        place = tl.arange(0, BLOCK_KEYS)
        key = block * BLOCK_KEYS + key_at(place)
        v = load_keys(sources.v, keys, key, key_counts(sources, keys, key), DIM, WIDTH)
        start = stored.v + stored_block(stored, request, head, keys.sequence.kv_start, block) * (WIDTH * BLOCK_KEYS)
        tl.store(start + tl.arange(0, WIDTH)[None, :] * BLOCK_KEYS + place[:, None], v)


def launch(problem: Problem, operands: Operands, stored: QuantizedParams) -> None:
    arguments = sources_record(problem, operands), stored, problem.v_dim, quantized_width(problem.v_dim)
    launch_kernel(transpose_values, (key_blocks(problem)[0] * problem.kv_heads,), *arguments, num_warps=4, num_stages=1)
