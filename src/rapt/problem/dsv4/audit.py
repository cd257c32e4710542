"""RAPT_CHECK=1 for the public DeepSeek-V4 kernels. Negative sentinels are not faults."""

import torch
from torch import Tensor

from rapt.problem.audit import _audit_offsets, _refuse_first
from rapt.problem.dsv4.records import RowWrite, StateUpdate, Translate, WindowWrite


def _audit_below(name: str, values: Tensor, limit: int, meaning: str, used: Tensor | bool = True) -> None:
    """`name` has a place for the index."""
    _refuse_first(
        (values >= limit) & used, lambda i: f"{name.format(i)} is {values[i]}; it must be below {limit}, {meaning}"
    )


def audit_translate(call: Translate) -> None:
    tokens, topk = call.picks.shape
    batch, width = call.table.shape
    lengths = _audit_offsets("kv_indptr_csa", call.offsets[: tokens + 1], len(call.out), "entries of kv_indices_csa")
    owners = call.batch_ids[:tokens].cpu().long()
    _audit_below("batch_id_per_token[{}]", owners, batch, "the rows of block_tables")
    skips = (call.positions[:tokens].long() + 1).clamp(max=call.window) if call.skips is None else call.skips[:tokens]
    wanted = lengths - skips.cpu()
    _refuse_first(
        (owners >= 0) & ((wanted < 0) | (wanted > lengths.clamp(max=topk))),
        lambda i: (
            f"kv_indptr_csa[{i}:{i + 2}] gives token {i} {lengths[i]} rows; "
            f"it must give its {skips[i]} ring rows and from 0 to index_topk={topk} more"
        ),
    )
    picks = call.picks.cpu().long()
    used = (owners >= 0)[:, None] & (torch.arange(topk, device="cpu") < wanted[:, None]) & (picks >= 0)
    _refuse_first(
        used & (picks >= width * call.capacity),
        lambda i, j: (
            f"topk_local[{i}, {j}] is {picks[i, j]}; it must be below {width * call.capacity}, "
            "the entries that a row of block_tables holds"
        ),
    )
    read = torch.zeros((batch, width), dtype=torch.bool, device="cpu")
    read[owners[:, None].expand_as(picks)[used], picks[used] // call.capacity] = True
    table = call.table.cpu()
    _refuse_first(
        read & (table < 0),
        lambda i, j: f"block_tables[{i}, {j}] is {table[i, j]}; it must be at least 0, as it is used",
    )


def audit_window_write(call: WindowWrite) -> None:
    lengths = _audit_offsets("cu_seqlens_q", call.offsets[: len(call.slots) + 1], len(call.kv), "tokens of kv")
    _audit_below("state_slot_per_seq[{}]", call.slots.cpu(), len(call.ring), "the slots of swa_kv", lengths > 0)


def audit_state_update(call: StateUpdate) -> None:
    token, owner, position, _ = call.plan.cpu().long().unbind(1)
    used = position >= 0
    _refuse_first(
        used & ((token < 0) | (owner < 0)),
        lambda i: f"write_plan[{i}] is {call.plan[i].tolist()}; a row with a position must name a token and a sequence",
    )
    _audit_below("write_plan[{}, 0]", token, len(call.gates[0].kv), "the tokens of kv", used)
    _audit_below("write_plan[{}, 1]", owner, len(call.slots), "the entries of state_slot_mapping", used)
    named = torch.isin(torch.arange(len(call.slots), device="cpu"), owner[used])
    _audit_below("state_slot_mapping[{}]", call.slots.cpu(), len(call.gates[0].kv_state), "kv_state's slots", named)


def audit_row_write(call: RowWrite) -> None:
    if call.slots is not None:
        _audit_below("slots[{}]", call.slots.cpu(), call.kv.shape[0] * call.kv.shape[1], "the rows of kv")
