"""The `hopper` back end's backward pipeline."""

from typing import NamedTuple

import torch
from torch import Tensor

from rapt.pipelines.hopper import RULES as FORWARD_RULES
from rapt.pipelines.pipeline import Pipeline, Rule
from rapt.problem.hardware import MIB, Hardware
from rapt.problem.places import key_places, query_places
from rapt.problem.spec import Operands, Problem
from rapt.problem.tiling import BACKWARD_TOKENS, KeySweep, ceil_div
from rapt.workspace import Workspace

# Head dim: keys of a block, and the buffers for Q, dO and dQ, which with K and V fill shared memory.
_BLOCKS = {64: (128, (3, 2, 2)), 128: (128, (3, 2, 2)), 256: (64, (1, 1, 1))}

RULES = (
    *FORWARD_RULES,
    Rule(lambda problem, _: problem.grads_aligned, "needs gradients with contiguous rows aligned to 16 bytes"),
    Rule(lambda problem, _: problem.tokens > 0 and problem.batch > 0, "needs at least one request and one query"),
)


def _pads_moderately(problem: Problem, hardware: Hardware) -> bool:
    rows = query_places(problem, BACKWARD_TOKENS) * BACKWARD_TOKENS
    return rows <= 8 * problem.tokens or rows * problem.heads * problem.dim * 4 <= 256 * MIB


PREFERENCES = (Rule(_pads_moderately, "would fill its scratch with padding, as the sequences are many and short"),)


class Scratch(NamedTuple):
    stats: Tensor
    zeroed: Tensor  # the sums of dQ, then a counter for each of their tiles if the order is fixed
    shares: Tensor | None


def _shares(problem: Problem, hardware: Hardware, keys: int) -> int:
    """Into how many programs a group's heads are split: the fewest that fill the GPU, since each has its own dK."""
    programs = key_places(problem, keys) * problem.kv_heads
    divisors = [shares for shares in range(1, problem.group + 1) if problem.group % shares == 0]
    enough = [shares for shares in divisors if programs * shares > 1.5 * hardware.processors] or [problem.group]

    def fills_last_wave(shares: int) -> bool:
        return programs * shares > 0.85 * hardware.processors * ceil_div(programs * shares, hardware.processors)

    return next((shares for shares in enough if shares <= 4 * enough[0] and fills_last_wave(shares)), enough[0])


def configure(problem: Problem, hardware: Hardware) -> KeySweep:
    keys, stages = _BLOCKS[problem.dim]
    shares = _shares(problem, hardware, keys)
    # Under a causal band, two waves of programs are enough for the short ones to level out the long.
    places = key_places(problem, keys) // max(problem.batch, 1)
    section = 1 if problem.band.right is None else ceil_div(2 * hardware.processors, max(places, 1))
    return KeySweep(keys, stages, shares, min(section, problem.kv_entries * problem.kv_heads * shares))


def _tiles(problem: Problem) -> int:
    return problem.heads * query_places(problem, BACKWARD_TOKENS)


def lay_out(problem: Problem, sweep: KeySweep, workspace: Workspace) -> Scratch:
    stats = workspace.take("stats", (2, problem.heads, problem.tokens), torch.float32)
    words = _tiles(problem) * (BACKWARD_TOKENS * problem.dim + problem.deterministic)
    zeroed = workspace.take("d_q", (words,), torch.float32)
    if sweep.shares == 1:
        return Scratch(stats, zeroed, None)
    keys = problem.kv_entries, problem.kv_rows, problem.kv_heads, problem.dim
    return Scratch(stats, zeroed, workspace.take("shares", (2, sweep.shares, *keys), torch.float32))


def _launch(problem: Problem, sweep: KeySweep, scratch: Scratch, operands: Operands) -> None:
    from rapt.kernels.hopper.backward import kernel, sums
    from rapt.kernels.portable.backward import padding, rows, sinks

    gradients = operands.gradients
    assert gradients is not None
    stats, zeroed, shares = scratch
    words = _tiles(problem) * BACKWARD_TOKENS * problem.dim
    counters = zeroed[words:].view(torch.int32) if problem.deterministic else None
    rows.launch(problem, operands, stats, clear=zeroed)
    kernel.launch(problem, sweep, operands, stats, zeroed[:words], counters, shares)
    sums.convert_queries(problem, operands.lengths, zeroed, gradients.q)
    if shares is not None:
        sums.add_shares(shares[0], gradients.k)
        sums.add_shares(shares[1], gradients.v)
    padding.launch(problem, operands)
    sinks.launch(problem, operands, stats)


BACKWARD = Pipeline(
    "hopper.backward", RULES, configure, lay_out, lambda problem, sweep, scratch, lengths: None, _launch, PREFERENCES
)
