"""FlashAttention-3's functions, with the signatures of `flash_attn_interface`, run by Rapt.

An LSE is [batch, heads, tokens], or [heads, tokens] for packed sequences, and is -inf for a row that sees no key.
`max_seqlen_q`, `max_seqlen_k`, `pack_gqa`, `sm_margin`, `scheduler_metadata` and, outside the cache call, `num_splits`
are hints that Rapt has no use for. `s_aux`, the sinks of each head, comes from vLLM's fork.
"""

import torch
from torch import Tensor

import rapt
from rapt.integrations._autocast import without_autocast
from rapt.integrations._flash.arguments import (
    Result,
    as_result,
    chunk_size,
    heads_first,
    invariance,
    scoring,
    unpaged_options,
)
from rapt.integrations._flash.descales import Descales
from rapt.integrations._flash.kvcache import Step, attend_cache
from rapt.integrations._flash.unpaged import attend_unpaged, split_qkv
from rapt.integrations._scalars import flag
from rapt.integrations.flash_attn_3 import _passes
from rapt.problem.spec import Lengths
from rapt.problem.tensors import COMPUTE_DTYPES, INDEX_DTYPES, check_shape, check_tensor

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_flash_attn_forward, _flash_attn_backward = _passes._flash_attn_forward, _passes._flash_attn_backward

_Returned = Tensor | tuple[Tensor, Tensor]


@without_autocast
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> _Returned:
    """Attention over [batch, tokens, heads, dim]. Returns the output, or with return_attn_probs (output, LSE)."""
    options = unpaged_options(softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    options["sinks"] = s_aux
    descales = Descales(q_descale, k_descale, v_descale)
    return _returned(attend_unpaged(q, k, v, qv, Lengths(), descales, chunk_size(attention_chunk), options))


@without_autocast
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> _Returned:
    """`flash_attn_func` on [batch, tokens, 3, heads, dim], or on [batch, tokens, num_heads_q + 2 * kv_heads, dim]."""
    options = unpaged_options(softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    descales = Descales(q_descale, k_descale, v_descale)
    chunk = chunk_size(attention_chunk)
    q, k, v = split_qkv(qkv, num_heads_q)
    if qkv.ndim == 5 and qkv.dtype in COMPUTE_DTYPES and not chunk and all(descale is None for descale in descales):
        return _returned(as_result(rapt.packed_attention(qkv, layout="bs3hd", **options)))  # one gradient, in place
    return _returned(attend_unpaged(q, k, v, None, Lengths(), descales, chunk, options))


@without_autocast
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> _Returned:
    """`flash_attn_func` on sequences packed as [tokens, heads, dim]. A side without cu_seqlens is a padded batch."""
    options = unpaged_options(softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    options["sinks"] = s_aux
    descales = Descales(q_descale, k_descale, v_descale)
    lengths = Lengths(cu_seqlens_q, seqused_q, cu_seqlens_k, seqused_k)
    return _returned(attend_unpaged(q, k, v, qv, lengths, descales, chunk_size(attention_chunk), options))


@without_autocast
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rotates q and k, writes k and v to the cache from cache_seqlens on, and attends to the cache, in place.

    Returns the output, or with return_softmax_lse (output, LSE, two empty tensors in place of the splits' partial
    results). There is no backward pass. With num_splits=1 a sequence has the same bits in any batch.
    """
    options = scoring(softmax_scale, causal, window_size, softcap) | {"sinks": s_aux}
    options |= {"return_lse": flag("return_softmax_lse", return_softmax_lse), "invariant": invariance(num_splits)}
    step = Step(
        *(q, k_cache, v_cache, k, v),
        *(rotary_cos, rotary_sin, rotary_interleaved),
        *(cache_seqlens, cache_batch_idx, cache_leftpad),
        *(page_table, "page_table"),
        *(qv, cu_seqlens_q, cu_seqlens_k_new, rotary_seqlens),
        Descales(q_descale, k_descale, v_descale),
        chunk_size(attention_chunk),
    )
    out, lse = attend_cache(step, options)
    return out if lse is None else (out, heads_first(lse), lse.new_empty(0), lse.new_empty(0))


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges [splits, batch, tokens, heads, dim] outputs and their LSEs. The LSE stays [batch, tokens, heads]."""
    parts = check_tensor(
        "out_partial", out_partial, COMPUTE_DTYPES, None, ("splits", "batch", "tokens", "heads", "dim")
    )
    lses = check_tensor("lse_partial", lse_partial, (torch.float32,), parts.device)
    check_shape("lse_partial", lses, parts.shape[:-1], "the shape of out_partial without its last axis")
    dtype = parts.dtype if out_dtype is None else out_dtype
    if dtype not in COMPUTE_DTYPES:
        raise TypeError(f"out_dtype is {dtype}; it must be {' or '.join(map(str, COMPUTE_DTYPES))}")
    if out is not None:
        check_shape("out", check_tensor("out", out, (dtype,), parts.device), parts.shape[1:], "that of one split")
    merged, lse = rapt.merge(parts.unbind(), lses.unbind())
    return merged.to(dtype) if out is None else out.copy_(merged), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty `scheduler_metadata`, since each call schedules itself. To schedule once a step, see `plan_paged`."""
    return check_tensor("cache_seqlens", cache_seqlens, INDEX_DTYPES).new_empty(0, dtype=torch.int32)


def _returned(result: Result) -> _Returned:
    out, lse = result
    return out if lse is None else (out, heads_first(lse))
