"""The separate passes of `flash_attn_interface`, which Megatron and ring attention libraries call."""

from torch import Tensor

from rapt.integrations._autocast import without_autocast
from rapt.integrations._flash.arguments import chunk_size, heads_first, invariance, scoring, written_to
from rapt.integrations._flash.descales import Descales
from rapt.integrations._flash.kvcache import Step, attend_cache
from rapt.integrations._flash.passes import backward_pass
from rapt.integrations._flash.unpaged import attend_unpaged
from rapt.integrations._refusals import refuse
from rapt.integrations._scalars import flag
from rapt.problem.spec import Lengths


@without_autocast
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, the LSE, and two empty tensors in place of the splits' partial results."""
    options = scoring(softmax_scale, causal, (window_size_left, window_size_right), softcap) | {"return_lse": True}
    descales, chunk = Descales(q_descale, k_descale, v_descale), chunk_size(attention_chunk)
    if all(x is None for x in (k_new, v_new, page_table, kv_batch_idx, leftpad_k, rotary_cos, rotary_sin)):
        lengths = Lengths(cu_seqlens_q, seqused_q, cu_seqlens_k, seqused_k)
        out, lse = attend_unpaged(q, k, v, qv, lengths, descales, chunk, options)
    else:
        refuse("other arguments make k and v a cache", cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q)
        step = Step(
            *(q, k, v, k_new, v_new),
            *(rotary_cos, rotary_sin, rotary_interleaved),
            *(seqused_k, kv_batch_idx, leftpad_k),
            *(page_table, "page_table"),
            *(qv, cu_seqlens_q, cu_seqlens_k_new, seqlens_rotary),
            descales,
            chunk,
        )
        out, lse = attend_cache(step, options | {"invariant": invariance(num_splits)})
    assert lse is not None
    return written_to("out_", out_, out), heads_first(lse), lse.new_empty(0), lse.new_empty(0)


@without_autocast
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # FlashAttention's spelling
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    options = scoring(softmax_scale, is_causal, (window_size_left, window_size_right), softcap)
    options["deterministic"] = flag("deterministic", deterministic) or None
    lengths = Lengths(cu_seqlens_q, sequed_q, cu_seqlens_k, sequed_k)
    return backward_pass(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), lengths, options)
