"""What vLLM asks of the back end before it builds a layer."""

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from rapt.integrations.vllm.attention import RaptImpl
from rapt.integrations.vllm.metadata import RaptMetadataBuilder
from rapt.integrations.vllm.releases import CacheShape
from rapt.problem.spec import MAX_HEAD_DIM


def _always(cls: type, *_: Any) -> bool:
    return True


class Capabilities:
    """Those that MLA shares."""

    supported_dtypes = (torch.float16, torch.bfloat16, torch.float32)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # it must be one of vLLM's own names

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]  # those that TMA can load, which is faster than gathering


class RaptBackend(Capabilities, CacheShape, AttentionBackend):
    supported_kv_cache_dtypes = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")
    forward_includes_kv_cache_update = False

    supports_attn_type: Any = classmethod(_always)
    supports_sliding_window = supports_sink = supports_non_causal = supports_mm_prefix = supports_attn_type
    supports_batch_invariance = supports_per_head_quant_scales = supports_attn_type

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= MAX_HEAD_DIM

    @staticmethod
    def get_impl_cls() -> type:
        return RaptImpl

    @staticmethod
    def get_builder_cls() -> type:
        return RaptMetadataBuilder
