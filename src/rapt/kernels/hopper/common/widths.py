"""The widths to which the Hopper kernels pad head dims."""

from rapt.problem.arithmetic import ceil_div, next_power_of_2
from rapt.problem.spec import Problem


def padded_widths(problem: Problem) -> tuple[int, int, int]:
    """What the Hopper forward kernel pads head dims to: the key's in two parts, and the value's, or a slice of it."""
    if problem.is_eight_bit:  # with FP8 weights, a block's product needs registers beside the output's
        width, v_width = (max(next_power_of_2(dim), 64) for dim in (problem.dim, problem.v_dim))
        return width, 0, min(v_width, 128 if problem.has_fp8_weights else 256)
    if 128 < problem.dim <= 192 and problem.v_dim <= 128:
        return 128, 64, 128
    width = max(next_power_of_2(max(problem.dim, min(problem.v_dim, 256))), 64)
    return width, 0, min(width, 256)


def key_width(problem: Problem) -> int:
    """Padded head dim of the keys: both parts together."""
    return sum(padded_widths(problem)[:2])


def whole_width(problem: Problem) -> int:
    """Padded head dim of the whole-K kernel, which has one for keys and values."""
    return next_power_of_2(key_width(problem))


def value_slices(problem: Problem) -> int:
    """Programs that share the values' columns, each computing the scores. A warpgroup's registers hold 256."""
    return ceil_div(problem.v_dim, padded_widths(problem)[2])
