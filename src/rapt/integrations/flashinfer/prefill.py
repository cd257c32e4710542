"""The prefill wrappers of `flashinfer.prefill`."""

from functools import partialmethod
from typing import Any, cast

from torch import Tensor

from rapt.integrations._flashinfer.custom_mask import as_mask_mod
from rapt.integrations._flashinfer.lse import LseRequest
from rapt.integrations._flashinfer.metadata import Csr, check_no_gaps, convert
from rapt.integrations._flashinfer.runner import Runner
from rapt.integrations._flashinfer.settings import (
    DataType,
    PagedCache,
    check_scores,
    check_shapes,
    is_invariant,
)
from rapt.integrations._flashinfer.wrapper import (
    NO_JIT,
    NO_MASK,
    PagedWrapper,
    refuse_extras,
    refuse_multi_item_scoring,
    refuse_scale_factors,
)
from rapt.integrations._refusals import refuse
from rapt.integrations._scalars import flag
from rapt.integrations.flashinfer.ragged import BatchPrefillWithRaggedKVCacheWrapper
from rapt.problem.tensors import INDEX_DTYPES, check_tensor

__all__ = ["BatchPrefillWithPagedKVCacheWrapper", "BatchPrefillWithRaggedKVCacheWrapper"]


class BatchPrefillWithPagedKVCacheWrapper(PagedWrapper):
    """Any mix of prefill and decode over a paged cache, used like `BatchDecodeWithPagedKVCacheWrapper`."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        variant_owns_mask: bool = False,
        max_total_num_rows: int | None = None,
        *,
        batch_invariant: bool = False,
        max_pages: int | None = None,
    ) -> None:
        refuse(NO_JIT, jit_args=jit_args, jit_kwargs=jit_kwargs or None, variant_owns_mask=variant_owns_mask or None)
        if use_cuda_graph:  # FlashInfer then applies whatever the buffer holds, even if `plan` was given no mask
            refuse(NO_MASK, custom_mask_buf=custom_mask_buf)
        buffers = {
            "paged_kv_indptr_buf": paged_kv_indptr_buf,
            "paged_kv_indices_buf": paged_kv_indices_buf,
            "paged_kv_last_page_len_buf": paged_kv_last_page_len_buf,
            "qo_indptr_buf": qo_indptr_buf,
        }
        self._runner = Runner(float_workspace_buffer, kv_layout, use_cuda_graph, buffers, max_pages, max_total_num_rows)
        self._batch_invariant = flag("batch_invariant", batch_invariant)

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DataType = "float16",
        kv_data_type: DataType | None = None,
        o_data_type: DataType | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Takes a copy of the step's metadata and mask, which may be on the host."""
        refuse("the wrapper takes only the unpacked custom_mask", packed_custom_mask=packed_custom_mask)
        if self._runner.buffers is not None:
            refuse(NO_MASK, custom_mask=custom_mask)
        refuse_multi_item_scoring(prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len, max_item_len_ptr)
        refuse_scale_factors(use_token_head_sf, v_sf_swizzled)
        sizes = num_qo_heads, num_kv_heads, head_dim_qk, head_dim_qk if head_dim_vo is None else head_dim_vo, page_size
        shapes = check_shapes(sizes, q_data_type, kv_data_type, o_data_type)
        invariant = is_invariant(fixed_split_size, disable_split_kv) or self._batch_invariant
        causal = causal if custom_mask is None else False  # the mask takes its place
        scores = check_scores(
            shapes.dim, causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, invariant, has_sinks
        )
        check_tensor("qo_indptr", qo_indptr, INDEX_DTYPES)
        csr = Csr(paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, qo_indptr)
        checked = convert(csr, shapes.page_size, block_tables, seq_lens)
        _, kv_lens, q_offsets = checked.requests
        assert q_offsets is not None
        check_no_gaps("seq_lens_q", seq_lens_q, "qo_indptr", q_offsets)
        mask_mod = None if custom_mask is None else as_mask_mod(custom_mask, q_offsets, kv_lens, self.device)
        self._runner.plan(csr, checked, shapes, scores, mask_mod)

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *args: Any,
        q_scale: float | Tensor | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        kv_cache_sf: PagedCache | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """One layer's output, [tokens, heads, v_dim], or with return_lse (output, LSE). The cache is read in place."""
        refuse_extras(args, kv_cache_sf)
        scales, request = (q_scale, k_scale, v_scale), LseRequest(lse, return_lse, lse_base, lse_layout)
        return self._runner.run(q, paged_kv_cache, scales, out, request, window_left, sinks)

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Tensor:
        """`run` with these options, defaults included, in place of the plan's until the next `plan`."""
        self._runner.rescore(causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        return cast(Tensor, self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale))

    def forward_return_lse(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`forward` that returns (output, LSE)."""
        self._runner.rescore(causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        return cast(
            tuple[Tensor, Tensor], self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=True)
        )
