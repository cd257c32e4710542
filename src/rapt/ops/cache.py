"""Keeping a paged cache: writing new tokens, and making its table."""

from typing import Any

import torch
from torch import Tensor

from rapt.dispatch.auxiliary import APPEND, choose
from rapt.ops.autocast import autocast_dtype, cast_to
from rapt.ops.launch import on_device, overwritten
from rapt.ops.library import check_are_tensors, define, is_traced
from rapt.ops.paged import SCALE_PARAMETERS, join_scales, split_scales
from rapt.problem.append import Append, describe_append
from rapt.problem.audit import audit_append, audit_csr, audit_wanted
from rapt.problem.hardware import device_hardware
from rapt.problem.memory import is_leading_columns
from rapt.problem.options import check_pipeline_name
from rapt.problem.scalars import integer, integer_or_symbol
from rapt.problem.spec import INT32_MAX, MAX_ROWS
from rapt.problem.tensors import (
    INDEX_DTYPES,
    check_addressable,
    check_lengths,
    check_tensor,
    count_requests,
    refuse_gradients,
)
from rapt.problem.tracing import fx_node, without_guards


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    q_offsets: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    pipeline: str | None = None,
) -> None:
    """Writes each request's new tokens to its last rows in a paged cache, given the metadata of `paged_attention`.

    A token is dropped if no request owns it, if it would stand before its request's first row (as in a padding
    request of length 0), if its request's length is past the table, or if its page is not in the cache. Under autocast
    k and v are cast to the cache's dtype, or to autocast's if the cache is FP8.

    A tensor that requires grad is refused at once, since the cache would otherwise keep every step's graph alive.

    Args:
        k: The new keys, [tokens, kv_heads, dim].
        v: The new values, [tokens, kv_heads, v_dim].
        k_cache: [pages, page_size, kv_heads, dim], with any strides, in k's dtype or float8_e4m3fn.
        v_cache: Likewise. If it is a view of k_cache's first columns, v must be the same view of k.
        page_table: [batch, max_pages], int32 or int64.
        kv_lens: [batch]: each request's keys, the new tokens included.
        q_offsets: [batch + 1]: where each request's tokens lie in k and v. Without it, each request has one.
        k_scale: An FP8 cache stores k / k_scale, rounded to nearest and saturating at 448. A float or a [kv_heads]
            tensor; 1 by default.
        v_scale: Likewise for v.
        pipeline: Forces "portable" or "torch".
    """
    check_pipeline_name(pipeline)
    dtype = autocast_dtype(k, k_cache)
    if not is_traced(k):
        k, v = cast_new_rows(k, v, dtype)
        _write(describe_append(k, v, k_cache, v_cache, page_table, kv_lens, q_offsets, k_scale, v_scale), pipeline)
        return
    options = {"q_offsets": q_offsets, "k_scale": k_scale, "v_scale": v_scale, "pipeline": pipeline}
    if fx_node(append_kv, k, v, k_cache, v_cache, page_table, kv_lens, **options):
        return
    tensors = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "page_table": page_table, "kv_lens": kv_lens}
    check_are_tensors(tensors, {"q_offsets": q_offsets})
    refuse_gradients({**tensors, "k_scale": k_scale, "v_scale": v_scale})
    # The operator casts, since a tracer cannot tell whether v is a view of k.
    _APPEND_KV(*tensors.values(), q_offsets, *split_scales(k_scale, v_scale), dtype, pipeline)


def cast_new_rows(k: Any, v: Any, dtype: torch.dtype | None) -> tuple[Any, Any]:
    """Latent values, which are the keys' first columns, stay so."""
    cast_k = cast_to(k, dtype)
    if cast_k is not k and isinstance(v, Tensor):
        check_addressable("k", k)
        check_addressable("v", v)
        if (v.dtype, v.shape[:-1]) == (k.dtype, k.shape[:-1]) and v.ndim == k.ndim > 0 and is_leading_columns(v, k):
            return cast_k, cast_k[..., : v.shape[-1]]
    return cast_k, cast_to(v, dtype)


def _write(call: Append, pipeline: str | None) -> None:
    device = call.page_table.device
    chosen, _ = choose(APPEND, device_hardware(device), pipeline)
    with on_device(device):
        if audit_wanted(device):
            audit_append(call)
        if not call.is_empty:
            chosen.launch(call)
            for write in call.writes:
                overwritten(write.cache)


def _describe(flat: tuple[Any, ...]) -> Append:
    k, v, k_cache, v_cache, page_table, kv_lens, q_offsets, *scales, dtype, _ = flat
    # A program that was traced without autocast may run under it.
    k, v = cast_new_rows(k, v, dtype or autocast_dtype(k, k_cache))
    return describe_append(k, v, k_cache, v_cache, page_table, kv_lens, q_offsets, *join_scales(*scales))


