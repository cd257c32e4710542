"""Random tensors for a shape, made on the device in their final dtype."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.bench.cases import Shape
from rapt.bench.patterns import Pattern, make_pattern, pattern_options
from rapt.problem import unpaged
from rapt.problem.call import VARLEN, AttentionCall
from rapt.problem.options import Options
from rapt.problem.paged import describe_paged
from rapt.problem.spec import Addressing, Lengths
from rapt.problem.step import Step
from rapt.problem.tensors import FP8

FP8_FILL_ELEMENTS = 1 << 27
SINK_GAP_SPREAD = 0.1  # from row to row, as a share of the gap
OUT_GRAD_SEED = 12345  # not that of the inputs, or the gradient would equal k


@dataclass(frozen=True)
class Inputs:
    shape: Shape
    q: Tensor
    k: Tensor
    v: Tensor
    q_offsets: Tensor
    kv_offsets: Tensor
    kv_lens: Tensor
    page_table: Tensor | None = None
    bias: Tensor | None = None
    pattern: Pattern = field(default_factory=Pattern)
    pattern_options: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def out_grad(self) -> Tensor:
        """The gradient that a backward pass is given."""
        gradient = self.q.new_empty(*self.q.shape[:-1], self.shape.v_dim)
        return gradient.normal_(generator=torch.Generator(gradient.device).manual_seed(OUT_GRAD_SEED))

    @cached_property
    def in_fp8(self) -> "Inputs":
        """Rounded once, for all who multiply in FP8. Normal inputs need no scale."""
        q, k, v = (tensor.to(FP8) for tensor in (self.q, self.k, self.v))
        return replace(self, shape=replace(self.shape, fp8_cache=True), q=q, k=k, v=v)

    @property
    def paged_q_offsets(self) -> Tensor | None:
        return None if self.shape.is_decode and not self.shape.with_offsets else self.q_offsets

    @property
    def leaves(self) -> dict[str, Any]:
        """What a backward pass differentiates."""
        return {"q": self.q, "k": self.k, "v": self.v} | ({"bias": self.bias} if self.shape.learns_bias else {})

    def with_new_leaves(self) -> "Inputs":
        """The same memory, with leaves that need gradients and belong to no autograd graph yet."""
        return replace(self, **{name: tensor.detach().requires_grad_() for name, tensor in self.leaves.items()})

    def public_call(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        """Rapt's function for these inputs, with its positional and keyword arguments."""
        tensors, options = (self.q, self.k, self.v), self.shape.options
        if self.shape.addressing is Addressing.DENSE:
            return rapt.attention, tensors, {**options, **self.pattern_options, "bias": self.bias}
        if self.shape.addressing is Addressing.VARLEN:
            return rapt.varlen_attention, (*tensors, self.q_offsets, self.kv_offsets), options
        options["q_offsets"] = self.paged_q_offsets
        return rapt.paged_attention, (*tensors, self.page_table, self.kv_lens), options

    def attention_call(self, **more_options: Any) -> AttentionCall:
        """What the library would make of `public_call`."""
        tensors, options = (self.q, self.k, self.v), Options(**self.shape.options, bias=self.bias, **more_options)
        with torch.no_grad():
            if self.page_table is not None:
                return describe_paged(*tensors, Step(self.page_table, self.kv_lens, self.paged_q_offsets), options)
            if self.shape.addressing is Addressing.DENSE:
                return unpaged.describe_unpaged(unpaged.Inputs(*tensors, "bshd"), options)
            lengths = Lengths(q_offsets=self.q_offsets, kv_offsets=self.kv_offsets)
            return unpaged.describe_unpaged(unpaged.Inputs(*tensors, VARLEN, *lengths), options)

    def queries(self, request: int) -> Tensor:
        """One request's [tokens, heads, dim]."""
        start = sum(self.shape.q_lens[:request])
        return self.q.flatten(0, -3)[start : start + self.shape.q_lens[request]]

    def keys_and_values(self, request: int) -> tuple[Tensor, Tensor]:
        """One request's [keys, kv_heads, dim] pair, in the queries' dtype."""
        return self._rows(self.k, request), self._rows(self.v, request)

    def _rows(self, stored: Tensor, request: int) -> Tensor:
        length = self.shape.kv_lens[request]
        if self.page_table is None:
            start = sum(self.shape.kv_lens[:request])
            return stored.flatten(0, -3)[start : start + length]
        pages = self.page_table[request, : page_counts(self.shape)[request]]
        gathered = stored.view(torch.uint8)[pages].view(stored.dtype) if self.shape.fp8_cache else stored[pages]
        return gathered.flatten(0, 1)[:length].to(self.shape.dtype)


