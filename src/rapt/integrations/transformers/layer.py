"""The attention function of `attn_implementation="rapt"`."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.utils.import_utils import is_tracing

from rapt.integrations.transformers import documents, packing
from rapt.integrations.transformers.calls import current
from rapt.integrations.transformers.keywords import (
    V4_PACKING,
    Settings,
    refuse_others,
    refuse_stray_offsets,
    splits_its_tokens,
)
from rapt.integrations.transformers.routes import Dense, Memo, Packed, Route, cut, once_for, takes_offsets
from rapt.integrations.transformers.step_mask import StepMask
from rapt.problem.errors import UnsupportedError
from rapt.problem.options import WindowBounds
from rapt.problem.scalars import integer
from rapt.problem.tensors import FLOAT_DTYPES, INDEX_DTYPES, broadcast, check_shape, check_tensor

_SCORE_AXES = ("batch", "heads", "queries", "keys")


def attend(
    settings: Settings,
    /,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: StepMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [batch, heads, tokens, dim] to [batch, tokens, heads, v_dim].

    `is_causal` and `sliding_window` restate the mask for kernels that take none. Where there is a mask, it decides.
    Where there is none, a layer that is not causal sees every key, as in eager attention.
    """
    refuse_others(others, settings.ignored)
    batch, heads, queries, _ = query.shape
    keys, device = key.shape[2], query.device
    mask, bias = attention_mask, position_bias
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    if isinstance(mask, StepMask) and not mask.examined and position_ids is not None and not _crosses(module, causal):
        mask = _separated(mask, position_ids)
    if isinstance(mask, StepMask) and mask.hides_nothing:  # its shape may be wrong, as eager attention would get None
        mask, causal = None, False
    if isinstance(mask, StepMask) and mask.device != device:
        mask = mask.to(device)
    if isinstance(mask, StepMask) and (mask.additive is not None or mask.shape != (batch, 1, queries, keys)):
        mask = mask.as_tensor()

    route: Route
    memo: Memo = {}
    if isinstance(mask, StepMask):
        route, memo = mask.route, mask.memo
    elif mask is None and causal:
        reach = None if sliding_window is None else integer("sliding_window", sliding_window, least=1) - 1
        route = _unmasked_route((reach, 0), position_ids, batch, queries, keys, device)
    elif mask is None:
        route = Dense()
        if attention_mask is None and cu_seq_lens_q is not None:
            if splits_its_tokens(type(module)):
                cu_seq_lens_q = cu_seq_lens_k = None
            else:
                refuse_stray_offsets(module)
    else:
        check_tensor("attention_mask", mask, (torch.bool, *FLOAT_DTYPES), device, _SCORE_AXES)
        broadcast("attention_mask", mask, (batch, heads, queries, keys), "[batch, heads, queries, keys]")
        route = Dense(mask=mask if mask.dtype == torch.bool else None)
        if mask.dtype != torch.bool:
            bias = _hiding_fully(mask) if bias is None else bias + _hiding_fully(mask)

    offsets = None
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        given = cu_seq_lens_q, cu_seq_lens_k
        offsets = once_for(memo, "given", given, lambda: packing.check_pair(*given, device))
        if getattr(getattr(module, "config", None), "model_type", None) == "deepseek_v4":
            raise UnsupportedError(V4_PACKING)
        call = current()
        if call is not None and call.documents is not None and not call.separated:
            call.separated = True  # only if needed: a compiled checkpoint may have no side effect

    if offsets is not None and bias is None and indices is None and takes_offsets(route):
        route = _packed(route, offsets, memo)
    elif offsets is not None or bias is not None or indices is not None:
        dense = mask.dense_route() if isinstance(mask, StepMask) else route
        extent = batch, queries, keys, device
        whole = cut(Dense(dense.window), dense[1:3], *extent) if isinstance(dense, Packed) else dense
        assert isinstance(whole, Dense)
        route = whole if offsets is None else once_for(memo, "cut", offsets, lambda: cut(whole, offsets, *extent))
        route = route if indices is None else route.masked(_selected(indices, query, keys))

    options = {
        **{"scale": scaling, "softcap": softcap, "bias": bias, "sinks": s_aux},
        **{"dropout_p": dropout, "deterministic": deterministic or None, "invariant": settings.invariant},
    }
    return route.run(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), options), None


def _hiding_fully(mask: Tensor) -> Tensor:
    """transformers hides a key by the lowest finite number. With -inf, a row that sees none gives 0, as elsewhere."""
    return functional.threshold(mask, torch.finfo(mask.dtype).min / 2, -math.inf)


def _crosses(module: nn.Module, causal: bool) -> bool:
    """Whether the keys are another sequence's, which may happen to be as long as the queries'."""
    says_so = "Cross" in type(module).__name__ or getattr(module, "is_cross_attention", False)
    return bool(says_so or (getattr(module, "is_decoder", False) and not causal))


def _documents(positions: Tensor | None, real: Tensor | None) -> documents.Documents | None:
    """For a call that no hook has seen. Counting its documents here would break a graph in every layer."""
    found = None if positions is None else documents.without_cache(positions, real)
    if found is None or not is_tracing(found.starts):
        return found
    documents.refuse(
        found.starts,
        "position_ids packs several documents; in a graph, pass use_cache=False and no attention_mask, or load the "
        'model with attn_implementation="rapt" and call it as model(...)',
    )
    return None


def _separated(mask: StepMask, position_ids: Tensor) -> StepMask:
    def separate() -> StepMask | None:
        positions = documents.positions_of(position_ids.to(mask.device), mask.step.batch, mask.step.queries)
        found = _documents(positions, mask.origin.real)
        return None if found is None else mask.separated(found)

    if mask.origin.by_positions or mask.step.queries == 1:
        return mask
    separated = once_for(mask.memo, "documents", [position_ids, mask.additive], separate)
    return mask if separated is None else separated


def _unmasked_route(
    window: WindowBounds, position_ids: Tensor | None, batch: int, queries: int, keys: int, device: torch.device
) -> Route:
    """For a causal layer whose model makes no mask."""
    found = _documents(documents.positions_of(position_ids, batch, queries), None) if queries > 1 else None
    if found is None:
        return Dense(window)
    starts, call = found.starts.to(device), current()
    if queries != keys:
        labels = documents.Documents(starts).labels(keys, keys - queries)
        return Dense(window).narrowed(labels.as_function(), batch, queries, keys, device)
    if call is not None:
        call.separated = True
    offsets = packing.offsets_at(starts)
    return Packed(window, offsets, offsets)


def _packed(route: Route, offsets: list[Tensor], memo: Memo) -> Packed:
    if not isinstance(route, Packed):
        return Packed(route.window, *offsets)
    own = route.q_offsets
    cuts = once_for(memo, "cuts", offsets, lambda: [packing.cut_at_both(own, side) for side in offsets])
    return Packed(route.window, *cuts)


def _selected(indices: Tensor, query: Tensor, keys: int) -> Tensor:
    """The keys that a sparse-attention indexer chose for each query, as a mask. A negative index is none."""
    batch, _, queries, _ = query.shape
    check_tensor("indices", indices, INDEX_DTYPES, query.device, ("batch", "queries", "chosen keys"))
    check_shape("indices", indices, (batch, queries, indices.shape[2]), "a list of keys for each query")
    columns = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    return columns.new_zeros((batch, queries, keys + 1), dtype=torch.bool).scatter_(2, columns, True)[:, None, :, :keys]
