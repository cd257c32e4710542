"""The operation behind dense, varlen and packed attention."""

from typing import Any

import torch
from torch import Tensor

from rapt.ops import registries
from rapt.ops.autocast import autocast
from rapt.ops.differentiable import Differentiable
from rapt.ops.runner import Call, Results, output_and_lse
from rapt.ops.unpaged_backward import BACKWARD
from rapt.problem.audit import audit_attention
from rapt.problem.call import VARLEN, check_seed
from rapt.problem.layouts import DENSE_LAYOUTS, LAYOUTS, PACKED_LAYOUTS, check_count, unpack
from rapt.problem.options import Options
from rapt.problem.scalars import check_choice, finite_number
from rapt.problem.spec import Operands
from rapt.problem.tracing import is_traced
from rapt.problem.unpaged import Inputs, describe_unpaged
from rapt.runtime.launch import before_launches

Vector = Tensor | None
_SEED_RANGE = -(2**31), 2**31 - 1


def dense_inputs(q: Tensor, k: Tensor, v: Tensor, layout: str, q_lens: Vector, kv_lens: Vector) -> tuple[Any, ...]:
    """This and the next two turn a public call's own arguments into the fields of `Inputs`."""
    check_choice("layout", layout, DENSE_LAYOUTS)
    return q, k, v, layout, None, q_lens, None, kv_lens, None


def varlen_inputs(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Vector, kv_offsets: Vector, q_lens: Vector, kv_lens: Vector
) -> tuple[Any, ...]:
    return q, k, v, VARLEN, q_offsets, q_lens, kv_offsets, kv_lens, None


def packed_inputs(
    tensors: tuple[Tensor, ...], layout: str, q_offsets: Vector, kv_offsets: Vector, q_lens: Vector, kv_lens: Vector
) -> tuple[Any, ...]:
    check_choice("layout", layout, PACKED_LAYOUTS)
    check_count(LAYOUTS[layout], tensors)
    return *(*tensors, None, None)[:3], layout, q_offsets, q_lens, kv_offsets, kv_lens, None


def with_seed(inputs: Inputs, options: Options) -> Inputs:
    """It is drawn on the device, so that each replay of a graph gets a new one. Bad arguments are refused later."""
    q, wants_one = inputs.q, 0 < finite_number("dropout_p", options.dropout_p) < 1
    if not (wants_one and isinstance(q, Tensor) and inputs.dropout_seed is None):
        return inputs
    if is_traced(q):
        return inputs._replace(dropout_seed=torch.randint(*_SEED_RANGE, (4,), dtype=torch.int32, device=q.device))
    before_launches(Tensor.random_, seed := q.new_empty(4, dtype=torch.int32), *_SEED_RANGE)
    return inputs._replace(dropout_seed=seed)


def _describe(inputs: Inputs, options: Options) -> Call:
    call = describe_unpaged(inputs, options)

    def operands(out: Tensor, lse: Tensor | None) -> Operands | None:
        check_seed(call, inputs.dropout_seed)
        return call.operands(out, lse, dropout_seed=inputs.dropout_seed) if out.numel() else None

    return Call(call.problem, call.named_inputs(), operands, lambda: audit_attention(call.problem, call.lengths))


def _allocate(inputs: Inputs, options: Options) -> Results:
    q, _, v = unpack(LAYOUTS[inputs.layout], inputs.tensors)
    return output_and_lse(q, v.shape[-1], options)


ATTENTION = Differentiable(
    "attention",
    Inputs,
    _describe,
    registries.FORWARD,
    _allocate,
    with_seed,
    cast=lambda inputs: Inputs(*autocast(inputs[:3]), *inputs[3:]),
    backward=BACKWARD,
)
