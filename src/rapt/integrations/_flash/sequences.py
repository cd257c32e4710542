"""Attention over keys that are not paged, with either side packed or padded."""

from typing import Any

from torch import Tensor

import rapt
from rapt.integrations._flash.arguments import Result, as_result
from rapt.integrations._flash.chunks import cut
from rapt.integrations._flash.packing import even_offsets, shaped_like
from rapt.problem.spec import Lengths
from rapt.reference.rows import clamped_spans


def attend_sequences(q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, chunk: int, options: dict[str, Any]) -> Result:
    """A side is packed if it has offsets. With a `chunk`, padded keys are flattened, which may copy them."""
    q_offsets, q_lens, kv_offsets, kv_lens = lengths
    if kv_offsets is None and not chunk:
        options = options | {"q_lens": q_lens, "kv_lens": kv_lens}
        if q_offsets is None:
            return as_result(rapt.attention(q, k, v, **options))
        layout = "thd_bshd_bshd"
        return as_result(rapt.packed_attention(q, k, v, layout=layout, q_offsets=q_offsets, **options))

    q_offsets = even_offsets(q) if q_offsets is None else q_offsets
    kv_offsets = even_offsets(k) if kv_offsets is None else kv_offsets
    packed_q, k, v = (x.flatten(0, -3) for x in (q, k, v))
    batch = len(q_offsets) - 1
    if chunk and batch:
        queries = clamped_spans(q_offsets, q_lens, batch, len(packed_q), q.device)
        keys = clamped_spans(kv_offsets, None, batch, len(k), q.device)
        pieces = cut(queries, kv_offsets.diff() if kv_lens is None else kv_lens, keys.length, len(packed_q), chunk)
        q_offsets, q_lens = pieces.first_row, pieces.q_lens[:-1]
        kv_offsets, kv_lens = keys.start[pieces.sequence] + pieces.first_key, pieces.kv_lens[:-1]
    result = rapt.varlen_attention(packed_q, k, v, q_offsets, kv_offsets, q_lens=q_lens, kv_lens=kv_lens, **options)
    return shaped_like(q, as_result(result))
