"""FlashMLA's interface on Rapt: sparse prefill, sparse decode over FP8 rows, and dense latent decode.

As there, an LSE is in base e, leaves the sink out, and is +inf for a token that sees no key. `out` and
`enable_batch_invariant` are those of vLLM's build.
"""

import math
from typing import Any, cast

import torch
from torch import Tensor

from rapt.dsv4.joining import join_lists
from rapt.integrations._autocast import without_autocast
from rapt.integrations._refusals import refuse
from rapt.integrations._scalars import count, flag, number, python_scalar
from rapt.ops.attention import paged_attention
from rapt.ops.sparse import SPARSE_WITH_KEY_STATS, sparse_attention
from rapt.problem.call import check_sinks
from rapt.problem.dsv4.formats import FORMATS
from rapt.problem.dsv4.records import RowList
from rapt.problem.errors import UnsupportedError
from rapt.problem.scalars import FP32_MAX, wrong_type
from rapt.problem.tensors import COMPUTE_DTYPES, FP8, INDEX_DTYPES, check_shape, check_tensor, records_gradient

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_CACHE_AXES = ("pages", "page_size", "kv_heads", "dim")
_FORMAT_OF_DIM = {form.dim: name for name, form in FORMATS.items()}


class FlashMLASchedMeta:
    """Holds nothing: each call plans itself on the device, so one of these serves any shapes and lengths."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """The sixth and seventh arguments of `flash_mla_with_kvcache`. As in FlashMLA, its own are not used."""
    return FlashMLASchedMeta(), None


@without_autocast
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Decode of q, [batch, tokens, heads, dim], over a latent cache, [pages, page_size, kv_heads, dim or row bytes].

    With indices, [batch, tokens, k], each token attends to the rows that it lists, and to those of extra_k_cache that
    its second list names. The two lengths, [batch], cut the lists. Otherwise it attends to its request's pages.

    Returns:
        The output, [batch, tokens, heads, head_dim_v], and the LSE, [batch, heads, tokens].
    """
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta):
        raise wrong_type("tile_scheduler_metadata", tile_scheduler_metadata, "what this get_mla_metadata returns")
    refuse("the splits are chosen on the device", num_splits=num_splits)
    batch, tokens, heads, _ = check_tensor("q", q, COMPUTE_DTYPES, None, ("batch", "tokens", "heads", "dim")).shape
    if (v_dim := count("head_dim_v", head_dim_v, 1)) > q.shape[3]:
        raise ValueError(f"head_dim_v is {v_dim}; it must be at most q's dim, {q.shape[3]}")
    causal, is_fp8_kvcache = flag("causal", causal), flag("is_fp8_kvcache", is_fp8_kvcache)
    options: dict[str, Any] = {"scale": python_scalar("softmax_scale", softmax_scale), "return_lse": True}
    options["invariant"] = flag("enable_batch_invariant", enable_batch_invariant)
    if out is not None:
        check_tensor("out", out, (q.dtype,), q.device)
        check_shape("out", out, (batch, tokens, heads, v_dim), "the shape of the result")
        if batch > 1 and tokens > 1 and out.stride(0) != tokens * out.stride(1):
            raise ValueError(f"out has strides {list(out.stride())}; its requests' tokens must be evenly spaced")
        records_gradient((attn_sink,), out, None)
        options["out"] = out.flatten(0, 1)
    if extra_k_cache is None:
        extras = {"extra_indices_in_kvcache": extra_indices_in_kvcache, "extra_topk_length": extra_topk_length}
        refuse("extra_k_cache is None", **extras)

    if indices is None:
        refuse("indices is None", attn_sink=attn_sink, extra_k_cache=extra_k_cache, topk_length=topk_length)
        if is_fp8_kvcache:
            raise UnsupportedError("is_fp8_kvcache is True, but indices is None; only sparse decode reads FP8 rows")
        result, lse = _decode_densely(q, k_cache, block_table, cache_seqlens, v_dim, causal=causal, **options)
    else:
        if causal:
            raise UnsupportedError("causal is True, but indices alone say what a token sees; leave it out")
        check_sinks(attn_sink, heads, q.device)
        kv, kv_format = _pool("k_cache", k_cache, q, is_fp8_kvcache)
        lists = [_row_list(("indices", "topk_length"), indices, topk_length, q, kv)]
        if extra_k_cache is not None:
            options["extra_kv"] = extra_kv = _pool("extra_k_cache", extra_k_cache, q, is_fp8_kvcache)[0]
            names = "extra_indices_in_kvcache", "extra_topk_length"
            lists.append(_row_list(names, extra_indices_in_kvcache, extra_topk_length, q, extra_kv))
        listed, options["offsets"] = _as_one_list(*lists)
        result, lse = sparse_attention(q.flatten(0, 1), kv, listed, v_dim=v_dim, kv_format=kv_format, **options)
        if attn_sink is not None:
            # Afterwards, since the keys' own LSE could not be told from one that a large sink dominates.
            share = (lse.clamp(min=-FP32_MAX) - attn_sink).sigmoid_()[..., None]
            result = (result * share).to(q.dtype) if share.requires_grad else result.mul_(share)
    lse = _keyless_as_infinity(lse).unflatten(0, (batch, tokens)).transpose(1, 2)
    return result.unflatten(0, (batch, tokens)) if out is None else out, lse.contiguous() if indices is None else lse


