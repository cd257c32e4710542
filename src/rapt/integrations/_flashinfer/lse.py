"""The LSE that a `run` was asked for: its base, its layout, and where it goes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rapt.integrations._flashinfer.settings import Scores
from rapt.problem.errors import UnsupportedError
from rapt.problem.scalars import check_choice
from rapt.problem.tensors import check_shape, check_tensor

_LOG2_E = math.log2(math.e)


class LseRequest(NamedTuple):
    buffer: Tensor | None
    is_returned: bool
    base: str = "log2"
    layout: str = "NH"

    @property
    def is_wanted(self) -> bool:
        return bool(self.is_returned) or self.buffer is not None

    def check(self, q: Tensor, scores: Scores, sinks: Tensor | None) -> None:
        """Also that the plan's options go with the LSE and with `sinks`."""
        check_choice("lse_base", self.base, ("log2", "ln"))
        check_choice("lse_layout", self.layout, ("NH", "HN"))
        if self.buffer is not None:
            shape, axes = (
                (q.shape[:2], "[tokens, heads]") if self.layout == "NH" else (q.shape[1::-1], "[heads, tokens]")
            )
            check_shape("lse", check_tensor("lse", self.buffer, (torch.float32,), q.device), shape, axes)
        if scores.alibi and (self.is_wanted or sinks is not None):
            raise UnsupportedError(
                "the LSE or sinks were asked for with pos_encoding_mode='ALIBI'; FlashInfer's bias differs from "
                "Rapt's by a constant in each row, so only the plain output is the same"
            )
        if scores.has_sinks not in (None, sinks is not None):
            raise ValueError(f"the plan has has_sinks={scores.has_sinks}, and this run's sinks disagree")

    def results(self, out: Tensor, natural: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
        """What `run` returns. `natural` is Rapt's LSE, which may be overwritten."""
        if natural is None:
            return out
        lse, factor = self.buffer, _LOG2_E if self.base == "log2" else 1.0
        if self.layout == "HN":
            natural = natural.T
            lse = natural.new_empty(natural.shape) if lse is None else lse
        if natural.requires_grad:  # autograd takes no out=
            lse = natural * factor if lse is None else lse.copy_(natural * factor)
        elif lse is None and factor == 1:
            lse = natural
        else:
            lse = torch.mul(natural, factor, out=natural if lse is None else lse)
        return (out, lse) if self.is_returned else out
