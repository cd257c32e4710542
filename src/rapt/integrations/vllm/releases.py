"""All that differs between the releases of vLLM. Its back-end interface is private, and changes in most of them."""

from typing import Any

import vllm
from torch import Tensor

from rapt.problem.errors import UnsupportedError

SUPPORTED = ("0.26", "0.36")


def check_release() -> None:
    if ".".join(vllm.__version__.split(".")[:2]) not in SUPPORTED:
        raise UnsupportedError(
            f"vLLM {vllm.__version__} is installed, and Rapt's back end supports {' and '.join(SUPPORTED)}; "
            "install one of those, or select another attention back end"
        )


class CacheShape:
    """0.26 asks the back end. 0.36 gives every one the same axes, in any order that it likes."""

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        if get_kv_cache_layout() == "NHD":
            return (1, 0, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)
        return (1, 2, 0, 3, 4) if include_num_layers_dimension else (0, 1, 2, 3)


def dcp_reduction(comm_backend: str) -> Any:
    """vLLM's merge of the ranks' (output, LSE), which leaves each rank its own heads."""
    if vllm.__version__.startswith("0.26."):
        from vllm.v1.attention.ops.common import cp_lse_ag_out_rs
        from vllm.v1.attention.ops.dcp_alltoall import dcp_a2a_lse_reduce
    else:
        from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce
    return dcp_a2a_lse_reduce if comm_backend == "a2a" else cp_lse_ag_out_rs


def is_sharded(spec: Any) -> bool:
    """Under decode context parallelism. 0.36 may keep a whole cache, such as a draft's, on every rank."""
    return getattr(spec, "dcp_sharded", True)


def context_offsets(prefill: Any, chunk: Any, chunk_idx: int | None) -> tuple[Tensor, Tensor]:
    """Of the queries and the keys in a chunk of MLA's context. 0.26 numbers its chunks, and each has every query."""
    if chunk is None:
        return prefill.query_start_loc, prefill.chunked_context.cu_seq_lens[chunk_idx]
    return chunk.query_start_loc, chunk.cu_seq_lens
