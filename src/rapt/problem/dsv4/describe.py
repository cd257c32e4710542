"""Checks the types and shapes of the public DeepSeek-V4 kernels' arguments."""

import torch
from torch import Tensor

from rapt.problem.dsv4.formats import check_format, check_pool
from rapt.problem.dsv4.records import Gates, RowWrite, StateUpdate, Translate, WindowWrite
from rapt.problem.scalars import check_flag, integer
from rapt.problem.spec import INT32_MAX, MAX_ROWS
from rapt.problem.tensors import COMPUTE_DTYPES, INDEX_DTYPES, check_shape, check_tensor


def _vector(name: str, value: object, least: int, meaning: str, device: torch.device) -> Tensor:
    tensor = check_tensor(name, value, INDEX_DTYPES, device, (meaning,))
    if tensor.shape[0] < least:
        raise ValueError(f"{name} has {tensor.shape[0]} entries; it must have at least {least}: {meaning}")
    return tensor.contiguous()


def _int32(name: str, value: object, least: int) -> int:
    return integer(name, value, least=least, most=INT32_MAX)


def describe_translate(
    topk_local: Tensor,
    block_tables: Tensor,
    positions: Tensor,
    kv_indptr_csa: Tensor,
    batch_id_per_token: Tensor,
    skip_prefix_len_per_token: Tensor | None,
    kv_indices_csa: Tensor,
    swa_pages: int,
    csa_block_capacity: int,
    window_size: int,
) -> Translate:
    tokens = check_tensor("topk_local", topk_local, INDEX_DTYPES, None, ("tokens", "index_topk")).shape[0]
    device = topk_local.device
    check_tensor("block_tables", block_tables, INDEX_DTYPES, device, ("batch", "max_blocks"))
    if tokens and block_tables.shape[1] == 0:
        raise ValueError(f"block_tables has shape {list(block_tables.shape)}; it must have at least one column")
    window = _int32("window_size", window_size, 0)
    skips = skip_prefix_len_per_token
    if skips is not None:
        skips = _vector("skip_prefix_len_per_token", skips, tokens, "tokens", device)
    elif window == 0:
        raise ValueError(
            "skip_prefix_len_per_token is None and window_size is 0; one of them must give each slice's ring rows"
        )
    return Translate(
        topk_local.contiguous(),
        block_tables,
        _vector("positions", positions, tokens, "tokens", device),
        _vector("kv_indptr_csa", kv_indptr_csa, tokens + 1 if tokens else 0, "tokens + 1", device),
        _vector("batch_id_per_token", batch_id_per_token, tokens, "tokens", device),
        None if window else skips,
        check_tensor("kv_indices_csa", kv_indices_csa, INDEX_DTYPES, device, ("rows",)),
        _int32("swa_pages", swa_pages, 0),
        _int32("csa_block_capacity", csa_block_capacity, 1),
        window,
    )


def describe_window_write(
    kv: Tensor,
    positions: Tensor,
    cu_seqlens_q: Tensor,
    state_slot_per_seq: Tensor,
    swa_kv: Tensor,
    cache_size: int,
    write_per_batch: int,
) -> WindowWrite:
    tokens, dim = check_tensor("kv", kv, COMPUTE_DTYPES, None, ("tokens", "dim")).shape
    check_tensor("swa_kv", swa_kv, (kv.dtype,), kv.device, ("slots", "cache_size", "dim"))
    size = _int32("cache_size", cache_size, 1)
    check_shape("swa_kv", swa_kv, (swa_kv.shape[0], size, dim), "[slots, cache_size, kv's dim]")
    most = integer("write_per_batch", write_per_batch, least=1)
    if most > size:
        raise ValueError(f"write_per_batch is {most}; it must be at most cache_size={size}, or rows would collide")
    slots = _vector("state_slot_per_seq", state_slot_per_seq, 0, "batch", kv.device)
    return WindowWrite(
        kv,
        _vector("positions", positions, tokens, "tokens", kv.device),
        _vector("cu_seqlens_q", cu_seqlens_q, slots.shape[0] + 1, "batch + 1", kv.device),
        slots,
        swa_kv,
        most,
    )


def describe_state_update(
    kv: Tensor,
    score: Tensor,
    ape: Tensor,
    kv_state: Tensor,
    score_state: Tensor,
    write_plan: Tensor,
    state_slot_mapping: Tensor,
    ratio: int,
    overlap: bool,
) -> StateUpdate:
    tokens, width = check_tensor("kv", kv, COMPUTE_DTYPES, None, ("tokens", "width")).shape
    device = kv.device
    ratio = _int32("ratio", ratio, 1)
    check_flag("overlap", overlap)
    check_shape("score", check_tensor("score", score, COMPUTE_DTYPES, device), (tokens, width), "the shape of kv")
    check_shape("ape", check_tensor("ape", ape, COMPUTE_DTYPES, device), (ratio, width), "[ratio, kv's width]")
    slots, size, _ = check_tensor("kv_state", kv_state, (torch.float32,), device, ("slots", "size", "width")).shape
    check_shape("kv_state", kv_state, (slots, size, width), "[slots, size, kv's width]")
    check_tensor("score_state", score_state, (torch.float32,), device)
    check_shape("score_state", score_state, (slots, size, width), "the shape of kv_state")
    pooled = 2 * ratio if overlap else ratio
    if size < pooled:
        raise ValueError(
            f"kv_state has rings of {size} rows; with ratio={ratio} and overlap={overlap} "
            f"they must have at least {pooled}, and one more for each draft"
        )
    check_tensor("write_plan", write_plan, INDEX_DTYPES, device, ("rows", "4"))
    check_shape("write_plan", write_plan, (write_plan.shape[0], 4), "(ragged_id, batch_id, position, window_len) rows")
    mapping = _vector("state_slot_mapping", state_slot_mapping, 0, "batch", device)
    return StateUpdate((Gates(kv, score, ape, kv_state, score_state),), write_plan.contiguous(), mapping)


def describe_row_write(rows: Tensor, kv: Tensor, slots: Tensor, kv_format: str) -> RowWrite:
    dim = check_format(kv_format).dim
    tokens = check_tensor("rows", rows, COMPUTE_DTYPES, None, ("tokens", "dim")).shape[0]
    check_shape("rows", rows, (tokens, dim), f"[tokens, dim] of kv_format={kv_format!r}")
    pages, page_size, _ = check_pool("kv", kv, kv_format, rows.device).shape
    if pages * page_size > MAX_ROWS:
        raise ValueError(f"kv has {pages * page_size} rows; there may be at most {MAX_ROWS}")
    check_shape("slots", check_tensor("slots", slots, INDEX_DTYPES, rows.device), (tokens,), "one for each row")
    return RowWrite(rows, kv, slots, kv_format)
