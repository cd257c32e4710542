"""Describes any call that has a backward pass, whatever its layout, and that backward pass."""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from rapt.problem.call import VARLEN, Call
from rapt.problem.dense import describe_dense
from rapt.problem.errors import UnsupportedError
from rapt.problem.layouts import DENSE_LAYOUTS, LAYOUTS, PACKED_LAYOUTS, Layout, check_count, unpack
from rapt.problem.memory import VECTOR_BYTES
from rapt.problem.options import Options
from rapt.problem.scalars import check_choice
from rapt.problem.spec import Lengths, Problem
from rapt.problem.tensors import records_gradient, requires_grad
from rapt.problem.varlen import describe_varlen


class Inputs(NamedTuple):
    """The tensors of `attention`, `varlen_attention` (layout "thd") or `packed_attention`, as the caller gave them."""

    layout: str  # a key of `LAYOUTS`
    tensors: tuple[Tensor, ...]
    lengths: Lengths = Lengths()


def dense_inputs(q: Tensor, k: Tensor, v: Tensor, layout: str, q_lens: Tensor | None, kv_lens: Tensor | None) -> Inputs:
    check_choice("layout", layout, DENSE_LAYOUTS)
    return Inputs(layout, (q, k, v), Lengths(None, q_lens, None, kv_lens))


def varlen_inputs(q: Tensor, k: Tensor, v: Tensor, **lengths: Tensor | None) -> Inputs:
    return Inputs(VARLEN, (q, k, v), Lengths(**lengths))


def packed_inputs(tensors: tuple[Tensor, ...], layout: str, **lengths: Tensor | None) -> Inputs:
    check_choice("layout", layout, PACKED_LAYOUTS)
    check_count(LAYOUTS[layout], tensors)
    return Inputs(layout, tensors, Lengths(**lengths))


def describe_unpaged(inputs: Inputs, options: Options) -> Call:
    layout = LAYOUTS[inputs.layout]
    q, k, v = unpack(layout, inputs.tensors)
    lengths = _lengths(layout, inputs.lengths)
    if layout.q_format == VARLEN:
        return describe_varlen(q, k, v, layout.kv_format, lengths, options)
    return describe_dense(q, k, v, layout.q_format, layout.kv_format, lengths, options)


def _lengths(layout: Layout, lengths: Lengths) -> Lengths:
    for side, axes, offsets in (
        ("q", layout.q_format, lengths.q_offsets),
        ("kv", layout.kv_format, lengths.kv_offsets),
    ):
        if offsets is not None and axes != VARLEN:
            raise ValueError(
                f"{side}_offsets was given, but in layout {layout.name!r} those tokens are a padded batch; "
                f"it must be None, and {side}_lens marks the padding"
            )
    if len(layout.parts) == 1 and lengths.kv_offsets is None:  # the keys are the queries' own tokens
        kv_lens = lengths.q_lens if lengths.kv_lens is None else lengths.kv_lens
        return lengths._replace(kv_offsets=lengths.q_offsets, kv_lens=kv_lens)
    return lengths


def refuse_learned_slopes() -> NoReturn:
    raise UnsupportedError(
        "alibi_slopes requires grad, but the slopes have no gradient; detach them, or learn a bias instead"
    )


def attention_records_gradient(inputs: Inputs, options: Options) -> bool:
    if requires_grad(options.alibi_slopes) and torch.is_grad_enabled():
        refuse_learned_slopes()
    return records_gradient((*inputs.tensors, options.bias, options.sinks), options.out, options.workspace)


def backward_problem(forward: Problem, deterministic: bool | None, learned_bias: Tensor | None) -> Problem:
    """With gradients that Rapt allocates. `learned_bias` is the caller's bias, if it needs a gradient."""
    bias_grad_shape = None
    if learned_bias is not None:
        batch, heads, rows, keys = (1, 1, 1, 1, *learned_bias.shape)[-4:]
        bias_grad_shape = (batch, heads, rows, keys)
    vector = VECTOR_BYTES // forward.dtype.itemsize
    return forward._replace(
        deterministic=torch.are_deterministic_algorithms_enabled() if deterministic is None else deterministic,
        bias_grad_shape=bias_grad_shape,
        grads_aligned=forward.dim % vector == 0 and forward.v_dim % vector == 0,
    )
