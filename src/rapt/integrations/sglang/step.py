"""One forward pass: its batch, and its plans."""

from torch import Tensor

from rapt.integrations._step_plans import StepPlans
from rapt.integrations.sglang.batch import Batch
from rapt.integrations.sglang.chunks import split_at_chunks
from rapt.integrations.sglang.trees import tree_positions


class Step:
    """Made anew inside a graph, which so captures all that is derived from the batch."""

    def __init__(self, batch: Batch, page_size: int) -> None:
        self.batch, self._page_size = batch, page_size
        self._plans: dict[tuple[bool, int | None, bool], StepPlans] = {}

    def plans(self, in_window_pool: bool, chunk: int | None, has_window: bool) -> StepPlans:
        if (plans := self._plans.get(key := (in_window_pool, chunk, has_window))) is None:
            plans = self._plans[key] = self._make_plans(*key)
        return plans

    def _make_plans(self, in_window_pool: bool, chunk: int | None, has_window: bool) -> StepPlans:
        batch = self.batch
        table, lens, offsets = batch.window_table if in_window_pool else batch.page_table, *batch[1:3]
        assert isinstance(table, Tensor)
        if chunk is not None:
            sizes = {"longest": batch.longest, "chunk": chunk, "page_size": self._page_size}
            table, lens, offsets = split_at_chunks(table, lens, offsets, **sizes)
        positions = tree_positions(batch.tree_mask, lens) if has_window and batch.tree_mask is not None else None
        return StepPlans(table, lens, q_offsets=offsets, tree_mask=batch.tree_mask, tree_positions=positions)