@without_autocast
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill of q, [tokens, heads, dim], over kv, [rows, 1, dim].

    indices is [tokens, 1, k], where a number that is negative or past kv names no row. topk_length, [tokens], cuts the
    lists.

    Returns:
        The output, [tokens, heads, d_v], each head's largest score, and its LSE. The last two are [tokens, heads].
    """
    heads = check_tensor("q", q, COMPUTE_DTYPES, None, ("tokens", "heads", "dim")).shape[1]
    _check_one_head("kv", check_tensor("kv", kv, (q.dtype,), q.device, ("rows", "kv_heads", "dim")))
    check_sinks(attn_sink, heads, q.device)
    listed, offsets = _as_one_list(_row_list(("indices", "topk_length"), indices, topk_length, q[:, None], kv))
    # FlashMLA gives 0 for a sink of +inf, and so does Rapt for the largest finite one.
    sinks = None if attn_sink is None else attn_sink.float().clamp(max=FP32_MAX)
    options = {"scale": number("sm_scale", sm_scale), "sinks": sinks, "out": out}
    result, stats = SPARSE_WITH_KEY_STATS((q, kv, listed, offsets, None, count("d_v", d_v, 1), None), options)
    return result, stats[0], _keyless_as_infinity(stats[1])


def _decode_densely(
    q: Tensor, k_cache: Tensor, block_table: object, cache_seqlens: object, v_dim: int, **options: Any
) -> tuple[Tensor, Tensor]:
    batch, tokens = q.shape[:2]
    check_tensor("k_cache", k_cache, (q.dtype,), q.device, _CACHE_AXES)
    table = check_tensor("block_table", block_table, INDEX_DTYPES, q.device, ("batch", "max_pages"))
    lengths = check_tensor("cache_seqlens", cache_seqlens, INDEX_DTYPES, q.device)
    check_shape("cache_seqlens", lengths, (batch,), "one length for each request of q")
    if tokens != 1:
        options["q_offsets"] = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * tokens
    results = paged_attention(q.flatten(0, 1), k_cache, k_cache[..., :v_dim], table, lengths, **options)
    return cast(tuple[Tensor, Tensor], results)


def _pool(name: str, cache: Tensor, q: Tensor, is_fp8: bool) -> tuple[Tensor, str | None]:
    """Without its axis of heads, and its format."""
    dtypes = (torch.uint8, torch.int8, FP8) if is_fp8 else (q.dtype,)
    _check_one_head(name, check_tensor(name, cache, dtypes, q.device, _CACHE_AXES))
    if not is_fp8:
        return cache[:, :, 0], None
    kv_format = _FORMAT_OF_DIM.get(q.shape[3])
    if kv_format is None or cache.shape[3] != FORMATS[kv_format].row_bytes:
        known = " and ".join(f"{form.row_bytes} bytes for dim {form.dim}" for form in FORMATS.values())
        raise UnsupportedError(f"{name} has rows of {cache.shape[3]} bytes for dim {q.shape[3]}; Rapt reads {known}")
    return cache[:, :, 0].view(torch.uint8), kv_format


def _check_one_head(name: str, rows: Tensor) -> None:
    if rows.shape[-2] != 1:
        raise ValueError(f"{name} has shape {list(rows.shape)}; for sparse attention it must have one KV head")


def _row_list(names: tuple[str, str], indices: object, lengths: Tensor | None, q: Tensor, pool: Tensor) -> RowList:
    listed = check_tensor(names[0], indices, INDEX_DTYPES, q.device)
    check_shape(names[0], listed, (*q.shape[:2], *listed.shape[-1:]), "a list for each token")
    if lengths is not None:
        check_shape(names[1], check_tensor(names[1], lengths, INDEX_DTYPES, q.device), q.shape[:1], "one for each of q")
    return RowList(listed, lengths, pool.shape[0] * pool.shape[1])


def _as_one_list(first: RowList, second: RowList | None = None) -> tuple[Any, ...]:
    """Indices and offsets."""
    if second is None and first.lengths is None:
        return first.indices.flatten(0, 1), None
    return join_lists(first, second)


def _keyless_as_infinity(lse: Tensor) -> Tensor:
    return lse.nan_to_num(math.nan, math.inf, math.inf)
