"""FlashAttention-3's calls without a cache, whose keys may be copied where an argument needs it."""

from typing import Any

import torch
from torch import Tensor

from rapt.integrations._flash.arguments import STORED_DTYPES, Result, check_qv, check_sequences, check_tokens
from rapt.integrations._flash.descales import Descales, widened
from rapt.integrations._flash.sequences import attend_sequences
from rapt.integrations._fp8 import has_fp8_products
from rapt.integrations._scalars import count
from rapt.problem.call import check_heads, check_keys_and_values
from rapt.problem.spec import Lengths
from rapt.problem.tensors import check_tensor


def attend_unpaged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    lengths: Lengths,
    descales: Descales,
    chunk: int,
    options: dict[str, Any],
) -> Result:
    check_tokens("q", q, STORED_DTYPES, None, lengths.q_offsets)
    check_tokens("k", k, (q.dtype,), q.device, lengths.kv_offsets)
    check_tokens("v", v, (q.dtype,), q.device, lengths.kv_offsets)
    check_keys_and_values("k", k, "v", v)
    check_heads(q, "k", k)
    batch = check_sequences(q, lengths)
    if lengths.kv_offsets is None and len(k) != batch:
        raise ValueError(f"q has {batch} sequences and k has {len(k)}; they must be equal")
    descales = descales.checked(q, batch, k.shape[-2])
    if qv is not None:  # q.k + qv.v is one product, with the two side by side
        q, k = torch.cat((check_qv(qv, q, v), q), -1), torch.cat((v, k), -1)
        v = k[..., : v.shape[-1]]
    # With a chunk, the sequences of the call are not those of the descales.
    if not chunk and has_fp8_products(q, k, v, scaled := options | descales.as_options()):
        return attend_sequences(q, k, v, lengths, chunk, scaled)
    q = descales.on_queries(widened(q), lengths.q_offsets)
    out, lse = attend_sequences(q, widened(k), widened(v), lengths, chunk, options)
    return descales.on_output(out, lengths.q_offsets, options), lse


def split_qkv(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    shape = check_tensor("qkv", qkv, STORED_DTYPES).shape
    heads = None if num_heads_q is None else count("num_heads_q", num_heads_q, least=1)
    if qkv.ndim == 5 and shape[2] == 3 and heads in (None, shape[3]):
        return qkv.unbind(2)
    if qkv.ndim == 4 and heads is not None and shape[2] > heads and (shape[2] - heads) % 2 == 0:
        kv_heads = (shape[2] - heads) // 2
        return qkv.split((heads, kv_heads, kv_heads), 2)
    raise ValueError(
        f"qkv has shape {list(shape)} and num_heads_q is {heads}; it must be [batch, tokens, 3, heads, dim], "
        "or with num_heads_q [batch, tokens, num_heads_q + 2 * kv_heads, dim]"
    )
