"""The two routes of `paged_attention`: straight to the kernels, or as an operator."""

from typing import Any

from torch import Tensor

from rapt.ops.autocast import autocast
from rapt.ops.launch import allocate_results, run_attention
from rapt.ops.library import call_operator, check_are_tensors, define_operators, is_traced
from rapt.ops.replay import Replays
from rapt.problem.cache import Scale
from rapt.problem.call import Call
from rapt.problem.options import Options, check_options, window_bounds
from rapt.problem.paged import describe_paged
from rapt.problem.scalars import positive_number
from rapt.problem.spec import Addressing
from rapt.problem.tensors import refuse_gradients
from rapt.problem.tracing import without_guards

_REPLAYS = Replays()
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
    if not is_traced(q):
        tensors = (q, k_cache, v_cache, page_table, kv_lens, q_offsets, tree_mask)
        out, lse = _REPLAYS.run(
            lambda: run_attention(describe_paged(*tensors, options, k_scale, v_scale), options),
            (q, *rest),
            options.out,
            options.workspace,
        )
        return out if lse is None else (out, lse)

    required = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "page_table": page_table, "kv_lens": kv_lens}
    optional = {"q_offsets": q_offsets, "tree_mask": tree_mask}
    optional |= {"alibi_slopes": options.alibi_slopes, "sinks": options.sinks}
    check_are_tensors(required, optional)
    refuse_gradients({**required, **optional, "k_scale": k_scale, "v_scale": v_scale, "out": options.out})
    scoring = check_options(options, Addressing.PAGED)
    arguments = (
        *(*required.values(), *optional.values(), *split_scales(k_scale, v_scale)),
        *(options.causal, *window_bounds(options.window), options.align, scoring.scale, scoring.softcap),
        *(options.return_lse, options.invariant, options.pipeline),
    )
    results = call_operator(_OPERATORS, arguments, options.out, options.workspace)
    return results if options.return_lse else results[0]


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


_OPERATORS = define_operators("paged_attention", _PARAMETERS, _run, _fake)
