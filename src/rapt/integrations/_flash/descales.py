"""FlashAttention-3's FP8 inputs. Rapt multiplies in bf16, which holds every FP8 value."""

from typing import NamedTuple

import torch
from torch import Tensor

from rapt.integrations._flash.packing import owners
from rapt.problem.tensors import FLOAT_DTYPES, FP8, broadcast, check_tensor


def widened(x: Tensor) -> Tensor:
    return x.to(torch.bfloat16) if x.dtype == FP8 else x


class Descales(NamedTuple):
    """Stored value * descale = true value. Rapt's own scales do not vary by sequence, so these go on q and out."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None

    def checked(self, q: Tensor, batch: int, kv_heads: int) -> "Descales":
        if q.dtype != FP8:  # engines pass descales whatever the dtype, and FlashAttention-3 reads them only for FP8
            return Descales()

        def check(name: str, value: Tensor | None) -> Tensor | None:
            if value is None:
                return None
            descale = check_tensor(name, value, FLOAT_DTYPES, q.device)
            return broadcast(name, descale, (batch, kv_heads), "[batch, kv_heads]")

        return Descales(check("q_descale", self.q), check("k_descale", self.k), check("v_descale", self.v))

    def on_queries(self, q: Tensor, offsets: Tensor | None) -> Tensor:
        """`q` has been widened."""
        if self.q is not None and self.k is not None:
            return _scaled(q, self.q * self.k, offsets)
        return _scaled(q, self.k if self.q is None else self.q, offsets)

    def on_output(self, out: Tensor, offsets: Tensor | None) -> Tensor:
        return _scaled(out, self.v, offsets)


def _scaled(x: Tensor, factors: Tensor | None, offsets: Tensor | None) -> Tensor:
    if factors is None or factors.numel() == 0:
        return x
    by_token = factors[:, None] if offsets is None else factors[owners(offsets, len(x))]
    groups = x.unflatten(-2, (factors.shape[1], -1))
    return (groups * by_token[..., None, None].float()).to(x.dtype).flatten(-3, -2)
