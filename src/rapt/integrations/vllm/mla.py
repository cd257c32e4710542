"""Multi-head latent attention. vLLM decodes over the latent cache, and prefills over keys that it has expanded."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend

import rapt
from rapt.integrations._step_plans import StepPlans
from rapt.integrations.vllm.backend import Capabilities
from rapt.integrations.vllm.metadata import one_token_each
from rapt.integrations.vllm.releases import context_offsets
from rapt.integrations.vllm.startup import compile_latent_ahead
from rapt.problem.errors import UnsupportedError
from rapt.problem.memory import VECTOR_BYTES


class RaptMLABackend(Capabilities, MLACommonBackend):
    supported_kv_cache_dtypes = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type:
        return RaptMLAImpl

    @staticmethod
    def get_builder_cls() -> type:
        return RaptMLAMetadataBuilder


@dataclass
class RaptMLAMetadata(MLACommonMetadata):
    plans: StepPlans | None = field(default=None, init=False)


class RaptMLAMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, RaptMLAMetadata)
        if envs.VLLM_BATCH_INVARIANT:
            # vLLM's prefill rounds otherwise than its decode, and cuts a context by the batch. So all tokens decode.
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        compile_latent_ahead(self, layer_names)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> RaptMLAMetadata:
        step = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if step.decode is not None:  # those requests come first
            sizes = min(self.reorder_batch_threshold, step.max_query_len), step.num_decode_tokens, step.num_decodes
            offsets = None if one_token_each(self.vllm_config, *sizes) else step.query_start_loc[: step.num_decodes + 1]
            step.plans = StepPlans(step.decode.block_table, step.decode.seq_lens, q_offsets=offsets, causal=True)
        return step


class RaptMLAImpl(MLACommonImpl):
    can_return_lse_for_decode = supports_dcp = True

    def __init__(self, **layer: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if layer[name]:
                raise UnsupportedError(f"this MLA layer has {name}, which vLLM's prefill would not pass on to Rapt")
        super().__init__(**layer)
        self.supports_quant_query_input = False
        self.is_invariant, ranks = bool(envs.VLLM_BATCH_INVARIANT), get_current_vllm_config().parallel_config
        if self.is_invariant and ranks.decode_context_parallel_size * ranks.prefill_context_parallel_size > 1:
            raise UnsupportedError("Rapt's back end cannot combine context parallelism with VLLM_BATCH_INVARIANT")
        # The layer picks its prefill back end next, so one flag selects Rapt for both.
        config, custom = get_current_vllm_config().attention_config, MLAPrefillBackendEnum.CUSTOM
        if config.mla_prefill_backend in (None, custom):
            register_mla_prefill_backend(custom, f"{__name__}.{RaptMLAPrefill.__name__}")
            config.mla_prefill_backend = custom

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        rows, q_rope = kv_c_and_k_pe_cache.unsqueeze(2), None
        if isinstance(q, tuple):
            q, q_rope = q[0], q[1] if q[1].shape[-1] else None
        options = {"scale": self.scale, "invariant": self.is_invariant}
        plan = attn_metadata.plans.plan(layer, (q.shape[1:], rows.dtype, self.scale), options)
        scale = None if rows.dtype == q.dtype else layer._k_scale
        with_lse = self.need_to_return_lse_for_decode
        caches = rows, rows[..., : self.kv_lora_rank]
        result = plan.run(q, *caches, k_scale=scale, v_scale=scale, q_rope=q_rope, return_lse=with_lse)
        return result if with_lse else (result, None)


class RaptMLAPrefill(MLAPrefillBackend):
    supported_dtypes = Capabilities.supported_dtypes
    get_name = staticmethod(Capabilities.get_name)

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise UnsupportedError("vLLM asked for a quantised output, which Rapt's back end does not give")
        offsets = self._prefill_metadata.query_start_loc
        return self.attend(q, k, v, offsets, offsets, causal=True, return_lse=return_softmax_lse, out=out)

    def run_prefill_context_chunk(
        self,
        *,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        chunk: Any = None,
        chunk_idx: int | None = None,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return self.attend(
            q, k, v, *context_offsets(self._prefill_metadata, chunk, chunk_idx), return_lse=True, out=out
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *offsets: Tensor, **options: Any) -> Any:
        # vLLM cuts all chunks' offsets from one tensor, and Triton would compile anew for each alignment.
        aligned = [own.clone() if own.data_ptr() % VECTOR_BYTES else own for own in offsets]
        result = rapt.varlen_attention(q, k, v, *aligned, scale=self.scale, **options)
        # vLLM's merge takes the LSE as [heads, tokens].
        return (result[0], result[1].T.contiguous()) if options["return_lse"] else result
