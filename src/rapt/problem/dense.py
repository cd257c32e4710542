"""Describes a call on a padded batch."""

import torch
from torch import Tensor

from rapt.problem.call import (
    AXES,
    AttentionCall,
    batch_first,
    check_heads,
    check_keys_and_values,
    check_results,
    check_row_limits,
    check_sinks,
    describe_storage,
    expand_slopes,
)
from rapt.problem.memory import is_aligned, is_fake
from rapt.problem.options import Options, check_options
from rapt.problem.spec import Addressing, Lengths, Problem
from rapt.problem.tensors import COMPUTE_DTYPES, FLOAT_DTYPES, broadcast, check_lengths, check_tensor


def describe_dense(
    q: Tensor, k: Tensor, v: Tensor, layout: str, kv_layout: str, lengths: Lengths, options: Options
) -> AttentionCall:
    """`layout` is that of q and the results."""
    scoring = check_options(options, Addressing.DENSE)
    check_tensor("q", q, COMPUTE_DTYPES, None, AXES[layout])
    dtype, device = q.dtype, q.device
    check_tensor("k", k, (dtype,), device, AXES[kv_layout])
    check_tensor("v", v, (dtype,), device, AXES[kv_layout])
    check_keys_and_values("k", k, "v", v)
    out_shape = (*q.shape[:-1], v.shape[-1])

    q, k, v = batch_first(q, layout), batch_first(k, kv_layout), batch_first(v, kv_layout)
    batch, q_rows, heads, dim = q.shape
    kv_batch, kv_rows, kv_heads, v_dim = v.shape
    if kv_batch != batch:
        raise ValueError(f"q has batch size {batch} and k has {kv_batch} in layout {kv_layout!r}; they must be equal")
    check_heads(q, "k", k)
    q_lens, kv_lens = lengths.q_lens, lengths.kv_lens
    if q_lens is not None:
        check_lengths("q_lens", q_lens, batch, device)
    if kv_lens is not None:
        check_lengths("kv_lens", kv_lens, batch, device)

    scores_shape = (batch, heads, q_rows, kv_rows)
    inputs = {
        "q": q,
        "k": k,
        "v": v,
        "bias": _expand_to_scores("bias", options.bias, FLOAT_DTYPES, scores_shape, device),
        "mask": _expand_to_scores("mask", options.mask, (torch.bool,), scores_shape, device),
        "alibi_slopes": expand_slopes(options.alibi_slopes, batch, heads, device),
        "sinks": check_sinks(options.sinks, heads, device),
    }
    check_results(options.out, out_shape, inputs, lengths)
    storage = describe_storage(q, k, v, options.out)
    problem = Problem(
        addressing=Addressing.DENSE,
        dtype=dtype,
        kv_dtype=dtype,
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        v_dim=v_dim,
        q_rows=q_rows,
        kv_rows=kv_rows,
        scale=scoring.scale_for(dim),
        window=scoring.window,
        softcap=scoring.softcap,
        ragged_q=q_lens is not None,
        ragged_kv=kv_lens is not None,
        has_bias=options.bias is not None,
        has_mask=options.mask is not None,
        has_alibi=options.alibi_slopes is not None,
        q_aligned=storage.q_aligned,
        kv_aligned=storage.kv_aligned,
        bias_aligned=_comes_in_boxes(inputs["bias"], dtype),
        v_in_k=storage.v_in_k,
        dropout_p=scoring.dropout_p,
    )
    check_row_limits(problem, "k")
    return AttentionCall(problem, layout, out_shape, inputs, lengths)


def _comes_in_boxes(bias: Tensor | None, dtype: torch.dtype) -> bool:
    if bias is None:
        return True
    if bias.dtype != dtype or is_fake(bias):
        return bias.dtype == dtype
    return is_aligned(bias) and bias.stride(2) != 0


def _expand_to_scores(
    name: str, value: Tensor | None, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...], device: torch.device
) -> Tensor | None:
    if value is None:
        return None
    return broadcast(name, check_tensor(name, value, dtypes, device), shape, "[batch, heads, queries, keys]")
