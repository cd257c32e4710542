"""The interface that SGLang's runners and layers call."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from rapt.integrations.sglang.attention import LayerAttention
from rapt.integrations.sglang.batch import Batch, BatchReader, GraphBuffers
from rapt.integrations.sglang.step import Step
from rapt.integrations.sglang.trees import tree_of, unread_mask
from rapt.problem.errors import UnsupportedError


class RaptBackend(AttentionBackend):
    needs_cpu_seq_lens = False
    requires_eager_metadata = True  # how much of the table is copied depends on the host's lengths
    verify_mask: Any = None

    def __init__(self, runner: Any, layers: dict[Any, LayerAttention]) -> None:
        super().__init__()
        # SGLang's models and wrappers read these.
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.data_type = self.kv_cache_dtype = runner.kv_cache_dtype
        self.max_context_len = runner.model_config.context_len

        self._layers, self._reader, self._model = layers, BatchReader(runner), runner.model_config
        self.batch: Batch
        if not (runner.spec_algorithm.is_none() or runner.is_draft_worker or self._reader.has_trees):
            self.verify_mask = unread_mask(runner)
        if get_exec().graph.enable_torch_compile:  # each layer's plan would break the graph several times
            self.forward_extend = self.forward_decode = torch.compiler.disable(self._forward)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if not forward_batch.forward_mode.is_idle():
            self.batch = self._reader.read(forward_batch)
            self.init_forward_metadata_in_graph(forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._buffers = GraphBuffers(self._reader, max_bs, max_num_tokens)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        self.batch = self._buffers.hold(self._reader.read(forward_batch))

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self.forward_metadata = Step(self.batch, self._reader.page_size)

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """A graph's batch may have been read on another stream, before the drafts were there. Others come later."""
        if self._reader.has_trees and cuda_graph_bs is not None and spec_info.draft_token.numel():
            assert self.batch.tree_mask is not None
            self.batch.tree_mask.copy_(tree_of(spec_info, self.batch.kv_lens - spec_info.draft_token_num))

    def _forward(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        if given := [name for name, value in others.items() if value is not None]:
            raise UnsupportedError(f"this model gives its attention {', '.join(given)}, which Rapt's back end lacks")
        if (attention := self._layers.get(layer)) is None:
            raise UnsupportedError(f"Rapt's back end did not find attention layer {layer.layer_id} in the model")
        tokens, heads = len(q), layer.tp_q_head_num
        if q_rope is not None:
            q = torch.cat([q.unflatten(-1, (heads, -1)) if q.dim() == 2 else q, q_rope], -1)
        if k is not None and k_rope is not None:
            k = torch.cat([k, k_rope], -1)
        # A piecewise graph has a place for the result.
        out = getattr(forward_batch, "_attn_output", None)
        shape, dtype = (tokens, heads, layer.v_head_dim), self._model.dtype if q.itemsize == 1 else q.dtype
        out = q.new_empty(shape, dtype=dtype) if out is None else out.view(shape)
        q, slots = q.reshape(tokens, heads, layer.qk_head_dim), forward_batch.out_cache_loc if save_kv_cache else None
        attention.run(self.forward_metadata, q, k, v, slots, sinks, out)
        return out.flatten(1)

    forward_extend: Any = _forward
    forward_decode: Any = _forward
