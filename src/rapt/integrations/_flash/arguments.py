"""FlashAttention's arguments in Rapt's terms. They are checked here, so that an error gives the caller's name."""

import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from rapt.integrations._scalars import count, flag, number, python_scalar, python_scalars
from rapt.problem.errors import UnsupportedError
from rapt.problem.scalars import wrong_type
from rapt.problem.spec import MAX_ROWS, Lengths
from rapt.problem.tensors import (
    COMPUTE_DTYPES,
    FP8,
    check_lengths,
    check_offsets,
    check_shape,
    check_tensor,
    count_requests,
)

Result = tuple[Tensor, Tensor | None]  # the output and, if it was asked for, the LSE in Rapt's layout
STORED_DTYPES = (*COMPUTE_DTYPES, FP8)
_INTEGERS = (int, Integral)


def scoring(softmax_scale: object, causal: object, window_size: object, softcap: object) -> dict[str, Any]:
    """Rapt's options. Any negative bound of the window is unbounded, and a cap that is not positive is off."""
    bounds = python_scalars("window_size", window_size)
    if not isinstance(bounds, list) or not all(isinstance(bound, _INTEGERS) for bound in bounds):
        raise wrong_type("window_size", window_size, "a pair of integers (left, right)")
    if len(bounds) != 2:
        raise ValueError(f"window_size is {window_size!r}; it must be a pair (left, right)")
    cap = 0.0 if softcap is None else number("softcap", softcap)
    return {
        "scale": None if softmax_scale is None else number("softmax_scale", softmax_scale),
        "causal": flag("causal", causal),
        "window": tuple(None if bound < 0 else bound for bound in bounds),
        "softcap": cap if cap > 0 else None,
    }


def unpaged_options(
    softmax_scale: object, causal: object, window_size: object, softcap: object, deterministic: object, probs: object
) -> dict[str, Any]:
    """Those that both versions' calls without a cache take."""
    return scoring(softmax_scale, causal, window_size, softcap) | {
        # False is only FlashAttention's default, so it does not overrule `torch.use_deterministic_algorithms`.
        "deterministic": flag("deterministic", deterministic) or None,
        "return_lse": flag("return_attn_probs", probs),
    }


def invariance(num_splits: object) -> bool:
    """One split is how engines ask for batch invariance. Any other number leaves the splitting to Rapt."""
    splits = python_scalar("num_splits", num_splits)
    if splits is not None and not isinstance(splits, _INTEGERS):
        raise wrong_type("num_splits", num_splits, "an integer")
    return splits == 1


def chunk_size(attention_chunk: object) -> int:
    """0 stands for no chunks. A longer chunk than any sequence is cut down, so that it cannot overflow."""
    return min(count("attention_chunk", attention_chunk, least=0), MAX_ROWS + 1)


def check_tokens(
    name: str, value: object, dtypes: tuple[torch.dtype, ...], device: torch.device | None, offsets: Tensor | None
) -> Tensor:
    """Tokens are packed if they have offsets."""
    axes = ("batch", "tokens", "heads", "dim") if offsets is None else ("tokens", "heads", "dim")
    return check_tensor(name, value, dtypes, device, axes)


def count_sequences(q: Tensor, cu_seqlens_q: Tensor | None) -> int:
    return len(q) if cu_seqlens_q is None else count_requests("cu_seqlens_q", cu_seqlens_q, q.device)


def check_sequences(q: Tensor, lengths: Lengths) -> int:
    """Returns the batch size."""
    batch = count_sequences(q, lengths.q_offsets)
    if lengths.kv_offsets is not None:
        check_offsets("cu_seqlens_k", lengths.kv_offsets, batch, q.device)
    for name, lens in (("seqused_q", lengths.q_lens), ("seqused_k", lengths.kv_lens)):
        if lens is not None:
            check_lengths(name, lens, batch, q.device)
    return batch


def check_qv(qv: object, q: Tensor, v: Tensor) -> Tensor:
    if q.dtype == FP8:
        raise UnsupportedError(f"qv was given with inputs of dtype {FP8}; it goes with the other dtypes only")
    tensor = check_tensor("qv", qv, (q.dtype,), q.device)
    check_shape("qv", tensor, (*q.shape[:-1], v.shape[-1]), "that of q, with the values' head dim")
    return tensor


def as_result(returned: Tensor | tuple[Tensor, ...]) -> Result:
    return (returned, None) if isinstance(returned, Tensor) else (returned[0], returned[1])


def heads_first(lse: Tensor) -> Tensor:
    """[batch, heads, tokens] or [heads, tokens], as FlashAttention lays it out."""
    return lse.transpose(-1, -2).contiguous()


def with_positive_infinity(lse: Tensor) -> Tensor:
    """FlashAttention-2 gives +inf for a row that sees no key."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def written_to(name: str, buffer: Tensor | None, result: Tensor) -> Tensor:
    if buffer is None:
        return result
    check_shape(name, check_tensor(name, buffer, (result.dtype,), result.device), result.shape, "that of the output")
    return buffer.copy_(result)
