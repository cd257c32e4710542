"""EAGLE's drafting: several decode steps, in each of which a request has `topk` branches."""

from typing import Any

import torch

from rapt.integrations.sglang.backend import RaptBackend
from rapt.integrations.sglang.batch import Batch, BatchReader, GraphBuffers
from rapt.integrations.sglang.startup import start
from rapt.problem.arithmetic import ceil_div


class RaptDraftBackend:
    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, topk: int, speculative_num_steps: int) -> None:
        self.topk, self.speculative_num_steps = topk, speculative_num_steps
        self._reader, layers = BatchReader(runner), start(runner)
        # The last step's drafts are not run.
        self.attn_backends = [RaptBackend(runner, layers) for _ in range(speculative_num_steps - 1)]

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._batch = self._branches(forward_batch)
        self.init_forward_metadata_in_graph(forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._buffers = GraphBuffers(self._reader, max_num_tokens, max_num_tokens)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        self._batch = self._buffers.hold(self._branches(forward_batch))

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        for drafted, backend in enumerate(self.attn_backends, 1):
            backend.batch = self._batch._replace(kv_lens=self._batch.kv_lens + drafted)
            backend.init_forward_metadata_in_graph(forward_batch)

    def _branches(self, step: Any) -> Batch:
        """A request for each branch, with its length before drafting.

        In SGLang's table each branch's pages follow the last one's, and start with a copy of the unfinished page.
        """
        topk, page_size, steps = self.topk, self._reader.page_size, self.speculative_num_steps
        requests, lens = (x[:, None].expand(-1, topk).flatten() for x in (step.req_pool_indices, step.seq_lens))
        table = self._reader.pages(self._reader.first_slots(requests))
        if topk > 1:
            older, last = lens.long()[:, None], table.shape[1] - 1
            branch = torch.arange(len(lens), device=lens.device)[:, None] % topk
            columns = older // page_size + torch.arange(ceil_div(page_size - 1 + steps, page_size), device=lens.device)
            own = columns + branch * ((older % page_size + (steps + page_size - 1)) // page_size)
            table.scatter_(1, columns.clamp(max=last), table.gather(1, own.clamp_(max=last)))
        return Batch(table, lens.to(torch.int32, copy=True))
