"""FlashAttention-3's FP8 inputs. Where the products are not FP8 they are bf16, which holds every FP8 value."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.integrations._flash.packing import owners
from rapt.problem.tensors import FLOAT_DTYPES, FP8, broadcast, check_tensor


def widened(x: Tensor) -> Tensor:
    return x.to(torch.bfloat16) if x.dtype == FP8 else x


class Descales(NamedTuple):
    """Stored value * descale = true value. A widened call's scales do not vary by sequence, so they go on q and out."""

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

    def as_options(self) -> dict[str, Tensor | None]:
        return {"q_scale": self.q, "k_scale": self.k, "v_scale": self.v}

    def on_queries(self, q: Tensor, offsets: Tensor | None) -> Tensor:
        """`q` has been widened."""
        if self.q is not None and self.k is not None:
            return _scaled(q, self.q * self.k, offsets)
        return _scaled(q, self.k if self.q is None else self.q, offsets)

    def on_output(self, out: Tensor, offsets: Tensor | None, options: dict[str, Any]) -> Tensor:
        scaled = _scaled(out, self.v, offsets)
        return scaled if scaled is out or options.get("out") is None else out.copy_(scaled)


def _scaled(x: Tensor, factors: Tensor | None, offsets: Tensor | None) -> Tensor:
    if factors is None or factors.numel() == 0:
        return x
    by_token = factors[:, None] if offsets is None else factors[owners(offsets, len(x))]
    groups = x.unflatten(-2, (factors.shape[1], -1))
    return (groups * by_token[..., None, None].float()).to(x.dtype).flatten(-3, -2)
