"""`grouping` in plain Python, for requests that all begin with the same pages. See `passes.host_planner`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rapt.kernels.common.tiling import Tiling
from rapt.kernels.passes.prefixes import config
from rapt.problem.spec import Problem


class Group(NamedTuple):
    leader: int
    members: list[int]
    blocks: int


def groups_on_host(
    problem: Problem, tiling: Tiling, q_lens: Sequence[int], kv_lens: Sequence[int], shared_keys: int
) -> list[Group]:
    room = config.capacity(problem, tiling)
    if not room:
        return []
    rows = [q_len * problem.group for q_len in q_lens]
    keys = [(kv - q) * (0 < own <= tiling.rows // 2) for q, kv, own in zip(q_lens, kv_lens, rows, strict=True)]
    depths = [depth for level in range(config.LEVELS) if (depth := config.LEAST_KEYS << level) <= shared_keys]
    holders = {depth: [request for request, own in enumerate(keys) if own >= depth] for depth in depths}

    nodes: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for request, own in enumerate(rows):
        reached = [depth for depth in depths if keys[request] >= depth >= config.KEYS_PER_ROW * own]
        losses = [(d // min(len(holders[d]), tiling.rows // own) - d, holders[d][0], d) for d in reached]
        if losses and min(losses)[0] < 0:
            nodes[min(losses)[1:]].append(request)

    groups, all_blocks = [], 0
    for (leader, _), members in sorted(nodes.items()):
        common = [keys[own] if own == leader else min(keys[own], keys[leader], shared_keys) for own in members]
        all_blocks += sum(length // tiling.keys for length in common)
        room -= sum(q_lens[own] for own in members)
        if room >= 0 and len(members) > 1:
            groups.append(Group(leader, members, min(common) // tiling.keys))
    return groups if all_blocks >= config.least_blocks(problem, tiling) else []
