"""DeepSeek-V3.2's sparse MLA. Prefill and decode alike attend to the latent rows that vLLM's indexer has picked."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend, MLACommonMetadata
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, MLAAttentionImpl, MultipleOf

from rapt.dsv4 import csa_translate_pack
from rapt.integrations.flash_mla import FlashMLASchedMeta, flash_mla_with_kvcache
from rapt.integrations.vllm.backend import Capabilities
from rapt.integrations.vllm.startup import compile_sparse_ahead
from rapt.problem.dsv4.formats import FORMATS
from rapt.problem.errors import UnsupportedError

_FORMAT, _FP8 = FORMATS["dsv32"], "fp8_ds_mla"


class RaptSparseMLABackend(Capabilities, MLACommonBackend):
    supported_kv_cache_dtypes = ("auto", "float16", "bfloat16", _FP8)

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [_FORMAT.dim]

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(64)]  # the indexer's

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        reasons = super().validate_configuration(**layer)
        if layer["kv_cache_dtype"] in ("fp8", "fp8_e4m3"):  # vLLM renames it for its own back end only
            reasons.append(f"for sparse MLA in FP8, set kv_cache_dtype to {_FP8}")
        if envs.VLLM_BATCH_INVARIANT:
            reasons.append("the picks of vLLM's indexer are not batch-invariant")
        return reasons

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, block_size, _FORMAT.row_bytes if cache_dtype_str == _FP8 else head_size

    @staticmethod
    def get_impl_cls() -> type:
        return RaptSparseMLAImpl

    @staticmethod
    def get_builder_cls() -> type:
        return RaptSparseMLAMetadataBuilder


@dataclass(kw_only=True)
class RaptSparseMLAMetadata(MLACommonMetadata):
    block_table: Tensor
    req_id_per_token: Tensor
    list_offsets: Tensor  # token t's picks start at t * topk
    zeros: Tensor


class RaptSparseMLAMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        widths = {layers[name].impl.topk_indices_buffer.shape[1] for name in layer_names}
        if len(widths) > 1:
            raise UnsupportedError(f"this model's layers pick {sorted(widths)} rows; Rapt's back end needs one number")
        # Graphs read these, so they never move.
        most = vllm_config.scheduler_config.max_num_batched_tokens
        self._tokens = torch.arange(most + 1, dtype=torch.int32, device=device)
        self._owners, self._zeros = torch.zeros_like(self._tokens), torch.zeros_like(self._tokens)
        self._list_offsets = self._tokens * widths.pop()
        compile_sparse_ahead(self, layer_names)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        step = common_attn_metadata
        requests, tokens = step.num_reqs, step.num_actual_tokens
        shared = {name: getattr(step, name) for name in ("num_reqs", "max_query_len", "max_seq_len", "slot_mapping")}
        # vLLM gives what it counts as decode to `forward_mqa`.
        shared |= {"num_actual_tokens": tokens, "num_decodes": requests, "num_decode_tokens": tokens, "num_prefills": 0}
        metadata = RaptSparseMLAMetadata(
            **shared | {"query_start_loc": step.query_start_loc[: requests + 1]},
            block_table=step.block_table_tensor[:requests],
            req_id_per_token=self._owners[:tokens],
            list_offsets=self._list_offsets,
            zeros=self._zeros,
        )
        self.update_draft_decode_metadata(metadata)
        return metadata

    def update_draft_decode_metadata(self, metadata: RaptSparseMLAMetadata) -> None:
        """Finds each token's request. Padding goes to the last."""
        owners, starts = metadata.req_id_per_token, metadata.query_start_loc[1:-1]
        torch.searchsorted(starts, self._tokens[: len(owners)], right=True, out_int32=True, out=owners)


class RaptSparseMLAImpl(MLAAttentionImpl):
    is_sparse = True
    supports_dense_mha_prefill = supports_dcp = supports_pcp = False

    def __init__(self, *, indexer: Any = None, topk_indices_buffer: Tensor | None = None, **layer: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap", "sinks"):
            if layer.get(name) is not None:
                raise UnsupportedError(f"this sparse MLA layer has {name}, which Rapt's back end lacks")
        if self.dcp_world_size > 1:
            raise UnsupportedError("Rapt's back end has no context parallelism for sparse MLA")
        self.num_heads, self.head_size, self.scale = layer["num_heads"], layer["head_size"], float(layer["scale"])
        self.kv_lora_rank, self.kv_cache_dtype = layer["kv_lora_rank"], layer["kv_cache_dtype"]
        self._indexer, self._picks = indexer, topk_indices_buffer

    @property
    def topk_indices_buffer(self) -> Any:
        """Looked up each time, since vLLM gives a draft's indexer the target's buffer after building both."""
        return self._picks if self._indexer is None else self._indexer.topk_indices_buffer

    @topk_indices_buffer.setter
    def topk_indices_buffer(self, picks: Tensor) -> None:
        self._indexer, self._picks = None, picks

    def record_logical_topk_ready(self) -> None:
        """For back ends that translate the picks on another stream."""

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        rows = self.pool_rows(len(q), kv_c_and_k_pe_cache.shape[1], attn_metadata)
        arguments = q[:, None], kv_c_and_k_pe_cache.unsqueeze(2), None, None, self.kv_lora_rank, FlashMLASchedMeta()
        out, _ = flash_mla_with_kvcache(
            *arguments, softmax_scale=self.scale, is_fp8_kvcache=self.kv_cache_dtype == _FP8, indices=rows[:, None]
        )
        return out[:, 0], None

    def pool_rows(self, tokens: int, page_size: int, step: RaptSparseMLAMetadata) -> Tensor:
        """[tokens, topk], from the picks, which are positions in each token's request. -1 stays."""
        picks = self.topk_indices_buffer[:tokens]
        rows = picks.new_empty(picks.shape)
        csa_translate_pack(
            topk_local=picks,
            block_tables=step.block_table,
            positions=step.zeros,
            kv_indptr_csa=step.list_offsets,
            batch_id_per_token=step.req_id_per_token,
            skip_prefix_len_per_token=step.zeros,
            kv_indices_csa=rows.view(-1),
            swa_pages=0,
            csa_block_capacity=page_size,
        )
        return rows
