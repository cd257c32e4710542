"""Builds a step's row lists and plans. It reads sizes on the host, as it never runs in a graph."""

import torch
from torch import Tensor

from rapt.problem.dsv4.records import Listing
from rapt.reference.dsv4.rotary import rotations_at


def build_lists(call: Listing) -> None:
    shape, lists = call.geometry, call.lists
    offsets, starts, slots = (vector.long() for vector in call.sequences)
    owner = torch.repeat_interleave(offsets.diff())
    token = torch.arange(len(owner), device=owner.device)
    nth, slot = token - offsets[owner], slots[owner]
    position = starts[owner] + nth
    visible = (position + 1) // shape.ratio if shape.ratio else torch.zeros_like(position)
    _fill(lists.positions, position, -1)
    _fill(lists.slots, slot, -1)
    _fill(lists.visible, visible, 0)
    lists.rotations.copy_(rotations_at(lists.positions.clamp(min=0), call.turns))

    entries, window = visible.clamp(max=call.most_entries), (position + 1).clamp(max=shape.window)
    ends = (entries + window).cumsum(0)
    lists.offsets[0] = 0
    _fill(lists.offsets[1:], ends, int(ends[-1]) if len(ends) else 0)

    of, back = _count_up(window)
    in_ring = slot[of] * shape.ring + (position[of] - back) % shape.ring
    lists.indices[ends[of] - 1 - back] = torch.where(back > nth[of], in_ring, call.pool_rows + of - back).int()
    if not shape.ratio:
        return
    if not call.selects:
        of, entry = _count_up(entries)
        block = call.table[slot[of], entry // shape.capacity]
        rows = len(call.table) * shape.ring + block * shape.capacity + entry % shape.capacity
        lists.indices[(ends - window - entries)[of] + entry] = rows.int()
    plan = torch.stack((token, owner, position, (shape.pooled - 1 - nth).clamp(min=0)), 1)
    _fill(lists.compress_plan, plan[(position + 1) % shape.ratio == 0], -1)
    _fill(lists.write_plan, plan[offsets[owner + 1] - token <= shape.state_ring], -1)


def _fill(target: Tensor, values: Tensor, rest: int) -> None:
    target[: len(values)] = values
    target[len(values) :] = rest


def _count_up(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Every (i, j) with j < counts[i]."""
    of = torch.repeat_interleave(counts)
    return of, torch.arange(len(of), device=of.device) - (counts.cumsum(0) - counts)[of]
