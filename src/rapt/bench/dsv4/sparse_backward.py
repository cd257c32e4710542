"""The backward pass of `rapt.sparse_attention`. FlashMLA has none, so its yardstick is Rapt's own forward pass."""

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

import rapt
from rapt.bench.accuracy import RowReference, Verdict, sample, worst
from rapt.bench.contenders import Contender
from rapt.bench.dsv4.sparse import CHECKED_TOKENS, Sparse, SparseInputs, list_bias
from rapt.bench.timing import on_capture_stream
from rapt.bench.workload import Check, Draw, Peers


@dataclass(frozen=True)
class SparseBackward(Sparse):
    deterministic: bool = False

    def describe(self) -> str:
        return f"{'deterministic ' * self.deterministic}backward, {super().describe()}"

    def flops(self) -> int:
        """Five products to forward's two."""
        return super().flops() * 5 // 2

    def bytes_moved(self) -> int:
        return 2 * super().bytes_moved()

    def make_check(self, inputs: SparseInputs) -> Check:
        """Of dq for some tokens, and of dkv for a row that each of them lists."""
        tokens = sample(self.tokens, CHECKED_TOKENS)
        rows = inputs.indices[tokens, 0].tolist()
        exact, plain = (self._differentiate(inputs, dtype) for dtype in (torch.float64, self.dtype))
        references = (
            RowReference(tokens, exact[0][tokens], plain[0][tokens]),
            RowReference(rows, exact[1][rows], plain[1][rows]),
        )
        check_forward = super().make_check(inputs)

        def check(result: Any) -> Verdict:
            if isinstance(result, Tensor):
                return check_forward(result)
            return worst([references[0].check(result[0]), references[1].check_rows(result[1][rows])])

        return check

    def _out_grad(self, q: Tensor) -> Tensor:
        """Rolled, since the same seed drew q."""
        return Draw(q.device).normal(self.tokens, self.heads, self.v_dim, dtype=self.dtype).roll(1, 2)

    def _differentiate(self, inputs: SparseInputs, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """dq and dkv, by a gather of a few tokens' rows at a time."""
        d_q, d_kv = [], torch.zeros_like(inputs.kv, dtype=torch.float64)
        tensors = inputs.q, inputs.indices, self._out_grad(inputs.q)
        for q, indices, out_grad in zip(*(x.split(CHECKED_TOKENS) for x in tensors), strict=True):
            leaves = [x.detach().to(dtype).requires_grad_() for x in (q, inputs.kv[indices])]
            out = self._attend(leaves[0], leaves[1], list_bias(indices, dtype))
            of_q, of_rows = torch.autograd.grad(out, leaves, out_grad.to(dtype))
            d_q.append(of_q)
            d_kv.index_add_(0, indices.flatten().clamp(min=0), of_rows.flatten(0, 1).double())
        return torch.cat(d_q), d_kv.to(dtype)

    def rapt(self, inputs: SparseInputs, pipeline: str | None) -> Contender:
        options: dict[str, Any] = {"v_dim": self.v_dim, "deterministic": self.deterministic, "pipeline": pipeline}
        with on_capture_stream(inputs.q.device):
            q, kv = leaves = [x.detach().requires_grad_() for x in (inputs.q, inputs.kv)]
            out = cast(Tensor, rapt.sparse_attention(q, kv, inputs.indices, **options))
        chosen = rapt.explain(rapt.sparse_attention, q, kv, inputs.indices, **options).backward_pipeline
        run = partial(torch.autograd.grad, out, leaves, self._out_grad(q), retain_graph=True)
        return Contender(run, pipeline=chosen)

    def peers(self) -> Peers:
        return {"rapt-forward": partial(self._contender, pipeline=None)}
