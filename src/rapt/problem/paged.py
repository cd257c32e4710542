"""Describes a call on a paged cache."""

from typing import Any

import torch
from torch import Tensor

from rapt.problem.cache import Scale, cache_scale, check_caches, check_one_token_each, check_pool, check_table
from rapt.problem.call import (
    AXES,
    VARLEN,
    AttentionCall,
    check_heads,
    check_sinks,
    finish_describing,
)
from rapt.problem.errors import UnsupportedError
from rapt.problem.options import Options, Scoring, check_options, window_bounds
from rapt.problem.spec import Addressing, Lengths
from rapt.problem.tensors import COMPUTE_DTYPES, FLOAT_DTYPES, check_addressable, check_tensor


def check_step(
    page_table: Tensor,
    kv_lens: Tensor,
    q_offsets: Tensor | None,
    tree_mask: Tensor | None,
    options: Options,
    device: torch.device | None,
) -> Scoring:
    """Checks what all layers of a step share, as far as that can be done without a layer's tensors."""
    scoring = check_options(options, Addressing.PAGED)
    check_table(page_table, kv_lens, q_offsets, device)
    if options.alibi_slopes is not None:
        check_tensor("alibi_slopes", options.alibi_slopes, FLOAT_DTYPES, page_table.device)
    if tree_mask is not None:
        check_tensor("tree_mask", tree_mask, (torch.bool,), page_table.device, ("tokens", "new tokens"))
        # A tree's token does not stand at the position that its row has in the cache, and these go by position.
        if window_bounds(options.window) != (None, None):
            raise UnsupportedError(f"tree_mask was given with window={options.window}; it takes no window")
        if options.alibi_slopes is not None:
            raise UnsupportedError("tree_mask was given with alibi_slopes; it takes no ALiBi")
        if options.has_functions:
            raise UnsupportedError("tree_mask was given with a score_mod or a mask_mod; it takes neither")
    return scoring


def layer_inputs(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, sinks: Tensor | None, k_scale: Scale | None, v_scale: Scale | None
) -> dict[str, Any]:
    """The operands that change from layer to layer, given a q and caches of valid shapes, dtypes and devices."""
    check_addressable("q", q)
    check_addressable("k_cache", k_cache)
    check_addressable("v_cache", v_cache)
    check_pool(k_cache)
    return {
        "q": q.unsqueeze(0),
        "k": k_cache,
        "v": v_cache,
        "sinks": check_sinks(sinks, q.shape[1], q.device),
        "k_scale": cache_scale("k_scale", k_scale, k_cache),
        "v_scale": cache_scale("v_scale", v_scale, v_cache),
    }


def describe_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    q_offsets: Tensor | None,
    tree_mask: Tensor | None,
    options: Options,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
) -> AttentionCall:
    check_tensor("q", q, COMPUTE_DTYPES, None, AXES[VARLEN])
    check_caches(k_cache, v_cache, q.dtype, device := q.device)
    check_heads(q, "k_cache", k_cache)
    scoring = check_step(page_table, kv_lens, q_offsets, tree_mask, options, device)

    q_rows, page_size, (batch, table_width) = q.shape[0], v_cache.shape[1], page_table.shape
    if q_offsets is None:
        check_one_token_each("q", q_rows, batch)
    if tree_mask is not None and (tree_mask.shape[0] != q_rows or (q_rows > 0 and tree_mask.shape[1] == 0)):
        raise ValueError(
            f"tree_mask has shape {list(tree_mask.shape)}; it must be [{q_rows}, n]: "
            "a row for each token of q, and a column for each new token of the request that has most"
        )

    inputs = layer_inputs(q, k_cache, v_cache, options.sinks, k_scale, v_scale)
    return finish_describing(
        VARLEN,
        inputs | {"page_table": page_table, "tree_mask": tree_mask},
        Lengths(q_offsets=q_offsets, kv_lens=kv_lens),
        options,
        scoring,
        addressing=Addressing.PAGED,
        batch=batch,
        kv_rows=table_width * page_size,
        page_size=page_size,
        tree_width=0 if tree_mask is None else tree_mask.shape[1],
    )
