"""The plans of one forward pass of a serving engine."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

import rapt


class StepPlans:
    """Each is made by the first layer that needs it, so that a CUDA graph captures the planner with the runs.

    Its scratch is then one of the graph's temporaries, and nothing need outlive the step.
    """

    def __init__(self, page_table: Tensor, kv_lens: Tensor, **step: Any) -> None:
        """`step` are the keywords of `rapt.plan_paged` that all layers share."""
        self._metadata, self._step = (page_table, kv_lens), step
        self._plans: dict[Hashable, rapt.PagedPlan] = {}
        self._served: set[int] = set()

    def clear(self) -> None:
        """For when the metadata has changed in place."""
        self._plans.clear()
        self._served.clear()

    def plan(self, layer: object, kind: Hashable, options: dict[str, Any]) -> rapt.PagedPlan:
        """Layers of one `kind` have the same shapes, dtypes and `options`."""
        # A layer that comes again starts another pass, such as the capture after a warm-up.
        if id(layer) in self._served:
            self.clear()
        self._served.add(id(layer))
        if (plan := self._plans.get(kind)) is None:
            table, lens = self._metadata
            keywords = self._step | {"q_offsets": counted(self._step.get("q_offsets"))} | options
            plan = self._plans[kind] = rapt.plan_paged(counted(table), counted(lens), **keywords)
        return plan


def counted(tensor: Any) -> Any:
    """An inference tensor does not count its writes, so a plan over it would schedule again for every layer."""
    if tensor is None or not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
