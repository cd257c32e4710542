"""One layer's cache write and attention."""

from typing import Any

import torch
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_exec
from torch import Tensor

import rapt
from rapt.integrations.sglang.step import Step
from rapt.problem.errors import UnsupportedError


class LayerAttention:
    """For one `RadixAttention`. An MLA model has two in a layer: over the latent cache, and over expanded keys."""

    def __init__(self, runner: Any, layer: Any) -> None:
        self.layer, self._pool, self._page_size = layer, runner.token_to_kv_pool, runner.page_size
        self._is_latent = runner.use_mla_backend
        rows = self._pool.get_key_buffer(layer.layer_id)
        self.is_expanded = self._is_latent and (layer.tp_k_head_num, layer.qk_head_dim) != rows.shape[-2:]
        # A model writes part of a latent cache itself, and without a scale.
        self._has_scales = rows.itemsize == 1 and not self._is_latent

        causal = layer.attn_type == AttentionType.DECODER
        left = layer.sliding_window_size if layer.sliding_window_size > -1 else None
        self._options = {"softcap": layer.logit_cap or None, "causal": causal}
        self._options["window"] = left, 0 if causal else left
        self._options["invariant"] = get_exec().deterministic.enable_deterministic_inference
        self._in_window_pool = isinstance(self._pool, SWAKVPool) and self._pool.layers_mapping[layer.layer_id][1]
        self._keys = self._in_window_pool, (layer.use_irope and runner.attention_chunk_size) or None, left is not None
        shapes = layer.tp_q_head_num, layer.tp_k_head_num, layer.qk_head_dim, layer.v_head_dim, rows.dtype
        self.kind = *shapes, *self._options.values(), *self._keys

    def run(
        self, step: Step, q: Tensor, k: Tensor | None, v: Tensor | None, slots: Tensor | None, sinks: Any, out: Tensor
    ) -> None:
        """Tensors are [tokens, heads, dim]. Without `slots`, the new keys are in the cache already."""
        layer = self.layer
        scale = self._options["scale"] = float(layer.scaling)  # transformers' models set it as they call
        if self.is_expanded:
            return self._run_expanded(step, q, k, v, slots, sinks, out)
        caches = self._caches()
        scales = {"k_scale": layer.k_scale, "v_scale": layer.v_scale} if self._has_scales else {}
        if slots is not None and k is not None:
            slots = step.batch.window_slots if self._in_window_pool else slots
            v = k[..., : layer.v_head_dim] if self._is_latent else v
            assert slots is not None and v is not None
            if len(slots) != len(k):  # either may be padded
                slots, k, v = (x[: min(len(slots), len(k))] for x in (slots, k, v))
            rapt.write_kv(k, v, *caches, slots, **scales)
        if (width := step.batch.width) is not None and (rows := width * len(step.batch.kv_lens)) < len(q):
            out[rows:] = 0  # data-parallel ranks pad a batch after it is read
            q, out = q[:rows], out[:rows]
        plan = step.plans(*self._keys).plan(layer, (self.kind, scale), self._options)
        plan.run(q, *caches, sinks=sinks, out=out, **scales)

    def _run_expanded(
        self, step: Step, q: Tensor, k: Any, v: Any, slots: Tensor | None, sinks: Any, out: Tensor
    ) -> None:
        if step.batch.has_prefix or slots is not None:
            raise UnsupportedError("Rapt's back end takes MLA's expanded keys only for a prompt without a prefix")
        offsets = step.batch.q_offsets
        assert offsets is not None
        rapt.varlen_attention(q, k, v, offsets, offsets, sinks=sinks, out=out, **self._options)

    def _caches(self) -> tuple[Tensor, Tensor]:
        """Fetched for every call, since the pool may first wait for this layer to arrive from the host."""
        keys = self._paged(self._pool.get_key_buffer(self.layer.layer_id))
        if self._is_latent:
            return keys, keys[..., : self.layer.v_head_dim]
        return keys, self._paged(self._pool.get_value_buffer(self.layer.layer_id))

    def _paged(self, rows: Tensor) -> Tensor:
        """SGLang's is [slots, kv_heads, dim], or [pages, kv_heads, page_size, dim]."""
        if rows.dim() == 4:
            return torch.transpose(rows, 1, 2)
        if spare := len(rows) % self._page_size:
            rows = rows[:-spare]
        return rows.view(-1, self._page_size, *rows.shape[1:])