def _run(*flat: Any) -> None:
    _write(_describe(flat), pipeline=flat[-1])


def _fake(*flat: Any) -> None:
    with without_guards(flat[0]):
        _describe(flat)


_APPEND_KV = define(
    "append_kv",
    "(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor page_table, Tensor kv_lens, "
    f"Tensor? q_offsets, {SCALE_PARAMETERS}, ScalarType? cast_to, str? pipeline) -> ()",
    _run,
    _fake,
    "k_cache",
    "v_cache",
)


def page_table_from_csr(
    indptr: Tensor, indices: Tensor, last_page_len: Tensor, *, page_size: int, max_pages: int | None = None
) -> tuple[Tensor, Tensor]:
    """Turns a page table in compressed rows, as FlashInfer takes it, into Rapt's. Nothing is read on the host.

    Args:
        indptr: [batch + 1]. Request b owns the pages indices[indptr[b]:indptr[b + 1]].
        indices: Page numbers.
        last_page_len: [batch]: the keys in each request's last page. A request with no pages has no keys.
        page_size: The keys that a page holds.
        max_pages: The table's width, which must cover the longest request. The default, len(indices), always does,
            but is far too wide for a large batch: give the bound if you know one.

    Returns:
        (page_table, kv_lens), both int32. Unused entries of the table are 0.
    """
    if not is_traced(indptr):
        return _from_csr(indptr, indices, last_page_len, page_size, max_pages)
    if node := fx_node(page_table_from_csr, indptr, indices, last_page_len, page_size=page_size, max_pages=max_pages):
        return node[0]
    check_are_tensors({"indptr": indptr, "indices": indices, "last_page_len": last_page_len}, {})
    page_size = integer_or_symbol("page_size", page_size, least=1, most=MAX_ROWS)
    max_pages = None if max_pages is None else integer_or_symbol("max_pages", max_pages, least=0, most=MAX_ROWS)
    return _FROM_CSR(indptr, indices, last_page_len, page_size, max_pages)


def _check_csr(
    indptr: Tensor, indices: Tensor, last_page_len: Tensor, page_size: int, max_pages: int | None
) -> tuple[int, int]:
    """The page size and the table's width."""
    batch = count_requests("indptr", indptr, None)
    device = indptr.device
    entries = check_tensor("indices", indices, INDEX_DTYPES, device, ("pages",)).shape[0]
    check_lengths("last_page_len", last_page_len, batch, device)
    page_size = integer("page_size", page_size, least=1, most=MAX_ROWS)
    return page_size, entries if max_pages is None else integer("max_pages", max_pages, least=0, most=MAX_ROWS)


def _from_csr(
    indptr: Tensor, indices: Tensor, last_page_len: Tensor, page_size: int, max_pages: int | None
) -> tuple[Tensor, Tensor]:
    page_size, width = _check_csr(indptr, indices, last_page_len, page_size, max_pages)
    batch, entries, device = last_page_len.shape[0], indices.shape[0], indptr.device
    if audit_wanted(device):
        audit_csr(indptr, last_page_len, entries, page_size, width)

    edges = indptr.long().clamp(0, entries)
    counts = edges.diff()
    kv_lens = ((counts - 1) * page_size + last_page_len.long().clamp(0, page_size)).clamp(0, INT32_MAX).int()
    # Longer than any table, so that attention gives NaN.
    kv_lens.masked_fill_((indptr[1:] > entries) | ((counts > 0) & (last_page_len > page_size)), INT32_MAX)
    if entries == 0:
        return kv_lens.new_zeros((batch, width)), kv_lens
    column = torch.arange(width, device=device)
    # Clamped so that a page number too large for int32 stays a bad one instead of wrapping into the pool.
    pages = indices.clamp(-1, INT32_MAX).int()[(edges[:-1, None] + column).clamp_(max=entries - 1)]
    return pages.masked_fill_(column >= counts[:, None], 0), kv_lens


def _fake_from_csr(
    indptr: Tensor, indices: Tensor, last_page_len: Tensor, page_size: int, max_pages: int | None
) -> tuple[Tensor, Tensor]:
    with without_guards(indptr):
        _check_csr(indptr, indices, last_page_len, page_size, max_pages)
    batch, width = last_page_len.shape[0], indices.shape[0] if max_pages is None else max_pages
    return indptr.new_empty((batch, width), dtype=torch.int32), indptr.new_empty(batch, dtype=torch.int32)


_FROM_CSR = define(
    "page_table_from_csr",
    "(Tensor indptr, Tensor indices, Tensor last_page_len, SymInt page_size, SymInt? max_pages) -> (Tensor, Tensor)",
    _from_csr,
    _fake_from_csr,
)
