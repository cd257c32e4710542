"""Describes a merge of partial attention results."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rapt.problem.scalars import wrong_type
from rapt.problem.tensors import COMPUTE_DTYPES, check_out, check_shape, check_tensor, refuse_gradients


class Part(NamedTuple):
    out: Tensor  # [..., dim]
    lse: Tensor  # [...], fp32


class Merge(NamedTuple):
    parts: tuple[Part, ...]  # at least one, all alike in shape, dtype and device

    def named_inputs(self) -> dict[str, Tensor]:
        outs = {f"outs[{index}]": part.out for index, part in enumerate(self.parts)}
        return outs | {f"lses[{index}]": part.lse for index, part in enumerate(self.parts)}


def check_part_counts(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    for name, value in (("outs", outs), ("lses", lses)):
        if not isinstance(value, Sequence):
            raise wrong_type(name, value, "a list or tuple of tensors, one for each part")
    if len(outs) != len(lses) or not outs:
        raise ValueError(f"outs has {len(outs)} parts and lses has {len(lses)}; they must have as many, at least one")


def describe_merge(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor | None) -> Merge:
    check_part_counts(outs, lses)
    first = check_tensor("outs[0]", outs[0], COMPUTE_DTYPES)
    if first.ndim == 0 or first.shape[-1] == 0:
        raise ValueError(f"outs[0] has shape {list(first.shape)}; it must be [..., dim], with dim at least 1")

    merge = Merge(tuple(map(Part, outs, lses)))
    for index, part in enumerate(merge.parts):
        out_name, lse_name = f"outs[{index}]", f"lses[{index}]"
        check_tensor(out_name, part.out, (first.dtype,), first.device)
        check_shape(out_name, part.out, first.shape, "the shape of outs[0]")
        check_tensor(lse_name, part.lse, (torch.float32,), first.device)
        check_shape(lse_name, part.lse, first.shape[:-1], "the shape of outs[0] without its last axis")
    inputs = merge.named_inputs()
    if out is not None:
        refuse_gradients({"out": check_out(out, first, first.shape, inputs)})
    return merge
