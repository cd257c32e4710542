"""How the portable backward kernels are tiled, as their pipeline and their launchers must agree on it."""

from typing import NamedTuple

from rapt.problem.spec import Problem
from rapt.problem.tiling import ceil_div, head_chunks, next_power_of_2


class Sweep(NamedTuple):
    """One kernel's blocks of scores, and how it covers the head dims."""

    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None  # a thread's limit; NVIDIA only
    # With a step, no whole row is held on chip: the products behind the scores read this many columns at a time.
    step: int = 0
    # With a step, this many programs share a gradient's columns. Each computes the same scores.
    slices: int = 1


def held_chunks(dim: int, sweep: Sweep) -> tuple[int, int]:
    """The columns of a head that one program holds, in the form of `head_chunks`."""
    return (max(next_power_of_2(ceil_div(dim, sweep.slices)), 16), 0) if sweep.step else head_chunks(dim)


def bias_blocks(problem: Problem, sweep: Sweep) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Along each axis of the scores: the blocks that the bias's gradient keeps apart, and those that it sums."""
    assert problem.bias_grad_shape is not None
    blocks = problem.batch, problem.heads, ceil_div(problem.q_rows, sweep.rows), ceil_div(problem.kv_rows, sweep.keys)
    axes = list(zip(blocks, problem.bias_grad_shape, strict=True))
    return tuple(1 if size == 1 else n for n, size in axes), tuple(n if size == 1 else 1 for n, size in axes)
