"""Rapt as the kernels of PyTorch's flash attention operators.

They run below autograd, whose own formulas tie each forward operator to its backward one. Causal means bottom right
here. Results have the strides that the operators' meta functions promise, since compiled code relies on those.
"""

import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

import rapt
from rapt.integrations._overruns import with_overruns
from rapt.integrations.pytorch.varlen_ops import varlen_kernels
from rapt.ops.unpaged import ATTENTION, with_seed
from rapt.problem.call import VARLEN
from rapt.problem.errors import UnsupportedError
from rapt.problem.options import Options, WindowBounds
from rapt.problem.spec import Lengths
from rapt.problem.unpaged import Inputs


class Override:
    """Rapt's kernels in the dispatcher, until `remove`."""

    def __init__(self, dispatch_key: str) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        self._varlen_library = torch.library.Library("torch_attn", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in KERNELS.items():
                if hasattr(torch.ops.aten, name):
                    self._library.impl(name, kernel, dispatch_key)
            for name, kernel in varlen_kernels().items():
                self._varlen_library.impl(name, kernel, dispatch_key)

    def remove(self) -> None:
        self._varlen_library._destroy()
        self._library._destroy()


def activate() -> Override:
    if torch.version.hip:
        raise UnsupportedError(
            "ROCm's flash attention operators have other results than CUDA's, and Rapt does not replace them; "
            "call rapt.integrations.pytorch.scaled_dot_product_attention instead"
        )
    return Override("CUDA")


def flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """[batch, tokens, heads, dim] with an LSE of [batch, heads, tokens], or packed with one of [heads, tokens]."""
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        for name, given in (("seqused_k", seqused_k), ("alibi_slopes", alibi_slopes), ("block_table", block_table)):
            if given is not None:
                raise UnsupportedError(
                    f"{name} was given while a gradient is recorded, but PyTorch's backward operator does not take "
                    "it; use torch.no_grad(), or train with rapt.varlen_attention"
                )
    out = _like_query(query, value) if out is None else out
    window = _window(window_size_left, window_size_right)
    options = Options(is_causal, window, scale=scale, alibi_slopes=alibi_slopes, dropout_p=dropout_p, return_lse=True)
    _refuse_debug_mask(return_debug_mask)

    if block_table is not None or num_splits == 1:
        if cum_seq_q is None or dropout_p:
            raise UnsupportedError("block_table and num_splits=1 need cum_seq_q, and take no dropout")
        cache = _as_cache(key, value, cum_seq_k, seqused_k, block_table, max_k)
        # One split is how PyTorch asks for results that do not depend on the rest of the batch.
        options = options._replace(invariant=num_splits == 1, out=out)
        with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
            lse = rapt.paged_attention(query, *cache, q_offsets=cum_seq_q, **options._asdict())[1]
        return out, lse.T.contiguous(), *_leftovers(query, None)
    inputs = _inputs(query, key, value, Lengths(cum_seq_q, None, cum_seq_k, seqused_k))
    lse, seed = _forward(inputs, options._replace(out=_heads_first(out)))
    return out, (lse.T.contiguous() if inputs.layout == VARLEN else lse), *_leftovers(query, seed)


def flash_forward_into(out: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    return flash_forward(*arguments, **keywords, out=out)[1]


def flash_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    """`out` and `logsumexp` may be merged over more keys than these, which then get their share of the gradient."""
    inputs = _inputs(query, key, value, Lengths(cum_seq_q, None, cum_seq_k, None))
    window = _window(window_size_left, window_size_right)
    gradients = torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)
    buffers = *map(_heads_first, gradients), None, None, None
    options = {"causal": is_causal, "window": window, "scale": scale, "dropout_p": dropout_p, "out": buffers}
    lse = logsumexp.T if inputs.layout == VARLEN else logsumexp
    inputs = inputs._replace(dropout_seed=rng_state.view(torch.int32) if dropout_p else None)
    with torch.no_grad():
        ATTENTION.backward.run((_heads_first(grad_out), None, _heads_first(out), lse, (False,) * 5, inputs), options)
    return gradients


def sdpa_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """[batch, heads, tokens, dim], with an LSE of [batch, heads, tokens]."""
    _refuse_debug_mask(return_debug_mask)
    out = _like_query(query, value)
    options = Options(is_causal, scale=scale, dropout_p=dropout_p, return_lse=True, out=out)
    lse, seed = _forward(Inputs(query, key, value, "bhsd"), options)
    return out, lse, None, None, query.shape[2], key.shape[2], *_leftovers(query, seed)


def sdpa_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    *others: Any,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """The other arguments are those of `flash_backward`."""
    tensors = (tensor.transpose(1, 2) for tensor in (grad_out, query, key, value, out))
    backward = cast(Callable[..., tuple[Tensor, ...]], flash_backward)
    return tuple(gradient.transpose(1, 2) for gradient in backward(*tensors, logsumexp, *others, scale=scale))


KERNELS: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": flash_forward,
    "_flash_attention_forward_no_dropout_inplace": flash_forward_into,  # newer than torch 2.11
    "_flash_attention_backward": flash_backward,
    "_scaled_dot_product_flash_attention": sdpa_forward,
    "_scaled_dot_product_flash_attention_backward": sdpa_backward,
}


