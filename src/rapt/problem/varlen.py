"""Describes a call on sequences packed along one token axis."""

from torch import Tensor

from rapt.problem.call import (
    AXES,
    VARLEN,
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
from rapt.problem.options import Options, check_options
from rapt.problem.spec import Addressing, Lengths, Problem
from rapt.problem.tensors import COMPUTE_DTYPES, check_lengths, check_offsets, check_tensor, count_requests


def describe_varlen(
    q: Tensor, k: Tensor, v: Tensor, kv_layout: str, lengths: Lengths, options: Options
) -> AttentionCall:
    """The queries are packed. Keys are too, or else a padded batch without offsets, as `kv_layout` says."""
    q_offsets, q_lens, kv_offsets, kv_lens = lengths
    padded_kv = kv_layout != VARLEN
    scoring = check_options(options, Addressing.VARLEN)
    check_tensor("q", q, COMPUTE_DTYPES, None, AXES[VARLEN])
    dtype, device = q.dtype, q.device
    check_tensor("k", k, (dtype,), device, AXES[kv_layout])
    check_tensor("v", v, (dtype,), device, AXES[kv_layout])
    check_keys_and_values("k", k, "v", v)
    check_heads(q, "k", k)
    batch = count_requests("q_offsets", q_offsets, device)
    k, v = batch_first(k, kv_layout), batch_first(v, kv_layout)
    if not padded_kv:
        check_offsets("kv_offsets", kv_offsets, batch, device)
    elif k.shape[0] != batch:
        raise ValueError(f"q_offsets has {batch} sequences and k has batch size {k.shape[0]}; they must be equal")
    if q_lens is not None:
        check_lengths("q_lens", q_lens, batch, device)
    if kv_lens is not None:
        check_lengths("kv_lens", kv_lens, batch, device)

    q_rows, heads, dim = q.shape
    _, kv_rows, kv_heads, v_dim = v.shape
    out_shape = (q_rows, heads, v_dim)
    inputs = {
        "q": q.unsqueeze(0),
        "k": k,
        "v": v,
        "alibi_slopes": expand_slopes(options.alibi_slopes, batch, heads, device),
        "sinks": check_sinks(options.sinks, heads, device),
    }
    check_results(options.out, out_shape, inputs, lengths)
    storage = describe_storage(q, k, v, options.out)
    problem = Problem(
        addressing=Addressing.VARLEN,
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
        ragged_q=True,
        ragged_kv=not padded_kv or kv_lens is not None,
        has_alibi=options.alibi_slopes is not None,
        q_aligned=storage.q_aligned,
        kv_aligned=storage.kv_aligned,
        v_in_k=storage.v_in_k,
        dropout_p=scoring.dropout_p,
        padded_kv=padded_kv,
    )
    check_row_limits(problem, "k")
    return AttentionCall(problem, VARLEN, out_shape, inputs, lengths)
