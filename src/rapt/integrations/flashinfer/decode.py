"""The decode wrappers of `flashinfer.decode`."""

from functools import partialmethod
from typing import Any, cast

from torch import Tensor

from rapt.integrations._flashinfer.lse import LseRequest
from rapt.integrations._flashinfer.metadata import Csr, convert
from rapt.integrations._flashinfer.runner import Runner
from rapt.integrations._flashinfer.settings import (
    DataType,
    PagedCache,
    check_scores,
    check_shapes,
    is_invariant,
)
from rapt.integrations._flashinfer.wrapper import NO_JIT, PagedWrapper, refuse_extras, refuse_scale_factors
from rapt.integrations._refusals import refuse
from rapt.integrations._scalars import count, flag


class BatchDecodeWithPagedKVCacheWrapper(PagedWrapper):
    """Decode over a paged cache: `plan` once a step, then `run` for each layer.

    With use_cuda_graph, `run` can be captured, and each later `plan` updates what the graph reads. `max_pages`, which
    FlashInfer lacks, then bounds one request's pages.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        *,
        batch_invariant: bool = False,
        max_pages: int | None = None,
    ) -> None:
        refuse(NO_JIT, jit_args=jit_args, jit_kwargs=jit_kwargs or None)
        buffers = {
            "paged_kv_indptr_buffer": paged_kv_indptr_buffer,
            "paged_kv_indices_buffer": paged_kv_indices_buffer,
            "paged_kv_last_page_len_buffer": paged_kv_last_page_len_buffer,
        }
        self._runner = Runner(float_workspace_buffer, kv_layout, use_cuda_graph, buffers, max_pages)
        self._batch_invariant = flag("batch_invariant", batch_invariant)
        self._use_tensor_cores = bool(use_tensor_cores) or backend in ("trtllm-gen", "cute-dsl")

    @property
    def use_tensor_cores(self) -> bool:
        return self._use_tensor_cores

    @property
    def resolved_backend(self) -> str:
        return "rapt"

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DataType | None = "float16",
        kv_data_type: DataType | None = None,
        o_data_type: DataType | None = None,
        data_type: DataType | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
        is_causal: bool | None = None,
        use_token_head_sf: bool = False,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Takes a copy of the step's metadata, which may be on the host.

        Several tokens a request are causal, unless is_causal is False or window_right is not 0.
        """
        refuse_scale_factors(use_token_head_sf, v_sf_swizzled)
        count("q_len_per_req", q_len_per_req, least=1)  # `run` takes it from q
        q_type, kv_type = (data_type if given is None else given for given in (q_data_type, kv_data_type))
        shapes = check_shapes((num_qo_heads, num_kv_heads, head_dim, head_dim, page_size), q_type, kv_type, o_data_type)
        invariant = is_invariant(fixed_split_size, disable_split_kv) or self._batch_invariant
        right = count("window_right", window_right, least=-1)
        causal = right == 0 and (is_causal is None or flag("is_causal", is_causal))
        scores = check_scores(
            shapes.dim,
            causal,
            pos_encoding_mode,
            window_left,
            logits_soft_cap,
            sm_scale,
            invariant,
            has_sinks,
            right or -1,
        )
        csr = Csr(indptr, indices, last_page_len)
        self._runner.plan(csr, convert(csr, shapes.page_size, block_tables, seq_lens), shapes, scores)

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *args: Any,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """One layer's output, [tokens, heads, dim], or with return_lse (output, LSE). The cache is read in place."""
        refuse_extras(args, kv_cache_sf)
        tokens_each = None if q_len_per_req is None else count("q_len_per_req", q_len_per_req, least=1)
        scales = q_scale, k_scale, v_scale
        return self._runner.run(
            q, paged_kv_cache, scales, out, LseRequest(lse, return_lse), window_left, sinks, tokens_each
        )

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Tensor:
        """`run` with these options, defaults included, in place of the plan's until the next `plan`."""
        self._runner.rescore(None, pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        return cast(Tensor, self.run(q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale))

    def forward_return_lse(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`forward` that returns (output, LSE)."""
        self._runner.rescore(None, pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        return cast(
            tuple[Tensor, Tensor],
            self.run(q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, return_lse=True),
        )


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """`BatchDecodeWithPagedKVCacheWrapper` with use_cuda_graph=True."""

    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
        *,
        max_pages: int | None = None,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers, max_pages=max_pages)
