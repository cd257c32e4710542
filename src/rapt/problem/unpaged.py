"""Describes any call that has a backward pass, whatever its layout, and that backward pass."""

from typing import Any, NamedTuple

from torch import Tensor

from rapt.problem.call import VARLEN, AttentionCall
from rapt.problem.dense import describe_dense
from rapt.problem.layouts import LAYOUTS, Layout, unpack
from rapt.problem.memory import VECTOR_BYTES
from rapt.problem.options import Options
from rapt.problem.scalars import check_choice
from rapt.problem.spec import Lengths, Problem
from rapt.problem.varlen import describe_varlen


class Inputs(NamedTuple):
    """The arguments of `attention`, `varlen_attention` (layout "thd") or `packed_attention`."""

    q: Tensor  # or qkv
    k: Tensor | None  # or kv
    v: Tensor | None
    layout: str  # a key of `LAYOUTS`
    q_offsets: Tensor | None = None
    q_lens: Tensor | None = None
    kv_offsets: Tensor | None = None
    kv_lens: Tensor | None = None
    dropout_seed: Tensor | None = None

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[: len(LAYOUTS[self.layout].parts)]

    @property
    def lengths(self) -> Lengths:
        return Lengths(self.q_offsets, self.q_lens, self.kv_offsets, self.kv_lens)


def describe_unpaged(inputs: Inputs, options: Options) -> AttentionCall:
    check_choice("layout", inputs.layout, LAYOUTS)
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


def backward_problem(forward: Problem, options: Options, of_bias: bool | None = None) -> Problem:
    """With gradients that Rapt allocates. By default the bias gets one if it requires grad."""
    bias_grad_shape = None
    if options.bias is not None and (options.bias.requires_grad if of_bias is None else of_bias):
        batch, heads, rows, keys = (1, 1, 1, 1, *options.bias.shape)[-4:]
        bias_grad_shape = (batch, heads, rows, keys)
    vector = VECTOR_BYTES // forward.dtype.itemsize
    return forward._replace(
        deterministic=options.is_deterministic,
        bias_grad_shape=bias_grad_shape,
        grads_aligned=forward.dim % vector == 0 and forward.v_dim % vector == 0,
    )