def page_counts(shape: Shape) -> list[int]:
    return [-(-length // shape.page_size) for length in shape.kv_lens]


def offsets(lengths: Sequence[int], device: torch.device | str = "cpu") -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def make_inputs(shape: Shape, device: torch.device | str = "cuda", seed: int = 0) -> Inputs:
    """On the meta device the tensors have their shapes and no data."""
    device = torch.device(device)
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)

    def normal(*size: int, dtype: torch.dtype = shape.dtype) -> Tensor:
        tensor = torch.empty(size, dtype=dtype, device=device)
        if generator is None:
            return tensor
        if dtype.itemsize > 1:
            return tensor.normal_(generator=generator)
        # FP8 has no sampler, and a whole wider copy of a large cache may not fit.
        for part in tensor.view(-1).split(FP8_FILL_ELEMENTS):
            part.copy_(normal(len(part)))
        return tensor

    q_axes: tuple[int, ...] = (sum(shape.q_lens),)
    kv_axes: tuple[int, ...] = (sum(shape.kv_lens),)
    page_table = None
    if shape.addressing is Addressing.DENSE:
        q_axes, kv_axes = (shape.batch, shape.q_lens[0]), (shape.batch, shape.kv_lens[0])
    elif shape.addressing is Addressing.PAGED:
        shared = shape.shared_keys // shape.page_size
        own = [count - shared for count in page_counts(shape)]
        kv_axes = (shared + sum(own), shape.page_size)
        page_table = _shuffled_page_table(shared, own, device, generator)

    k = normal(*kv_axes, shape.kv_heads, shape.dim, dtype=shape.kv_dtype)
    v = k[..., : shape.v_dim] if shape.v_in_k else normal(*kv_axes, shape.kv_heads, shape.v_dim, dtype=shape.kv_dtype)
    pattern = make_pattern(shape, device)
    inputs = Inputs(
        shape,
        normal(*q_axes, shape.heads, shape.dim),
        k,
        v,
        offsets(shape.q_lens, device),
        offsets(shape.kv_lens, device),
        torch.tensor(shape.kv_lens, dtype=torch.int32, device=device),
        page_table,
        normal(1, shape.bias_heads, shape.q_lens[0], shape.kv_lens[0]) if shape.has_bias else None,
        pattern,
        pattern_options(shape, pattern, device),
    )
    if shape.is_peaked and generator is not None:
        _make_peaked(inputs)
    return inputs


def _make_peaked(inputs: Inputs) -> None:
    """Widens the scores through q. Column 0 makes the sink: every query points along it, and only first keys do."""
    shape, q, k = inputs.shape, inputs.q, inputs.k.flatten(0, -3)
    if shape.sink_gap is None:
        q *= shape.score_deviation
        return
    unit = shape.dim**0.25  # a product of two of these is a score of 1
    q[..., 1:] *= shape.score_deviation
    q[..., 0] = unit * (1 + SINK_GAP_SPREAD * q[..., 0].float())
    k[..., 0] = 0
    first_keys = inputs.kv_offsets[:-1] if inputs.page_table is None else inputs.page_table[:, 0] * shape.page_size
    k[first_keys, :, 0] = unit * shape.sink_gap


def _shuffled_page_table(
    shared: int, own: list[int], device: torch.device, generator: torch.Generator | None
) -> Tensor:
    """Each request has the shared pages and then its own, in random order, so that no contender gains from locality."""
    if generator is None:
        return torch.empty(len(own), shared + max(own), dtype=torch.int32, device=device)
    order = torch.randperm(shared + sum(own), dtype=torch.int32, device=device, generator=generator)
    tails = torch.nn.utils.rnn.pad_sequence(list(order[shared:].split(own)), batch_first=True)
    return torch.cat([order[:shared].expand(len(own), -1), tails], 1)
