"""The Hopper backward kernel's features, tiles, scratch and heuristics."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.dispatch.impl import Impl, Rule
from rapt.dispatch.rules import TMA_BACKWARD, tma_kernel_rules
from rapt.kernels.common.places import key_places, query_places
from rapt.kernels.common.tiling import reach
from rapt.kernels.hopper.common.widths import padded_widths, whole_width
from rapt.kernels.passes.backward_scratch import lay_out_cleared, lay_out_shares, lay_out_stats
from rapt.kernels.passes.masks import config as masks
from rapt.problem.arithmetic import ceil_div
from rapt.problem.features import Feature
from rapt.problem.hardware import MIB, Hardware
from rapt.problem.spec import Operands, Problem
from rapt.runtime.replay.symbols import untraced
from rapt.runtime.workspace import Workspace

# The query tokens of a step of the Hopper backward kernel.
BWD_BLOCK_M = 64
# Each kind of counter starts a cache line.
_LINE_WORDS = 32


class Passes(NamedTuple):
    """The portable back end's passes that run around the kernel."""

    find_remainders: Callable[[Problem, Operands, Tensor], None]  # the third plane of `stats`, if the problem has one
    parameters: Impl  # the gradients of a bias and of a score function's tensors; it takes its scratch with `stats`


class HopperBwdConfig(NamedTuple):
    """The Hopper backward kernel's settings. See `tile_scheduler.Grid`."""

    keys: int  # BLOCK_N
    stages: tuple[int, int, int]  # of Q, dO and dQ
    shares: int  # of a GQA group's heads
    programs: int
    width: int  # lanes that go out together
    closing: int  # lanes that go out together at the end
    parameters: Any  # the config of `Passes.parameters`


def has_logits(problem: Problem) -> bool:
    """Whether the kernel evaluates a score function, which biases and ALiBi are too."""
    return problem.may_offset_rows or problem.has_alibi


def backward_widths(problem: Problem) -> tuple[int, int, int]:
    """The padded head dims. With the key in two parts, the kernel has no registers for any option."""
    first, rest, value = padded_widths(problem)
    is_plain = problem.softcap is None and not (problem.dropout_p or problem.has_masks or has_logits(problem))
    return (first, rest, value) if is_plain else (whole_width(problem), 0, value)


def key_part_widths(problem: Problem) -> list[int]:
    """The padded widths of the key's one or two parts."""
    return [width for width in backward_widths(problem)[:2] if width]


def key_parts(problem: Problem) -> list[range]:
    """The key's real columns in each of its parts."""
    edges = accumulate(key_part_widths(problem), initial=0)
    return [range(start, min(end, problem.dim)) for start, end in pairwise(edges)]


# By `backward_widths`: the keys of a block, and the buffers for Q, dO and dQ, which with K and V fill shared memory.
_BLOCKS = {
    (64, 0, 64): (128, (3, 2, 2)),
    (128, 0, 128): (128, (3, 2, 2)),
    (128, 64, 128): (128, (2, 2, 1)),
    (256, 0, 128): (64, (2, 2, 1)),
    (256, 0, 256): (64, (1, 1, 1)),
}
_STAGES_BESIDE_BIAS = {(128, 0, 128): (3, 2, 1), (256, 0, 128): (2, 1, 1)}
# What a block costs beyond its steps: to start and end, and to have an fp32 dK and dV of its own written and added.
_START_STEPS, _SHARE_STEPS = 2.5, 4.5
# What one processor takes to round a Q tile's sums.
_ROUNDING_STEPS = 0.3
# In a fixed order, a block trails the one before it in its lane. With this many lanes going out together, that one has
# started some steps earlier, and the rows in flight still fit L2.
_ORDERED_WIDTH = 8
# A packed lane's longest blocks may come anywhere in it, so the closing lanes hold a wave of blocks for each request.
# With more waves than this, the blocks of a lane would start too far apart to meet the same rows in L2.
_MOST_CLOSING_WAVES = 4

FEATURES = (
    *(Feature.DETERMINISTIC, Feature.DROPOUT, Feature.SOFTCAP, Feature.WINDOW),
    *(Feature.ALIBI, Feature.BIAS, Feature.BLOCK_MASK, Feature.MASK, Feature.MASK_MOD),
    *(Feature.LEARNED, Feature.SCORE_MOD),
)
RULES = (
    *tma_kernel_rules(widest=256),
    *TMA_BACKWARD,
    Rule(lambda problem, _: problem.bias_aligned, "needs a bias of q's dtype, with a contiguous row for each query"),
    # The last block ends with the last key, and a TMA box must start on 16 bytes.
    Rule(
        lambda problem, _: not problem.has_bias or not (problem.ragged_kv or problem.kv_rows % 8),
        "takes a bias only over a multiple of 8 keys, and without kv_lens",
    ),
)


