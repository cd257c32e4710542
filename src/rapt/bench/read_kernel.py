"""A kernel that only reads memory. PyTorch's reductions fall short of the bandwidth that decode reaches."""

import torch
import triton
import triton.language as tl

from rapt.runtime.launch import launch_kernel

BLOCK = 4096


@triton.jit
def _read(words: tl.tensor, digests: tl.tensor, blocks: tl.int32, BLOCK: tl.constexpr) -> None:
    words += tl.program_id(0).to(tl.int64) * blocks * BLOCK + tl.arange(0, BLOCK)
    digest = tl.zeros([BLOCK], tl.int32)
    for block in range(blocks):
        digest ^= tl.load(words + block * BLOCK)
    tl.store(digests + tl.program_id(0), tl.sum(digest))


def read_all(words: torch.Tensor, blocks_per_program: int) -> torch.Tensor:
    """Reads an int32 vector whose length is a multiple of `blocks_per_program * BLOCK`."""
    digests = words.new_empty(len(words) // (blocks_per_program * BLOCK))
    launch_kernel(_read, (len(digests),), words, digests, blocks_per_program, BLOCK, num_warps=8, enable_fp_fusion=True)
    return digests
