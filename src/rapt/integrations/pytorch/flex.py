"""`flex_attention`, with the signature and the meaning of PyTorch's."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

import rapt
from rapt.integrations._scalars import python_scalar
from rapt.ops.autocast import autocast
from rapt.problem.scalars import check_flag
from rapt.problem.tensors import COMPUTE_DTYPES, check_tensor

# The side of the one block of the mask that PyTorch makes for a call without any, whose lengths mean nothing.
_ENDLESS_BLOCK = 1 << 30


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Stands in for `torch.nn.attention.flex_attention.flex_attention`, with or without `torch.compile`.

    Args:
        query: [batch, heads, queries, dim].
        key: [batch or 1, kv_heads, keys, dim].
        value: [batch or 1, kv_heads, keys, v_dim].
        score_mod: f(score, batch, head, q_index, kv_index). Both indices count from 0, unlike `rapt.attention`'s.
        block_mask: PyTorch's `BlockMask`, or a `rapt.BlockMask`.
        scale: dim ** -0.5 by default.
        enable_gqa: Lets kv_heads be any divisor of heads.
        return_lse: Also return the natural-log LSE, [batch, heads, queries].
        kernel_options: Ignored: they tune PyTorch's kernels.
        return_aux: An `AuxRequest`, for which an `AuxOutput` is returned too. `max_scores` is refused.
    """
    check_flag("enable_gqa", enable_gqa)
    check_flag("return_lse", return_lse)
    if return_aux is not None and return_lse:
        raise ValueError("return_lse and return_aux were both given; use return_aux=AuxRequest(lse=True) alone")
    if return_aux is not None and return_aux.max_scores:
        raise rapt.UnsupportedError("return_aux asks for max_scores, which Rapt does not compute")
    query, key, value = autocast((query, key, value))  # before broadcasting, which a cast would make real
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor, COMPUTE_DTYPES, None, ("batch", "heads", "tokens", "dim"))
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(f"query has {query.shape[1]} heads and key has {key.shape[1]}; that needs enable_gqa=True")
    key, value = (x.expand(query.shape[0], -1, -1, -1) if x.shape[0] == 1 else x for x in (key, value))

    mask_mod = None
    if getattr(block_mask, "BLOCK_SIZE", None) == (_ENDLESS_BLOCK, _ENDLESS_BLOCK):
        mask_mod, block_mask = block_mask.mask_mod, None
    wants_lse = return_lse or (return_aux is not None and bool(return_aux.lse))
    # As in PyTorch, the output follows the query's order in memory, so that heads merge in a view.
    tokens_first = query.stride(2) > query.stride(1)
    q, k, v = (x.transpose(1, 2) if tokens_first else x for x in (query, key, value))
    found = rapt.attention(
        *(q, k, v),
        layout="bshd" if tokens_first else "bhsd",
        align="top_left",
        scale=python_scalar("scale", scale),
        score_mod=score_mod,
        mask_mod=mask_mod,
        block_mask=block_mask,
        return_lse=wants_lse,
    )
    results = cast(tuple[Tensor, ...], found if wants_lse else (found,))
    out, *lse = (x.transpose(1, 2) if tokens_first else x for x in results)
    if return_aux is None:
        return (out, *lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput  # slow, as it imports the compiler

    return out, AuxOutput(*lse)
