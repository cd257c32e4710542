"""The ragged prefill wrapper of `flashinfer.prefill`."""

from functools import partialmethod
from typing import Any, cast

import torch
from torch import Tensor

from rapt.integrations._flashinfer.custom_mask import as_mask_mod
from rapt.integrations._flashinfer.lse import LseRequest
from rapt.integrations._flashinfer.metadata import check_no_gaps, host_offsets
from rapt.integrations._flashinfer.ragged_runner import RaggedRunner
from rapt.integrations._flashinfer.settings import DataType, PagedCache, check_scores, check_shapes, is_invariant
from rapt.integrations._flashinfer.wrapper import (
    NO_JIT,
    NO_MASK,
    Wrapper,
    refuse_extras,
    refuse_multi_item_scoring,
    refuse_scale_factors,
)
from rapt.integrations._refusals import refuse
from rapt.integrations._scalars import flag, number
from rapt.problem.errors import UnsupportedError


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper[RaggedRunner]):
    """Prefill over keys and values that are packed like the queries: `plan` once a step, then `run` for each layer."""

    _sinks: Tensor | None = None  # `run` has no argument for them, so FlashInfer's callers set this

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        variant_owns_mask: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        refuse(NO_JIT, jit_args=jit_args, jit_kwargs=jit_kwargs or None, variant_owns_mask=variant_owns_mask or None)
        if use_cuda_graph:
            refuse(NO_MASK, custom_mask_buf=custom_mask_buf)
        buffers = {"qo_indptr_buf": qo_indptr_buf, "kv_indptr_buf": kv_indptr_buf}
        self._runner = RaggedRunner(float_workspace_buffer, kv_layout, use_cuda_graph, buffers)
        self._batch_invariant = flag("batch_invariant", batch_invariant)

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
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
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: Tensor | None = None,
        o_indptr: Tensor | None = None,
        qo_indptr_cpu: Tensor | None = None,
        kv_indptr_cpu: Tensor | None = None,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        has_sinks: bool | None = None,
    ) -> None:
        """Takes a copy of the step's offsets and mask. It waits for the GPU, unless the offsets are on the host."""
        refuse("the wrapper takes only the unpacked custom_mask", packed_custom_mask=packed_custom_mask)
        if self.is_cuda_graph_enabled:
            refuse(NO_MASK, custom_mask=custom_mask)
        refuse_multi_item_scoring(prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len, max_item_len_ptr)
        refuse_scale_factors(use_token_head_sf)
        sizes = num_qo_heads, num_kv_heads, head_dim_qk, head_dim_qk if head_dim_vo is None else head_dim_vo, 1
        shapes = check_shapes(sizes, q_data_type, kv_data_type, o_data_type)
        invariant = is_invariant(fixed_split_size, disable_split_kv) or self._batch_invariant
        causal = causal if custom_mask is None else False  # the mask takes its place
        scores = check_scores(
            shapes.dim, causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, invariant, has_sinks
        )

        q_offsets = host_offsets("qo_indptr", qo_indptr if qo_indptr_cpu is None else qo_indptr_cpu)
        batch = len(q_offsets) - 1
        kv_offsets = host_offsets("kv_indptr", kv_indptr if kv_indptr_cpu is None else kv_indptr_cpu, batch)
        check_no_gaps("seq_lens_q", seq_lens_q, "qo_indptr", q_offsets)
        check_no_gaps("seq_lens", seq_lens, "kv_indptr", kv_offsets)
        for name, given, like, offsets in (("v", v_indptr, "kv", kv_offsets), ("o", o_indptr, "qo", q_offsets)):
            if given is not None and not torch.equal(host_offsets(f"{name}_indptr", given, batch), offsets):
                raise UnsupportedError(f"{name}_indptr differs from {like}_indptr; they must be equal")
        mask_mod = None if custom_mask is None else as_mask_mod(custom_mask, q_offsets, kv_offsets.diff(), self.device)
        self._runner.plan(q_offsets, kv_offsets, shapes, scores, mask_mod)

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Any,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        o_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """One layer's output, [tokens, heads, v_dim], or with return_lse (output, LSE)."""
        refuse_extras(args, kv_cache_sf)
        given = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale, "o_scale": o_scale}
        of_q, of_k, of_v, of_out = (1.0 if scale is None else number(name, scale) for name, scale in given.items())
        if of_out == 0:
            raise ValueError("o_scale is 0; the output is divided by it")
        request = LseRequest(lse, return_lse, lse_base, lse_layout)
        return self._runner.run(q, k, v, (of_q * of_k, of_v / of_out), out, request, self._sinks)

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Tensor:
        """`run` with these options, defaults included, in place of the plan's until the next `plan`."""
        self._runner.rescore(causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        return cast(Tensor, self.run(q, k, v))

    def forward_return_lse(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`forward` that returns (output, LSE)."""
        self._runner.rescore(causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        return cast(tuple[Tensor, Tensor], self.run(q, k, v, return_lse=True))
