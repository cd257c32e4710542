"""FlashAttention-2's functions, with the signatures of `flash_attn.flash_attn_interface`, run by Rapt.

An LSE is [batch, heads, tokens], or [heads, tokens] for packed sequences, and is +inf for a row that sees no key.
`max_seqlen`, `max_seqlen_q` and `max_seqlen_k` are hints that Rapt has no use for.
"""

from typing import Any

from torch import Tensor

import rapt
from rapt.integrations._autocast import without_autocast
from rapt.integrations._flash.arguments import (
    as_result,
    heads_first,
    invariance,
    scoring,
    unpaged_options,
    with_positive_infinity,
)
from rapt.integrations._flash.kvcache import Step, attend_cache
from rapt.integrations._scalars import flag, number
from rapt.integrations.flash_attn import _passes
from rapt.problem.errors import UnsupportedError
from rapt.problem.tensors import COMPUTE_DTYPES, INDEX_DTYPES, check_offsets, check_tensor, count_requests

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_flash_attn_forward = _wrapped_flash_attn_forward = _passes._flash_attn_forward
_flash_attn_backward = _wrapped_flash_attn_backward = _passes._flash_attn_backward
_flash_attn_varlen_forward = _wrapped_flash_attn_varlen_forward = _passes._flash_attn_varlen_forward
_flash_attn_varlen_backward = _wrapped_flash_attn_varlen_backward = _passes._flash_attn_varlen_backward

_Returned = Tensor | tuple[Tensor, Tensor, Tensor]


@without_autocast
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Returned:
    """Attention over [batch, tokens, heads, dim].

    Returns the output, or with return_attn_probs (output, LSE, an empty tensor in place of the dropout mask).
    """
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    return _returned(rapt.attention(q, k, v, **options))


@without_autocast
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Returned:
    """`flash_attn_func` on [batch, tokens, 3, heads, dim]."""
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    return _returned(rapt.packed_attention(qkv, layout="bs3hd", **options))


@without_autocast
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Returned:
    """`flash_attn_func` with kv of [batch, keys, 2, kv_heads, dim]."""
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    return _returned(rapt.packed_attention(q, kv, layout="bshd_bs2hd", **options))


@without_autocast
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> _Returned:
    """`flash_attn_func` on sequences packed as [tokens, heads, dim].

    With block_table, k and v are paged caches, and there is neither dropout nor a backward pass.
    """
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    batch = _check_offsets(q, cu_seqlens_q, cu_seqlens_k)
    if block_table is None:
        return _returned(rapt.varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options))
    check_tensor("block_table", block_table, INDEX_DTYPES, q.device, ("batch", "max_pages"))
    if len(block_table) != batch:
        raise ValueError(f"block_table has {len(block_table)} rows; it must have one for each of {batch} sequences")
    return _returned(rapt.paged_attention(q, k, v, block_table, cu_seqlens_k.diff(), q_offsets=cu_seqlens_q, **options))


@without_autocast
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Returned:
    """`flash_attn_varlen_func` on [tokens, 3, heads, dim]."""
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    count_requests("cu_seqlens", cu_seqlens, check_tensor("qkv", qkv, COMPUTE_DTYPES).device)
    return _returned(rapt.packed_attention(qkv, layout="t3hd", q_offsets=cu_seqlens, **options))


@without_autocast
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Returned:
    """`flash_attn_varlen_func` with kv of [keys, 2, kv_heads, dim]."""
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    _check_offsets(q, cu_seqlens_q, cu_seqlens_k)
    options |= {"q_offsets": cu_seqlens_q, "kv_offsets": cu_seqlens_k}
    return _returned(rapt.packed_attention(q, kv, layout="thd_t2hd", **options))


@without_autocast
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Rotates q and k, writes k and v to the cache from cache_seqlens on, and attends to the cache, in place.

    Returns the output, or with return_softmax_lse (output, LSE). There is no backward pass. With num_splits=1 a
    sequence has the same bits in any batch.
    """
    options = scoring(softmax_scale, causal, window_size, softcap)
    options |= {"alibi_slopes": alibi_slopes, "return_lse": flag("return_softmax_lse", return_softmax_lse)}
    options["invariant"] = invariance(num_splits)
    check_tensor("q", q, COMPUTE_DTYPES)
    step = Step(
        *(q, k_cache, v_cache, k, v),
        *(rotary_cos, rotary_sin, rotary_interleaved),
        *(cache_seqlens, cache_batch_idx, cache_leftpad),
        *(block_table, "block_table"),
    )
    out, lse = attend_cache(step, options)
    return out if lse is None else (out, _their_lse(lse))


def _options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
) -> dict[str, Any]:
    options = unpaged_options(softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    dropout_p = number("dropout_p", dropout_p)
    if options["return_lse"] and dropout_p > 0:
        raise UnsupportedError(
            f"return_attn_probs=True was given with dropout_p={dropout_p}, but Rapt stores no dropout mask; "
            "for the LSE alone, use rapt.attention(..., return_lse=True)"
        )
    return options | {"dropout_p": dropout_p, "alibi_slopes": alibi_slopes}


def _check_offsets(q: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> int:
    """Returns the batch size."""
    device = check_tensor("q", q, COMPUTE_DTYPES).device
    batch = count_requests("cu_seqlens_q", cu_seqlens_q, device)
    check_offsets("cu_seqlens_k", cu_seqlens_k, batch, device)
    return batch


def _their_lse(lse: Tensor) -> Tensor:
    return heads_first(with_positive_infinity(lse))


def _returned(returned: Tensor | tuple[Tensor, ...]) -> _Returned:
    out, lse = as_result(returned)
    return out if lse is None else (out, _their_lse(lse), out.new_empty(0))