def _pads_moderately(problem: Problem, hardware: Hardware) -> bool:
    rows = query_places(problem, BWD_BLOCK_M) * BWD_BLOCK_M
    return rows <= 8 * problem.tokens or rows * problem.heads * sum(key_part_widths(problem)) * 4 <= 256 * MIB


PREFERENCES = (Rule(_pads_moderately, "would fill its scratch with padding, as the sequences are many and short"),)


class Scratch(NamedTuple):
    stats: Tensor
    words: Tensor  # the tickets, the counters of `Progress`, and then dQ's fp32 sums (dQaccum), part by part
    shares: tuple[Tensor, Tensor] | None  # of dK and of dV
    masks: masks.MaskScratch
    d_out: Tensor | None
    parameters: Any


def _block_tiles(problem: Problem, keys: int) -> float:
    """The most Q tiles that a block of a request of the mean length visits."""
    within_reach = (reach(problem.window.left) + reach(problem.window.right) + keys) / BWD_BLOCK_M
    return min(query_places(problem, BWD_BLOCK_M) / problem.batch, within_reach)


def _is_ramp(problem: Problem, keys: int) -> bool:
    """Whether later key blocks visit ever fewer Q tiles, as in a causal call."""
    all_tiles = query_places(problem, BWD_BLOCK_M) / problem.batch
    return problem.window.right is not None and 2 * _block_tiles(problem, keys) > all_tiles


def _steps(problem: Problem, hardware: Hardware, keys: int, shares: int) -> float:
    """About how long the call takes, in a program's steps, if each group's heads are split among `shares` blocks."""
    blocks = key_places(problem, keys) * problem.kv_heads * shares
    tiles, is_ramp = _block_tiles(problem, keys), _is_ramp(problem, keys)
    overhead = _START_STEPS + _SHARE_STEPS * (shares > 1)
    mean = tiles * problem.group / shares / (1 + is_ramp) + overhead
    if not (is_ramp or problem.ragged_q or problem.ragged_kv):
        return ceil_div(blocks, hardware.processors) * mean
    # Unequal blocks run in no waves, but some of the longest is left over at the end.
    longest = tiles * ceil_div(problem.group, shares) + overhead
    # They also fall out of step, so the rows of all the heads in flight must stay in L2. Those of two heads each do.
    overlapping = key_places(problem, keys) / problem.batch < hardware.processors
    misses = 0.05 * min(max(problem.group / shares - 2, 0), 4) if is_ramp and overlapping else 0
    return (max(longest, blocks * mean / hardware.processors) + longest / 8) * (1 + misses)


@untraced
def _shares(problem: Problem, hardware: Hardware, keys: int) -> int:
    """Shares of a GQA group: the fewest that are nearly as quick as any, since each takes an fp32 dK and dV."""
    steps = {shares: _steps(problem, hardware, keys, shares) for shares in range(1, problem.group + 1)}
    return next(shares for shares, own in steps.items() if own <= 1.06 * min(steps.values()))


@untraced
def _programs(problem: Problem, hardware: Hardware, keys: int, shares: int, closing: int) -> int:
    """Programs: one for each SM, less the SMs that `postprocess` needs to keep up with the lanes that end early."""
    blocks, processors = key_places(problem, keys) * problem.kv_heads * shares, hardware.processors
    if blocks <= processors or problem.ragged_q or problem.ragged_kv:
        return min(blocks, processors)
    rounding = _ROUNDING_STEPS * _tiles(problem) * (1 - closing / _lanes(problem, shares))
    programs = processors - int(rounding / (_steps(problem, hardware, keys, shares) + (rounding + 1) / processors))
    # That is not worth another wave of equal blocks.
    return programs if _is_ramp(problem, keys) else max(programs, ceil_div(blocks, ceil_div(blocks, processors)))


def _lanes(problem: Problem, shares: int) -> int:
    return problem.kv_entries * problem.kv_heads * shares


