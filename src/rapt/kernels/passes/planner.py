"""The device planner: one launch turns lengths into a linked list of work items for each persistent worker.

1. `survey` turns each request into units of about equal cost, and marks one that does not fit its storage.
2. `_assign_whole_tiles` sorts requests by that cost. Their units go round-robin to the workers, for as many rounds as
   keep the first, busiest worker within the mean load. Tiles that run together thus share K and V in L2.
3. `_split_kv` lays the rest end to end and cuts it to top every worker up to the mean. Only this splits keys, at most
   once a worker, so partial results are bounded by the worker count.

Loads after step 2 have a closed form, so each program plans for one worker and none waits for another.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import Geometry, geometry, opaque, reveal, window_reach
from rapt.kernels.common.lengths import batch_record
from rapt.kernels.common.pdl import launch_options, pdl_launch_dependents, pdl_wait
from rapt.kernels.common.staleness import note_lengths
from rapt.kernels.common.tile_scheduler import END_BLOCK_WORD, ITEM_WORDS, LINK_WORD, NONE
from rapt.kernels.common.tiling import Tiling, WorkLists, slots_per_worker
from rapt.kernels.passes import work_lists
from rapt.kernels.passes.planner_units import Planning, Requests, append_items, survey
from rapt.kernels.passes.prefixes.planning import groups_record, places_used
from rapt.problem.spec import Lengths, Problem
from rapt.runtime.launch import launch_kernel

_CHUNK = tl.constexpr(work_lists.CHUNK)
_LANES = tl.constexpr(64)
# The cost of a step whose block comes from L2.
_STEP = tl.constexpr(16)
_LEAST_SHARE = tl.constexpr(work_lists.LEAST_SHARE)
_STREAM_SLACK = tl.constexpr(work_lists.STREAM_SLACK)
# A sort key holds the steps and the request in 31 bits.
_MOST_SORTED_STEPS = tl.constexpr(2**31 // work_lists.CHUNK - 1)


class Budget(NamedTuple):
    requests: tl.tensor  # 0 if the metadata asks for more tiles than the storage can hold
    stream_step: tl.tensor  # the cost of a stream's step
    assigned_step: tl.tensor  # the cost of a step of a whole tile
    mean: tl.tensor  # each worker's share of the cost
    slack: tl.tensor  # an excess over it, in steps, that costs less than splitting would
    assignable: tl.tensor  # the most steps of a unit that is assigned whole
    any_streams: tl.tensor
    mixed: tl.tensor  # there are streams and other requests


@triton.jit
def plan_work(plan: Planning, G: Geometry) -> None:
    if plan.groups is not None:
        pdl_wait(G)
    pdl_launch_dependents(G)
    worker, workers = tl.program_id(0), tl.num_programs(0)
    row = tl.arange(0, 8)
    tl.store(plan.cuts + row * workers + worker, tl.where((row == 1) | (row == 2), 0, NONE), row < 5)
    budget = _budget(plan, G)
    if plan.planned_for is not None:
        if worker == workers - 1:
            note_lengths(plan.planned_for, plan.batch, tl.arange(0, _CHUNK))

    assigned_at = workers + worker * reveal(plan.assigned_capacity)
    assigned = worker * 0
    # This worker's span of the cost that is left for split-KV.
    start, stop = worker * budget.mean, (worker + 1) * budget.mean
    left_over = worker * 0
    for first in range(0, budget.requests, _CHUNK):
        count, before, own, left = _assign_whole_tiles(plan, budget, first, assigned_at + assigned, G)
        assigned += count
        start, stop = start - before, stop - before - own
        left_over += left

    tl.debug_barrier()
    splits_at, splits = worker * 0, worker * 0
    if left_over > 0:
        splits_at, splits = _split_kv(plan, budget, start, stop, G)
        tl.debug_barrier()
    # The workers take their split streams at different times, so that decode draws on memory while prefill computes.
    _link(
        plan, assigned_at, assigned, splits_at, splits, tl.where(budget.any_streams, worker % (assigned + 1), assigned)
    )


# The steps stay functions of their own: Triton's coalescing pass takes time with the cube of a function's size.
@triton.jit(noinline=True)
def _budget(plan: Planning, G: tl.constexpr) -> Budget:
    workers = tl.num_programs(0)
    streamed, shared = tl.zeros([_CHUNK], tl.int64), tl.zeros([_CHUNK], tl.int64)
    units, tokens, longest = tl.zeros([_CHUNK], tl.int64), tl.zeros([_CHUNK], tl.int64), tl.zeros([_CHUNK], tl.int32)
    count = reveal(plan.batch.requests)
    if plan.groups is not None:
        count *= tl.where(places_used(plan.groups.used, plan.groups.kept) > 0, 2, 1)
    for first in range(0, count, _CHUNK):
        requests = survey(plan, first + tl.arange(0, _CHUNK), G)
        steps = requests.units.to(tl.int64) * requests.steps
        streamed += tl.where(requests.tiles == 1, steps, 0)
        shared += tl.where(requests.tiles == 1, 0, steps)
        units += requests.units
        tokens += tl.where(requests.share.is_group, 0, requests.sequence.q_len)
        longest = tl.maximum(longest, tl.where(requests.units > 0, requests.steps, 0))
    totals = tl.sum(tl.join(tl.join(streamed, shared), tl.join(units, tokens)), 0)
    costs, counts = tl.split(totals)
    streamed, shared = tl.split(costs)
    units, tokens = tl.split(counts)
    tl.store(plan.padded, (tokens != reveal(plan.tokens)).to(tl.int32))

    # While other workers compute, a stream gets more than its share of the bandwidth.
    relief = _STEP * shared // tl.maximum(streamed, 1)
    stream_step = tl.maximum(reveal(plan.most_stream_cost) - relief, reveal(plan.least_stream_cost)).to(tl.int32)
    step = tl.where(shared > 0, _STEP, stream_step)
    # A share of whole steps makes the busiest worker no slower, and fewer parts.
    mean_steps = tl.maximum(tl.cdiv(streamed * stream_step + shared * _STEP, workers * step), _LEAST_SHARE)
    mean = mean_steps * step
    slack = reveal(plan.overhead) + 1 + (mean_steps * tl.where(shared > 0, 1, _STREAM_SLACK) >> 7)
    # A long unit in the first round would end the assigning early, unless that round is the only one.
    one_round = (units <= workers) & (tl.max(longest) <= mean_steps + slack)
    assignable = tl.minimum(tl.where(one_round, mean_steps, mean_steps >> 1) + slack, _MOST_SORTED_STEPS)
    requests_to_plan = tl.where(units <= reveal(plan.most_tiles), count, 0)
    return Budget(
        requests_to_plan, stream_step, step, mean, slack, assignable, streamed > 0, (streamed > 0) & (shared > 0)
    )


@triton.jit
def _step_cost(requests: Requests, budget: Budget) -> tl.tensor:
    return tl.where(requests.tiles == 1, budget.stream_step, _STEP)


@triton.jit
def _places_below(place: tl.tensor, worker: tl.tensor) -> tl.tensor:
    """How many of the places before `place` are assigned to the workers before `worker`."""
    workers = tl.num_programs(0)
    return place // workers * worker + tl.minimum(place % workers, worker)


@triton.jit
def _sums(first: tl.tensor, second: tl.tensor) -> tl.tuple:
    """Two sums for one trip through shared memory, which is most of what a sum costs here."""
    return tl.split(tl.sum(tl.join(first, second), 0))


@triton.jit
def _owner(place: tl.tensor, ends: tl.tensor) -> tl.tensor:
    """The lane whose units hold each place, given where each lane's end."""
    return tl.minimum(tl.sum((ends[:, None] <= place[None, :]).to(tl.int32), 0), _CHUNK - 1)


