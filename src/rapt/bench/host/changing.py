"""Calls whose shapes are new every time, so that nothing kept from an earlier call's shapes can serve."""

import random
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import rapt
from rapt.bench.accuracy import SampledReference, Verdict, worst
from rapt.bench.cases import Measure, Shape, Task, dense, paged
from rapt.bench.contenders import Contender
from rapt.bench.inputs import Inputs, make_inputs, offsets
from rapt.bench.peers import SDPA_BACKENDS
from rapt.bench.peers.pytorch_paths import sdpa
from rapt.bench.timing import Call, Series
from rapt.bench.workload import Check, Draw, Peers, Workload


def _checked_on(steps: Sequence[Inputs], attend: Callable[[Inputs], Tensor], timed: Call) -> Contender:
    return Contender(lambda: list(map(attend, steps)), unpack=lambda outs: (steps, *outs), timed=timed)


def _check(result: Any) -> Verdict:
    steps, *outs = result
    return worst(SampledReference(step).check(out) for step, out in zip(steps, outs, strict=True))


class _Changing(Workload):
    """Its inputs are those of its largest call, from which each step takes a part."""

    measures = (Measure.EAGER,)

    @property
    @abstractmethod
    def largest(self) -> Shape: ...

    def bytes_moved(self) -> int:
        return self.largest.bytes_moved()

    def make_inputs(self, draw: Draw) -> Inputs:
        return make_inputs(self.largest, draw.device)

    def make_check(self, inputs: Inputs) -> Check:
        return _check


@dataclass(frozen=True)
class GrowingDecode(_Changing):
    """One query token on a cache that is copied to a new, longer tensor at each step."""

    fewest_keys: int
    most_keys: int
    heads_first: bool = False  # contiguous as [batch, heads, keys, dim], as in transformers: then more strides change
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128

    task = Task.GROWING_DECODE

    def describe(self) -> str:
        return (
            f"1 query, a new length at each call from {self.fewest_keys} to {self.most_keys} keys, "
            f"contiguous {'heads' if self.heads_first else 'tokens'} first, "
            f"{self.heads} heads on {self.kv_heads}, dim {self.dim}, bf16"
        )

    @property
    def largest(self) -> Shape:
        return replace(dense(1, self.most_keys, self.heads, self.kv_heads, self.dim), q_lens=(1,))

    def _step(self, inputs: Inputs, keys: int) -> Inputs:
        # The views end where the buffers do, so that the addresses change too.
        k, v = (tensor[:, -keys:].view(-1).view(1, keys, self.kv_heads, -1) for tensor in (inputs.k, inputs.v))
        if self.heads_first:
            k, v = (tensor.view(1, self.kv_heads, keys, -1).transpose(1, 2) for tensor in (k, v))
        return replace(inputs, shape=replace(inputs.shape, kv_lens=(keys,)), k=k, v=v)

    def _contender(self, inputs: Inputs, build: Callable[[Inputs], Contender], setting: Any = nullcontext) -> Contender:
        def attend(step: Inputs) -> Any:
            contender = build(step)
            with setting():
                return contender.unpack(contender.run())

        # The checked lengths span the range, so they also load or compile the kernels that it needs.
        checked = self.fewest_keys, (self.fewest_keys + self.most_keys) // 2 | 1, self.most_keys
        timed = (keys for keys in range(self.fewest_keys, self.most_keys) if keys not in checked)
        series = Series((build(self._step(inputs, keys)).run for keys in timed), setting)
        return _checked_on([self._step(inputs, keys) for keys in checked], attend, series)

    def rapt(self, inputs: Inputs, pipeline: str | None) -> Contender:
        attention = partial(rapt.attention, pipeline=pipeline)
        return self._contender(inputs, lambda step: Contender(partial(attention, step.q, step.k, step.v)))

    def _sdpa(self, inputs: Inputs, backend: SDPBackend) -> Contender:
        """The back end is chosen once for a burst: the peer would pay microseconds for that in each call."""
        return self._contender(inputs, sdpa, partial(sdpa_kernel, backend))

    def peers(self) -> Peers:
        """Not SDPA's own choice as well: it is one of these, and would find that one's plans for the same lengths."""
        peers: Peers = {name: partial(self._sdpa, backend=backend) for name, backend in SDPA_BACKENDS.items()}
        if self.heads != self.kv_heads:
            del peers["sdpa-efficient"]  # it takes no grouped heads
        return peers


@dataclass(frozen=True)
class NewPlans(_Changing):
    """`plan_paged` for an engine's steps, each a chunk of a prompt and some decodes. The peer is only a yardstick."""

    most_decodes: int
    longest_chunk: int
    context: int
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128

    task = Task.NEW_PLAN

    def describe(self) -> str:
        return (
            f"a plan for new metadata at each call, a chunk of up to {self.longest_chunk} tokens and up to "
            f"{self.most_decodes} decodes, up to {self.context} keys, {self.heads} heads on {self.kv_heads}, "
            f"dim {self.dim}, bf16, against one SDPA call on 128 tokens and 8 heads"
        )

    @property
    def largest(self) -> Shape:
        decodes = [(1, keys) for keys in random.Random(0).choices(range(1, self.context + 1), k=self.most_decodes)]
        return paged([(self.longest_chunk, self.context), *decodes], self.heads, self.kv_heads, self.dim)

    def _step(self, inputs: Inputs, index: int) -> Inputs:
        """Step -1 is the largest. The sizes cycle at different periods, so their pairs go on being new."""
        q_lens = (2 + index % (self.longest_chunk - 1), *[1] * (index % (self.most_decodes + 1)))
        batch = len(q_lens)
        assert inputs.page_table is not None
        return replace(
            inputs,
            shape=replace(inputs.shape, q_lens=q_lens, kv_lens=inputs.shape.kv_lens[:batch]),
            q=inputs.q[: sum(q_lens)],
            page_table=inputs.page_table[:batch].clone(),
            kv_lens=inputs.kv_lens[:batch].clone(),
            q_offsets=offsets(q_lens, inputs.q.device),
        )

    def rapt(self, inputs: Inputs, pipeline: str | None) -> Contender:
        def planner(step: Inputs) -> Call:
            _, arguments, options = step.public_call()
            return partial(rapt.plan_paged, *arguments, **options, pipeline=pipeline)

        series = Series(planner(self._step(inputs, index)) for index in count(2))
        checked = [self._step(inputs, index) for index in (-1, 0, 1)]
        return _checked_on(checked, lambda step: planner(step)().run(step.q, step.k, step.v), series)

    def _small_call(self, inputs: Inputs) -> Contender:
        small = make_inputs(dense(1, 128, 8), inputs.q.device)
        peer = sdpa(small)
        return _checked_on([small], lambda _: peer.unpack(peer.run()), peer.run)

    def peers(self) -> Peers:
        return {"sdpa": self._small_call}
