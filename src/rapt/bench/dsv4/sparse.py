"""`rapt.sparse_attention` against FlashMLA, a gather in PyTorch and a plain Triton kernel."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import rapt
from rapt.bench.accuracy import RowReference, sample
from rapt.bench.cases import Task
from rapt.bench.contenders import Contender
from rapt.bench.peers import flashmla_paths
from rapt.bench.workload import Check, Draw, Peers, Workload
from rapt.ops import registries

CHECKED_TOKENS = 32


class BaselineConfig(NamedTuple):
    heads: int
    rows: int
    warps: int
    stages: int


BASELINE_CONFIGS = (
    *(BaselineConfig(64, 64, 8, stages) for stages in (2, 3)),
    *(BaselineConfig(64, 32, 8, stages) for stages in (2, 5, 7)),
    *(BaselineConfig(heads, 64, 4, 3) for heads in (32, 16)),
)


class SparseInputs(NamedTuple):
    q: Tensor
    kv: Tensor
    indices: Tensor


@dataclass(frozen=True)
class Sparse(Workload):
    tokens: int
    heads: int
    rows: int  # in a token's list, drawn evenly from the pool
    pool_rows: int
    dim: int = 512
    v_dim: int = 512
    ragged: bool = False  # lists have from 1 to `rows` rows, and then -1
    dtype: torch.dtype = torch.bfloat16

    task = Task.SPARSE_ATTENTION
    pipeline_names = tuple(pipeline.name for pipeline in registries.SPARSE.impls)

    def describe(self) -> str:
        rows = f"{'up to ' * self.ragged}{self.rows} of {self.pool_rows} rows"
        dims = f"{self.dim}/{self.v_dim}" if self.v_dim != self.dim else self.dim
        return f"{self.tokens} tokens, {self.heads} heads, dim {dims}, {rows}"

    def _lengths(self) -> list[int]:
        if not self.ragged:
            return [self.rows] * self.tokens
        return [self.rows - token * self.rows // self.tokens for token in range(self.tokens)]

    def flops(self) -> int:
        return 2 * (self.dim + self.v_dim) * self.heads * sum(self._lengths())

    def bytes_moved(self) -> int:
        listed = sum(self._lengths())
        q_and_out = self.tokens * self.heads * (self.dim + self.v_dim) * self.dtype.itemsize
        return q_and_out + min(listed, self.pool_rows) * self._row_bytes() + listed * torch.int32.itemsize

    def _row_bytes(self) -> int:
        return self.dim * self.dtype.itemsize

    def make_inputs(self, draw: Draw) -> SparseInputs:
        unused = draw.arange(self.rows) >= torch.tensor(self._lengths(), device=draw.device)[:, None]
        return SparseInputs(
            draw.normal(self.tokens, self.heads, self.dim, dtype=self.dtype),
            draw.normal(self.pool_rows, self.dim, dtype=self.dtype),
            draw.integers(self.pool_rows, self.tokens, self.rows).masked_fill_(unused, -1),
        )

    def make_check(self, inputs: SparseInputs) -> Check:
        tokens = sample(self.tokens, CHECKED_TOKENS)
        q, indices = inputs.q[tokens], inputs.indices[tokens]
        exact, plain = (
            self._attend(q.to(dtype), self._listed(inputs.kv, indices).to(dtype), list_bias(indices, dtype))
            for dtype in (torch.float64, self.dtype)
        )
        return RowReference(tokens, exact, plain).check

    def _listed(self, kv: Tensor, indices: Tensor) -> Tensor:
        return kv[indices]

    def rapt(self, inputs: SparseInputs, pipeline: str | None) -> Contender:
        return self._contender(inputs, pipeline)

    def _contender(self, inputs: SparseInputs, pipeline: str | None, **options: Any) -> Contender:
        options.update(v_dim=self.v_dim, pipeline=pipeline)
        chosen = rapt.explain(rapt.sparse_attention, *inputs, **options).pipeline
        return Contender(partial(rapt.sparse_attention, *inputs, **options), pipeline=chosen)

    def peers(self) -> Peers:
        peers: Peers = {"gather": self._gather}
        for config in BASELINE_CONFIGS:
            if self.heads % config.heads == 0 and self.v_dim == self.dim:
                peers["triton {}x{}w{}s{}".format(*config)] = partial(_baseline, config=config)
        return peers | {build: partial(self._flashmla, build=build) for build in flashmla_paths.BUILDS}

    def _flashmla(self, inputs: SparseInputs, build: str) -> Contender:
        return flashmla_paths.sparse(*inputs, self.v_dim, build)

    def _gather(self, inputs: SparseInputs) -> Contender:
        bias = list_bias(inputs.indices, self.dtype) if self.ragged else None
        return Contender(lambda: self._attend(inputs.q, inputs.kv[inputs.indices], bias))

    def _attend(self, q: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
        added = q.new_empty(()) if bias is None else bias
        scores = torch.baddbmm(added, q, rows.mT, beta=int(bias is not None), alpha=self.dim**-0.5)
        return scores.softmax(-1) @ rows[..., : self.v_dim]


def list_bias(indices: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(indices < 0, -torch.inf, 0.0).to(dtype)[:, None]


def _baseline(inputs: SparseInputs, config: BaselineConfig) -> Contender:
    from rapt.bench.peers.triton_sparse import sparse_attention  # needs Triton

    indices = pad(inputs.indices, (0, -inputs.indices.shape[1] % config.rows), value=-1)
    return Contender(partial(sparse_attention, inputs.q, inputs.kv, indices, *config))
