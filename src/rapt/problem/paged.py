"""Describes a call on a paged cache."""

from typing import Any

import torch
from torch import Tensor

from rapt.problem.cache import Scale, cache_scale, check_caches, check_one_token_each, check_pool
from rapt.problem.call import (
    AXES,
    VARLEN,
    AttentionCall,
    check_heads,
    check_sinks,
    finish_describing,
)
from rapt.problem.options import Options
from rapt.problem.spec import Addressing
from rapt.problem.step import Step, check_step, step_mask
from rapt.problem.tensors import COMPUTE_DTYPES, check_addressable, check_tensor


def layer_inputs(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    sinks: Tensor | None,
    k_scale: Scale | None,
    v_scale: Scale | None,
    q_rope: Tensor | None,
) -> dict[str, Any]:
    """The operands that change from layer to layer, given a q and caches of valid shapes, dtypes and devices."""
    check_addressable("q", q)
    check_addressable("k_cache", k_cache)
    check_addressable("v_cache", v_cache)
    check_pool(k_cache)
    if q_rope is not None:
        check_addressable("q_rope", q_rope)
    return {
        "q": q.unsqueeze(0),
        "q_rope": None if q_rope is None else q_rope.unsqueeze(0),
        "k": k_cache,
        "v": v_cache,
        "sinks": check_sinks(sinks, q.shape[1], q.device),
        "k_scale": cache_scale("k_scale", k_scale, k_cache),
        "v_scale": cache_scale("v_scale", v_scale, v_cache),
    }


def check_rope(q: Tensor, q_rope: Tensor | None) -> int:
    """Returns its columns."""
    if q_rope is None:
        return 0
    if check_tensor("q_rope", q_rope, (q.dtype,), q.device, AXES[VARLEN]).shape[:2] != q.shape[:2] or 0 in (
        q.shape[2],
        q_rope.shape[2],
    ):
        raise ValueError(
            f"q_rope has shape {list(q_rope.shape)} and q has {list(q.shape)}; "
            "they must agree in tokens and heads, and each must have a column"
        )
    return q_rope.shape[2]


def describe_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    step: Step,
    options: Options,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    q_rope: Tensor | None = None,
    dtypes: tuple[torch.dtype, ...] = COMPUTE_DTYPES,
) -> AttentionCall:
    check_tensor("q", q, dtypes, None, AXES[VARLEN])
    check_caches(k_cache, v_cache, q.dtype, device := q.device)
    check_heads(q, "k_cache", k_cache, rope_dim := check_rope(q, q_rope))
    scoring = check_step(step, options, device)
    page_table, _, q_offsets, tree_mask = step[:4]

    q_rows, page_size, (batch, table_width) = q.shape[0], v_cache.shape[1], page_table.shape
    if q_offsets is None:
        check_one_token_each("q", q_rows, batch)
    if tree_mask is not None and (tree_mask.shape[0] != q_rows or (q_rows > 0 and tree_mask.shape[1] == 0)):
        raise ValueError(
            f"tree_mask has shape {list(tree_mask.shape)}; it must be [{q_rows}, n]: "
            "a row for each token of q, and a column for each new token of the request that has most"
        )

    inputs = layer_inputs(q, k_cache, v_cache, options.sinks, k_scale, v_scale, q_rope)
    return finish_describing(
        VARLEN,
        inputs | {"page_table": page_table, "tree_mask": tree_mask},
        step.lengths,
        options._replace(mask_mod=step_mask(step, scoring.window, options.mask_mod)),
        scoring,
        addressing=Addressing.PAGED,
        batch=batch,
        kv_rows=table_width * page_size,
        page_size=page_size,
        rope_dim=rope_dim,
        tree_width=0 if tree_mask is None else tree_mask.shape[1],
    )
