"""What the paged and the ragged runner both keep: the planned step, and its ALiBi slopes."""

from typing import Any

from torch import Tensor

import rapt
from rapt.integrations._flashinfer.settings import Scores, Shapes, check_device


class RunnerState:
    def __init__(self, workspace: Tensor, layout: str) -> None:
        self.device, self._layout = check_device(workspace, layout), layout
        self._step: Any = None  # a record with `shapes`, `scores` and `mask_mod`
        self._slopes: dict[int, Tensor] = {}  # by head count, and kept, since a graph may read them

    def rescore(
        self, causal: bool, pos_encoding_mode: str, window_left: int, soft_cap: float | None, sm_scale: float | None
    ) -> None:
        """Replaces the planned step's options, as `forward` does."""
        step = self._planned_step()
        causal = causal if step.mask_mod is None else False
        scores = step.scores.replaced(step.shapes.dim, causal, pos_encoding_mode, window_left, soft_cap, sm_scale)
        self._prepare(step.shapes, scores)
        self._step = step._replace(scores=scores)

    def _prepare(self, shapes: Shapes, scores: Scores) -> None:
        if scores.alibi and shapes.heads not in self._slopes:
            self._slopes[shapes.heads] = rapt.alibi_slopes(shapes.heads, device=self.device)

    def _planned_step(self) -> Any:
        if self._step is None:
            raise RuntimeError("the wrapper was run before plan")
        return self._step
