"""A scheduler's part, by hand: slots in shuffled pages, SGLang's batches, and graphs that replay as CUDA's would."""

from types import SimpleNamespace

import torch
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardBatch, ForwardMode
from torch.nn.functional import pad


class Requests:
    """They are known by their rows in SGLang's table, from 1."""

    def __init__(self, runner):
        self.runner, self.table, self.page_size = runner, runner.req_to_token_pool.req_to_token, runner.page_size
        self.lengths, self._reserved = [0] * len(self.table), [0] * len(self.table)
        pool = runner.token_to_kv_pool
        self._mapping = pool.full_to_swa_index_mapping if isinstance(pool, SWAKVPool) else None
        pools = [pool] if self._mapping is None else [pool.full_kv_pool, pool.swa_kv_pool]
        self._free = [(1 + torch.randperm(own.size // self.page_size)).tolist() for own in pools]

    def slots(self, row, start, count):
        while (end := self._reserved[row]) < start + count:
            full, *window = (free.pop() * self.page_size + torch.arange(self.page_size) for free in self._free)
            self.table[row, end : end + self.page_size] = full
            if window:
                self._mapping[full] = window[0]
            self._reserved[row] += self.page_size
        return self.table[row, start : start + count].long()

    def free_window(self, row, tokens):
        """As SGLang frees the pages that a window has left."""
        self._mapping[self.table[row, : max(tokens, 0) // self.page_size * self.page_size].long()] = 0

    def step(self, mode, counts, tokens=None, spec_info=None, host_lengths=True):
        """`counts` has each request's new tokens. Drafts that are only verified do not add to its length."""
        mode, rows, new = ForwardMode[mode], [*counts], [*counts.values()]
        older = [self.lengths[row] for row in rows]
        slots = torch.cat([self.slots(*each) for each in zip(rows, older, new, strict=True)])
        positions = torch.cat([start + torch.arange(count) for start, count in zip(older, new, strict=True)])
        fields = {}
        if not mode.is_target_verify():
            for row, count in counts.items():
                self.lengths[row] += count
        if not (mode.is_decode() or mode.is_target_verify()):
            lens = torch.tensor(new, dtype=torch.int32)
            fields = {"extend_seq_lens": lens, "extend_seq_lens_cpu": new, "extend_start_loc": lens.cumsum(0) - lens}
            fields |= {"extend_prefix_lens": lens.new_tensor(older), "extend_prefix_lens_cpu": older}
            fields |= {"extend_num_tokens": sum(new), "extend_logprob_start_lens_cpu": new}
        lens = torch.tensor([self.lengths[row] for row in rows])
        fields |= {"seq_lens_cpu": lens.clone() if host_lengths else None, "spec_info": spec_info}
        return forward_batch(self.runner, mode, torch.tensor(rows), lens, slots, positions, tokens, **fields)


def forward_batch(runner, mode, rows, lens, slots, positions, tokens=None, **fields):
    tokens = torch.zeros_like(positions) if tokens is None else tokens
    fields |= {"positions": positions, "spec_algorithm": runner.spec_algorithm}
    fields |= {"capture_hidden_mode": CaptureHiddenMode.NULL}
    return ForwardBatch(mode, len(rows), tokens, rows, lens, slots, int(lens.sum()), **fields)


class Graph:
    """A replay runs the captured part again, on the Python state of the capture: only tensors' contents are new."""

    def __init__(self, runner, backend, mode, requests, body, width=1, slots_each=None, spec_info=None):
        self.mode, self._backend, self._body = ForwardMode[mode], backend, body
        self._fill = getattr(backend, "attn_backends", [backend])[0].get_cuda_graph_seq_len_fill_value()
        rows, slots, positions = (torch.zeros(requests * n, dtype=torch.int64) for n in (1, slots_each or width, width))
        lens = torch.full_like(rows, self._fill)
        fields = {"seq_lens_cpu": lens.clone(), "spec_info": spec_info}
        self._static = forward_batch(runner, self.mode, rows, lens, slots, positions, **fields)
        backend.init_forward_metadata_out_graph(self._static, in_capture=True)
        self._state = dict(vars(backend))
        self._run()

    def _run(self, *arguments):
        self._backend.init_forward_metadata_in_graph(self._static)
        return self._body(self._static, *arguments)

    def replay(self, step, *arguments, after_reading=lambda: None):
        static, fields = self._static, {}
        for name in ("input_ids", "positions", "req_pool_indices", "seq_lens", "out_cache_loc"):
            buffer, values = getattr(static, name), getattr(step, name)
            fields[name] = buffer.copy_(
                pad(values, (0, len(buffer) - len(values)), value=self._fill * (name == "seq_lens"))
            )
        fields |= {"seq_lens_cpu": None if step.seq_lens_cpu is None else static.seq_lens.clone()}
        fields |= {"out_cache_loc": step.out_cache_loc, "spec_info": step.spec_info}  # these come unpadded
        view = SimpleNamespace(forward_mode=static.forward_mode, batch_size=static.batch_size, **fields)
        self._backend.init_forward_metadata_out_graph(view)
        after_reading()
        vars(self._backend).update(self._state)
        return self._run(*arguments)
