"""Stands in for vLLM's indexer, whose kernels are CUDA. It scores unrounded keys, as transformers does."""

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models import deepseek_v2
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend


class _Builder(AttentionMetadataBuilder):
    def __init__(self, *arguments):
        super().__init__(*arguments)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


def _pick(self, hidden_states, q, k, weights):
    if (metadata := get_forward_context().attn_metadata) is None:
        return
    step, (pages, page_size, _) = metadata[self.k_cache.prefix], self.k_cache.kv_cache.shape
    if not hasattr(self, "keys"):
        self.keys = k.new_zeros(pages, page_size, k.shape[1])
    self.keys.flatten(0, 1)[step.slot_mapping] = k
    self.topk_indices_buffer.fill_(-1)
    offsets = step.query_start_loc.tolist()
    for table, length, first, end in zip(step.block_table_tensor, step.seq_lens, offsets, offsets[1:], strict=False):
        keys = self.keys[table].flatten(0, 1)[:length]
        scores = ((q[first:end] @ keys.T).relu() * weights[first:end, :, None]).sum(1)
        is_ahead = torch.arange(length) > torch.arange(length - (end - first), length)[:, None]
        best, picks = scores.masked_fill(is_ahead, -torch.inf).topk(min(self.topk_tokens, length))
        self.topk_indices_buffer[first:end, : picks.shape[1]] = picks.masked_fill(best == -torch.inf, -1)


def install(monkeypatch):
    monkeypatch.setattr(DeepseekV32IndexerBackend, "get_builder_cls", lambda: _Builder)
    monkeypatch.setattr(SparseAttnIndexer, "forward", _pick)
    monkeypatch.setattr(deepseek_v2, "per_token_group_quant_fp8", lambda q, *_, **__: (q, q.new_ones(len(q))))
