"""Keeping a paged cache: writing new tokens, and making its table."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.dispatch.registry import Registry
from rapt.ops import registries
from rapt.ops.autocast import autocast_dtype, cast_to
from rapt.ops.library import define
from rapt.ops.operation import Operation
from rapt.ops.runner import Call, writing
from rapt.problem.append import describe_append, describe_slot_write
from rapt.problem.audit import audit_append, audit_csr, audit_slots, audit_wanted
from rapt.problem.cache import Scale
from rapt.problem.memory import is_leading_columns
from rapt.problem.options import Options
from rapt.problem.scalars import integer, integer_or_symbol
from rapt.problem.spec import INT32_MAX, MAX_ROWS
from rapt.problem.tensors import (
    INDEX_DTYPES,
    check_addressable,
    check_are_tensors,
    check_lengths,
    check_tensor,
    count_requests,
)
from rapt.problem.tracing import fx_node, is_traced, without_guards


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
        k_cache: [pages, page_size, kv_heads, dim], with any strides, in k's dtype, float8_e4m3fn or float8_e5m2.
        v_cache: Likewise. If it is a view of k_cache's first columns, v must be the same view of k.
        page_table: [batch, max_pages], int32 or int64.
        kv_lens: [batch]: each request's keys, the new tokens included.
        q_offsets: [batch + 1]: where each request's tokens lie in k and v. Without it, each request has one.
        k_scale: An FP8 cache stores k / k_scale, rounded to nearest and saturated. A float or a [kv_heads] tensor; 1
            by default.
        v_scale: Likewise for v.
        pipeline: Forces "portable" or "torch".
    """
    APPEND((k, v, k_cache, v_cache, page_table, kv_lens, q_offsets, k_scale, v_scale, None), {"pipeline": pipeline})


def write_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    pipeline: str | None = None,
) -> None:
    """Writes each token to its slot in a paged cache. The other arguments are those of `append_kv`.

    Args:
        slots: [tokens], int32 or int64: page * page_size + row. A token whose slot is negative, or past the cache, is
            dropped. A slot that several tokens name gets a mixture of them.
    """
    WRITE((k, v, k_cache, v_cache, slots, k_scale, v_scale, None), {"pipeline": pipeline})


class _NewRows(NamedTuple):
    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    page_table: Tensor
    kv_lens: Tensor
    q_offsets: Tensor | None
    k_scale: Scale | None
    v_scale: Scale | None
    cast_to: torch.dtype | None = None  # the operator casts, since a tracer cannot tell whether v is a view of k


class _SlottedRows(NamedTuple):
    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor
    k_scale: Scale | None
    v_scale: Scale | None
    cast_to: torch.dtype | None = None


def _cast_new_rows(k: Any, v: Any, dtype: torch.dtype | None) -> tuple[Any, Any]:
    """Latent values, which are the keys' first columns, stay so."""
    cast_k = cast_to(k, dtype)
    if cast_k is not k and isinstance(v, Tensor):
        check_addressable("k", k)
        check_addressable("v", v)
        if (v.dtype, v.shape[:-1]) == (k.dtype, k.shape[:-1]) and v.ndim == k.ndim > 0 and is_leading_columns(v, k):
            return cast_k, cast_k[..., : v.shape[-1]]
    return cast_k, cast_to(v, dtype)


def _autocast(rows: _NewRows | _SlottedRows) -> _NewRows | _SlottedRows:
    dtype = rows.cast_to or autocast_dtype(rows.k, rows.k_cache)
    if is_traced(rows.k):
        return rows._replace(cast_to=dtype)
    k, v = _cast_new_rows(rows.k, rows.v, dtype)
    return rows._replace(k=k, v=v)


def _cache_write(
    name: str, arguments: type, describe: Callable[..., Any], audit: Callable[[Any], None], registry: Registry
) -> Operation:
    def describe_call(rows: _NewRows | _SlottedRows, options: Options) -> Call:
        call = describe(*_cast_new_rows(rows.k, rows.v, rows.cast_to), *rows[2:-1])
        caches = [write.cache for write in call.writes]
        return Call(call, rows._asdict(), writing(*caches, is_empty=call.is_empty), lambda: audit(call))

    written = "k_cache", "v_cache"
    return Operation(
        name, arguments, describe_call, registry, results=0, options=("pipeline",), written=written, cast=_autocast
    )


APPEND = _cache_write("append_kv", _NewRows, describe_append, audit_append, registries.APPEND)
WRITE = _cache_write("write_kv", _SlottedRows, describe_slot_write, audit_slots, registries.WRITE)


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
