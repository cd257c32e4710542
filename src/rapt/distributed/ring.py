"""Context-parallel attention: keys and values travel round a ring of ranks, and so do their gradients."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.distributed.agreement import check_call, compare_offsets, explain_call
from rapt.distributed.blocks import Block, blocks
from rapt.distributed.exchange import exchange
from rapt.distributed.ranks import Group, Ranks, ranks_of
from rapt.distributed.stripes import striped_blocks, zigzag_to_stripes
from rapt.ops.autocast import autocast
from rapt.ops.operation import Operation
from rapt.ops.unpaged import ATTENTION, dense_inputs
from rapt.problem.call import VARLEN, batch_first
from rapt.problem.errors import UnsupportedError
from rapt.problem.options import Options, WindowBounds
from rapt.problem.scalars import FP32_MAX, check_choice
from rapt.problem.spec import Window
from rapt.problem.tracing import is_traced, outside_graphs
from rapt.problem.unpaged import Inputs


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    offsets: Tensor | None = None,
    order: str = "zigzag",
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
    """`rapt.attention` over sequences whose tokens are spread across a group. Every member must call it.

    The options are those of `rapt.attention`, and masks go by position in the whole sequence. The output and the LSE
    are differentiable, once, and every member must run the backward pass too.

    Args:
        q: This rank's queries, as `shard_sequence` cuts them. Without a mask or offsets, any equal shares will do.
        k: Likewise its keys.
        v: Likewise its values.
        group: A process group; the default one if None.
        offsets: [documents + 1], the same on every rank: where packed documents lie in the whole sequence, as for
            `rapt.varlen_attention`. The batch size must be 1.
        order: That of `shard_sequence`. Packed documents run in stripes, so "striped", which needs offsets, saves
            exchanging q, k, v and the output.
        sinks: The same on every rank. Their gradient is that of this rank's queries, to be summed over the group like
            any other shared parameter's.

    Returns:
        The output for this rank's queries, or (output, LSE) with return_lse.

    Raises:
        TypeError, ValueError: On every rank, if one has a bad argument or they differ in shapes, options or offsets.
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
    return outside_graphs(_attend)(q, k, v, group, offsets, order, layout, options)


class _Ring(NamedTuple):
    """Tensors are [batch, tokens, heads, dim] views from here on."""

    ranks: Ranks
    blocks: list[list[Block]]  # of each step
    options: Options  # of every block

    def steps(self, kv: Sequence[Tensor]) -> Iterator[tuple[list[Block], Sequence[Tensor]]]:
        """Each rank's keys and values in turn, this one's first. The next are on their way while these are in use."""
        for step, step_blocks in enumerate(self.blocks):
            transfer = self.ranks.pass_on(kv) if step + 1 < self.ranks.size else None
            yield step_blocks, kv
            if transfer is not None:
                kv = transfer.wait()

    def describe(
        self, block: Block, q: Tensor, kv: Sequence[Tensor], sinks: Tensor | None
    ) -> tuple[Inputs, dict[str, Any]]:
        tensors = block.rows_of(q), block.keys_of(kv[0]), block.keys_of(kv[1])
        inputs = Inputs(*tensors, "bshd") if block.documents is None else Inputs(*tensors, VARLEN, *block.documents)
        return inputs, self.options._replace(window=block.window, sinks=sinks if block.diagonal else None)._asdict()


def _attend(
    q: Tensor, k: Tensor, v: Tensor, group: Group, offsets: Tensor | None, order: str, layout: str, options: Options
) -> Tensor | tuple[Tensor, Tensor]:
    ranks = _, rank, size = ranks_of(group)
    q, k, v = autocast((q, k, v))
    window = ranks.agree(q, lambda: _check(Inputs(*dense_inputs(q, k, v, layout, None, None)), offsets, order, options))
    tokens = q.shape[layout.index("s")]
    if offsets is None:
        steps = [blocks(window, tokens, rank, (rank - step) % size, size) for step in range(size)]
    else:
        compare_offsets(ranks, offsets, tokens * size)
        steps = striped_blocks(window, offsets, tokens, rank, size)
    ring = _Ring(ranks, steps, options._replace(causal=False, align="top_left", sinks=None, return_lse=True))
    sinks = None if options.sinks is None else options.sinks.float()
    if offsets is None or order == "striped":
        results = _RingAttention.apply(q, k, v, sinks, layout, ring)
    else:
        results = _through_stripes((q, k, v), sinks, layout, ring, options.return_lse)
    return tuple(results) if options.return_lse else results[0]


def _through_stripes(
    qkv: Sequence[Tensor], sinks: Tensor | None, layout: str, ring: _Ring, return_lse: bool
) -> list[Tensor]:
    """The ring on tokens that come in zigzag order, and whose results go back to it."""
    qkv = [batch_first(x, layout) for x in qkv]
    route = zigzag_to_stripes(qkv[0].shape[1], ring.ranks.rank, ring.ranks.size)
    results = _RingAttention.apply(*exchange(ring.ranks, qkv, [route] * 3), sinks, "bshd", ring)[: 1 + return_lse]
    results = exchange(ring.ranks, results, [route.reversed()] * len(results))
    return [batch_first(x, layout).contiguous() for x in results]


