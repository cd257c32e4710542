"""Sparse decode over DeepSeek's FP8 rows, against FlashMLA on the same pool."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import rapt
from rapt.bench.contenders import Contender
from rapt.bench.dsv4.sparse import Sparse, SparseInputs
from rapt.bench.peers import flashmla_paths
from rapt.bench.workload import Draw, Peers
from rapt.problem.arithmetic import ceil_div
from rapt.problem.dsv4.formats import FORMATS
from rapt.reference.dsv4.fp8_rows import read_rows

PAGE_SIZE = 64


@dataclass(frozen=True)
class Fp8Decode(Sparse):
    kv_format: str = "dsv4"

    def describe(self) -> str:
        return f"{super().describe()} in {self.kv_format}"

    def _row_bytes(self) -> int:
        return FORMATS[self.kv_format].row_bytes

    def make_inputs(self, draw: Draw) -> SparseInputs:
        """Pages are padded to a multiple of the row stride, as the engines pad them."""
        inputs, form = super().make_inputs(draw), FORMATS[self.kv_format]
        used = PAGE_SIZE * form.row_bytes
        shape = ceil_div(self.pool_rows, PAGE_SIZE), ceil_div(used, form.row_stride) * form.row_stride
        pool = inputs.kv.new_zeros(shape, dtype=torch.uint8)[:, :used].unflatten(1, (PAGE_SIZE, form.row_bytes))
        rapt.dsv4.write_rows(inputs.kv, pool, draw.arange(self.pool_rows), kv_format=self.kv_format)
        return inputs._replace(kv=pool)

    def _listed(self, kv: Tensor, indices: Tensor) -> Tensor:
        return read_rows(kv, FORMATS[self.kv_format], indices)

    def rapt(self, inputs: SparseInputs, pipeline: str | None) -> Contender:
        return self._contender(inputs, pipeline, kv_format=self.kv_format)

    def peers(self) -> Peers:
        return {build: partial(self._flashmla, build=build) for build in flashmla_paths.BUILDS}

    def _flashmla(self, inputs: SparseInputs, build: str) -> Contender:
        return flashmla_paths.fp8_decode(*inputs, self.v_dim, build)
