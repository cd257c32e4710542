"""`plan_paged`, in its two forms."""

from typing import Any, Unpack, overload

from torch import Tensor

from rapt.ops.plan import PagedPlan
from rapt.problem.options import PlanKeywords, with_options
from rapt.problem.step import Step, take_causal_flags


@overload
def plan_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    q_rope: Tensor | None = None,
    q_offsets: Tensor | None = None,
    tree_mask: Tensor | None = None,
    tree_positions: Tensor | None = None,
    **options: Unpack[PlanKeywords],
) -> PagedPlan: ...


@overload
def plan_paged(
    page_table: Tensor,
    kv_lens: Tensor,
    /,
    *,
    q_offsets: Tensor | None = None,
    tree_mask: Tensor | None = None,
    tree_positions: Tensor | None = None,
    **options: Unpack[PlanKeywords],
) -> PagedPlan: ...


@overload
def plan_paged(
    *,
    page_table: Tensor,
    kv_lens: Tensor,
    q_offsets: Tensor | None = None,
    tree_mask: Tensor | None = None,
    tree_positions: Tensor | None = None,
    **options: Unpack[PlanKeywords],
) -> PagedPlan: ...


@with_options
def plan_paged(
    q: Tensor | None = None,
    k_cache: Tensor | None = None,
    v_cache: Tensor | None = None,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    *,
    q_rope: Tensor | None = None,
    q_offsets: Tensor | None = None,
    tree_mask: Tensor | None = None,
    tree_positions: Tensor | None = None,
    **options: Unpack[PlanKeywords],
) -> PagedPlan:
    """Plans one step of paged attention, on the device, for all the layers that share shapes and a mask.

    The arguments are those of `rapt.paged_attention`, less those of `PagedPlan.run`. q and the caches are any one
    layer's: only their shapes, dtypes and alignment are used, and they are not kept. Leave them out, as in
    `plan_paged(page_table, kv_lens, ...)`, and the plan takes these from its first `run`.

    The plan keeps its other tensors by reference. After changing their contents, call `PagedPlan.refresh`; their
    shapes, strides and addresses must stay. A workspace holds the plan's work list, so nothing else may write to it
    between a refresh and the runs that follow.
    """
    for name in options:
        if name not in PlanKeywords.__annotations__:
            raise TypeError(f"plan_paged got an unexpected keyword argument {name!r}")
    layer, page_table, kv_lens = sort_plan_tensors(q, k_cache, v_cache, page_table, kv_lens)
    step = Step(page_table, kv_lens, q_offsets, tree_mask, tree_positions, take_causal_flags(options))
    if layer is None and q_rope is not None:
        raise TypeError("plan_paged got q_rope without q; give both to the first run, or both here")
    return PagedPlan(step, {**options}, layer and (*layer, q_rope))


def sort_plan_tensors(
    q: Any, k_cache: Any, v_cache: Any, page_table: Any, kv_lens: Any
) -> tuple[tuple[Tensor, Tensor, Tensor] | None, Tensor, Tensor]:
    """Tells the two forms apart: in the short one, metadata given by position arrives as q and k_cache."""
    if not (q is None or k_cache is None or v_cache is None or page_table is None or kv_lens is None):
        return (q, k_cache, v_cache), page_table, kv_lens
    tensors = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "page_table": page_table, "kv_lens": kv_lens}
    given = tuple(name for name, tensor in tensors.items() if tensor is not None)
    if given in (("q", "k_cache"), ("q", "kv_lens"), ("page_table", "kv_lens")):
        return None, tensors[given[0]], tensors[given[1]]
    raise TypeError(
        f"plan_paged got {len(given)} tensors; "
        "it needs (q, k_cache, v_cache, page_table, kv_lens) or (page_table, kv_lens)"
    )