def _check(inputs: Inputs, offsets: Tensor | None, order: str, options: Options) -> tuple[Window, str]:
    """All that could stop one rank partway round the ring. Also returns what the ranks must agree on."""
    check_choice("order", order, ("zigzag", "striped"))
    if order == "striped" and offsets is None:
        raise ValueError("order is 'striped', which is for packed documents; pass offsets, even for one document")
    problem, summary = check_call(inputs, offsets, options, exchanges=offsets is not None and order == "zigzag")
    goes_by_position = problem.window != Window() or offsets is not None
    if order == "zigzag" and goes_by_position and (problem.q_rows != problem.kv_rows or problem.q_rows % 2):
        raise ValueError(
            f"q has {problem.q_rows} tokens and k has {problem.kv_rows}; with causal, a window or offsets they must "
            "be equal and even, as shard_sequence cuts them"
        )
    explain_call([batch_first(x, inputs.layout) for x in inputs.tensors], offsets, options)
    return problem.window, f"ring_attention in {order} order on {summary}"


def _run(operation: Operation, arguments: Any, options: dict[str, Any]) -> Any:
    """`FlopCounterMode` and selective checkpointing see only operators, which are slower to call."""
    return operation.dispatch(arguments, Options(**options)) if is_traced(None) else operation.run(arguments, options)


class _Sums(NamedTuple):
    """Merges blocks in fp32, in place, and normalises once. `rapt.merge` would copy and round at each step."""

    out: Tensor
    peak: Tensor  # the largest LSE of a block so far
    total: Tensor

    def add(self, block: Block, part: Tensor, part_lse: Tensor) -> None:
        out, peak, total = map(block.rows_of, self)
        higher = torch.maximum(peak, part_lse)
        decay, weight = (peak - higher).exp(), (part_lse - higher).exp()
        out.mul_(decay.unsqueeze(-1)).addcmul_(part, weight.unsqueeze(-1))
        total.mul_(decay).add_(weight)
        peak.copy_(higher)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, layout: str, ring: _Ring
    ) -> tuple[Tensor, Tensor]:
        weighted = q.new_zeros((*q.shape[:-1], v.shape[-1]), dtype=torch.float32)
        # The peak starts finite, so that a block without keys gets weight 0, not NaN.
        peak, total = weighted.new_full(q.shape[:-1], -FP32_MAX), weighted.new_zeros(q.shape[:-1])
        queries, keys, values = (batch_first(x, layout) for x in (q, k, v))
        sums = _Sums(*(batch_first(x, layout) for x in (weighted, peak, total)))
        for step_blocks, kv in ring.steps((keys, values)):
            for block in step_blocks:
                sums.add(block, *_run(ATTENTION, *ring.describe(block, queries, kv, sinks)))
        # A row that saw anything has a total of at least 1.
        out = torch.div(weighted, total.clamp(min=1).unsqueeze(-1), out=q.new_empty(weighted.shape))
        lse = peak + total.log()
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.layout, ctx.ring = layout, ring
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("ring_attention has no double backward; it cannot run with create_graph=True")
        q, k, v, sinks, out, lse = ctx.saved_tensors
        layout, ring = ctx.layout, ctx.ring
        queries, keys, values = (batch_first(x, layout) for x in (q, k, v))
        if not keys.shape[1]:
            # No rank has keys, so the output is constant, and so is the LSE without sinks. A NaN there must stop here.
            incoming = (None, None if sinks is None else incoming[1])
        # With the whole row's output and LSE, a block's backward pass gives its exact share of each gradient.
        results = [None if x is None else batch_first(x, layout) for x in (*incoming, out, lse)]
        dq = torch.zeros_like(queries, dtype=torch.float32)
        d_sinks = torch.zeros_like(sinks) if ctx.needs_input_grad[3] else None

        transfer = None
        for step_blocks, kv in ring.steps((keys, values)):
            shares = []
            for block in step_blocks:
                inputs, options = ring.describe(block, queries, kv, sinks)
                rows = [None if x is None else block.rows_of(x) for x in results]
                wanted = True, True, True, False, d_sinks is not None
                own_dq, *own_dkv, _, own_sinks, _ = _run(ATTENTION.backward, (*rows, wanted, inputs), options)
                block.rows_of(dq).add_(own_dq)
                if d_sinks is not None and block.diagonal:
                    d_sinks += own_sinks
                shares.append((block, own_dkv))
            # The sums follow their keys one step behind, so they too travel while the kernels run.
            sums = [x.new_zeros(x.shape, dtype=torch.float32) for x in kv] if transfer is None else transfer.wait()
            for block, share in shares:
                for total, part in zip(sums, share, strict=True):
                    block.keys_of(total).add_(part)
            transfer = ring.ranks.pass_on(sums, first_tag=len(kv))
        assert transfer is not None
        # Each of the layouts swaps two axes at most, so `batch_first` also undoes itself.
        return *(batch_first(x.to(q.dtype), layout) for x in (dq, *transfer.wait())), d_sinks, None, None