@triton.jit(noinline=True)
def _assign_whole_tiles(plan: Planning, budget: Budget, first: tl.tensor, at: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """Assigns whole tiles of a chunk of requests.

    Returns the items stored, the cost assigned to all earlier workers and to this one, and the units left over.
    """
    worker, workers = tl.program_id(0), tl.num_programs(0)
    request = tl.arange(0, _CHUNK)
    requests = survey(plan, first + request, G)
    fit = (requests.steps <= budget.assignable) & ~(budget.mixed & (requests.tiles == 1))
    units = tl.where(fit, requests.units, 0)
    places, all_units = _sums(units, requests.units)
    allowance = budget.mean
    if budget.requests > _CHUNK:
        allowance = tl.sum(requests.steps.to(tl.int64) * _step_cost(requests, budget) * requests.units) // workers
    count, before, own = worker * 0, allowance * 0, allowance * 0
    if places > 0:
        keys = tl.sort(tl.where(units > 0, requests.steps, 0) * _CHUNK + (_CHUNK - 1 - request), descending=True)
        request, steps = _CHUNK - 1 - keys % _CHUNK, (keys // _CHUNK).to(tl.int64)
        units = tl.gather(units, request, 0)
        ends = tl.cumsum(units, 0)
        starts = ends - units

        # Worker 0 has the first place of each round. The rounds stop where its load would pass the allowance.
        first_round, rounds = tl.cdiv(starts, workers), tl.cdiv(ends, workers) - tl.cdiv(starts, workers)
        load = tl.cumsum(steps * rounds, 0)
        limit = allowance // budget.assigned_step
        room = tl.minimum(tl.maximum(limit - (load - steps * rounds), 0), steps * rounds) // tl.maximum(steps, 1)
        spare = tl.where((places == all_units) & (budget.requests <= _CHUNK), budget.slack, 0)
        if tl.max(load) > limit + spare:
            stop = tl.min(tl.where(load > limit, first_round + room.to(tl.int32), places))
            places = tl.minimum(places, stop * workers)
        starts, ends = tl.minimum(starts, places), tl.minimum(ends, places)
        units = ends - starts

        lane = tl.arange(0, _LANES)
        for turn in range(0, tl.cdiv(places, workers), _LANES // 2):
            place = (turn + (lane >> 1)) * workers + worker
            owner = _owner(place, ends)
            found = tl.gather(starts.to(tl.int64) * _CHUNK + request, owner, 0)
            unit, holder = place - (found // _CHUNK).to(tl.int32), first + (found % _CHUNK).to(tl.int32)
            count += append_items(plan, at + count, holder, unit, lane & 1 == 1, place < places, None, G)
        earlier = _places_below(ends, worker) - _places_below(starts, worker)
        through = _places_below(ends, worker + 1) - _places_below(starts, worker + 1)
        before, own = _sums(steps * earlier, steps * (through - earlier))
    tl.store(plan.assigned + first + request, units, first + request < budget.requests)
    return count, before * budget.assigned_step, own * budget.assigned_step, all_units - places


@triton.jit(noinline=True)
def _split_kv(plan: Planning, budget: Budget, start: tl.tensor, stop: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """Stores the items between two points of the unassigned cost. Returns where they begin and how many there are."""
    worker, workers = tl.program_id(0), tl.num_programs(0)
    # Neighbours share at most one unit, so their items cannot collide.
    base = workers * (1 + reveal(plan.assigned_capacity)) + 2 * worker
    at, count = base, worker * 0
    lane = tl.arange(0, _LANES)
    for first in range(0, budget.requests, _CHUNK):
        request = first + tl.arange(0, _CHUNK)
        requests = survey(plan, request, G)
        step_cost = _step_cost(requests, budget)
        cost = requests.steps.to(tl.int64) * step_cost
        assigned = tl.load(plan.assigned + request, request < budget.requests, 0)
        units = requests.units - assigned
        ends, spent = tl.split(tl.cumsum(tl.join(units.to(tl.int64), cost * units), 0))
        ends, origin = ends.to(tl.int32), spent - cost * units
        # The two points within each request, in its steps.
        from_step = tl.minimum(tl.maximum(start - origin, 0), cost * units) // step_cost
        to_step = tl.minimum(tl.maximum(stop - origin, 0), cost * units) // step_cost
        from_unit, to_unit = (from_step // requests.steps).to(tl.int32), tl.cdiv(to_step, requests.steps).to(tl.int32)
        first_place, end_place = _sums(from_unit, to_unit)
        # Only the first and the last place can be taken in part, and only one request has either point inside it.
        from_rest = (from_step - from_unit.to(tl.int64) * requests.steps).to(tl.int32)
        to_rest = (to_unit.to(tl.int64) * requests.steps - to_step).to(tl.int32)
        left_out = _sums(from_rest, to_rest)
        at = tl.where(count == 0, base + 2 * first_place, at)
        for turn in range(first_place, end_place, _LANES // 2):
            place = turn + (lane >> 1)
            owner = _owner(place, ends)
            unit = place + tl.gather(requests.units - ends, owner, 0)
            cuts = tl.where(place == first_place, left_out[0], 0), tl.where(place == end_place - 1, left_out[1], 0)
            count += append_items(plan, at + count, first + owner, unit, lane & 1 == 1, place < end_place, cuts, G)
        if first + _CHUNK < budget.requests:
            total = tl.sum(cost * units)
            start, stop, base = start - total, stop - total, base + 2 * tl.sum(units)
    return at, count


@triton.jit
def _link(
    plan: Planning,
    assigned_at: tl.tensor,
    assigned: tl.tensor,
    splits_at: tl.tensor,
    splits: tl.tensor,
    lead: tl.tensor,
) -> None:
    """Links the first `lead` assigned items, the split ones and the other assigned ones, and copies the head."""
    links = plan.items + LINK_WORD
    words = tl.cast(ITEM_WORDS, tl.int64)
    lead = tl.where(splits > 0, lead, 0)
    tl.store(links + (assigned_at + lead - 1) * words, splits_at, lead > 0)
    tl.store(links + (splits_at + splits - 1) * words, tl.where(lead < assigned, assigned_at + lead, NONE), splits > 0)
    tl.store(links + (assigned_at + assigned - 1) * words, NONE, lead < assigned)
    tl.debug_barrier()
    word = tl.arange(0, 16)
    idle = tl.where(word == END_BLOCK_WORD, 1, tl.where(word == LINK_WORD, NONE, 0))
    head = tl.where((splits > 0) & (lead == 0), splits_at, assigned_at)
    item = tl.load(plan.items + head * words + word, (word <= LINK_WORD) & (assigned + splits > 0), idle)
    tl.store(plan.items + tl.program_id(0) * words + word, item, word <= LINK_WORD)


def launch(problem: Problem, tiling: Tiling, work: WorkLists, lengths: Lengths) -> None:
    plan = Planning(
        batch=batch_record(problem, lengths),
        window=window_reach(problem),
        kv_heads=opaque(problem.kv_heads),
        tokens=opaque(problem.tokens),
        tree_width=opaque(problem.tree_width) if problem.tree_width else None,
        most_tiles=opaque(work_lists.most_planned_tiles(problem, tiling)),
        assigned_capacity=opaque(work_lists.assigned_capacity(problem, tiling)),
        slot_stride=opaque(slots_per_worker(problem)),
        overhead=opaque(tiling.overhead),
        least_stream_cost=opaque(tiling.stream_costs[0]),
        most_stream_cost=opaque(tiling.stream_costs[1]),
        items=work.items,
        cuts=work.cuts,
        assigned=work.assigned,
        padded=work.padded,
        planned_for=work.planned_for,
        groups=groups_record(problem, work),
    )
    # PDL only if it starts with a wait: the kernel before may be writing the lengths, or still reading the old lists.
    options = launch_options(pdl=tiling.pdl and work.prefixes is not None, registers=tiling.planner_registers)
    launch_kernel(plan_work, (tiling.workers,), plan, geometry(problem, tiling), num_warps=8, num_stages=1, **options)
