"""The three routes of a sparse call: straight to the kernels, through autograd, or as an operator."""

from typing import Any

import torch
from torch import Tensor

from rapt.ops.autocast import autocast
from rapt.ops.differentiation import Gradient
from rapt.ops.launch import allocate_results
from rapt.ops.library import (
    backward_needs_operator,
    call_operator,
    check_are_tensors,
    define_backward,
    define_operators,
    is_traced,
)
from rapt.ops.replay import Replays
from rapt.ops.sparse_launch import allocate_sparse_gradients, run_sparse, run_sparse_backward
from rapt.problem.options import Options
from rapt.problem.scalars import integer
from rapt.problem.sparse import SparseInputs, SparseOperands, SparseProblem, check_sparse_options, describe_sparse
from rapt.problem.tensors import records_gradient, refuse_gradients
from rapt.problem.tracing import fx_node, without_guards

# A call laid flat, as autograd and the dispatcher need it: the fields of `SparseInputs`, then the scalars.
_PARAMETERS = (
    "Tensor q, Tensor kv, Tensor? extra_kv, Tensor? sinks, Tensor indices, Tensor? offsets, "
    "int? v_dim, float? scale, float? softcap, bool? deterministic, str? pipeline"
)
_REPLAYS = Replays()
_TENSORS = len(SparseInputs._fields)
_DIFFERENTIABLE = SparseInputs._fields.index("indices")


def cast_sparse(inputs: SparseInputs) -> SparseInputs:
    q, kv, extra_kv = autocast(inputs[:3])
    return SparseInputs(q, kv, extra_kv, *inputs[3:])


def attend_sparse(inputs: SparseInputs, v_dim: int | None, options: Options) -> tuple[Tensor, Tensor | None]:
    if replayed := _REPLAYS.replay((*inputs, v_dim, *options)):
        return replayed
    inputs = cast_sparse(inputs)
    recorded = records_gradient(inputs[:_DIFFERENTIABLE], options.out, options.workspace)
    if is_traced(inputs.q):
        if node := fx_node(attend_sparse, inputs, v_dim, options):
            return node[0][0], node[0][1]
        optional = {"extra_kv": inputs.extra_kv, "sinks": inputs.sinks, "offsets": inputs.offsets}
        check_are_tensors({"q": inputs.q, "kv": inputs.kv, "indices": inputs.indices}, optional)
        refuse_gradients({"out": options.out})
        return call_operator(SPARSE, _flatten(inputs, v_dim, options), options.out, options.workspace)
    if recorded:
        return _SparseAttention.apply(*_flatten(inputs, v_dim, options), describe_sparse(inputs, v_dim, options))
    return _REPLAYS.run(
        lambda: run_sparse(describe_sparse(inputs, v_dim, options), inputs, options),
        (*inputs, v_dim, *options),
        options.out,
        options.workspace,
    )


def _flatten(inputs: SparseInputs, v_dim: int | None, options: Options) -> tuple[Any, ...]:
    scoring = check_sparse_options(options)
    v_dim = None if v_dim is None else integer("v_dim", v_dim, least=1)
    return (*inputs, v_dim, scoring.scale, scoring.softcap, options.deterministic, options.pipeline)


def _describe(flat: tuple[Any, ...], **memory: Any) -> tuple[SparseProblem, SparseInputs, Options]:
    inputs = SparseInputs(*flat[:_TENSORS])
    v_dim, scale, softcap, deterministic, pipeline = flat[_TENSORS:]
    options = Options(
        scale=scale, softcap=softcap, return_lse=True, deterministic=deterministic, pipeline=pipeline, **memory
    )
    return describe_sparse(inputs, v_dim, options), inputs, options


def _run(*flat: Any) -> tuple[Tensor, Tensor | None]:
    return run_sparse(*_describe(flat[:-2], out=flat[-2], workspace=flat[-1]))


def _fake(*flat: Any) -> tuple[Tensor, Tensor | None]:
    q, v_dim, out = flat[0], flat[_TENSORS], flat[-2]
    with without_guards(q):
        _describe(flat[:-2], out=out)
    return allocate_results(q, (*q.shape[:-1], q.shape[-1] if v_dim is None else v_dim), out, return_lse=True)


def _run_backward(
    out: Tensor, lse: Tensor, grad_out: Tensor | None, grad_lse: Tensor | None, *flat: Any
) -> list[Tensor]:
    problem, inputs, options = _describe(flat)
    return run_sparse_backward(problem, SparseOperands(inputs, out, lse), options, grad_out, grad_lse)


def _fake_backward(
    out: Tensor, lse: Tensor, grad_out: Tensor | None, grad_lse: Tensor | None, *flat: Any
) -> list[Tensor]:
    return allocate_sparse_gradients(SparseInputs(*flat[:_TENSORS]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.scalars = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    run = SPARSE_BACKWARD if backward_needs_operator(out, grad_out, grad_lse) else _run_backward
    results = iter(run(out, lse, grad_out, grad_lse, *tensors, *ctx.scalars))
    gradients = [None if tensor is None else next(results) for tensor in tensors[:_DIFFERENTIABLE]]
    return (*gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients)))


class _SparseAttention(torch.autograd.Function):
    """The operator's autograd without the dispatcher. The described problem follows the flat call."""

    @staticmethod
    def forward(ctx: Any, *flat: Any) -> tuple[Tensor, Tensor | None]:
        *_, pipeline, problem = flat
        results = run_sparse(problem, SparseInputs(*flat[:_TENSORS]), Options(return_lse=True, pipeline=pipeline))
        _save(ctx, flat[:-1], results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        return _backward(ctx, *gradients)


SPARSE = define_operators("sparse_attention", _PARAMETERS, _run, _fake, Gradient(_save, _backward))
SPARSE_BACKWARD = define_backward(
    "sparse_attention_backward",
    f"Tensor out, Tensor lse, Tensor? grad_out, Tensor? grad_lse, {_PARAMETERS}",
    _run_backward,
    _fake_backward,
    most=_DIFFERENTIABLE,
)
