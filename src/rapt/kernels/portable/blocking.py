"""How the portable backward kernels are tiled, as their pipeline and their launchers must agree on it."""

from rapt.kernels.common.tiling import BlockConfig, head_chunks
from rapt.problem.arithmetic import ceil_div, next_power_of_2
from rapt.problem.spec import Problem


def held_chunks(dim: int, blocking: BlockConfig) -> tuple[int, int]:
    """The columns of a head that one program holds, in the form of `head_chunks`."""
    return (max(next_power_of_2(ceil_div(dim, blocking.slices)), 16), 0) if blocking.step else head_chunks(dim)


def bias_blocks(problem: Problem, blocking: BlockConfig) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Along each axis of the scores: the blocks that the bias's gradient keeps apart, and those that it sums."""
    assert problem.bias_grad_shape is not None
    blocks = (
        problem.batch,
        problem.heads,
        ceil_div(problem.q_rows, blocking.rows),
        ceil_div(problem.kv_rows, blocking.keys),
    )
    axes = list(zip(blocks, problem.bias_grad_shape, strict=True))
    return tuple(1 if size == 1 else n for n, size in axes), tuple(n if size == 1 else 1 for n, size in axes)
