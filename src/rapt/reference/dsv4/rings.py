"""Writes to the window rings and the compressors' rings."""

import torch
from torch import Tensor

from rapt.problem.dsv4.records import Gates, StateUpdate, WindowWrite
from rapt.reference.rows import clamped_spans, write_rows


def read_plan(plan: Tensor, slots: Tensor, gates: Gates) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's token, slot and position, within its tensor in any case, and whether the row is wanted."""
    token, owner, position, _ = plan.long().unbind(1)
    slot = slots[owner.clamp(0, len(slots) - 1)].long()
    # Python would take a sentinel's -1 for the last token, the last sequence and the last row of the ring.
    wanted = (position >= 0) & (token >= 0) & (token < len(gates.kv)) & (owner >= 0) & (owner < len(slots))
    wanted &= (slot >= 0) & (slot < len(gates.kv_state))
    return token * wanted, slot * wanted, position * wanted, wanted


def write_window(call: WindowWrite) -> None:
    batch, (slots, size, _) = len(call.slots), call.ring.shape
    spans = clamped_spans(call.offsets[: batch + 1], None, batch, len(call.kv), call.kv.device)
    back = torch.arange(call.most, device=call.kv.device)
    token = ((spans.start + spans.length - 1)[:, None] - back).clamp(min=0)
    position, slot = call.positions[token].long(), call.slots.long()[:, None].expand_as(token)
    wanted = (back < spans.length[:, None]) & (position >= 0) & (slot >= 0) & (slot < slots)
    write_rows(call.ring, slot.flatten(), position.flatten() % size, call.kv[token.flatten()], wanted.flatten())


def update_states(call: StateUpdate) -> None:
    token, slot, position, wanted = read_plan(call.plan, call.slots, call.gates[0])
    for kv, score, bias, kv_state, score_state in call.gates:
        row = position % kv_state.shape[1]
        write_rows(kv_state, slot, row, kv[token].float(), wanted)
        write_rows(score_state, slot, row, score[token].float() + bias[position % len(bias)].float(), wanted)
