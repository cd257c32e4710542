"""Context-parallel attention: keys and values travel round a ring of ranks, and so do their gradients."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.distributed.blocks import Block, blocks
from rapt.distributed.ranks import Group, Ranks, outside_graphs, ranks_of
from rapt.ops.attention import attention
from rapt.ops.autocast import autocast
from rapt.ops.explain import explain
from rapt.ops.unpaged import ATTENTION, dense_inputs
from rapt.problem.call import batch_first
from rapt.problem.errors import UnsupportedError
from rapt.problem.options import Options, WindowBounds
from rapt.problem.scalars import FP32_MAX
from rapt.problem.spec import Window
from rapt.problem.unpaged import Inputs, describe_unpaged


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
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
        q: This rank's queries, as `shard_sequence` cuts them. Without a mask, any equal shares will do.
        k: Likewise its keys.
        v: Likewise its values.
        group: A process group; the default one if None.
        sinks: The same on every rank. Their gradient is that of this rank's queries, to be summed over the group like
            any other shared parameter's.

    Returns:
        The output for this rank's queries, or (output, LSE) with return_lse.

    Raises:
        TypeError, ValueError: On every rank, if one has a bad argument or they differ in shapes or options.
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
    return outside_graphs(_attend)(q, k, v, group, layout, options)


class _Ring(NamedTuple):
    """Tensors are [batch, tokens, heads, dim] views from here on."""

    ranks: Ranks
    window: Window
    options: Options  # of every block

    def steps(self, tokens: int, kv: Sequence[Tensor]) -> Iterator[tuple[list[Block], Sequence[Tensor]]]:
        """Each rank's keys and values in turn, this one's first. The next are on their way while these are in use."""
        _, rank, size = self.ranks
        for step in range(size):
            transfer = self.ranks.pass_on(kv) if step + 1 < size else None
            yield blocks(self.window, tokens, rank, (rank - step) % size, size), kv
            if transfer is not None:
                kv = transfer.wait()

    def describe(
        self, block: Block, q: Tensor, kv: Sequence[Tensor], sinks: Tensor | None
    ) -> tuple[Inputs, dict[str, Any]]:
        inputs = Inputs(q[:, block.rows], kv[0][:, block.keys], kv[1][:, block.keys], "bshd")
        return inputs, self.options._replace(window=block.window, sinks=sinks if block.diagonal else None)._asdict()


def _attend(
    q: Tensor, k: Tensor, v: Tensor, group: Group, layout: str, options: Options
) -> Tensor | tuple[Tensor, Tensor]:
    ranks = ranks_of(group)
    q, k, v = autocast((q, k, v))
    window = ranks.agree(q, lambda: _check(Inputs(*dense_inputs(q, k, v, layout, None, None)), options))
    of_blocks = options._replace(causal=False, align="top_left", sinks=None, return_lse=True)
    sinks = None if options.sinks is None else options.sinks.float()
    out, lse = _RingAttention.apply(q, k, v, sinks, layout, _Ring(ranks, window, of_blocks))
    return (out, lse) if options.return_lse else out


def _check(inputs: Inputs, options: Options) -> tuple[Window, str]:
    """All that could stop one rank partway round the ring. Also returns what the ranks must agree on."""
    recorded = ATTENTION.records_gradient(inputs, options)
    problem = describe_unpaged(inputs, options).problem
    if problem.window != Window() and (problem.q_rows != problem.kv_rows or problem.q_rows % 2):
        raise ValueError(
            f"q has {problem.q_rows} tokens and k has {problem.kv_rows}; with causal or a window they must be equal "
            "and even, as shard_sequence cuts them"
        )
    explain(attention, *inputs.tensors, layout=inputs.layout, **options._asdict())
    q, k, v = (list(tensor.shape) for tensor in inputs.tensors)
    return problem.window, (
        f"q {q}, k {k} and v {v} of {problem.dtype} in layout {inputs.layout!r}, window={problem.window[:2]}, "
        f"scale={problem.scale}, softcap={problem.softcap}, {'no ' * (options.sinks is None)}sinks "
        f"and {'a' if recorded else 'no'} gradient"
    )


class _Sums(NamedTuple):
    """Merges blocks in fp32, in place, and normalises once. `rapt.merge` would copy and round at each step."""

    out: Tensor
    peak: Tensor  # the largest LSE of a block so far
    total: Tensor

    def add(self, rows: slice, part: Tensor, part_lse: Tensor) -> None:
        out, peak, total = (x[:, rows] for x in self)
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
        for step_blocks, kv in ring.steps(queries.shape[1], (keys, values)):
            for block in step_blocks:
                sums.add(block.rows, *ATTENTION.run(*ring.describe(block, queries, kv, sinks)))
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
        for step_blocks, kv in ring.steps(queries.shape[1], (keys, values)):
            shares = []
            for block in step_blocks:
                inputs, options = ring.describe(block, queries, kv, sinks)
                rows = [None if x is None else x[:, block.rows] for x in results]
                wanted = True, True, True, False, d_sinks is not None
                own_dq, *own_dkv, _, own_sinks, _ = ATTENTION.backward.run((*rows, wanted, inputs), options)
                dq[:, block.rows] += own_dq
                if own_sinks is not None:
                    d_sinks += own_sinks
                shares.append((block.keys, own_dkv))
            # The sums follow their keys one step behind, so they too travel while the kernels run.
            sums = [x.new_zeros(x.shape, dtype=torch.float32) for x in kv] if transfer is None else transfer.wait()
            for block_keys, share in shares:
                for total, part in zip(sums, share, strict=True):
                    total[:, block_keys] += part
            transfer = ring.ranks.pass_on(sums, first_tag=len(kv))
        assert transfer is not None
        # Each of the layouts swaps two axes at most, so `batch_first` also undoes itself.
        return *(batch_first(x.to(q.dtype), layout) for x in (dq, *transfer.wait())), d_sinks, None, None
