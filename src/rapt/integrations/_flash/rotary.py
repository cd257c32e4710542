"""Rotary embedding of a step's new tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from rapt.dispatch.impl import Impl
from rapt.dispatch.reference import reference_impl
from rapt.dispatch.registry import Registry
from rapt.integrations._flash.descales import widened
from rapt.integrations._flash.packing import owners
from rapt.integrations._scalars import flag
from rapt.kernels.portable.architectures import COMPILES
from rapt.ops.runner import Call, Runner
from rapt.problem.tensors import FLOAT_DTYPES, FP8, check_shape, check_tensor
from rapt.problem.tracing import is_traced

_TABLE_DTYPES = (*FLOAT_DTYPES, FP8)


class Rotary(NamedTuple):
    cos: Tensor  # [positions, pairs]; the columns past 2 * pairs are not rotated
    sin: Tensor
    interleaved: bool  # a pair is columns (2i, 2i + 1), not (i, i + pairs)

    def apply(self, x: Tensor, offsets: Tensor | None, starts: Tensor, advance: bool) -> Tensor:
        """A sequence's first token stands at its entry of `starts`. So do the others, unless they `advance`."""
        if len(starts) == 0 or x.numel() == 0:
            return x
        positions = _positions(x, offsets, starts, advance)
        if is_traced(x):  # a compiler fuses the operators by itself
            return self.by_operators(x, positions)
        return _ROTATE.run((x, positions, self), {})[0]

    def lacks(self, starts: Tensor, tokens: Tensor | int) -> Tensor:
        """Whether each sequence has a position outside the tables, if it takes `tokens` of them from its start on."""
        return ((starts < 0) | (starts > len(self.cos) - tokens)) & (tokens > 0)

    def by_operators(self, x: Tensor, positions: Tensor) -> Tensor:
        positions = positions.clamp(0, len(self.cos) - 1)
        cos, sin = (table[positions].float().unsqueeze(-2) for table in (self.cos, self.sin))
        pairs = self.cos.shape[1]
        shape, axis = ((pairs, 2), -1) if self.interleaved else ((2, pairs), -2)
        a, b = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
        turned = torch.stack((torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(b * cos, a, sin)), axis)
        turned = turned.flatten(-2).to(x.dtype)
        return turned if 2 * pairs == x.shape[-1] else torch.cat((turned, x[..., 2 * pairs :]), -1)


class _Rotation(NamedTuple):
    x: Tensor
    positions: Tensor
    rotary: Rotary


def _launch(call: _Rotation, config: None, scratch: None, out: Tensor) -> None:
    from rapt.kernels.portable.cache.rotary import rotate

    batch = call.x if call.x.ndim == 4 else call.x[None]
    rotate(batch, call.positions.expand(batch.shape[:2]), *call.rotary, out)


_ROTATE = Runner(
    _Rotation,
    describe=lambda call, _: Call(call, {"x": call.x}, lambda out: out),
    registry=Registry(
        Impl("portable.rotary", _launch, rules=COMPILES),
        reference_impl("rotary", lambda call, out: out.copy_(call.rotary.by_operators(call.x, call.positions))),
    ),
    allocate=lambda call, _: (call.x.new_empty(call.x.shape),),
)


def _positions(x: Tensor, offsets: Tensor | None, starts: Tensor, advance: bool) -> Tensor:
    """They broadcast to the token axes of x."""
    if offsets is None:
        several = advance and x.shape[1] > 1
        return starts[:, None] + torch.arange(x.shape[1], device=x.device) if several else starts[:, None]
    sequence = owners(offsets, len(x))
    return (starts - offsets[:-1])[sequence] + torch.arange(len(x), device=x.device) if advance else starts[sequence]


def check_rotary(
    cos: object, sin: object, interleaved: object, q: Tensor, capacity: int, prefix: str = "rotary_"
) -> Rotary | None:
    """`capacity` is the keys that the cache holds for a sequence. The caller's names start with `prefix`."""
    pairing = flag(f"{prefix}interleaved", interleaved)
    if cos is None and sin is None:
        return None
    cosines = check_tensor(f"{prefix}cos", cos, _TABLE_DTYPES, q.device, ("positions", "rotary_dim / 2"))
    sines = check_tensor(f"{prefix}sin", sin, _TABLE_DTYPES, q.device)
    check_shape(f"{prefix}sin", sines, cosines.shape, f"the shape of {prefix}cos")
    if len(cosines) == 0 or 2 * cosines.shape[1] > q.shape[-1]:
        raise ValueError(
            f"{prefix}cos has shape {list(cosines.shape)}; it must have at least one position, "
            f"and at most {q.shape[-1] // 2} columns: half the head dim"
        )
    if len(cosines) < capacity:
        raise ValueError(
            f"rotary_cos has {len(cosines)} positions; it must have one for each of the {capacity} keys that the "
            "cache holds for a sequence. Lengthen the rotary tables, or pass a shorter slice of the cache or page table"
        )
    return Rotary(widened(cosines), widened(sines), pairing)
