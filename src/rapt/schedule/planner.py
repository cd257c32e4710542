"""The device planner: one launch turns lengths into a list of work for each persistent worker.

*Deal.* Requests are sorted by the cost of their units, which then go round the workers like cards, for as many rounds
as keep the first, busiest worker within the mean load. Tiles that run together thus share K and V in L2.
*Pour.* What is left is laid end to end and cut to top every worker up to the mean. Only this splits keys, at most
once a worker, so partial results are bounded by the worker count.

Loads after dealing have a closed form, so each program plans for one worker and none waits for another.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import Geometry, band_reach, geometry, opaque, reveal
from rapt.kernels.common.chain import launch_options, let_next_kernel_start
from rapt.kernels.common.lengths import batch_record
from rapt.kernels.common.work import END_BLOCK_WORD, ITEM_WORDS, LINK_WORD, NONE
from rapt.problem.spec import Lengths, Problem
from rapt.problem.tiling import Tiling, WorkLists, most_tiles, slots_per_worker
from rapt.schedule import lists
from rapt.schedule.units import Planning, Requests, append_items, survey

_CHUNK = tl.constexpr(lists.CHUNK)
_LANES = tl.constexpr(32)
# The cost of a step whose block comes from L2.
_STEP = tl.constexpr(16)


class Budget(NamedTuple):
    requests: Any  # 0 if the metadata asks for more tiles than the storage can hold
    stream_step: Any  # the cost of a stream's step
    mean: Any  # each worker's share of the cost
    slack: Any  # an excess over it that costs less than splitting would
    dealable: Any  # the most that a dealt unit may cost
    any_streams: Any
    mixed: Any  # there are streams and other requests


@triton.jit
def plan_work(plan: Planning, G: Geometry) -> None:
    let_next_kernel_start(G)
    worker, workers = tl.program_id(0), tl.num_programs(0)
    row = tl.arange(0, 4)
    tl.store(plan.cuts + row * workers + worker, tl.where(row == 0, NONE, 0), row < 3)
    budget = _budget(plan, G)

    dealt_at = workers + worker * reveal(plan.dealt_capacity)
    dealt = worker * 0
    # This worker's span of the poured cost.
    start, stop = worker * budget.mean, (worker + 1) * budget.mean
    left_over = worker * 0
    for first in range(0, budget.requests, _CHUNK):
        count, before, own, left = _deal(plan, budget, first, dealt_at + dealt, G)
        dealt += count
        start, stop = start - before, stop - before - own
        left_over += left

    tl.debug_barrier()
    poured_at, poured = worker * 0, worker * 0
    if left_over > 0:
        poured_at, poured = _pour(plan, budget, start, stop, G)
        tl.debug_barrier()
    # The workers take their poured streams at different times, so that some draw on memory while others compute or
    # start a tile.
    _link(plan, dealt_at, dealt, poured_at, poured, tl.where(budget.any_streams, worker % (dealt + 1), dealt))


@triton.jit
def _budget(plan: Planning, G: tl.constexpr) -> Budget:
    workers = tl.num_programs(0)
    streamed, shared = tl.zeros([_CHUNK], tl.int64), tl.zeros([_CHUNK], tl.int64)
    units, tokens, longest = tl.zeros([_CHUNK], tl.int64), tl.zeros([_CHUNK], tl.int64), tl.zeros([_CHUNK], tl.int32)
    for first in range(0, reveal(plan.batch.requests), _CHUNK):
        requests = survey(plan, first + tl.arange(0, _CHUNK), G)
        steps = requests.units.to(tl.int64) * requests.steps
        streamed += tl.where(requests.tiles == 1, steps, 0)
        shared += tl.where(requests.tiles == 1, 0, steps)
        units += requests.units
        tokens += requests.sequence.q_len
        longest = tl.maximum(longest, tl.where(requests.units > 0, requests.steps, 0))
    streamed, shared, units, tokens = tl.sum(streamed), tl.sum(shared), tl.sum(units), tl.sum(tokens)
    tl.store(plan.padded, (tokens != reveal(plan.tokens)).to(tl.int32))

    # While other workers compute, a stream gets more than its share of the bandwidth.
    relief = _STEP * shared // tl.maximum(streamed, 1)
    stream_step = tl.maximum(reveal(plan.most_stream_cost) - relief, reveal(plan.least_stream_cost)).to(tl.int32)
    step = tl.where(shared > 0, _STEP, stream_step)
    overhead = reveal(plan.overhead)
    mean = tl.cdiv(streamed * stream_step + shared * _STEP, workers)
    mean = tl.maximum(mean, (reveal(plan.shortest_span) + overhead) * step)
    slack = (overhead + 1) * step + (mean * tl.where(shared > 0, 1, reveal(plan.stream_slack)) >> 7)
    # A long unit in the first round would end the dealing early, unless that round is the only one.
    one_round = (units <= workers) & (tl.max(longest).to(tl.int64) * step <= mean + slack)
    dealable = tl.where(one_round, mean, mean >> 1) + slack
    requests_to_plan = tl.where(units <= reveal(plan.most_tiles), reveal(plan.batch.requests), 0)
    return Budget(requests_to_plan, stream_step, mean, slack, dealable, streamed > 0, (streamed > 0) & (shared > 0))


@triton.jit
def _step_cost(requests: Requests, budget: Budget) -> tl.tensor:
    return tl.where(requests.tiles == 1, budget.stream_step, _STEP)


@triton.jit
def _places_below(place: tl.tensor, worker: tl.tensor) -> tl.tensor:
    """How many of the places before `place` are dealt to the workers before `worker`."""
    workers = tl.num_programs(0)
    return place // workers * worker + tl.minimum(place % workers, worker)


@triton.jit
def _sorted_starts(steps: tl.tensor, units: tl.tensor, requests: tl.tensor) -> tl.tensor:
    """Each request's first place, when the units are in falling order of cost."""
    lane = tl.arange(0, _CHUNK)
    starts = lane * 0
    for first in range(0, requests, _LANES):
        other = first + tl.arange(0, _LANES)
        ahead = tl.gather(steps, other, 0)[:, None] + (other[:, None] < lane[None, :]) > steps[None, :]
        starts += tl.sum(tl.where(ahead, tl.gather(units, other, 0)[:, None], 0), 0)
    return starts


