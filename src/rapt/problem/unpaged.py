"""Describes any call that has a backward pass, whatever its layout, and that backward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.problem.call import (
    AXES,
    VARLEN,
    AttentionCall,
    batch_first,
    check_heads,
    check_keys_and_values,
    finish_describing,
)
from rapt.problem.layouts import LAYOUTS, Layout, unpack
from rapt.problem.memory import VECTOR_BYTES, is_aligned, is_fake
from rapt.problem.options import Options, check_options
from rapt.problem.scalars import check_choice
from rapt.problem.spec import Addressing, Lengths, Problem
from rapt.problem.tensors import (
    COMPUTE_DTYPES,
    FLOAT_DTYPES,
    broadcast,
    check_lengths,
    check_offsets,
    check_tensor,
    count_requests,
    requires_grad,
)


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


def describe_unpaged(
    inputs: Inputs, options: Options, dtypes: tuple[torch.dtype, ...] = COMPUTE_DTYPES
) -> AttentionCall:
    check_choice("layout", inputs.layout, LAYOUTS)
    layout = LAYOUTS[inputs.layout]
    q, k, v = unpack(layout, inputs.tensors)
    lengths = _lengths(layout, inputs.lengths)
    addressing = Addressing.VARLEN if layout.q_format == VARLEN else Addressing.DENSE
    scoring = check_options(options, addressing)
    check_tensor("q", q, dtypes, None, AXES[layout.q_format])
    check_tensor("k", k, (q.dtype,), q.device, AXES[layout.kv_format])
    check_tensor("v", v, (q.dtype,), q.device, AXES[layout.kv_format])
    check_keys_and_values("k", k, "v", v)
    q, k, v = batch_first(q, layout.q_format), batch_first(k, layout.kv_format), batch_first(v, layout.kv_format)
    batch = _count_requests(layout, q, k, lengths)
    check_heads(q, "k", k)
    scores = batch, q.shape[2], q.shape[1], k.shape[1]
    bias = _expand_to_scores("bias", options.bias, FLOAT_DTYPES, scores, q.device)
    mask = _expand_to_scores("mask", options.mask, (torch.bool,), scores, q.device)
    return finish_describing(
        layout.q_format,
        {"q": q, "k": k, "v": v, "bias": bias, "mask": mask},
        lengths,
        options,
        scoring,
        addressing=addressing,
        batch=batch,
        kv_rows=k.shape[1],
        bias_aligned=bias is None or (bias.dtype == q.dtype and (is_fake(bias) or _has_whole_rows(bias))),
        padded_kv=addressing is Addressing.VARLEN and layout.kv_format != VARLEN,
    )


def _count_requests(layout: Layout, q: Tensor, k: Tensor, lengths: Lengths) -> int:
    """Also checks that the keys and the lengths have as many."""
    is_varlen = layout.q_format == VARLEN
    batch = count_requests("q_offsets", lengths.q_offsets, q.device) if is_varlen else q.shape[0]
    if layout.kv_format == VARLEN:
        check_offsets("kv_offsets", lengths.kv_offsets, batch, q.device)
    elif k.shape[0] != batch:
        sizes = (
            f"q_offsets has {batch} sequences and k has batch size"
            if is_varlen
            else f"q has batch size {batch} and k has"
        )
        raise ValueError(f"{sizes} {k.shape[0]} in layout {layout.kv_format!r}; they must be equal")
    for name, lens in (("q_lens", lengths.q_lens), ("kv_lens", lengths.kv_lens)):
        if lens is not None:
            check_lengths(name, lens, batch, q.device)
    return batch


def _expand_to_scores(
    name: str, value: Tensor | None, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...], device: torch.device
) -> Tensor | None:
    if value is None:
        return None
    return broadcast(name, check_tensor(name, value, dtypes, device), shape, "[batch, heads, queries, keys]")


def _has_whole_rows(bias: Tensor) -> bool:
    return is_aligned(bias) and bias.stride(2) != 0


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


def backward_problem(forward: Problem, options: Options, wanted: tuple[bool, ...] | None = None) -> Problem:
    """With gradients that Rapt allocates. `wanted` is of the bias, then of score_mod's tensors.

    By default those get one that require grad.
    """
    if wanted is None:
        wanted = tuple(map(requires_grad, (options.bias, *(options.score_mod.tensors if options.score_mod else ()))))
    bias_grad_shape = None
    if options.bias is not None and wanted[0]:
        batch, heads, rows, keys = (1, 1, 1, 1, *options.bias.shape)[-4:]
        bias_grad_shape = (batch, heads, rows, keys)
    vector = VECTOR_BYTES // forward.dtype.itemsize
    return forward._replace(
        invariant=False,  # it is a promise of the output and the LSE
        has_max_logits=False,
        deterministic=options.is_deterministic,
        bias_grad_shape=bias_grad_shape,
        learned=wanted[1:] if any(wanted[1:]) else (),
        grads_aligned=forward.dim % vector == 0 and forward.v_dim % vector == 0,
    )
