"""Tensors for a problem, so that a pipeline can be launched without a caller: to compile it, or to check it."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rapt.dispatch.impl import Selection
from rapt.problem.arithmetic import ceil_div
from rapt.problem.dsv4.formats import FORMATS
from rapt.problem.dsv4.records import RowWrite
from rapt.problem.functions.tracer import lower
from rapt.problem.sparse import SparseGradients, SparseInputs, SparseOperands, SparseProblem
from rapt.problem.spec import Addressing, Gradients, Lengths, Operands, Problem
from rapt.reference.dsv4.fp8_rows import write_fp8_rows
from rapt.runtime.workspace import Workspace


class _Maker:
    """Makes the same numbers every time, from a generator of its own. On the meta device it makes none."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator("cpu").manual_seed(0)

    def normal(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type == "meta":
            return torch.empty(shape, dtype=dtype, device=self.device)
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(dtype).to(self.device)

    def unwritten(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type == "meta":
            return self.normal(shape, dtype)
        return torch.full(shape, torch.nan, dtype=dtype, device=self.device)

    def flags(self, shape: tuple[int, ...]) -> Tensor:
        return torch.ones(shape, dtype=torch.bool, device=self.device)

    def integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def make_operands(problem: Problem, device: torch.device, backward: bool = False) -> Operands:
    """Aligned tensors, of requests that share the storage about equally. Results hold NaN."""
    make, dtype, heads = _Maker(device), problem.dtype, problem.heads
    rows = problem.batch if problem.addressing is Addressing.DENSE else 1, problem.q_rows, heads
    keys = problem.kv_entries, problem.kv_rows, problem.kv_heads
    page_table = None
    if problem.page_size:
        pages = problem.batch * problem.kv_rows // problem.page_size
        keys = pages, problem.page_size, problem.kv_heads
        page_table = make.integers(list(reversed(range(pages)))).view(problem.batch, -1)
    k = make.normal((*keys, problem.dim), problem.kv_dtype)
    pairs = problem.batch, heads, problem.q_rows, problem.kv_rows
    is_fp8 = problem.kv_dtype != dtype
    scales = (problem.batch, problem.kv_heads) if problem.fp8_queries else (problem.kv_heads,)
    operands = Operands(
        q=make.normal((*rows, problem.dim), problem.kv_dtype if problem.fp8_queries else dtype),
        k=k,
        v=k[..., : problem.v_dim] if problem.v_in_k else make.normal((*keys, problem.v_dim), problem.kv_dtype),
        out=make.unwritten((*rows, problem.v_dim), dtype),
        lse=make.unwritten(rows, torch.float32),
        lengths=_lengths(problem, make),
        page_table=page_table,
        bias=make.normal(pairs, dtype) if problem.has_bias else None,
        mask=make.flags(pairs) if problem.has_mask else None,
        tree_mask=make.flags((problem.q_rows, problem.tree_width)) if problem.tree_width else None,
        alibi_slopes=make.normal((problem.batch, heads), torch.float32) if problem.has_alibi else None,
        # A problem does not say whether there are sinks. They go with a cap, so that some examples have them.
        sinks=make.normal((heads,), torch.float32) if problem.softcap else None,
        q_scale=0.5 if problem.fp8_queries else None,
        k_scale=0.5 if is_fp8 else None,
        v_scale=make.normal(scales, torch.float32) if is_fp8 else None,
        max_logits=make.normal(rows, torch.float32) - torch.inf if problem.has_max_logits else None,
        dropout_seed=make.integers([1, 2, 3, 4]) if problem.dropout_p else None,
        score_mod=lower("score_mod", _example_score, device) if problem.has_score_mod else None,
        mask_mod=lower("mask_mod", _example_mask, device) if problem.has_mask_mod else None,
    )
    if problem.rope_dim:
        q, q_rope = operands.q.split([problem.dim - problem.rope_dim, problem.rope_dim], -1)
        operands = operands._replace(q=q, q_rope=q_rope)
    return operands._replace(gradients=_gradients(problem, operands, make)) if backward else operands


def _example_score(score: Any, batch: Any, head: Any, q_index: Any, kv_index: Any) -> Any:
    return score * 0.5 + (q_index + kv_index + head) % 4


def _example_mask(batch: Any, head: Any, q_index: Any, kv_index: Any) -> Any:
    """With hidden, partial and whole blocks."""
    return (kv_index < 128) | ((kv_index >= 256) & ((q_index + kv_index) % 4 != 0))


def _lengths(problem: Problem, make: _Maker) -> Lengths:
    def offsets(total: int) -> Tensor:
        shares = [(total + request) // problem.batch for request in range(problem.batch)]
        return make.integers([0, *accumulate(shares)])

    def lens(wanted: bool, length: int) -> Tensor | None:
        return make.integers([length] * problem.batch) if wanted else None

    if problem.addressing is Addressing.DENSE:
        return Lengths(None, lens(problem.ragged_q, problem.q_rows), None, lens(problem.ragged_kv, problem.kv_rows))
    q_offsets = offsets(problem.q_rows) if problem.ragged_q else None
    if problem.page_size or problem.padded_kv:
        return Lengths(q_offsets, kv_lens=lens(problem.ragged_kv, problem.kv_rows - 3))
    return Lengths(q_offsets, kv_offsets=offsets(problem.kv_rows))


def _gradients(problem: Problem, operands: Operands, make: _Maker) -> Gradients:
    out = operands.out
    d_q, d_k, d_v = (make.unwritten(tuple(tensor.shape), tensor.dtype) for tensor in operands[:3])
    return Gradients(
        make.normal(tuple(out.shape), out.dtype),
        make.normal(tuple(out.shape[:-1]), torch.float32),
        d_q,
        d_k,
        d_v,
        bias=None if problem.bias_grad_shape is None else make.unwritten(problem.bias_grad_shape, out.dtype),
        sinks=None if operands.sinks is None else make.unwritten((problem.heads,), torch.float32),
    )


def _quantised(rows: Tensor, kv_format: str) -> Tensor:
    """In the least page size whose pages all start at multiples of 16 bytes."""
    pool = rows.new_zeros((ceil_div(len(rows), 2), 2, FORMATS[kv_format].row_bytes), dtype=torch.uint8)
    if not pool.is_meta:
        write_fp8_rows(RowWrite(rows, pool, None, kv_format))
    return pool


def make_sparse_operands(problem: SparseProblem, device: torch.device, backward: bool = False) -> SparseOperands:
    make, dtype, rows = _Maker(device), problem.dtype, (problem.tokens, problem.heads)
    indices, offsets = make.integers([entry * 7 % problem.rows for entry in range(problem.entries)]), None
    if problem.ragged:
        offsets = make.integers([token * problem.entries // problem.tokens for token in range(problem.tokens + 1)])
    else:
        indices = indices.view(problem.tokens, -1)
    q, kv = make.normal((*rows, problem.dim), dtype), make.normal((problem.rows, problem.dim), dtype)
    pool = kv if problem.kv_format is None else _quantised(kv, problem.kv_format)
    inputs = SparseInputs(q, pool, None, make.normal((problem.heads,), torch.float32), indices, offsets)
    operands = SparseOperands(
        inputs, make.unwritten((*rows, problem.v_dim), dtype), make.unwritten(rows, torch.float32)
    )
    if not backward:
        return operands._replace(key_stats=make.unwritten((2, *rows), torch.float32) if problem.key_stats else None)
    d_out, d_sinks = make.normal((*rows, problem.v_dim), dtype), make.unwritten((problem.heads,), torch.float32)
    d_q, d_kv = make.unwritten(tuple(q.shape), dtype), make.unwritten(tuple(kv.shape), dtype)
    return operands._replace(gradients=SparseGradients(d_out, None, d_q, d_kv, None, d_sinks))


def run(selection: Selection, operands: Operands | SparseOperands) -> None:
    buffer = torch.empty(selection.measure().size, dtype=torch.uint8, device=operands.out.device)
    scratch = selection.carve(Workspace(buffer))
    selection.schedule(scratch, operands)
    selection.launch(scratch, operands)
