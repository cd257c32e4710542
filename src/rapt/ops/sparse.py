"""`sparse_attention`: each token attends to its own list of rows."""

from typing import NamedTuple, Unpack

import torch
from torch import Tensor

from rapt.ops import registries
from rapt.ops.autocast import autocast
from rapt.ops.differentiable import Backward, Differentiable
from rapt.ops.operation import Operation, as_asked
from rapt.ops.runner import Call, Results, output_and_lse, zero
from rapt.ops.unpaged_backward import incoming_gradient
from rapt.problem.audit import audit_sparse
from rapt.problem.errors import UnsupportedError
from rapt.problem.memory import is_aligned, is_fake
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
    kv_format: str | None = None,
    **options: Unpack[Keywords],
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention in which each token has its own list of rows, shared by all its heads. A row is both key and value.

    Time follows the lists' lengths, any -1 included, and not the size of kv. Rows that no list names are never read.
    The output and the LSE are differentiable, once, in q, kv, extra_kv and sinks, unless the call has a kv_format.

    Args:
        q: Queries, [tokens, heads, dim]; fp16, bf16 or fp32, with any strides.
        kv: [rows, dim], or [pages, page_size, dim] with row r at [r // page_size, r % page_size].
        indices: [tokens, k], or flat with offsets; int32 or int64. -1 means no row, and may stand anywhere. A row
            that is listed twice counts twice.
        offsets: [tokens + 1]: token t has indices[offsets[t]:offsets[t + 1]].
        extra_kv: More rows, numbered after kv's: keys that are not in the pool yet, for example. It may be paged.
        v_dim: The value is a row's first v_dim columns; all of them by default.
        kv_format: "dsv32" or "dsv4": kv holds DeepSeek's FP8 rows of dim 576 or 512, as uint8
            [pages, page_size, 656 or 584] with contiguous pages. extra_kv has that format too, or else q's dtype.

    scale, softcap, sinks, return_lse, deterministic, out, workspace and pipeline are as for `rapt.attention`. With
    invariant, a token's bits depend only on its queries and its list. The other options must keep their defaults.

    Returns:
        The output, [tokens, heads, v_dim], or (output, LSE) with return_lse. A token with no row gives 0.
    """
    return as_asked(SPARSE((q, kv, indices, offsets, extra_kv, v_dim, kv_format), options), options)


class _Arguments(NamedTuple):
    q: Tensor
    kv: Tensor
    indices: Tensor
    offsets: Tensor | None
    extra_kv: Tensor | None
    v_dim: int | None
    kv_format: str | None = None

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
    problem = describe_sparse(inputs, arguments.v_dim, arguments.kv_format, options)
    return Call(
        problem,
        inputs._asdict(),
        lambda out, lse: SparseOperands(inputs, out, lse) if problem.tokens else None,
        lambda: audit_sparse(inputs.indices, inputs.offsets, problem.rows),
    )


def _allocate(arguments: _Arguments, options: Options) -> Results:
    return output_and_lse(arguments.q, arguments.q.shape[-1] if arguments.v_dim is None else arguments.v_dim, options)


def _describe_with_key_stats(arguments: _Arguments, options: Options) -> Call:
    """It has no audit, since FlashMLA's lists may name rows past the pool."""
    inputs = arguments.inputs(options)
    problem = describe_sparse(inputs, arguments.v_dim, arguments.kv_format, options)._replace(key_stats=True)
    return Call(
        problem,
        inputs._asdict(),
        lambda out, stats: SparseOperands(inputs, out, None, key_stats=stats) if problem.tokens else None,
    )


def _allocate_with_key_stats(arguments: _Arguments, options: Options) -> Results:
    return _allocate(arguments, options)[0], arguments.q.new_empty((2, *arguments.q.shape[:2]), dtype=torch.float32)


def _backward_problem(forward: SparseProblem, options: Options) -> SparseProblem:
    if forward.kv_format is not None:
        raise UnsupportedError(
            f"an input requires grad, but a call with kv_format={forward.kv_format!r} has no backward pass; "
            "run it under torch.no_grad() or torch.inference_mode(), or train on rows in q's dtype"
        )
    # The backward kernels never split a token.
    return forward._replace(deterministic=options.is_deterministic or forward.invariant, invariant=False)


def _describe_backward(arguments: _BackwardArguments, options: Options) -> Call:
    grad_out, grad_lse, out, lse, _, forward = arguments
    inputs = forward.inputs(options)
    problem = _backward_problem(describe_sparse(inputs, forward.v_dim, forward.kv_format, options), options)
    if not is_fake(out):
        problem = problem._replace(aligned=problem.aligned and is_aligned(out))

    def operands(*gradients: Tensor) -> SparseOperands | None:
        if problem.tokens == 0:
            zero(*gradients)
            return None
        incoming = incoming_gradient(None if grad_out is None else grad_out.contiguous(), out)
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
# What FlashMLA's prefill returns. It has no gradient.
SPARSE_WITH_KEY_STATS = Operation(
    "sparse_attention_with_key_stats",
    _Arguments,
    _describe_with_key_stats,
    registries.SPARSE,
    _allocate_with_key_stats,
    options=("scale", "sinks", "out", "workspace"),
)
