"""The two routes of `paged_attention`: straight to the kernels, or as an operator.

A call that autograd records takes the operator, whose node refuses any backward pass that reaches it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from rapt.ops.autocast import autocast
from rapt.ops.differentiation import refused
from rapt.ops.launch import allocate_results, run_attention
from rapt.ops.library import call_operator, check_are_tensors, define, define_operators, is_traced
from rapt.ops.replay import Replays
from rapt.problem.cache import Scale
from rapt.problem.call import Call
from rapt.problem.options import Options, check_options, window_bounds
from rapt.problem.paged import describe_paged
from rapt.problem.scalars import positive_number
from rapt.problem.spec import Addressing
from rapt.problem.tensors import records_gradient, refuse_gradients, requires_grad
from rapt.problem.tracing import fx_node, without_guards

_REPLAYS = Replays()
NO_GRADIENT = refused(
    "a backward pass reached a paged call, which has no gradient; "
    "train with rapt.varlen_attention, or detach the call's result"
)
# A schema has no unions, so each scale takes two places, of which at most one is filled.
SCALE_PARAMETERS = "Tensor? k_scales, float? k_scale, Tensor? v_scales, float? v_scale"
_PARAMETERS = (
    "Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, Tensor kv_lens, Tensor? q_offsets, "
    f"Tensor? tree_mask, Tensor? alibi_slopes, Tensor? sinks, {SCALE_PARAMETERS}, bool causal, SymInt? left, "
    "SymInt? right, str align, float? scale, float? softcap, bool return_lse, bool invariant, str? pipeline"
)


def split_scales(k_scale: Scale | None, v_scale: Scale | None) -> tuple[Any, ...]:
    return (*_split_scale("k_scale", k_scale), *_split_scale("v_scale", v_scale))


def _split_scale(name: str, scale: Scale | None) -> tuple[Tensor | None, float | None]:
    return (scale, None) if scale is None or isinstance(scale, Tensor) else (None, positive_number(name, scale))


def join_scales(
    k_scales: Tensor | None, k_scale: float | None, v_scales: Tensor | None, v_scale: float | None
) -> tuple[Scale | None, Scale | None]:
    return k_scale if k_scales is None else k_scales, v_scale if v_scales is None else v_scales


def attend_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    q_offsets: Tensor | None,
    tree_mask: Tensor | None,
    given: tuple[Any, ...],
    k_scale: Scale | None,
    v_scale: Scale | None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`given` are the fields of `Options`."""
    rest = (k_cache, v_cache, page_table, kv_lens, q_offsets, tree_mask, *given, k_scale, v_scale)
    if replayed := _REPLAYS.replay((q, *rest)):
        out, lse = replayed
        return out if lse is None else (out, lse)

    (q,), options = autocast((q,), k_cache), Options(*given)
    differentiable = (q, k_cache, v_cache, options.sinks, options.alibi_slopes, k_scale, v_scale)
    if not records_gradient(differentiable, options.out, None) and not is_traced(q):
        tensors = (q, k_cache, v_cache, page_table, kv_lens, q_offsets, tree_mask)
        out, lse = _REPLAYS.run(
            lambda: run_attention(describe_paged(*tensors, options, k_scale, v_scale), options),
            (q, *rest),
            options.out,
            options.workspace,
        )
        return out if lse is None else (out, lse)

    if node := fx_node(attend_paged, q, *rest[:6], given, k_scale, v_scale):
        return node[0]
    required = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "page_table": page_table, "kv_lens": kv_lens}
    optional = {"q_offsets": q_offsets, "tree_mask": tree_mask}
    optional |= {"alibi_slopes": options.alibi_slopes, "sinks": options.sinks}
    check_are_tensors(required, optional)
    refuse_gradients({"out": options.out})
    scoring = check_options(options, Addressing.PAGED)
    arguments = (
        *(*required.values(), *optional.values(), *split_scales(k_scale, v_scale)),
        *(options.causal, *window_bounds(options.window), options.align, scoring.scale, scoring.softcap),
        *(options.return_lse, options.invariant, options.pipeline),
    )
    results = call_operator(_OPERATORS, arguments, options.out, options.workspace)
    return results if options.return_lse else results[0]


def forward_only(run: Callable[[], tuple[Tensor | None, ...]], inputs: Iterable[object]) -> tuple[Any, ...]:
    """Makes several steps, such as an append and a read, act in autograd as one paged call on `inputs`.

    The results depend on each input that requires grad, and refuse a backward pass. A cache keeps no history.
    """
    sources = [value for value in inputs if requires_grad(value)] if torch.is_grad_enabled() else []
    if not sources:
        return run()
    with torch.no_grad():
        results = run()
    return tuple(None if result is None else _DEPEND(result, sources) for result in results)


def _depend(result: Tensor, sources: list[Tensor]) -> Tensor:
    return result.clone()  # an operator may not return its argument


def _describe(flat: tuple[Any, ...]) -> tuple[Call, Options]:
    q, k_cache, v_cache, page_table, kv_lens, q_offsets, tree_mask, alibi_slopes, sinks, *rest = flat
    *scales, causal, left, right, align, scale, softcap, return_lse, invariant, pipeline, out, workspace = rest
    options = Options(
        causal=causal,
        window=(left, right),
        align=align,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        return_lse=return_lse,
        invariant=invariant,
        out=out,
        workspace=workspace,
        pipeline=pipeline,
    )
    call = describe_paged(
        q, k_cache, v_cache, page_table, kv_lens, q_offsets, tree_mask, options, *join_scales(*scales)
    )
    return call, options


def _run(*flat: Any) -> tuple[Tensor, Tensor | None]:
    return run_attention(*_describe(flat))


def _fake(*flat: Any) -> tuple[Tensor, Tensor | None]:
    q, _, v_cache, *_, return_lse, _, _, out, _ = flat
    with without_guards(q):
        _describe(flat)
    return allocate_results(q, (*q.shape[:-1], v_cache.shape[-1]), out, return_lse)


_OPERATORS = define_operators("paged_attention", _PARAMETERS, _run, _fake, NO_GRADIENT)
_DEPEND = define("depend", "(Tensor result, Tensor[] sources) -> Tensor", _depend, _depend, gradient=NO_GRADIENT)
