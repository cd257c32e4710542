"""Context-parallel attention by all-to-all: each rank takes some heads over the whole sequence, as in Ulysses."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import torch
from torch import Tensor

from rapt.distributed.agreement import check_call, compare_offsets, explain_call, local_call
from rapt.distributed.exchange import Cut, Route, exchange
from rapt.distributed.ranks import Group, Ranks, ranks_of
from rapt.ops.autocast import autocast
from rapt.ops.unpaged import dense_inputs
from rapt.problem.arithmetic import ceil_div
from rapt.problem.call import batch_first
from rapt.problem.options import Options, WindowBounds
from rapt.problem.tracing import outside_graphs
from rapt.problem.unpaged import Inputs


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    offsets: Tensor | None = None,
    layout: str = "bshd",
    causal: bool = False,
    window: WindowBounds | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    pipeline: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`rapt.attention` over sequences of which each rank of a group has an equal, contiguous share, in order of rank.

    The arguments, results and errors are those of `ring_attention`. There must be at least as many query heads as
    ranks. There may be fewer KV heads, and neither number need be a multiple of the group's size.
    """
    options = Options(
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        return_lse=return_lse,
        deterministic=deterministic,
        pipeline=pipeline,
    )
    return outside_graphs(_attend)(q, k, v, group, offsets, layout, options)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, group: Group, offsets: Tensor | None, layout: str, options: Options
) -> Tensor | tuple[Tensor, Tensor]:
    ranks = ranks_of(group)
    q, k, v = autocast((q, k, v))
    routes = ranks.agree(q, lambda: _check(ranks, Inputs(*dense_inputs(q, k, v, layout, None, None)), offsets, options))
    if offsets is not None:
        compare_offsets(ranks, offsets, routes[0].received.length)
        offsets = offsets.clone()  # the caller may refill it before the backward pass
    qkv = exchange(ranks, [batch_first(x, layout) for x in (q, k, v)], routes)
    parts = [_attend_heads(own, offsets, of_part) for own, of_part in _calls(qkv, routes, ranks.rank, options)]
    results = parts[0] if len(parts) == 1 else [torch.cat(each, 2) for each in zip(*parts, strict=True)]
    results = exchange(ranks, results, [routes[0].reversed()] * len(results))
    out, *lse = (batch_first(x, layout).contiguous() for x in results)
    return (out, lse[0]) if options.return_lse else out


def _attend_heads(qkv: Sequence[Tensor], offsets: Tensor | None, options: Options) -> Sequence[Tensor]:
    call, arguments = local_call(qkv, offsets)
    results = call(*arguments, **options._asdict())
    return [x if offsets is None else x[None] for x in (results if options.return_lse else [results])]


def _check(ranks: Ranks, inputs: Inputs, offsets: Tensor | None, options: Options) -> tuple[list[Route], str]:
    """All that could stop one rank between the exchanges. Also returns the routes of q, k and v."""
    problem, summary = check_call(inputs, offsets, options, exchanges=True)
    if problem.heads < ranks.size:
        raise ValueError(
            f"q has {problem.heads} heads, fewer than the {ranks.size} ranks; use a smaller group, or ring_attention"
        )
    spans = list(pairwise(rank * problem.heads // ranks.size for rank in range(ranks.size + 1)))
    kv_spans = [(first // problem.group, ceil_div(end, problem.group)) for first, end in spans]
    routes = [_route(spans, problem.q_rows), *[_route(kv_spans, problem.kv_rows)] * 2]
    arriving = [
        x.new_empty(route.shape_after(batch_first(x, inputs.layout), ranks.rank), requires_grad=x.requires_grad)
        for x, route in zip(inputs.tensors, routes, strict=True)
    ]
    for own, of_part in _calls(arriving, routes, ranks.rank, options):
        explain_call(own, offsets, of_part)
    return routes, f"ulysses_attention on {summary}"


def _route(spans: Sequence[tuple[int, int]], tokens: int) -> Route:
    """From a rank's own tokens to its span of heads over all tokens."""
    shares = [[slice(rank * tokens, (rank + 1) * tokens)] for rank in range(len(spans))]
    return Route(Cut(2, spans[-1][1], [[slice(*span)] for span in spans]), Cut(1, tokens * len(spans), shares))


def _calls(
    qkv: Sequence[Tensor], routes: Sequence[Route], rank: int, options: Options
) -> Iterator[tuple[Sequence[Tensor], Options]]:
    """A rank's heads as calls of one group size each: up to three, if its span starts or ends inside a GQA group."""
    (span,), group = routes[0].sent.slices[rank], routes[0].sent.length // routes[1].sent.length
    readers = [len([*heads]) for _, heads in groupby(range(span.start, span.stop), lambda head: head // group)]
    runs = [[*run] for _, run in groupby(readers)]
    heads, kv_heads = [*map(sum, runs)], [*map(len, runs)]
    sinks = [None] * len(runs) if options.sinks is None else options.sinks[span].split(heads)
    # The backward pass of a split would copy the gradients even of a single part.
    splits = (x.split(sizes, 2) for x, sizes in zip(qkv, (heads, kv_heads, kv_heads), strict=True))
    parts = [qkv] if len(runs) == 1 else zip(*splits, strict=True)
    return ((part, options._replace(sinks=own)) for part, own in zip(parts, sinks, strict=True))