@triton.jit
def _owner(place: tl.tensor, starts: tl.tensor, units: tl.tensor) -> tl.tensor:
    """The lane of the request that holds each place; 0 if none does."""
    holds = (place[None, :] - starts[:, None]).to(tl.uint32) < units[:, None].to(tl.uint32)
    return tl.sum(tl.where(holds, tl.arange(0, _CHUNK)[:, None], 0), 0)


@triton.jit
def _deal(plan: Planning, budget: Budget, first: tl.tensor, at: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """Deals a chunk of requests.

    Returns the items stored, the cost dealt to all earlier workers and to this one, and the units left over.
    """
    worker, workers = tl.program_id(0), tl.num_programs(0)
    request = first + tl.arange(0, _CHUNK)
    requests = survey(plan, request, G)
    cost = requests.steps.to(tl.int64) * _step_cost(requests, budget)
    units = tl.where((cost <= budget.dealable) & ~(budget.mixed & (requests.tiles == 1)), requests.units, 0)
    places, all_units = tl.sum(units), tl.sum(requests.units)
    starts = _sorted_starts(requests.steps, units, tl.where(places > 0, tl.minimum(budget.requests - first, _CHUNK), 0))

    allowance = budget.mean
    if budget.requests > _CHUNK:
        allowance = tl.sum(cost * requests.units) // workers
    first_round, end_round = tl.cdiv(starts, workers), tl.cdiv(starts + units, workers)
    rounds, too_many = tl.cdiv(places, workers), tl.cdiv(places, workers)
    spare = tl.where((places == all_units) & (budget.requests <= _CHUNK), budget.slack, 0)
    if tl.sum(cost * (end_round - first_round)) > allowance + spare:
        rounds = rounds * 0
        while too_many - rounds > 1:
            trial = (rounds + too_many) >> 1
            fits = tl.sum(cost * (tl.minimum(end_round, trial) - tl.minimum(first_round, trial))) <= allowance
            rounds, too_many = tl.where(fits, trial, rounds), tl.where(fits, too_many, trial)
    places = tl.minimum(places, rounds * workers)
    units = tl.maximum(tl.minimum(units, places - starts), 0)
    tl.store(plan.dealt + request, units, request < budget.requests)

    count = worker * 0
    lane = tl.arange(0, _LANES)
    for turn in range(0, rounds, _LANES // 2):
        place = (turn + (lane >> 1)) * workers + worker
        owner = _owner(place, starts, units)
        unit = place - tl.gather(starts, owner, 0)
        count += append_items(plan, at + count, first + owner, unit, lane & 1 == 1, place < places, None, G)
    before = _places_below(starts + units, worker) - _places_below(starts, worker)
    through = _places_below(starts + units, worker + 1) - _places_below(starts, worker + 1)
    return count, tl.sum(cost * before), tl.sum(cost * (through - before)), all_units - places


@triton.jit
def _pour(plan: Planning, budget: Budget, start: tl.tensor, stop: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """Stores the items between two points of the undealt cost. Returns where they begin and how many there are."""
    worker, workers = tl.program_id(0), tl.num_programs(0)
    # Neighbours share at most one unit, so their items cannot collide.
    base = workers * (1 + reveal(plan.dealt_capacity)) + 2 * worker
    at, count = base, worker * 0
    lane = tl.arange(0, _LANES)
    for first in range(0, budget.requests, _CHUNK):
        request = first + tl.arange(0, _CHUNK)
        requests = survey(plan, request, G)
        step_cost = _step_cost(requests, budget)
        cost = requests.steps.to(tl.int64) * step_cost
        dealt = tl.load(plan.dealt + request, request < budget.requests, 0)
        units = requests.units - dealt
        starts = tl.cumsum(units, 0) - units
        origin = tl.cumsum(cost * units, 0) - cost * units
        # The two points within each request, in its steps.
        from_step = tl.minimum(tl.maximum(start - origin, 0), cost * units) // step_cost
        to_step = tl.minimum(tl.maximum(stop - origin, 0), cost * units) // step_cost
        first_place = tl.sum((from_step // requests.steps).to(tl.int32))
        end_place = tl.sum(tl.cdiv(to_step, requests.steps).to(tl.int32))
        at = tl.where(count == 0, base + 2 * first_place, at)
        for turn in range(first_place, end_place, _LANES // 2):
            place = turn + (lane >> 1)
            owner = _owner(place, starts, units)
            unit = place - tl.gather(starts, owner, 0)
            steps = tl.gather(requests.steps, owner, 0)
            lead = unit.to(tl.int64) * steps
            taken = (
                _within(tl.gather(from_step, owner, 0) - lead, steps),
                _within(tl.gather(to_step, owner, 0) - lead, steps),
            )
            unit += tl.gather(dealt, owner, 0)
            count += append_items(plan, at + count, first + owner, unit, lane & 1 == 1, place < end_place, taken, G)
        if first + _CHUNK < budget.requests:
            total = tl.sum(cost * units)
            start, stop, base = start - total, stop - total, base + 2 * tl.sum(units)
    return at, count


@triton.jit
def _within(step: tl.tensor, steps: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(step, 0), steps).to(tl.int32)


@triton.jit
def _link(
    plan: Planning, dealt_at: tl.tensor, dealt: tl.tensor, poured_at: tl.tensor, poured: tl.tensor, split: tl.tensor
) -> None:
    """Chains the first `split` dealt items, the poured ones and the other dealt ones, and copies the first in place."""
    links = plan.items + LINK_WORD
    words = tl.cast(ITEM_WORDS, tl.int64)
    split = tl.where(poured > 0, split, 0)
    tl.store(links + (dealt_at + split - 1) * words, poured_at, split > 0)
    tl.store(links + (poured_at + poured - 1) * words, tl.where(split < dealt, dealt_at + split, NONE), poured > 0)
    tl.store(links + (dealt_at + dealt - 1) * words, NONE, split < dealt)
    tl.debug_barrier()
    word = tl.arange(0, 16)
    idle = tl.where(word == END_BLOCK_WORD, 1, tl.where(word == LINK_WORD, NONE, 0))
    head = tl.where((poured > 0) & (split == 0), poured_at, dealt_at)
    item = tl.load(plan.items + head * words + word, (word <= LINK_WORD) & (dealt + poured > 0), idle)
    tl.store(plan.items + tl.program_id(0) * words + word, item, word <= LINK_WORD)


def launch(problem: Problem, tiling: Tiling, work: WorkLists, lengths: Lengths) -> None:
    plan = Planning(
        batch=batch_record(problem, lengths),
        band=band_reach(problem),
        kv_heads=opaque(problem.kv_heads),
        tokens=opaque(problem.tokens),
        most_tiles=opaque(most_tiles(problem, tiling)),
        dealt_capacity=opaque(lists.dealt_capacity(problem, tiling)),
        slot_stride=opaque(slots_per_worker(problem)),
        overhead=opaque(tiling.overhead),
        shortest_span=opaque(tiling.shortest_span),
        least_stream_cost=opaque(tiling.stream_costs[0]),
        most_stream_cost=opaque(tiling.stream_costs[1]),
        stream_slack=opaque(tiling.stream_slack),
        items=work.items,
        cuts=work.cuts,
        dealt=work.dealt,
        padded=work.padded,
    )
    # Not chained to the kernel before it: that may be writing the lengths, or still reading the old lists.
    options = launch_options(chained=False)
    plan_work[(tiling.workers,)](plan, geometry(problem, tiling), num_warps=8, num_stages=1, **options)
