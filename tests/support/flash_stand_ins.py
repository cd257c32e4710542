"""Stand-ins for FlashAttention-3, FlashAttention-4 and FlashMLA: the libraries' parameters, computed by a plain loop.

Each has the leading parameters of the real function, in its order, and those of its keywords that Rapt passes.
"""

from types import SimpleNamespace

import torch


def _attend(q, k, v, scale, causal=False, window=(-1, -1), softcap=0.0):
    """One request's [tokens, heads, dim], with the mask aligned bottom right."""
    k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = (behind < 0) & causal
    if window[0] not in (-1, None):
        hidden |= behind > window[0]
    out = torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)
    return out.to(torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype)


def _batch(qs, ks, vs, *options):
    return torch.cat([_attend(q, k, v, *options) for q, k, v in zip(qs, ks, vs, strict=True)])


def _requests(rows, offsets, longest):
    assert offsets.dtype == torch.int32 and longest == offsets.diff().max()
    return rows.split(offsets.diff().tolist())


def _cached(cache, table, lens):
    return [cache.float()[pages].flatten(0, 1)[:length] for pages, length in zip(table, lens, strict=True)]


def _scheduler_metadata(
    batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, cache_seqlens, qkv_dtype, headdim_v,
    cu_seqlens_q, *, page_size, causal, window_size, has_softcap, num_splits=0,
):  # fmt: skip
    """The real kernels read it blindly, so each stand-in checks that it was made for its call."""
    sizes = batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, headdim_v, page_size
    return *sizes, qkv_dtype, causal, window_size, has_softcap, num_splits


def _paged(
    q, k, v, q_v, offsets, max_q, max_k, lens, table, descales, metadata, splits, scale, causal, window, softcap
):
    sizes = len(lens), max_q, max_k, q.shape[1], k.shape[2], q.shape[2], v.shape[3], k.shape[1]
    assert metadata == (*sizes, q.dtype, causal, window, softcap > 0, splits) and q.dtype == k.dtype
    if q.dtype.itemsize == 1:
        assert all(torch.equal(descale, torch.ones(len(lens), k.shape[2])) for descale in descales)
    if q_v is not None:
        q, k = torch.cat([q, q_v], -1), torch.cat([k, v], -1)
    keys, values = _cached(k, table, lens), _cached(v, table, lens)
    return _batch(_requests(q, offsets, max_q), keys, values, scale, causal, window, softcap)


def _dense(
    q, k, v, *, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, num_splits=1, pack_gqa=None,
    deterministic=False,
):  # fmt: skip
    return _batch(q, k, v, softmax_scale, causal, window_size, softcap).unflatten(0, q.shape[:2])


def _varlen(
    q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
):  # fmt: skip
    keys, values = (_requests(x, cu_seqlens_k, max_seqlen_k) for x in (k, v))
    return _batch(_requests(q, cu_seqlens_q, max_seqlen_q), keys, values, softmax_scale, causal, window_size, softcap)


def _with_kvcache(
    q, k_cache, v_cache, *, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q, q_descale=None, k_descale=None,
    v_descale=None, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, scheduler_metadata=None,
    num_splits=0,
):  # fmt: skip
    lengths = cu_seqlens_q, max_seqlen_q, page_table.shape[1] * k_cache.shape[1], cache_seqlens, page_table
    rest = (
        (q_descale, k_descale, v_descale),
        scheduler_metadata,
        num_splits,
        softmax_scale,
        causal,
        window_size,
        softcap,
    )
    return _paged(q, k_cache, v_cache, None, *lengths, *rest)


def _vllm_varlen(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, q_v=None, *,
    softmax_scale=None, causal=False, window_size=None, softcap=0.0, block_table=None, scheduler_metadata=None,
    q_descale=None, k_descale=None, v_descale=None, num_splits=0, fa_version=2,
):  # fmt: skip
    assert fa_version == 3 and (cu_seqlens_k is None) != (seqused_k is None)
    scores = softmax_scale, causal, window_size, softcap
    if block_table is None:
        keys, values = (_requests(x, cu_seqlens_k, max_seqlen_k) for x in (k, v))
        return _batch(_requests(q, cu_seqlens_q, max_seqlen_q), keys, values, *scores)
    lengths = cu_seqlens_q, max_seqlen_q, max_seqlen_k, seqused_k, block_table
    return _paged(q, k, v, q_v, *lengths, (q_descale, k_descale, v_descale), scheduler_metadata, num_splits, *scores)


def _mla_decode(
    q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits=None, softmax_scale=None,
    causal=False,
):  # fmt: skip
    keys = _cached(k_cache, block_table, cache_seqlens)
    out = _batch(q, keys, [k[..., :head_dim_v] for k in keys], softmax_scale, causal)
    return out.unflatten(0, q.shape[:2]), None


def _mla_sparse(q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None):
    assert q.shape[1] in (64, 128) and indices.shape[2] % 128 == 0 and indices.dtype == torch.int32
    lists = indices[:, 0] if topk_length is None else [row[0, :n] for row, n in zip(indices, topk_length, strict=True)]
    keys = [kv[rows[rows >= 0]] for rows in lists]
    return _batch(q[:, None], keys, [k[..., :d_v] for k in keys], sm_scale), None, None


def _with_lse(function):
    return lambda *tensors, **options: (function(*tensors, **options), None)


def modules():
    """By the names under which users import them."""
    flashmla = SimpleNamespace(
        get_mla_metadata=lambda *_: (object(), None),
        flash_mla_with_kvcache=_mla_decode,
        flash_mla_sparse_fwd=_mla_sparse,
    )
    return {
        "flash_attn_interface": SimpleNamespace(
            flash_attn_func=_dense,
            flash_attn_varlen_func=_varlen,
            flash_attn_with_kvcache=_with_kvcache,
            get_scheduler_metadata=_scheduler_metadata,
        ),
        "flash_attn.cute": SimpleNamespace(
            flash_attn_func=_with_lse(_dense), flash_attn_varlen_func=_with_lse(_varlen)
        ),
        "vllm.vllm_flash_attn.flash_attn_interface": SimpleNamespace(
            FA3_AVAILABLE=True, flash_attn_varlen_func=_vllm_varlen, get_scheduler_metadata=_scheduler_metadata
        ),
        "flash_mla": flashmla,
        "vllm.third_party.flashmla.flash_mla_interface": flashmla,
    }