def _configure(passes: Passes, problem: Problem, hardware: Hardware) -> HopperBwdConfig:
    keys, stages = _BLOCKS[backward_widths(problem)]
    if problem.has_bias:
        stages = _STAGES_BESIDE_BIAS.get(backward_widths(problem), stages)
    shares, parameters = _shares(problem, hardware, keys), passes.parameters.configure(problem, hardware)
    parts = min(problem.batch, _MOST_CLOSING_WAVES) if problem.has_kv_offsets else problem.batch
    lanes, places = _lanes(problem, shares), max(key_places(problem, keys) // parts, 1)
    width = min(_ORDERED_WIDTH, lanes) if problem.deterministic else 1
    # A wave of blocks is enough for the short ones to level out the long.
    is_level = problem.window.right is None and not problem.skips_blocks
    closing = min(max(1 if is_level else ceil_div(hardware.processors, places), width), lanes)
    closing += (lanes - closing) % width
    programs = _programs(problem, hardware, keys, shares, closing)
    return HopperBwdConfig(keys, stages, shares, programs, width, closing, parameters)


def _tiles(problem: Problem) -> int:
    return problem.heads * query_places(problem, BWD_BLOCK_M)


def _counter_edges(problem: Problem) -> list[int]:
    """Where the tickets end, the counters of the tiles, and those of the lanes."""
    counts = 1, _tiles(problem), _lanes(problem, 1)
    return list(accumulate(ceil_div(count, _LINE_WORDS) * _LINE_WORDS for count in counts))


def is_ranked(problem: Problem) -> bool:
    """Whether a lane's blocks go out by falling cost. A fixed order of dQ's sums needs them in their own order."""
    return problem.skips_blocks and not (problem.deterministic or problem.has_kv_offsets)


def _walks(problem: Problem, config: HopperBwdConfig) -> list[masks.Walk]:
    """The block lists needed: each key block's, and for a fixed order of dQ's sums, each Q tile's."""
    own = masks.Walk(BWD_BLOCK_M, config.keys, 1, True, is_ranked(problem), True)
    return [own, own._replace(over_rows=False)] if problem.deterministic else [own]


def _lay_out(passes: Passes, problem: Problem, config: HopperBwdConfig, workspace: Workspace) -> Scratch:
    stats = lay_out_stats(problem, workspace)
    of_masks = masks.lay_out(problem, workspace, *_walks(problem, config))
    others = (
        of_masks,
        lay_out_cleared(problem, workspace),
        passes.parameters.lay_out(problem, config.parameters, workspace),
    )
    sums = _tiles(problem) * BWD_BLOCK_M * sum(key_part_widths(problem))
    words = workspace.take("d_q", (_counter_edges(problem)[-1] + sums,), torch.float32)
    return Scratch(stats, words, lay_out_shares(problem, config.shares, workspace), *others)


def _launch(passes: Passes, problem: Problem, config: HopperBwdConfig, scratch: Scratch, operands: Operands) -> None:
    from rapt.kernels.common.arguments import opaque
    from rapt.kernels.hopper.backward import kernel, postprocess
    from rapt.kernels.passes import backward_padding, backward_preprocess, backward_sinks

    gradients = operands.gradients
    assert gradients is not None
    stats, words, shares, of_masks, cleared, parameters = scratch
    first_tile, first_lane, first_sum = _counter_edges(problem)
    counters, sums = words[:first_sum].view(torch.int32), words[first_sum:]
    # With one buffer for dQ, each step would wait for the news that its tile's first share is stored.
    needs_zeros = config.stages[2] == 1 and not problem.deterministic
    sum_rows = _tiles(problem) * BWD_BLOCK_M
    edges = list(accumulate(key_part_widths(problem), initial=0))
    d_q = [sums[sum_rows * start : sum_rows * end].view(sum_rows, end - start) for start, end in pairwise(edges)]
    total = key_places(problem, config.keys) // problem.kv_entries * config.shares * config.stages[2]
    sizes = query_places(problem, BWD_BLOCK_M), problem.kv_entries, problem.kv_heads, total
    of_tiles = None if needs_zeros else counters[first_tile:]
    progress = postprocess.Progress(of_tiles, counters[first_lane:], *map(opaque, sizes))
    zeroed = words if needs_zeros else words[:first_sum]
    operands = backward_preprocess.launch(problem, operands, stats, cleared, clear=zeroed)
    passes.find_remainders(problem, operands, stats)
    listed, *by_tile = masks.launch(problem, of_masks, operands, *_walks(problem, config))
    turns = by_tile[0].block_lists if by_tile else None
    kernel.launch(problem, config, listed, stats, d_q, counters, progress, turns, shares)
    postprocess.convert_dq(problem, operands.lengths, d_q, progress, gradients.q)
    if shares is not None:
        postprocess.convert_dkv(shares, gradients)
    passes.parameters.launch(problem, config.parameters, (stats, parameters), operands)
    backward_padding.launch(problem, operands)
    backward_sinks.launch(problem, operands, stats)


def implementation(passes: Passes) -> Impl:
    launch, configure, lay_out = partial(_launch, passes), partial(_configure, passes), partial(_lay_out, passes)
    return Impl("hopper.backward", launch, FEATURES, RULES + passes.parameters.rules, PREFERENCES, configure, lay_out)
