"""SGLang's batch in Rapt's terms. It is a copy, since the scheduler rewrites its tables while a step runs."""

from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_spec
from torch import Tensor
from torch.nn.functional import pad

from rapt.integrations.sglang.trees import tree_of
from rapt.problem.arithmetic import ceil_div


class Batch(NamedTuple):
    page_table: Tensor
    kv_lens: Tensor
    q_offsets: Tensor | None = None  # None: a token for each request
    tree_mask: Tensor | None = None
    window_table: Tensor | None = None  # these two are for the window half of a hybrid pool
    window_slots: Tensor | None = None
    width: int | None = 1  # each request's new tokens, if all have as many
    longest: int = 1  # at least any request's new tokens
    has_prefix: bool = True


def verifies_trees(runner: Any) -> bool:
    """Other drafts are chains, which need only the causal mask."""
    algorithm = runner.spec_algorithm
    if runner.is_draft_worker or algorithm.is_none():
        return False
    return algorithm.is_ngram() or get_spec().speculative_eagle_topk > 1


class BatchReader:
    def __init__(self, runner: Any) -> None:
        self.req_to_token, self.page_size = runner.req_to_token_pool.req_to_token, runner.page_size
        pool = runner.token_to_kv_pool
        self.to_window = pool.translate_loc_from_full_to_swa if isinstance(pool, SWAKVPool) else None
        self.has_trees, self._speculates = verifies_trees(runner), not runner.spec_algorithm.is_none()

    def read(self, step: Any) -> Batch:
        """`step` is a `ForwardBatch`, or the padded view of one that precedes a graph's replay."""
        mode, lens = step.forward_mode, step.seq_lens.to(torch.int32, copy=True)
        # With drafts, the host does not know how many the last step accepted.
        is_known = step.seq_lens_cpu is not None and len(lens) and (not self._speculates or mode.name == "EXTEND")
        slots = self.first_slots(step.req_pool_indices, int(step.seq_lens_cpu.max()) if is_known else None)
        batch = Batch(self.pages(slots), lens)
        if self.to_window is not None:
            window_table, window_slots = self.pages(self.to_window(slots)), self.to_window(step.out_cache_loc)
            batch = batch._replace(window_table=window_table, window_slots=window_slots)
        if mode.is_decode_or_idle():
            return batch
        if mode.is_target_verify():
            drafts = step.spec_info.draft_token_num
            offsets = torch.arange(0, (len(lens) + 1) * drafts, drafts, dtype=torch.int32, device=lens.device)
            tree = tree_of(step.spec_info, lens) if self.has_trees else None
            return batch._replace(
                kv_lens=lens + drafts, q_offsets=offsets, tree_mask=tree, width=drafts, longest=drafts
            )
        offsets = pad(step.extend_seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
        has_prefix = step.extend_prefix_lens_cpu is None or any(step.extend_prefix_lens_cpu)
        return batch._replace(q_offsets=offsets, width=None, longest=len(step.out_cache_loc), has_prefix=has_prefix)

    def first_slots(self, requests: Tensor, longest: int | None = None) -> Tensor:
        """Of the requests' pages. At a page size of 1, whole rows would be most of a short step's traffic."""
        return self.req_to_token[requests, : longest if longest is None else max(longest, 1) : self.page_size]

    def pages(self, first_slots: Tensor) -> Tensor:
        return (first_slots if self.page_size == 1 else first_slots // self.page_size).int()


class GraphBuffers:
    """The fixed addresses at which all of a back end's graphs find their batch."""

    def __init__(self, reader: BatchReader, requests: int, tokens: int) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return reader.req_to_token.new_zeros(shape, dtype=dtype)

        table = requests, ceil_div(reader.req_to_token.shape[1], reader.page_size)
        self._buffers = {"page_table": zeros(*table), "kv_lens": zeros(requests), "q_offsets": zeros(requests + 1)}
        if reader.has_trees:
            self._buffers["tree_mask"] = zeros(tokens, tokens // requests, dtype=torch.bool)
        if reader.to_window is not None:
            self._buffers |= {"window_table": zeros(*table), "window_slots": zeros(tokens, dtype=torch.int64)}

    def hold(self, batch: Batch) -> Batch:
        """A batch of one size always gets the same views."""
        held: dict[str, Any] = {}
        for name, buffer in self._buffers.items():
            if (values := getattr(batch, name)) is None:
                continue
            held[name] = buffer[: len(values)]
            if name == "window_slots":  # SGLang gives the slots without the graph's padding
                held[name] = buffer[: len(batch.kv_lens) * batch.longest].fill_(-1)
            buffer[tuple(map(slice, values.shape))].copy_(values)
        return batch._replace(**held)
