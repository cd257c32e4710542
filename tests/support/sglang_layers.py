"""Feeds a runner's RadixAttention layers with random tensors, and holds their results to the oracle."""

from collections import defaultdict

import oracle
import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang_engine import context


def attention_layers(runner):
    return [module for module in runner.model.modules() if isinstance(module, RadixAttention)]


class Layers:
    """`expected` has the oracle's options for each layer, with `chunk` for chunked local attention."""

    def __init__(self, runner, expected):
        self.runner, self.layers, self.expected = runner, attention_layers(runner), expected
        self._rows = defaultdict(dict)  # each layer's true key and value, by SGLang's slot
        pool = runner.token_to_kv_pool
        for layer in self.layers:
            for buffer in pool.get_kv_buffer(layer.layer_id):
                buffer.fill_(torch.nan)

    def draw(self, tokens):
        """q, k and v of each layer. Scores are peaked, so that one wrong key shows."""

        def drawn(layer):
            heads = layer.tp_q_head_num, layer.tp_k_head_num, layer.tp_v_head_num
            q, k, v = (torch.randn(tokens, n * layer.head_dim).to(self.runner.dtype) for n in heads)
            return q * 3, k, v

        return [drawn(layer) for layer in self.layers]

    def forward(self, step, inputs=None, backend=None):
        inputs = inputs or self.draw(len(step.positions))
        with context(backend or self.runner.attn_backend, step):
            return [
                layer(*own, step, **{"sinks": options["sinks"]} if "sinks" in options else {})
                for layer, own, options in zip(self.layers, inputs, self.expected, strict=True)
            ]

    def run(self, step, counts, graph=None, rows=None, trees=None, **replay):
        """One step, eager or replayed with `rows` rows, checked. `trees` has a square mask for each request."""
        inputs = self.draw(rows or len(step.positions))
        if graph is None:
            self.runner.attn_backend.init_forward_metadata(step)
        results = self.forward(step, inputs) if graph is None else graph.replay(step, inputs, **replay)
        table, ends = self.runner.req_to_token_pool.req_to_token, step.positions + 1
        ends = ends[torch.tensor([*counts.values()]).cumsum(0) - 1]
        slots = [table[row, :end] for row, end in zip(counts, ends, strict=True)]
        self.check(inputs, results, step.out_cache_loc, slots, [*counts.values()], trees)
        return results

    def check(self, inputs, results, new_slots, slots, counts, trees=None):
        """Request i has `counts[i]` rows of q, and the keys in `slots[i]`."""
        for layer, (q, k, v), result, options in zip(self.layers, inputs, results, self.expected, strict=True):
            q, k, v, result = (x.unflatten(1, (-1, layer.head_dim)) for x in (q, k, v, result))
            known = self._rows[layer]
            k, v = self._stored(k, layer.k_scale), self._stored(v, layer.v_scale)
            known |= {slot: (k[i], v[i]) for i, slot in enumerate(new_slots.tolist())}
            first = 0
            for request, (own, count) in enumerate(zip(slots, counts, strict=True)):
                keys, values = map(torch.stack, zip(*(known[slot] for slot in own.tolist()), strict=True))
                mine = {"causal": True} | options
                if chunk := mine.pop("chunk", None):
                    mine["mask_mod"] = lambda b, h, query, key, chunk=chunk: query // chunk == key // chunk
                if trees:
                    depths = trees[request].sum(1) - 1
                    mine |= {"tree_mask": trees[request], "tree_positions": len(keys) - count + depths}
                rows = slice(first, first := first + count)
                name = f"request {request} of layer {layer.layer_id}"
                oracle.assert_matches(
                    result[rows], None, q[rows], keys, values, name=name, peaked=True, fewest_rows=16, **mine
                )

    def _stored(self, x, scale):
        dtype, scale = self.runner.kv_cache_dtype, 1.0 if scale is None else float(scale)
        return x if dtype == x.dtype else (x.float() / scale).to(dtype).float() * scale
