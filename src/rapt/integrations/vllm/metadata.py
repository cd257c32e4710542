"""A step's metadata, for one group of layers that share a page table."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from rapt.integrations._step_plans import StepPlans
from rapt.integrations.vllm.context_parallel import Shard
from rapt.integrations.vllm.multimodal import Ranges, token_ranges
from rapt.integrations.vllm.releases import is_sharded
from rapt.integrations.vllm.startup import compile_ahead
from rapt.problem.errors import UnsupportedError


@dataclass
class RaptMetadata:
    """The fields have FlashAttention's names, which models and KV connectors read."""

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool | Tensor
    mm_prefix_range_tensor: Ranges | None  # Gemma 4 clears it, by this name, for layers that stay causal
    plans: StepPlans
    shard: Shard | None  # with it, the plans are over this rank's keys from earlier steps


def one_token_each(config: Any, longest_query: int, tokens: int, requests: int) -> bool:
    """Whether a step may go without query offsets, which gives it decode's tiles.

    Not where a graph that is captured on such a step may be replayed on longer queries.
    """
    mixes = config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
    return longest_query == 1 and tokens == requests and not mixes and config.speculative_config is None


class RaptMetadataBuilder(AttentionMetadataBuilder):
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if vllm_config.model_config.rswa_window is not None:
            raise UnsupportedError("this model has reference sliding-window attention, which Rapt's back end lacks")
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        shared_out = [layer for layer in layers if layer.impl.has_cache and layer.impl.dcp_world_size > 1]
        self.shard = Shard(vllm_config, shared_out, device) if shared_out and is_sharded(kv_cache_spec) else None
        compile_ahead(self, layer_names)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        # An image's ranges are new tensors in every step.
        has_ranges = vllm_config.model_config.is_mm_prefix_lm
        return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE if has_ranges else AttentionCGSupport.ALWAYS

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> RaptMetadata:
        step = common_attn_metadata
        requests, tokens = step.num_reqs, step.num_actual_tokens
        offsets, lens = step.query_start_loc[: requests + 1], step.seq_lens[:requests]
        table = step.block_table_tensor[:requests]
        causal = step.causal[:requests] if isinstance(step.causal, Tensor) else step.causal
        ranges = None
        if causal is True and step.max_query_len > 1:
            ranges = token_ranges(step.mm_req_doc_ranges, offsets, lens, tokens)
        is_decode = one_token_each(self.vllm_config, step.max_query_len, tokens, requests)
        keys, mask = (lens, causal) if self.shard is None else (self.shard.older_keys(offsets, lens), False)
        plans = StepPlans(table, keys, q_offsets=None if is_decode else offsets, causal=mask)
        sizes = tokens, step.max_query_len, step.max_seq_len
        return RaptMetadata(*sizes, offsets, lens, table, step.slot_mapping, causal, ranges, plans, self.shard)

    def update_draft_decode_metadata(self, metadata: RaptMetadata) -> None:
        if self.shard is not None:
            self.shard.older_keys(metadata.query_start_loc, metadata.seq_lens)
        metadata.plans.clear()