def _forward(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor | None]:
    """Writes `options.out`, and returns the LSE and dropout's seed."""
    with torch.no_grad():
        inputs = with_seed(inputs, options)
        return ATTENTION.run(inputs, options._asdict())[1], inputs.dropout_seed


def _inputs(query: Tensor, key: Tensor, value: Tensor, lengths: Lengths) -> Inputs:
    if lengths.q_offsets is not None:
        return Inputs(query, key, value, VARLEN, *lengths)
    return Inputs(_heads_first(query), _heads_first(key), _heads_first(value), "bhsd", *lengths)


def _heads_first(tensor: Tensor) -> Tensor:
    """A padded batch is described in the layout "bhsd", whose LSE has the operators' axis order."""
    return tensor.transpose(1, 2) if tensor.ndim == 4 else tensor


def _like_query(query: Tensor, value: Tensor) -> Tensor:
    same = query.shape[-1] == value.shape[-1]
    return torch.empty_like(query) if same else query.new_empty((*query.shape[:-1], value.shape[-1]))


def _window(left: int | None, right: int | None) -> WindowBounds:
    return None if left is None or left < 0 else left, None if right is None or right < 0 else right


def _as_cache(
    key: Tensor, value: Tensor, offsets: Tensor | None, lens: Tensor | None, table: Tensor | None, longest: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The caches, their table and the lengths. Packed keys are pages of one key each."""
    if lens is None and offsets is not None:
        lens = offsets.diff()
    if table is not None and lens is not None:
        return key, value, table, lens
    if offsets is None or lens is None:
        raise ValueError("cum_seq_k is None; it must be given, unless block_table and seqused_k both are")
    table = offsets[:-1, None] + torch.arange(longest, dtype=offsets.dtype, device=offsets.device)
    stored = offsets.clamp(0, len(key)).diff()  # the table runs on into the next sequence's keys
    return key[:, None], value[:, None], table, with_overruns(lens, lens > stored)


def _refuse_debug_mask(return_debug_mask: bool) -> None:
    if return_debug_mask:
        raise UnsupportedError("return_debug_mask=True, but Rapt never forms the attention weights; it must be False")


def _leftovers(query: Tensor, seed: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The random state, which carries the seed's 128 bits to the backward pass, then two results that nothing reads."""
    state = query.new_empty(2, dtype=torch.uint64) if seed is None else seed.view(torch.uint64)
    return state, query.new_empty((), dtype=torch.uint64), query.new_empty(0)
