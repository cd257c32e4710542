"""The ragged wrapper's state: a step's offsets and options. Each run is one call that schedules itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rapt
from rapt.integrations._autocast import without_autocast
from rapt.integrations._flashinfer.lse import LseRequest
from rapt.integrations._flashinfer.metadata import copy_into, copy_to
from rapt.integrations._flashinfer.settings import Scores, Shapes
from rapt.integrations._flashinfer.state import RunnerState
from rapt.integrations._fp8 import has_fp8_products, output_for
from rapt.problem.hardware import is_capturing
from rapt.problem.tensors import INDEX_DTYPES, check_shape, check_tensor, count_requests


class _Step(NamedTuple):
    q_offsets: Tensor  # on the device
    kv_offsets: Tensor
    tokens: int  # at which the offsets end
    keys: int
    shapes: Shapes
    scores: Scores
    mask_mod: Callable[..., Any] | None


class RaggedRunner(RunnerState):
    def __init__(self, workspace: Tensor, layout: str, graphed: bool, buffers: dict[str, Tensor | None]) -> None:
        super().__init__(workspace, layout)
        self.buffers = _check_buffers(buffers, self.device) if graphed else None
        self._captured: list[_Step] = []  # graphs still read their offsets and masks

    def plan(
        self, q_offsets: Tensor, kv_offsets: Tensor, shapes: Shapes, scores: Scores, mask_mod: Callable[..., Any] | None
    ) -> None:
        """The offsets are on the host, and checked."""
        offsets = q_offsets, kv_offsets
        if self.buffers is not None and len(q_offsets) != len(self.buffers[0]):
            batch, fixed = len(q_offsets) - 1, len(self.buffers[0]) - 1
            raise ValueError(f"the batch has {batch} requests; with use_cuda_graph it must have {fixed}")
        self._prepare(shapes, scores)
        if self.buffers is None or self._step is None:
            with torch.inference_mode(False):  # so that a later plan can write them in either mode
                own = [copy_to(self.device, x) for x in offsets]
        else:
            own = [copy_into(fixed, x) for fixed, x in zip(self._step[:2], offsets, strict=True)]
        for buffer, x in zip(self.buffers or (), offsets, strict=False):
            copy_into(buffer, x)
        self._step = _Step(own[0], own[1], int(q_offsets[-1]), int(kv_offsets[-1]), shapes, scores, mask_mod)

    @without_autocast
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scales: tuple[float, float],
        out: Tensor | None,
        lse: LseRequest,
        sinks: Tensor | None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`scales` multiply the scores and the output."""
        step = self._planned_step()
        k, v = step.shapes.check_ragged(q, k, v, self._layout, self.device)
        for name, x, offsets, end in (("q", q, "qo_indptr", step.tokens), ("k", k, "kv_indptr", step.keys)):
            if len(x) < end:
                raise ValueError(f"{name} has {len(x)} tokens; it must have the {end} at which {offsets} ends")
        lse.check(q, step.scores, sinks)
        if is_capturing(self.device) and not (self._captured and self._captured[-1] is step):
            self._captured.append(step)

        if has_fp8_products(q, k, v, {"invariant": step.scores.invariant, "sinks": sinks}):
            out = output_for(q, v, out, step.shapes.out_dtype)
        else:
            q, k, v = (x.to(step.shapes.out_dtype) for x in (q, k, v))
        scores = step.scores._replace(scale=step.scores.scale * scales[0])
        options = scores.options(self._slopes.get(step.shapes.heads), step.mask_mod)
        options |= {"sinks": sinks, "out": out, "return_lse": lse.is_wanted}
        result = rapt.varlen_attention(q, k, v, step.q_offsets, step.kv_offsets, **options)
        out, natural = (result, None) if isinstance(result, Tensor) else result
        if scales[1] != 1:
            out = out * scales[1] if out.requires_grad else out.mul_(scales[1])
        return lse.results(out, natural)


def _check_buffers(buffers: dict[str, Tensor | None], device: torch.device) -> list[Tensor]:
    checked: list[Tensor] = []
    for name, buffer in buffers.items():
        if buffer is None:
            raise ValueError(f"{name} is None; with use_cuda_graph=True it must be a tensor")
        count_requests(name, buffer, device)
        checked.append(check_tensor(name, buffer, INDEX_DTYPES))
        check_shape(name, buffer, checked[0].shape, "[batch + 1]")
    return checked
