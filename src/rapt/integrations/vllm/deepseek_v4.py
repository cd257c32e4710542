"""vLLM's DeepSeek-V4 layer, with Rapt in FlashMLA's place. The caches, compressors and indexer stay vLLM's."""

from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention

import rapt
from rapt.dsv4.joining import join_lists
from rapt.integrations import flash_mla
from rapt.integrations._start_up import run_together
from rapt.integrations.vllm.startup import SPARSE_TOKENS
from rapt.problem.dsv4.formats import FORMATS
from rapt.problem.dsv4.records import RowList
from rapt.problem.errors import UnsupportedError

_FORMAT = FORMATS["dsv4"]


def in_place_of(chosen: type) -> type:
    if chosen is not DeepseekV4FlashMLAAttention:
        raise UnsupportedError(f"on this GPU DeepSeek-V4 runs {chosen.__name__}, and Rapt stands in for FlashMLA only")
    if envs.VLLM_BATCH_INVARIANT:
        raise UnsupportedError("VLLM_BATCH_INVARIANT is set, but vLLM's DeepSeek-V4 layer is not batch-invariant")
    return RaptDeepseekV4Attention


def _decode(*, tile_scheduler_metadata: object, **arguments: Any) -> tuple[Tensor, Tensor]:
    return flash_mla.flash_mla_with_kvcache(tile_scheduler_metadata=flash_mla.FlashMLASchedMeta(), **arguments)


def _prefill(
    *, q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, attn_sink: Tensor, topk_length: Tensor, out: Tensor
) -> None:
    """`flash_mla_sparse_fwd` without its statistics, which vLLM drops and the Hopper kernel does not give."""
    listed, offsets = join_lists(RowList(indices, topk_length, len(kv)))
    rapt.sparse_attention(q, kv[:, 0], listed, offsets=offsets, scale=sm_scale, sinks=attn_sink, out=out)


def _on_rapt(method: Any) -> Any:
    """A copy that finds Rapt's functions under FlashMLA's names. vLLM's own module is left as it is."""
    names = method.__globals__ | {"flash_mla_with_kvcache": _decode, "flash_mla_sparse_fwd": _prefill}
    return FunctionType(method.__code__, names, None, method.__defaults__, method.__closure__)


class RaptDeepseekV4Attention(DeepseekV4FlashMLAAttention):
    _forward_decode = _on_rapt(DeepseekV4FlashMLAAttention._forward_decode)
    _forward_prefill = _on_rapt(DeepseekV4FlashMLAAttention._forward_prefill)

    def forward_mqa(self, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
        if get_forward_context().attn_metadata is None:  # vLLM is starting, and measuring its memory
            (block_size,), ratio = self.backend_cls.get_supported_kernel_block_sizes(), self.compress_ratio
            page_sizes = self.swa_cache_layer.block_size, block_size // ratio if ratio > 1 else None
            compile_ahead(q.shape[1], q.dtype, q.device, self.scale, *page_sizes)
        super().forward_mqa(q, kv, positions, output)


@cache
def compile_ahead(
    heads: int, dtype: torch.dtype, device: torch.device, scale: float, page_size: int, extra_page_size: int | None
) -> None:
    zeros = partial(torch.zeros, device=device)

    def pool(page_size: int) -> Tensor:
        size = page_size * _FORMAT.row_bytes
        pages = zeros(2, size + -size % _FORMAT.row_stride, dtype=torch.uint8)  # padded, as vLLM's are
        return pages[:, :size].unflatten(1, (page_size, 1, -1))

    def attend(tokens: int, is_decode: bool) -> None:
        q, out = zeros(2, tokens, heads, _FORMAT.dim, dtype=dtype)
        indices, lengths = zeros(tokens, 1, 1024, dtype=torch.int32), zeros(tokens, dtype=torch.int32)
        shared: dict[str, Any] = {"indices": indices, "topk_length": lengths, "attn_sink": zeros(heads).float()}
        if not is_decode:
            return _prefill(q=q, kv=zeros(2, 1, _FORMAT.dim, dtype=dtype), sm_scale=scale, out=out, **shared)
        if extra_page_size is not None:
            shared |= {"extra_indices_in_kvcache": indices, "extra_topk_length": lengths}
            shared["extra_k_cache"] = pool(extra_page_size)
        shared |= {"block_table": None, "cache_seqlens": None, "tile_scheduler_metadata": None, "is_fp8_kvcache": True}
        shared |= {"head_dim_v": _FORMAT.dim, "softmax_scale": scale}
        _decode(q=q[:, None], k_cache=pool(page_size), out=out[:, None], **shared)
        return None

    run_together([partial(attend, n, is_decode) for n in SPARSE_TOKENS for is_decode in (True, False)], device)
