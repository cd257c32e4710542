"""vLLM's build of FlashAttention 2 and 3, with the signatures of `vllm.vllm_flash_attn` 0.36, run by Rapt.

An LSE is [heads, tokens]. `max_seqlen_q`, `scheduler_metadata` and, as in vLLM, `return_attn_probs` have no effect.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt.integrations._autocast import without_autocast
from rapt.integrations._flash.arguments import (
    STORED_DTYPES,
    heads_first,
    invariance,
    unpaged_options,
    with_positive_infinity,
)
from rapt.integrations._flash.descales import Descales
from rapt.integrations._flash.kvcache import Step, attend_cache
from rapt.integrations._flash.unpaged import attend_unpaged
from rapt.integrations._refusals import refuse
from rapt.integrations._scalars import count, flag, number
from rapt.problem.errors import UnsupportedError
from rapt.problem.spec import Lengths
from rapt.problem.tensors import FP8, INDEX_DTYPES, check_lengths, check_offsets, check_tensor, count_requests

__all__ = [
    "fa_version_unsupported_reason",
    "flash_attn_varlen_func",
    "get_scheduler_metadata",
    "is_fa_version_supported",
]


@without_autocast
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: list[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    output_scale: Tensor | None = None,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_tensor_leading_dims: Any = None,
    dynamic_causal: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of packed queries over packed keys, or with block_table and seqused_k over a paged cache.

    Returns the output, or with return_softmax_lse (output, LSE). With num_splits=1 a sequence has the same bits in any
    batch.
    """
    if (reason := fa_version_unsupported_reason(fa_version)) is not None:
        raise UnsupportedError(f"fa_version is {fa_version}, but {reason}")
    refuse(
        "it belongs to FlashAttention-4",
        output_scale=output_scale,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        aux_tensors=aux_tensors,
        aux_tensor_leading_dims=aux_tensor_leading_dims,
        dynamic_causal=dynamic_causal,
        gather_kv_indices=gather_kv_indices,
        gather_kv_valid_length=gather_kv_valid_length,
    )
    check_tensor("q", q, STORED_DTYPES, None, ("tokens", "heads", "dim"))
    batch = count_requests("cu_seqlens_q", cu_seqlens_q, q.device)
    _check_keys(cu_seqlens_k, seqused_k, block_table, batch, q.device)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale  # without q_v's columns, unlike upstream
    window = (-1, -1) if window_size is None else window_size
    options = unpaged_options(scale, causal, window, softcap, deterministic, False)
    options |= {"dropout_p": number("dropout_p", dropout_p), "alibi_slopes": alibi_slopes, "sinks": s_aux}
    options["return_lse"] = flag("return_softmax_lse", return_softmax_lse)
    if count("cp_world_size", cp_world_size, least=1) > 1:
        kv_lens = seqused_k if cu_seqlens_k is None else cu_seqlens_k.diff()
        options |= _interleaved_keys(options, cp_world_size, cp_rank, cp_tot_seqused_k, kv_lens)
    options["out"] = check_tensor("out", out, (torch.bfloat16,)) if out is not None and q.dtype == FP8 else out

    descales = Descales(q_descale, k_descale, v_descale)
    options["invariant"] = invariance(num_splits)
    if block_table is None:
        lengths = Lengths(cu_seqlens_q, None, cu_seqlens_k, seqused_k)
        found, lse = attend_unpaged(q, k, v, q_v, lengths, descales, 0, options)
    else:
        step = Step.reading(q, k, v, seqused_k, block_table, cu_seqlens_q)._replace(qv=q_v, descales=descales)
        found, lse = attend_cache(step, options)
    out = found if out is None else out
    if lse is None:
        return out
    return out, heads_first(with_positive_infinity(lse) if fa_version == 2 else lse)


def _check_keys(offsets: Tensor | None, lens: Tensor | None, table: Tensor | None, batch: int, device: Any) -> None:
    if (offsets is None) == (lens is None) or (table is not None and lens is None):
        raise ValueError("exactly one of cu_seqlens_k and seqused_k must be given, and with block_table the second")
    if offsets is None:
        check_lengths("seqused_k", lens, batch, device)
    else:
        check_offsets("cu_seqlens_k", offsets, batch, device)


def _interleaved_keys(options: dict[str, Any], ranks: int, rank: int, totals: Any, kv_lens: Any) -> dict[str, Any]:
    """Options for decode context parallelism, where this rank's key j stands at `j * ranks + rank` among `totals`."""
    if count("cp_rank", rank, least=0) >= ranks:
        raise ValueError(f"cp_rank is {rank}; it must be below cp_world_size, {ranks}")
    if options["window"] != (None, None) or options["alibi_slopes"] is not None:
        raise UnsupportedError(f"cp_world_size is {ranks}, which goes with neither window_size nor alibi_slopes")
    if not options["causal"]:
        return {}
    check_lengths("cp_tot_seqused_k", totals, len(kv_lens), kv_lens.device)
    return {"causal": False, "mask_mod": _global_causality(totals - kv_lens - rank, int(ranks))}


def _global_causality(shifts: Tensor, ranks: int) -> Callable[..., Any]:
    return lambda batch, head, q_index, kv_index: kv_index * ranks <= q_index + shifts[batch]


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
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty `scheduler_metadata`, since each call schedules itself."""
    return check_tensor("cache_seqlens", cache_seqlens, INDEX_DTYPES).new_empty(0, dtype=torch.int32)


def fa_version_unsupported_reason(fa_version: int) -> str | None:
    if fa_version not in (2, 3, 4):
        raise ValueError(f"fa_version is {fa_version!r}; it must be 2, 3 or 4")
    return "Rapt stands in for versions 2 and 3 only" if fa_version == 4 else None


def is_fa_version_supported(fa_version: int) -> bool:
    return fa_version_unsupported_reason(fa_version) is None
