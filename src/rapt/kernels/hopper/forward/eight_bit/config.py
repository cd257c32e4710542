"""The rules, tiles and scratch of the 8-bit modes."""

from operator import mul

from rapt.dispatch.impl import Rule
from rapt.kernels.hopper.common.widths import padded_widths
from rapt.kernels.passes.quantize import config as quantize
from rapt.problem.eight_bit import BLOCK_KEYS, MAX_QUANTIZED_DIM
from rapt.problem.hardware import KIB
from rapt.problem.spec import Problem, Quantized
from rapt.runtime.workspace import Workspace

RULES = (
    Rule(
        lambda problem, _: not problem.is_eight_bit or max(problem.dim, problem.v_dim) <= MAX_QUANTIZED_DIM,
        f"has 8-bit products up to head dim {MAX_QUANTIZED_DIM}",
    ),
    Rule(lambda problem, _: not (problem.is_eight_bit and problem.has_bias), "has no 8-bit products beside a bias"),
)
# Buffers of queries, keys and values, from the most wanted down.
_BUFFERS = ((3, 3, 4), (2, 3, 4), (2, 3, 3), (2, 3, 2), (2, 2, 2), (1, 3, 2), (1, 2, 2))
_BUFFER_BYTES = 216 * KIB


def reads_scratch(problem: Problem) -> bool:
    return problem.is_eight_bit and not problem.page_size


def keys_of_a_block(problem: Problem) -> int:
    """More keys share a step's waits. That pays where the softmax is short, has the registers, and TMA feeds it."""
    width, _, v_width = padded_widths(problem)
    if v_width > 128:
        return 64
    has_more = problem.has_masks or problem.has_score_mod or problem.has_alibi or problem.softcap or problem.tree_width
    return BLOCK_KEYS if problem.has_fp8_weights and width <= 128 and not (has_more or problem.page_size) else 128


def buffers(problem: Problem, rows: int) -> tuple[int, int, int]:
    """The output leaves through the queries' buffer, and a paged V lands in one of its own."""
    (width, _, v_width), keys = padded_widths(problem), keys_of_a_block(problem)
    sizes = rows * max(width, 2 * v_width), keys * width, keys * v_width * (1 if problem.has_fp8_weights else 2)
    room = _BUFFER_BYTES - (2 * keys * v_width if problem.page_size else 0)
    return next(own for own in _BUFFERS if sum(map(mul, own, sizes)) <= room)


def lay_out(problem: Problem, workspace: Workspace) -> Quantized | None:
    if problem.fp8_queries and reads_scratch(problem):
        return quantize.lay_out_transposed(problem, workspace)
    return quantize.lay_out(problem, workspace)
