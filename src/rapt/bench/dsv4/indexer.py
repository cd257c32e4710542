"""The indexer's two kernels against PyTorch."""

from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rapt.bench.accuracy import RowReference, Verdict, sample
from rapt.bench.cases import Task
from rapt.bench.contenders import Contender
from rapt.bench.workload import Check, Draw, Peers, Workload
from rapt.ops import registries
from rapt.ops.indexer import indexer_scores, top_k
from rapt.problem.arithmetic import ceil_div
from rapt.problem.hardware import device_hardware

CHECKED_TOKENS = 8
TOKENS_PER_ENTRY = 4


@dataclass(frozen=True)
class TopK(Workload):
    rows: int
    length: int
    k: int
    spare_columns: int = 0  # past each row's length, as in a graph that was captured for longer rows
    values: Literal["normal", "sorted", "ties"] = "normal"  # with ties, fewer than k are above zero and the rest zero

    task = Task.TOP_K

    def describe(self) -> str:
        width = f" in rows of {self.length + self.spare_columns}" if self.spare_columns else ""
        return f"top {self.k} of [{self.rows}, {self.length}]{width}, {self.values}"

    def bytes_moved(self) -> int:
        return 4 * self.rows * (self.length + self.k)

    def make_inputs(self, draw: Draw) -> Tensor:
        scores = draw.normal(self.rows, self.length + self.spare_columns, dtype=torch.float32)
        if self.values == "sorted":
            return scores.sort().values
        if self.values == "ties":
            return (scores - scores.topk(self.k // 2).values[:, -1:]).relu_()
        return scores

    def make_check(self, scores: Tensor) -> Check:
        best = scores[:, : self.length].sort().values[:, -self.k :]

        def check(picks: Tensor) -> Verdict:
            picks = picks.long().sort().values
            if picks.min() < 0 or picks.max() >= self.length or (picks.diff() == 0).any():
                return Verdict(None, "a pick is out of range, or is made twice")
            is_right = scores.gather(1, picks).sort().values.equal(best)
            return Verdict(None, None if is_right else f"the picks are not the {self.k} highest scores")

        return check

    def rapt(self, scores: Tensor, pipeline: str | None) -> Contender:
        chosen = registries.TOP_K.choose(None, device_hardware(scores.device), pipeline)
        lengths = scores.new_full((self.rows,), self.length, dtype=torch.int32)
        return Contender(partial(top_k, scores, lengths, self.k, pipeline=pipeline), pipeline=chosen.name)

    def peers(self) -> Peers:
        def build(scores: Tensor, ordered: bool) -> Contender:
            return Contender(partial(scores[:, : self.length].topk, self.k, sorted=ordered), unpack=itemgetter(1))

        return {"torch.topk": partial(build, ordered=False), "torch.topk-sorted": partial(build, ordered=True)}


class ScoresInputs(NamedTuple):
    q: Tensor
    weights: Tensor
    key_pool: Tensor
    block_tables: Tensor
    batch_ids: Tensor
    visible: Tensor


@dataclass(frozen=True)
class Scores(Workload):
    requests: int
    new_tokens: int  # of each request
    entries: int  # that a request's last token sees; a multiple of the capacity
    spare_entries: int = 0  # that the table and the result have room for
    heads: int = 64
    dim: int = 128
    capacity: int = 64
    dtype: torch.dtype = torch.bfloat16

    task = Task.INDEXER_SCORES

    def describe(self) -> str:
        room = f" with room for {self.entries + self.spare_entries}" if self.spare_entries else ""
        tokens = f"{self.requests}x{self.new_tokens} tokens"
        return f"{tokens}, {self.entries} entries{room}, {self.heads} heads, dim {self.dim}"

    def _visible(self) -> list[int]:
        return [self.entries - back // TOKENS_PER_ENTRY for back in reversed(range(self.new_tokens))]

    def flops(self) -> int:
        return 2 * self.heads * self.dim * self.requests * sum(self._visible())

    def bytes_moved(self) -> int:
        vectors = (self.new_tokens * self.heads + self.entries) * self.dim * self.dtype.itemsize
        return self.requests * (vectors + 4 * (self.new_tokens * self.heads + sum(self._visible())))

    def make_inputs(self, draw: Draw) -> ScoresInputs:
        tokens, blocks = self.requests * self.new_tokens, self.requests * self.entries // self.capacity
        tables = draw.permutation(blocks).view(self.requests, -1)
        return ScoresInputs(
            draw.normal(tokens, self.heads, self.dim, dtype=self.dtype),
            draw.normal(tokens, self.heads, dtype=torch.float32),
            draw.normal(blocks, self.capacity, self.dim, dtype=self.dtype),
            torch.nn.functional.pad(tables, (0, ceil_div(self.spare_entries, self.capacity))),
            draw.arange(tokens) // self.new_tokens,
            torch.tensor(self._visible() * self.requests, dtype=torch.int32, device=draw.device),
        )

    def make_check(self, inputs: ScoresInputs) -> Check:
        tokens = sample(len(inputs.q), CHECKED_TOKENS)
        unseen = torch.arange(self.entries, device=inputs.q.device) >= inputs.visible[tokens, None]

        def score(token: int, dtype: torch.dtype) -> Tensor:
            keys = self._keys(inputs, token // self.new_tokens)
            return _plain_scores(inputs.q[token, None].to(dtype), inputs.weights[token, None].to(dtype), keys.to(dtype))

        exact, plain = (
            torch.cat([score(token, dtype) for token in tokens]).masked_fill_(unseen, 0)
            for dtype in (torch.float64, self.dtype)
        )
        reference = RowReference(tokens, exact, plain)
        return lambda scores: reference.check_rows(scores[tokens, : self.entries].masked_fill_(unseen, 0))

    def rapt(self, inputs: ScoresInputs, pipeline: str | None) -> Contender:
        chosen = registries.SCORES.choose(None, device_hardware(inputs.q.device), pipeline)
        run = partial(indexer_scores, *inputs, max_entries=self.entries + self.spare_entries, pipeline=pipeline)
        return Contender(run, pipeline=chosen.name)

    def peers(self) -> Peers:
        return {"gather": self._gather}

    def _gather(self, inputs: ScoresInputs) -> Contender:
        q, weights = (x.to(self.dtype).unflatten(0, (self.requests, -1)) for x in (inputs.q, inputs.weights))
        return Contender(lambda: _plain_scores(q, weights, self._keys(inputs, slice(None))).flatten(0, 1))

    def _keys(self, inputs: ScoresInputs, requests: int | slice) -> Tensor:
        return inputs.key_pool[inputs.block_tables[requests, : self.entries // self.capacity]].flatten(-3, -2)


def _plain_scores(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """[..., tokens, heads, dim], [..., tokens, heads] and [..., entries, dim] give [..., tokens, entries]."""
    products = (q.flatten(-3, -2) @ keys.mT).relu_().unflatten(-2, q.shape[-3:-1])
    return (weights.unsqueeze(-2) @ products).squeeze(-2)
