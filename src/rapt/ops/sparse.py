"""`sparse_attention`: each token attends to its own list of rows."""

from typing import NamedTuple, Unpack

from torch import Tensor

from rapt.ops import registries
from rapt.ops.autocast import autocast
from rapt.ops.differentiable import Backward, Differentiable
from rapt.ops.operation import as_asked
from rapt.ops.runner import Call, Results, output_and_lse, zero
from rapt.problem.audit import audit_sparse
from rapt.problem.options import Keywords, Options, with_options
from rapt.problem.sparse import SparseGradients, SparseInputs, SparseOperands, SparseProblem, describe_sparse


@with_options
def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    offsets: Tensor | None = None,
    extra_kv: Tensor | None = None,
    v_dim: int | None = None,
    **options: Unpack[Keywords],
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention in which each token has its own list of rows, shared by all its heads. A row is both key and value.

    Time follows the listed rows, not the size of kv. Rows that no list names are never read. The output and the LSE are
    differentiable, once, in q, kv, extra_kv and sinks.

    Args:
        q: Queries, [tokens, heads, dim]; fp16, bf16 or fp32, with any strides.
        kv: [rows, dim], or [pages, page_size, dim] with row r at [r // page_size, r % page_size].
        indices: [tokens, k], or flat with offsets; int32 or int64. -1 means no row, and may stand anywhere. A row
            that is listed twice counts twice.
        offsets: [tokens + 1]: token t has indices[offsets[t]:offsets[t + 1]].
        extra_kv: [more_rows, dim], numbered after kv's rows: keys that are not in the pool yet, for example.
        v_dim: The value is a row's first v_dim columns; all of them by default.

    scale, softcap, sinks, return_lse, deterministic, out, workspace and pipeline are as for `rapt.attention`. The other
    options must keep their defaults.

    Returns:
        The output, [tokens, heads, v_dim], or (output, LSE) with return_lse. A token with no row gives 0.
    """
    return as_asked(SPARSE((q, kv, indices, offsets, extra_kv, v_dim), options), options)


class _Arguments(NamedTuple):
    q: Tensor
    kv: Tensor
    indices: Tensor
    offsets: Tensor | None
    extra_kv: Tensor | None
    v_dim: int | None

    def inputs(self, options: Options) -> SparseInputs:
        return SparseInputs(self.q, self.kv, self.extra_kv, options.sinks, self.indices, self.offsets)


class _BackwardArguments(NamedTuple):
    grad_out: Tensor | None
    grad_lse: Tensor | None
    out: Tensor
    lse: Tensor
    wanted: tuple[bool, ...]
    forward: _Arguments


def _cast(arguments: _Arguments) -> _Arguments:
    q, kv, extra_kv = autocast((arguments.q, arguments.kv, arguments.extra_kv))
    return arguments._replace(q=q, kv=kv, extra_kv=extra_kv)


def _describe(arguments: _Arguments, options: Options) -> Call:
    inputs = arguments.inputs(options)
    problem = describe_sparse(inputs, arguments.v_dim, options)
    return Call(
        problem,
        inputs._asdict(),
        lambda out, lse: SparseOperands(inputs, out, lse) if problem.tokens else None,
        lambda: audit_sparse(inputs.indices, inputs.offsets, problem.rows),
    )


def _allocate(arguments: _Arguments, options: Options) -> Results:
    return output_and_lse(arguments.q, arguments.q.shape[-1] if arguments.v_dim is None else arguments.v_dim, options)


def _backward_problem(forward: SparseProblem, options: Options) -> SparseProblem:
    return forward._replace(deterministic=options.is_deterministic)


def _describe_backward(arguments: _BackwardArguments, options: Options) -> Call:
    grad_out, grad_lse, out, lse, _, forward = arguments
    inputs = forward.inputs(options)
    problem = _backward_problem(describe_sparse(inputs, forward.v_dim, options), options)

    def operands(*gradients: Tensor) -> SparseOperands | None:
        if problem.tokens == 0:
            zero(*gradients)
            return None
        incoming = zero(out.new_empty(out.shape)) if grad_out is None else grad_out.contiguous()
        return SparseOperands(inputs, out, lse, SparseGradients(incoming, grad_lse, *gradients[:4]))

    return Call(problem, inputs._asdict(), operands)


def _allocate_gradients(arguments: _BackwardArguments, options: Options) -> Results:
    return *(None if x is None else x.new_empty(x.shape) for x in arguments.forward.inputs(options)[:4]), None


SPARSE = Differentiable(
    "sparse_attention",
    _Arguments,
    _describe,
    registries.SPARSE,
    _allocate,
    cast=_cast,
    backward=Backward(
        SparseInputs._fields[:4],
        _BackwardArguments,
        _describe_backward,
        registries.SPARSE_BACKWARD,
        _allocate_gradients,
        _backward_problem,
    ),
)
