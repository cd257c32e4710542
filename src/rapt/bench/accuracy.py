"""Checks that a contender is right before it is timed."""

import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.bench.cases import Shape
from rapt.bench.inputs import Inputs
from rapt.problem.tensors import FP8

CHECKED_REQUESTS = 6
CHECKED_ROWS = 12  # of each


class Verdict(NamedTuple):
    error: float | None  # relative L2, where the result is numerical
    fault: str | None  # why the result is wrong; None if it is right


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: (verdict.fault is not None, verdict.error))


class Part(NamedTuple):
    request: int
    rows: list[int] | slice
    first_head: int = 0


class RowReference:
    """The fp64 output of some tokens, and Rapt's tolerance: twice plain PyTorch's error plus twice epsilon."""

    def __init__(self, tokens: Sequence[int], exact: Tensor, plain: Tensor) -> None:
        self._tokens = torch.tensor(tokens, device=exact.device)
        self._exact = exact
        self.tolerance = 2 * self._worst_error(plain) + 2 * torch.finfo(plain.dtype).eps

    def check(self, out: Tensor) -> Verdict:
        """`out` is [..., heads, v_dim]."""
        return self.check_rows(out.flatten(0, -3)[self._tokens])

    def check_rows(self, rows: Tensor) -> Verdict:
        """`rows` has the sampled tokens alone."""
        error = self._worst_error(rows)
        if error <= self.tolerance:
            return Verdict(error, None)
        return Verdict(error, f"relative error {error:.1e} is over the tolerance of {self.tolerance:.1e}")

    def _worst_error(self, rows: Tensor) -> float:
        # Row by row: rows with few keys have large outputs, and in one norm they would hide errors in the others.
        errors = (rows.double() - self._exact).flatten(1).norm(dim=1) / self._exact.flatten(1).norm(dim=1)
        return float(errors.max())


class SampledReference(RowReference):
    """For some query rows of an attention call. In an 8-bit case, plain PyTorch is given its inputs rounded to FP8."""

    def __init__(self, inputs: Inputs) -> None:
        shape = inputs.shape
        extremes = [lens.index(pick(lens)) for lens in (shape.q_lens, shape.kv_lens) for pick in (min, max)]
        tokens, exact, plain = [], [], []
        for request in sample(shape.batch, CHECKED_REQUESTS, extremes):
            rows = sample(shape.q_lens[request], CHECKED_ROWS)
            tokens += [sum(shape.q_lens[:request]) + row for row in rows]
            tensors = inputs.queries(request)[rows], *inputs.keys_and_values(request)
            exact.append(plain_attention(inputs, Part(request, rows), *(tensor.double() for tensor in tensors)))
            rounded = (tensor.to(FP8).to(tensor.dtype) if shape.eight_bit else tensor for tensor in tensors)
            plain.append(plain_attention(inputs, Part(request, rows), *rounded))
        super().__init__(tokens, torch.cat(exact), torch.cat(plain))


def sample(population: int, count: int, required: Sequence[int] = ()) -> list[int]:
    """Both ends, whatever else is required, and random others up to `count`."""
    chosen = {0, population - 1, *required}
    for candidate in random.Random(population).sample(range(population), min(count, population)):
        if len(chosen) < count:
            chosen.add(candidate)
    return sorted(chosen)


def plain_attention(inputs: Inputs, part: Part, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The part whose queries are `q`, against all its request's keys. Each tensor is [tokens, heads, dim]."""
    weights = plain_scores(inputs, part, q, k).softmax(-1)
    return torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2)


def plain_scores(inputs: Inputs, part: Part, q: Tensor, k: Tensor) -> Tensor:
    """The masked scores of `plain_attention`, as [kv_heads, group, rows, keys]."""
    shape, (mask_mod, score_mod, _), (request, rows, first_head) = inputs.shape, inputs.pattern, part
    heads = first_head + torch.arange(q.shape[1], device=q.device).view(k.shape[1], -1)
    keys = torch.arange(len(k), device=q.device)
    positions = torch.arange(len(k) - shape.q_lens[request], len(k), device=q.device)
    indices = request, heads[..., None, None], positions[rows, None], keys
    scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (k.shape[1], -1)), k) * shape.dim**-0.5
    if shape.softcap is not None:
        scores = shape.softcap * torch.tanh(scores / shape.softcap)
    if inputs.bias is not None:
        scores = scores + inputs.bias[0, :, rows][heads % shape.bias_heads].to(q.dtype)
    if score_mod is not None:
        scores = score_mod(scores, *indices).to(q.dtype)
    if mask_mod is not None:
        scores = scores.masked_fill(~mask_mod(*indices), -torch.inf)
    first, end = (bound[rows, None].to(q.device) for bound in shape.visible_keys(request))
    return scores.masked_fill((keys < first) | (keys >= end), -torch.inf)


def check_tile_assignment(shape: Shape, tile_size: int, assignment: Any) -> Verdict:
    """Right if the buckets hold each (request, head, tile) exactly once."""
    count = int(assignment.work_indptr[-1])
    columns = (column[:count].tolist() for column in (assignment.batches, assignment.heads, assignment.tiles))
    expected = [
        (request, head, tile)
        for request, length in enumerate(shape.q_lens)
        for head in range(shape.heads)
        for tile in range(-(-length // tile_size))
    ]
    is_right = sorted(zip(*columns, strict=True)) == expected
    return Verdict(None, None if is_right else f"the buckets do not hold each of the {len(expected)} tiles once")
