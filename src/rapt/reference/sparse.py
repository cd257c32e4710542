"""Sparse attention and its gradients in PyTorch, over blocks of each token's list, a few blocks at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rapt.problem.arithmetic import ceil_div
from rapt.problem.sparse import SparseInputs, SparseOperands, SparseProblem, as_pages, has_format, pool_rows
from rapt.reference.dsv4.fp8_rows import read_rows
from rapt.reference.rows import clamped_spans

_BLOCK_ROWS = 128
_CHUNK_ELEMENTS = 1 << 22


class _Blocks(NamedTuple):
    token: Tensor  # [blocks]
    indices: Tensor  # [blocks, rows]; 0 where `real` is not set
    real: Tensor
    q: Tensor  # [blocks, heads, dim], fp32
    kv: Tensor  # [blocks, rows, dim], fp32; 0 where `real` is not set
    scores: Tensor  # [blocks, heads, rows]; -inf where `real` is not set


def _gather(problem: SparseProblem, inputs: SparseInputs, index: Tensor, real: Tensor) -> Tensor:
    rows = inputs.q.new_zeros((*index.shape, inputs.q.shape[-1]))
    for source, first in ((inputs.kv, 0), (inputs.extra_kv, pool_rows(inputs.kv))):
        if source is not None and source.numel():
            pages, own = as_pages(source), index - first
            held = real & (own >= 0) & (own < pool_rows(source))
            own = own * held
            if (form := problem.row_format) is not None and has_format(source):
                read = read_rows(pages, form, own).to(rows.dtype)
            else:
                read = pages[own // pages.shape[1], own % pages.shape[1]]
            rows = torch.where(held[..., None], read, rows)
    return rows.float()


def _blocks(problem: SparseProblem, inputs: SparseInputs) -> Iterator[_Blocks]:
    if problem.entries == 0 or problem.rows == 0:
        return
    # PyTorch orders a product's sums by its shape, so for invariance every product has the same.
    device, size = inputs.q.device, _BLOCK_ROWS if problem.invariant else min(problem.longest, _BLOCK_ROWS)
    start, length, _ = clamped_spans(inputs.offsets, None, problem.tokens, problem.longest, device)
    counts = (length + size - 1) // size
    ends = counts.cumsum(0)
    most = min(problem.entries // size + problem.tokens, problem.tokens * ceil_div(problem.longest, size))
    if device.type == "cpu":  # elsewhere, reading the true count would wait for the device
        most = min(most, int(ends[-1]))
    lists = inputs.indices.expand(problem.tokens, problem.longest)
    fitting = _CHUNK_ELEMENTS // ((size + problem.heads) * problem.dim + size * problem.heads)
    step = 1 if problem.invariant else max(fitting, 1)
    for first in range(0, most, step):
        block = torch.arange(first, min(first + step, most), device=device)
        token = torch.searchsorted(ends, block, right=True).clamp(max=problem.tokens - 1)
        place = (block - (ends - counts)[token])[:, None] * size + torch.arange(size, device=device)
        listed = place < length[token, None]
        index = lists[token[:, None], (start[token, None] + place) * listed].long()
        real = listed & (index >= 0) & (index < problem.rows)
        q, kv = inputs.q[token].float(), _gather(problem, inputs, index, real)
        scores = q @ kv.mT * problem.scale
        if problem.softcap is not None:
            scores = torch.tanh(scores / problem.softcap) * problem.softcap
        yield _Blocks(token, index * real, real, q, kv, scores.masked_fill(~real[:, None], -math.inf))


def _add_rows(sums: Tensor, index: Tensor, rows: Tensor) -> None:
    """By whichever routine adds in a fixed order on this device."""
    if sums.device.type == "cpu":
        sums.index_add_(0, index, rows)
    else:
        sums.index_put_((index,), rows, accumulate=True)


def _weights(blocks: _Blocks, reference: Tensor) -> Tensor:
    return (blocks.scores - reference[blocks.token, :, None]).exp().masked_fill(~blocks.real[:, None], 0)


def _finite(logits: Tensor) -> Tensor:
    return logits.masked_fill(logits == -math.inf, 0)


def _raise_to_scores(peak: Tensor, problem: SparseProblem, inputs: SparseInputs) -> Tensor:
    for blocks in _blocks(problem, inputs):
        tops = blocks.scores.amax(-1)
        peak.scatter_reduce_(0, blocks.token[:, None].expand_as(tops), tops, "amax")
    return peak


def attend_sparse(problem: SparseProblem, operands: SparseOperands) -> None:
    inputs, out = operands.inputs, operands.out
    with torch.autocast(out.device.type, enabled=False):
        sinks = out.new_full(out.shape[:-1], -math.inf, dtype=torch.float32)
        if inputs.sinks is not None:
            sinks.copy_(inputs.sinks)
        peak = _finite(_raise_to_scores(sinks.clone(), problem, inputs))
        total, sums = (sinks - peak).exp(), out.new_zeros(out.shape, dtype=torch.float32)
        for blocks in _blocks(problem, inputs):
            weights = _weights(blocks, peak)
            _add_rows(total, blocks.token, weights.sum(-1))
            _add_rows(sums, blocks.token, weights @ blocks.kv[..., : problem.v_dim])
        if inputs.offsets is not None:
            total.masked_fill_((inputs.offsets[1:] > problem.longest)[:, None], math.nan)
        out.copy_(sums.div_(total.masked_fill(total == 0, 1)[..., None]))
        if operands.lse is not None:
            operands.lse.copy_(peak + total.log())
        if operands.key_stats is not None:
            _find_key_stats(problem, inputs, *operands.key_stats)


def _find_key_stats(problem: SparseProblem, inputs: SparseInputs, largest: Tensor, lse: Tensor) -> None:
    _raise_to_scores(largest.fill_(-math.inf), problem, inputs)
    peak, total = _finite(largest), torch.zeros_like(lse)
    for blocks in _blocks(problem, inputs):
        _add_rows(total, blocks.token, _weights(blocks, peak).sum(-1))
    lse.copy_(peak + total.log())


def differentiate_sparse(problem: SparseProblem, operands: SparseOperands) -> None:
    inputs, gradients = operands.inputs, operands.gradients
    assert gradients is not None and operands.lse is not None
    q, lse = inputs.q, _finite(operands.lse)
    with torch.autocast(q.device.type, enabled=False):
        d_q = q.new_zeros(q.shape, dtype=torch.float32)
        d_kv = q.new_zeros((problem.rows, problem.dim), dtype=torch.float32)
        # The output and the LSE are rounded, so the delta comes from the weights, and those are normalised anew.
        sink_weights = torch.zeros_like(lse) if inputs.sinks is None else (inputs.sinks.float() - lse).exp()
        total, delta = sink_weights.clone(), torch.zeros_like(lse)
        for blocks in _blocks(problem, inputs):
            weights = _weights(blocks, lse)
            _add_rows(total, blocks.token, weights.sum(-1))
            _add_rows(delta, blocks.token, (weights * _weight_gradients(problem, blocks, gradients.out)).sum(-1))
        delta /= total.masked_fill_(total == 0, 1)
        if gradients.lse is not None:
            delta -= gradients.lse
        for blocks in _blocks(problem, inputs):
            weights = _weights(blocks, lse) / total[blocks.token, :, None]
            d_scores = weights * (_weight_gradients(problem, blocks, gradients.out) - delta[blocks.token, :, None])
            if problem.softcap is not None:
                d_scores *= 1 - (blocks.scores / problem.softcap).square()
            d_scores = (d_scores * problem.scale).masked_fill(~blocks.real[:, None], 0)
            _add_rows(d_q, blocks.token, d_scores @ blocks.kv)
            rows = d_scores.mT @ blocks.q
            rows[..., : problem.v_dim] += weights.mT @ gradients.out[blocks.token].float()
            _add_rows(d_kv, blocks.indices.flatten(), rows.masked_fill(~blocks.real[..., None], 0).flatten(0, 1))

        gradients.q.copy_(d_q)
        own_rows = pool_rows(inputs.kv)
        gradients.kv.copy_(d_kv[:own_rows].view(inputs.kv.shape))
        if gradients.extra_kv is not None:
            gradients.extra_kv.copy_(d_kv[own_rows:].view(gradients.extra_kv.shape))
        if gradients.sinks is not None:
            gradients.sinks.copy_(-(sink_weights / total * delta).sum(0))


def _weight_gradients(problem: SparseProblem, blocks: _Blocks, d_out: Tensor) -> Tensor:
    products = d_out[blocks.token].float() @ blocks.kv[..., : problem.v_dim].mT
    return products.masked_fill(~blocks.real[:, None], 0)
