"""`scaled_dot_product_attention`, with the signature and the meaning of PyTorch's."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

import rapt
from rapt.integrations._scalars import number, python_scalar
from rapt.ops.autocast import autocast
from rapt.ops.wrappers import is_dtensor, is_jagged
from rapt.problem.scalars import check_flag
from rapt.problem.tensors import COMPUTE_DTYPES, FLOAT_DTYPES, broadcast, check_tensor
from rapt.problem.tracing import fx_node, is_traced


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stands in for `torch.nn.functional.scaled_dot_product_attention`.

    The tensors may be DTensors, or jagged nested tensors of [batch, heads, tokens, dim].

    Args:
        query: [..., queries, dim]. The leading axes of query, key and value broadcast together.
        key: [..., keys, dim].
        value: [..., keys, v_dim].
        attn_mask: Boolean, where True attends, or a float bias, which gets a gradient. It broadcasts to
            [..., queries, keys]. The causal objects of `torch.nn.attention.bias` are taken without building a mask.
        dropout_p: The chance that a weight is dropped, whether or not a model is training.
        is_causal: Query i sees keys 0 to i: aligned top left, unlike `rapt.attention`. A tensor attn_mask applies too.
        scale: dim ** -0.5 by default.
        enable_gqa: Lets the last leading axis of key and value, the heads, be any divisor of the query's.

    Returns:
        [..., queries, v_dim]. A row that sees no key is 0.
    """
    if is_traced(query):
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        if node := fx_node(scaled_dot_product_attention, *arguments, scale=scale, enable_gqa=enable_gqa):
            return node[0]
    check_flag("is_causal", is_causal)
    check_flag("enable_gqa", enable_gqa)
    dropout_p, scale = number("dropout_p", dropout_p), python_scalar("scale", scale)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}; it must be from 0 to 1")
    if is_jagged(query) or is_jagged(key):
        return _on_jagged(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    query, key, value = autocast((query, key, value))  # before broadcasting, which a cast would make real
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if (tensor if is_dtensor(tensor) else check_tensor(name, tensor, COMPUTE_DTYPES)).ndim < 2 + enable_gqa:
            axes = "[..., heads, tokens, dim] with enable_gqa" if enable_gqa else "[..., tokens, dim]"
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {axes}")

    leading, kv_heads = _leading_axes(query, key, value, enable_gqa)
    batch, heads = leading[:-1], leading[-1] if leading else 1
    scores_shape = (*leading, query.shape[-2], key.shape[-2])
    causal, align, mask, bias = is_causal, "top_left", None, None
    if attn_mask is not None and (corner := _causal_corner(attn_mask, scores_shape)):
        if is_causal:
            raise ValueError("attn_mask is a causal object and is_causal is True; only one of the two may be given")
        causal, align = True, corner
    elif attn_mask is not None:
        if not is_dtensor(attn_mask):
            check_tensor("attn_mask", attn_mask, (torch.bool, *FLOAT_DTYPES), query.device)
        broadcast("attn_mask", attn_mask, scores_shape, "[..., queries, keys]")
        pairs = _four_axes(attn_mask, batch if math.prod(attn_mask.shape[:-3]) != 1 else ())
        mask, bias = (pairs, None) if pairs.dtype == torch.bool else (None, pairs)

    q = _with_heads(_four_axes(query, batch), heads)
    k, v = _with_heads(_four_axes(key, batch), kv_heads), _with_heads(_four_axes(value, batch), kv_heads)
    # As in PyTorch's fused kernels, the output follows the query's order in memory, so that heads merge in a view.
    tokens_first = q.stride(2) > q.stride(1)
    if tokens_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    result = rapt.attention(
        *(q, k, v),
        layout="bshd" if tokens_first else "bhsd",
        causal=causal,
        align=align,
        scale=scale,
        mask=mask,
        bias=bias,
        dropout_p=0.0 if dropout_p == 1 else dropout_p,
    )
    out = cast(Tensor, result).transpose(1, 2) if tokens_first else cast(Tensor, result)
    if len(leading) != 2:
        out = out.view(*leading, *out.shape[2:])
    return out * 0 if dropout_p == 1 else out


def _on_jagged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if attn_mask is not None:
        raise rapt.UnsupportedError("attn_mask was given with nested tensors; as in PyTorch, it must be None")
    options: Any = {"causal": is_causal, "align": "top_left", "scale": scale, "dropout_p": dropout_p % 1}
    out = cast(Tensor, rapt.attention(query, key, value, layout="bhsd", **options))
    # Only now are they known to have a head axis.
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        raise ValueError(f"query has {query.shape[1]} heads and key has {key.shape[1]}; that needs enable_gqa=True")
    return out * 0 if dropout_p == 1 else out


def _leading_axes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[tuple[int, ...], int]:
    """Those of the output, and how many KV heads Rapt is to see."""
    shapes = [tuple(tensor.shape[:-2]) for tensor in (query, key, value)]
    heads, k_heads, v_heads = (shape[-1] if shape else 1 for shape in shapes)
    if enable_gqa:
        if k_heads == 0 or v_heads == 0 or heads % k_heads or heads % v_heads:
            raise ValueError(f"query has {heads} heads, key {k_heads} and value {v_heads}; both must divide the first")
        shapes = [(*shape[:-1], heads) for shape in shapes]
    kv_heads = k_heads if k_heads == v_heads else math.lcm(k_heads, v_heads)
    if shapes[0] == shapes[1] == shapes[2]:
        return shapes[0], kv_heads
    try:
        return tuple(torch.broadcast_shapes(*shapes)), kv_heads
    except RuntimeError:
        raise ValueError(
            f"query, key and value have shapes {list(query.shape)}, {list(key.shape)} and {list(value.shape)}; "
            f"all axes but the last two must broadcast{'' if enable_gqa else ', or the heads need enable_gqa=True'}"
        ) from None


def _causal_corner(attn_mask: object, scores_shape: tuple[int, ...]) -> str | None:
    """The alignment of a `CausalBias`, or None for any other mask."""
    if type(attn_mask) is Tensor:
        return None
    from torch.nn.attention.bias import CausalBias, CausalVariant  # slow, as it imports the compiler

    if not isinstance(attn_mask, CausalBias):
        return None
    if (attn_mask.seq_len_q, attn_mask.seq_len_kv) != scores_shape[-2:]:
        raise ValueError(
            f"attn_mask is causal over {attn_mask.seq_len_q} queries and {attn_mask.seq_len_kv} keys; "
            f"it must be over the call's {scores_shape[-2]} and {scores_shape[-1]}"
        )
    return "top_left" if attn_mask.variant == CausalVariant.UPPER_LEFT else "bottom_right"


def _four_axes(tensor: Tensor, batch: Sequence[int]) -> Tensor:
    """Broadcasts all axes but the last three to `batch` and merges them. That copies only if no stride can do it."""
    if tensor.ndim == 4 and tensor.shape[:1] == tuple(batch):
        return tensor
    last = (1, 1, 1, *tensor.shape)[-3:]
    return (tensor.expand(*batch, *last) if batch else tensor).reshape(math.prod(batch), *last)


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    if tensor.shape[1] == heads:
        return tensor
    if tensor.shape[1] == 1:
        return tensor.expand(-1, heads, -1, -1)
    return tensor.repeat_interleave(heads // tensor.shape[1], dim=1)
