"""The separate passes of `flash_attn.flash_attn_interface`, which diffusers and ring attention libraries call."""

from typing import Any

from torch import Tensor

from rapt.integrations._autocast import without_autocast
from rapt.integrations._flash.arguments import heads_first, invariance, scoring, with_positive_infinity
from rapt.integrations._flash.kvcache import Step, attend_cache
from rapt.integrations._flash.passes import backward_pass, forward_pass
from rapt.integrations._refusals import refuse
from rapt.integrations._scalars import flag, number
from rapt.problem.errors import UnsupportedError
from rapt.problem.spec import Lengths
from rapt.problem.tensors import INDEX_DTYPES, check_tensor

_Results = tuple[Tensor, Tensor, Tensor, Tensor]  # output, LSE, an empty tensor for the dropout mask, random state


@without_autocast
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> _Results:
    _refuse_mask(return_softmax)
    options = _options(dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    return _results(*forward_pass((q, k, v), Lengths(), options))


@without_autocast
def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> _Results:
    _refuse_mask(return_softmax)
    refuse("only flash_attn_with_kvcache takes left padding", leftpad_k=leftpad_k)
    options = _options(dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    if block_table is None:
        return _results(*forward_pass((q, k, v), Lengths(cu_seqlens_q, None, cu_seqlens_k, seqused_k), options))
    kv_lens = check_tensor("cu_seqlens_k", cu_seqlens_k, INDEX_DTYPES).diff() if seqused_k is None else seqused_k
    step = Step.reading(q, k, v, kv_lens, block_table, cu_seqlens_q)
    out, lse = attend_cache(step, options | {"return_lse": True, "invariant": invariance(num_splits)})
    assert lse is not None
    return _results(out, heads_first(lse), block_table.new_empty(2).long())


@without_autocast
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    options = _options(dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options["deterministic"] = flag("deterministic", deterministic) or None
    return backward_pass(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), Lengths(), options, rng_state)


@without_autocast
def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    options = _options(dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options["deterministic"] = flag("deterministic", deterministic) or None
    lengths = Lengths(cu_seqlens_q, None, cu_seqlens_k, None)
    return backward_pass(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), lengths, options, rng_state)


def _options(
    dropout_p: float, scale: float, causal: bool, window: tuple[int, int], softcap: float, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    own = {"dropout_p": number("dropout_p", dropout_p), "alibi_slopes": alibi_slopes}
    return scoring(scale, causal, window, softcap) | own


def _refuse_mask(return_softmax: bool) -> None:
    if flag("return_softmax", return_softmax):
        raise UnsupportedError("return_softmax=True, but Rapt stores no dropout mask; it must be False")


def _results(out: Tensor, lse: Tensor, rng_state: Tensor) -> _Results:
    return out, with_positive_infinity(lse), out.new_empty(0), rng_state
