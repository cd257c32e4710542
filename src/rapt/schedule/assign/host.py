"""Both policies in plain Python, for tensors on devices that run no kernel."""

import heapq
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from rapt.problem import spec
from rapt.schedule.assign import rules
from rapt.schedule.assign.records import AssignProblem, TileAssignment


class Item(NamedTuple):
    """One or two tiles that go to the same bucket."""

    cost: int
    request: int
    head: int
    tiles: tuple[int, ...]


class Request(NamedTuple):
    rows: int
    keys: int
    tiles: int
    step: int  # how many more keys a tile sees than the one before it

    def classic_cost(self, tile: int) -> int:
        """Negative for a causal tile before the first key."""
        return self.keys - (self.tiles - 1 - tile) * self.step

    def cost(self, tile: int) -> int:
        visible = self.keys - (max(self.rows - (tile + 1) * self.step, 0) if self.step else 0)
        return visible + rules.TILE_OVERHEAD if visible > 0 else rules.BLIND_TILE_COST


def assign_on_host(problem: AssignProblem, result: TileAssignment) -> None:
    requests = _read_requests(problem)
    tiles = problem.num_heads * sum(request.tiles for request in requests)
    if problem.greedy or problem.num_buckets < tiles <= rules.FEW_TILES:
        buckets = _assign_greedily(_list_in_classic_order(requests, problem.num_heads), problem.num_buckets)
    else:
        buckets = _assign_in_rounds(
            *_list_by_cost(requests, problem.num_heads, problem.num_buckets), problem.num_buckets
        )

    lists = [[(tile, item.head, item.request) for item in items for tile in item.tiles] for items in buckets]
    result.work_indptr.copy_(torch.tensor([0, *accumulate(map(len, lists))], device="cpu"))
    for column, output in enumerate((result.tiles, result.heads, result.batches)):
        output[:tiles] = torch.tensor([entry[column] for entries in lists for entry in entries], device="cpu")
        output[tiles:] = -1


def _read_requests(problem: AssignProblem) -> list[Request]:
    q_lens = [max(length, 0) for length in problem.q.read()]
    if sum(q_lens) > problem.max_tokens:
        return []
    step = problem.tile_size if problem.causal else 0
    return [
        Request(rows, min(max(keys, 0), spec.INT32_MAX), -(-rows // problem.tile_size), step)
        for rows, keys in zip(q_lens, problem.kv.read(), strict=True)
    ]


def _list_in_classic_order(requests: list[Request], num_heads: int) -> list[Item]:
    return [
        Item(max(request.classic_cost(tile), 0), index, head, (tile,))
        for head in range(num_heads)
        for index, request in enumerate(requests)
        for tile in reversed(range(request.tiles))
    ]


def _assign_greedily(items: list[Item], num_buckets: int) -> list[list[Item]]:
    buckets: list[list[Item]] = [[] for _ in range(num_buckets)]
    heap = [(0, bucket) for bucket in range(num_buckets)]
    for item in items:
        load, bucket = heap[0]
        heapq.heapreplace(heap, (load + item.cost, bucket))
        buckets[bucket].append(item)
    return buckets


def _groups(request: Request, index: int, work: int, num_buckets: int) -> list[tuple[int, Sequence[tuple[int, ...]]]]:
    """A request's run and its singles, each as (priority, the tiles of one head's items)."""
    last = request.tiles - 1
    spread = last * request.step
    if spread * rules.FLAT_SPREAD <= request.keys:
        return [(request.keys - spread // 2, [(tile,) for tile in range(last, -1, -1)])]

    paired = min(request.tiles, -(-request.keys // request.step))
    pair_on_each = (request.keys + max(request.classic_cost(0), 0) + 2 * rules.TILE_OVERHEAD) * num_buckets
    gives_quarter = request.tiles >= rules.SHORT_REQUEST_TILES or index % 4 == 0
    if pair_on_each * rules.ALL_SINGLE_BELOW > work:
        paired = 0
    elif pair_on_each * rules.HALF_SINGLE_BELOW > work:
        paired //= 2
    elif pair_on_each * rules.QUARTER_SINGLE_BELOW > work and gives_quarter:
        paired -= -(-paired // 4)
    singles = request.tiles - paired // 2 * 2
    priority = request.keys + request.classic_cost(singles) + rules.TILE_OVERHEAD
    run = [(last - pair, singles + pair) for pair in range(paired // 2)]
    return [(priority, run), *[(request.classic_cost(tile), [(tile,)]) for tile in range(singles)]]


def _list_by_cost(requests: list[Request], num_heads: int, num_buckets: int) -> tuple[list[Item], int]:
    """Returns the items and the work, in the same units."""
    requests = [request._replace(keys=min(request.keys, rules.MAX_KEYS)) for request in requests]
    work = num_heads * sum(request.cost(tile) for request in requests for tile in range(request.tiles))
    halvings = (work // (rules.MAX_WORK + 1)).bit_length()
    groups = [
        (-priority, index, members)
        for index, request in enumerate(requests)
        for priority, members in _groups(request, index, work, num_buckets)
    ]
    items = []
    for _, index, members in sorted(groups):
        costs = [sum(map(requests[index].cost, tiles)) >> halvings for tiles in members]
        for head in range(num_heads):
            items += [Item(cost, index, head, tiles) for cost, tiles in zip(costs, members, strict=True)]
    return items, work >> halvings


def _assign_in_rounds(items: list[Item], work: int, num_buckets: int) -> list[list[Item]]:
    buckets: list[list[Item]] = [[] for _ in range(num_buckets)]
    loads = [0] * num_buckets
    target = (work + work // rules.CAP_MARGIN) // num_buckets
    cap = max([target, *(item.cost for item in items[: rules.SAMPLED_ITEMS : rules.SAMPLE_STEP])])
    cursor = 0
    while cursor < len(items):
        lightest, next_cost, left = min(loads), items[cursor].cost, len(items) - cursor
        cap = max(cap, lightest + next_cost)
        if cursor == 0:
            seated, end = list(range(_opening_width(items, target, num_buckets))), len(items)
        elif left <= rules.MATCHED_LAYERS * num_buckets and next_cost * rules.MATCHED_SHARE > cap:
            seated = _match(loads, items[cursor : cursor + num_buckets])
            end = cursor + len(seated)
        else:
            room = max(next_cost, (cap - lightest) // 2)
            seated = [bucket for bucket, load in enumerate(loads) if load + room <= cap]
            end = len(items)

        first, fits = cursor, True
        while fits and cursor < end:
            layer = list(zip(seated, items[cursor : cursor + len(seated)], strict=False))
            fits = all(loads[bucket] + item.cost <= cap for bucket, item in layer)
            if cursor > first and not fits:
                break
            for bucket, item in layer:
                loads[bucket] += item.cost
                buckets[bucket].append(item)
            cursor += len(layer)
            seated.reverse()
    return buckets


def _opening_width(items: list[Item], target: int, num_buckets: int) -> int:
    layers, stub = divmod(len(items), num_buckets)
    sits_out = layers in (2, 3) and stub * rules.STUB_SHARE <= num_buckets and (layers + 1) * items[-1].cost > target
    return num_buckets - stub if sits_out else num_buckets


def _match(loads: list[int], items: list[Item]) -> list[int]:
    """Buckets from the lightest up, until one is so heavy that the lightest had better take a second item."""
    order = sorted(range(len(loads)), key=loads.__getitem__)[: len(items)]
    for seat, bucket in enumerate(order):
        if loads[bucket] > loads[order[0]] + items[seat].cost:
            return order[:seat]
    return order
