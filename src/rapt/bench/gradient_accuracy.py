"""Checks that a contender's gradients are right before it is measured."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d

from rapt.bench.accuracy import CHECKED_ROWS, Part, RowReference, Verdict, plain_attention, plain_scores, sample
from rapt.bench.inputs import Inputs

NAMES = ("dq", "dk", "dv")
SCORES_PER_STEP = 1 << 26
BLOCK_ROWS = 64
# A key's gradient needs every query that sees it. Under a causal mask the last rows are therefore cheap to check.
LONGEST_CHECKED_WHOLE = 16 << 10
TAIL_ROWS = 1024


class GradientReference:
    """The fp64 gradients for the longest request's first KV head and the last request's last."""

    def __init__(self, inputs: Inputs) -> None:
        self._shape = shape = inputs.shape
        self._group = shape.heads // shape.kv_heads
        self._places = [(shape.q_lens.index(max(shape.q_lens)), 0), (shape.batch - 1, shape.kv_heads - 1)]
        self._exact = [self._differentiate(inputs, *place, torch.float64) for place in self._places]
        plain = [self._differentiate(inputs, *place, shape.dtype) for place in self._places]
        errors = self._worst_errors(plain)
        if shape.sink_gap is not None:
            # Any fused kernel takes delta = dO·O from the 16-bit output. Beside a sink, that can cost more than all of
            # plain PyTorch's roundings do.
            fused = [self._differentiate(inputs, *place, torch.float64, round_output=True) for place in self._places]
            errors = list(map(max, errors, self._worst_errors(fused)))
        self.tolerances = [2 * error + 2 * torch.finfo(shape.dtype).eps for error in errors]
        self._bias = _bias_reference(inputs) if shape.learns_bias else None

    def check(self, gradients: Sequence[Tensor]) -> Verdict:
        """`gradients` is dq, dk and dv, each [..., heads, dim], and then that of a learned bias."""
        if self._bias and (verdict := self._bias.check(gradients[3].transpose(1, 2))).fault:
            return verdict._replace(fault=f"the bias gradient's {verdict.fault}")
        samples = [self._checked_rows(self._heads(gradients, *place)) for place in self._places]
        errors = self._worst_errors(samples)
        for name, error, tolerance in zip(NAMES, errors, self.tolerances, strict=True):
            if not error <= tolerance:
                return Verdict(error, f"{name}'s relative error {error:.1e} is over the tolerance of {tolerance:.1e}")
        return Verdict(max(errors), None)

    def _heads(self, tensors: Sequence[Tensor], request: int, kv_head: int) -> list[Tensor]:
        """One request's [tokens, heads, dim] part of each tensor, cut down to one KV head and its group."""
        parts = []
        sides = [(self._shape.q_lens, self._group), *[(self._shape.kv_lens, 1)] * 2]
        for tensor, (lens, width) in zip(tensors, sides, strict=False):
            rows = tensor[request] if tensor.ndim == 4 else tensor.narrow(0, sum(lens[:request]), lens[request])
            parts.append(rows.narrow(1, kv_head * width, width))
        return parts

    def _first_row(self, q: Tensor) -> int:
        return len(q) - TAIL_ROWS if self._shape.causal and len(q) > LONGEST_CHECKED_WHOLE else 0

    def _checked_rows(self, gradients: list[Tensor]) -> list[Tensor]:
        return [gradient[-TAIL_ROWS:] for gradient in gradients] if self._first_row(gradients[0]) else gradients

    def _differentiate(
        self, inputs: Inputs, request: int, kv_head: int, dtype: torch.dtype, round_output: bool = False
    ) -> list[Tensor]:
        parts = self._heads((inputs.q, inputs.k, inputs.v), request, kv_head)
        q, k, v = leaves = [part.detach().to(dtype).requires_grad_() for part in parts]
        (out_grad,) = self._heads([inputs.out_grad], request, kv_head)
        totals = [torch.zeros_like(leaf, dtype=torch.float64) for leaf in leaves]
        step = max(1, SCORES_PER_STEP // (len(k) * self._group))
        for start in range(self._first_row(q), len(q), step):
            rows = slice(start, start + step)
            part = Part(request, rows, kv_head * self._group)
            out = plain_attention(inputs, part, q[rows], k, v)
            outputs, given = [out], [out_grad[rows].to(dtype)]
            if round_output:  # an error in delta acts as a gradient of the LSE
                rounding = out.detach() - out.detach().to(self._shape.dtype)
                outputs.append(plain_scores(inputs, part, q[rows], k).logsumexp(-1)[0].T)
                given.append((given[0] * rounding).sum(-1))
            for total, gradient in zip(totals, torch.autograd.grad(outputs, leaves, given), strict=True):
                total += gradient
        return self._checked_rows(totals)

    def _worst_errors(self, samples: list[list[Tensor]]) -> list[float]:
        # Beside a sink, a block's true dq or dk can be smaller than fp32's rounding of dP, so each is one block.
        rows = BLOCK_ROWS if self._shape.sink_gap is None else max(self._shape.kv_lens)
        errors = [
            list(map(_worst_block, found, exact, (rows, rows, BLOCK_ROWS)))
            for found, exact in zip(samples, self._exact, strict=True)
        ]
        return torch.tensor(errors).amax(0).tolist()  # unlike Python's max, this keeps a NaN


def _bias_reference(inputs: Inputs) -> RowReference:
    """Some rows of the bias's gradient, to which every request adds."""
    bias, rows = inputs.bias, sample(inputs.shape.q_lens[0], CHECKED_ROWS)
    assert bias is not None

    def gradient(dtype: torch.dtype) -> Tensor:
        leaf = bias.detach().to(dtype).requires_grad_()
        for request in range(inputs.shape.batch):
            tensors = (x.to(dtype) for x in (inputs.queries(request)[rows], *inputs.keys_and_values(request)))
            out = plain_attention(replace(inputs, bias=leaf), Part(request, rows), *tensors)
            out.backward(inputs.out_grad[request, rows].to(dtype))
        assert leaf.grad is not None
        return leaf.grad[0, :, rows].transpose(0, 1)

    return RowReference(rows, gradient(torch.float64), gradient(bias.dtype))


def _worst_block(found: Tensor, exact: Tensor, block_rows: int) -> float:
    # In one norm, the large rows would hide errors in the others; row by row, some true gradients are zero.
    squares = torch.stack([found.double() - exact, exact]).square().flatten(2).sum(2)
    error, size = adaptive_avg_pool1d(squares, -(-len(exact) // block_rows))
    return float(torch.where(error == 0, 0, error / size).max().sqrt())  # a hidden block has no gradient
