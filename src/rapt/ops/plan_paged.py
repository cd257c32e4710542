"""`plan_paged`, in its two forms."""

from typing import Any, overload

from torch import Tensor

from rapt.ops.plan import Layer, PagedPlan, Step
from rapt.problem.options import Options, WindowBounds


@overload
def plan_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    q_offsets: Tensor | None = None,
    tree_mask: Tensor | None = None,
    causal: bool = False,
    window: WindowBounds | None = None,
    align: str = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool | None = None,
    invariant: bool = False,
    workspace: Tensor | None = None,
    pipeline: str | None = None,
) -> PagedPlan: ...


@overload
def plan_paged(
    page_table: Tensor,
    kv_lens: Tensor,
    /,
    *,
    q_offsets: Tensor | None = None,
    tree_mask: Tensor | None = None,
    causal: bool = False,
    window: WindowBounds | None = None,
    align: str = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool | None = None,
    invariant: bool = False,
    workspace: Tensor | None = None,
    pipeline: str | None = None,
) -> PagedPlan: ...


@overload
def plan_paged(
    *,
    page_table: Tensor,
    kv_lens: Tensor,
    q_offsets: Tensor | None = None,
    tree_mask: Tensor | None = None,
    causal: bool = False,
    window: WindowBounds | None = None,
    align: str = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool | None = None,
    invariant: bool = False,
    workspace: Tensor | None = None,
    pipeline: str | None = None,
) -> PagedPlan: ...


def plan_paged(
    q: Tensor | None = None,
    k_cache: Tensor | None = None,
    v_cache: Tensor | None = None,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    *,
    q_offsets: Tensor | None = None,
    tree_mask: Tensor | None = None,
    causal: bool = False,
    window: WindowBounds | None = None,
    align: str = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool | None = None,
    invariant: bool = False,
    workspace: Tensor | None = None,
    pipeline: str | None = None,
) -> PagedPlan:
    """Plans one step of paged attention, on the device, for all the layers that share shapes and a mask.

    The arguments are those of `rapt.paged_attention`, less those of `PagedPlan.run`. q and the caches are any one
    layer's: only their shapes, dtypes and alignment are used, and they are not kept. Leave them out, as in
    `plan_paged(page_table, kv_lens, ...)`, and the plan takes these from its first `run`.

    The plan keeps page_table, kv_lens, q_offsets, tree_mask, alibi_slopes and workspace by reference. After changing
    their contents, call `PagedPlan.refresh`; their shapes, strides and addresses must stay. A workspace holds the
    plan's work list, so nothing else may write to it between a refresh and the runs that follow.
    """
    options = Options(
        causal=causal,
        window=window,
        align=align,
        scale=scale,
        softcap=softcap,
        bias=bias,
        mask=mask,
        alibi_slopes=alibi_slopes,
        dropout_p=dropout_p,
        deterministic=deterministic,
        invariant=invariant,
        workspace=workspace,
        pipeline=pipeline,
    )
    layer, page_table, kv_lens = sort_plan_tensors(q, k_cache, v_cache, page_table, kv_lens)
    return PagedPlan(Step(page_table, kv_lens, q_offsets, tree_mask, options), layer)


def sort_plan_tensors(
    q: Any, k_cache: Any, v_cache: Any, page_table: Any, kv_lens: Any
) -> tuple[Layer | None, Tensor, Tensor]:
    """Tells the two forms apart: in the short one, metadata given by position arrives as q and k_cache."""
    tensors = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "page_table": page_table, "kv_lens": kv_lens}
    given = tuple(name for name, tensor in tensors.items() if tensor is not None)
    if len(given) == 5:
        return Layer(q, k_cache, v_cache), page_table, kv_lens
    if given in (("q", "k_cache"), ("q", "kv_lens"), ("page_table", "kv_lens")):
        return None, tensors[given[0]], tensors[given[1]]
    raise TypeError(
        f"plan_paged got {len(given)} tensors; "
        "it needs (q, k_cache, v_cache, page_table, kv_lens) or (page_table, kv_lens)"
    )
