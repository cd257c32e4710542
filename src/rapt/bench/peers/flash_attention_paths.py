"""FlashAttention-3, as its authors and as vLLM build it, and FlashAttention-4. All three are optional."""

from functools import partial
from operator import itemgetter
from typing import Any

import torch

from rapt.bench.cases import Shape
from rapt.bench.contenders import Contender
from rapt.bench.inputs import Inputs
from rapt.bench.peers.optional import import_peer
from rapt.bench.peers.pytorch_paths import flex_block_mask
from rapt.problem.spec import Addressing

Settings = list[dict[str, Any]]

AUTOMATIC_SPLITS = 0
# vLLM fixes the count for steps that are small enough for its CUDA graphs.
VLLM_GRAPH_SPLITS, VLLM_GRAPH_TOKENS = 32, 512
# From this many query rows over all heads, a dense call fills the GPU, and FA3's heuristic does not split it.
FEWEST_ROWS_UNSPLIT = 256 * 128
# The patterns that FlashAttention-4 is given, with its option and the function in `cute_patterns` if it needs one.
FA4_PATTERNS = {
    "blocks of 128": {},
    "prefix-LM documents": {"mask_mod": "documents"},
    "ALiBi": {"score_mod": "causal_alibi"},
}


def fa3(inputs: Inputs, **settings: Any) -> Contender:
    library = import_peer("flash_attn_interface", "FlashAttention-3")
    shape, tensors = inputs.shape, (inputs.q, inputs.k, inputs.v)
    if shape.addressing is Addressing.DENSE:
        return Contender(partial(library.flash_attn_func, *tensors, **_scores(shape), **settings))
    if shape.addressing is Addressing.VARLEN:
        options = {**_packing(inputs), **_scores(shape), **settings}
        return Contender(partial(library.flash_attn_varlen_func, *tensors, **options))
    assert inputs.page_table is not None
    # This call takes the table's width for the longest request, and its metadata must agree.
    plan = _planner(library, inputs, shape.dim, inputs.page_table.shape[1] * shape.page_size, settings)
    run = partial(
        library.flash_attn_with_kvcache,
        inputs.q.to(inputs.k.dtype),
        inputs.k,
        inputs.v,
        cache_seqlens=inputs.kv_lens,
        page_table=inputs.page_table,
        cu_seqlens_q=inputs.q_offsets,
        max_seqlen_q=max(shape.q_lens),
        scheduler_metadata=plan(),
        **_descales(inputs),
        **_scores(shape),
        **settings,
    )
    return Contender(run, plan)


def vllm_fa3(inputs: Inputs, **settings: Any) -> Contender:
    """vLLM builds only the forward pass over packed queries, so a dense batch is viewed as one."""
    library = import_peer("vllm.vllm_flash_attn.flash_attn_interface", "vLLM")
    if not library.FA3_AVAILABLE:
        raise ImportError(f"vLLM's FlashAttention-3 does not load: {library.FA3_UNAVAILABLE_REASON}")
    shape = inputs.shape
    attend = partial(library.flash_attn_varlen_func, fa_version=3, **_scores(shape), **settings)
    if shape.addressing is not Addressing.PAGED:
        return Contender(
            partial(attend, *(x.flatten(0, -3) for x in (inputs.q, inputs.k, inputs.v)), **_packing(inputs))
        )
    # An FP8 cache takes FP8 queries. vLLM can fuse their conversion into an earlier kernel, so it is not timed.
    q, k, q_v = inputs.q.to(inputs.k.dtype), inputs.k, None
    if shape.v_in_k:  # the scores are q·k over the rotary columns plus q_v·v over the others
        q, k, q_v = q[..., shape.v_dim :], k[..., shape.v_dim :], q[..., : shape.v_dim]
    plan = _planner(library, inputs, q.shape[-1], max(shape.kv_lens), settings)
    options = _packing(inputs) | {"cu_seqlens_k": None, "seqused_k": inputs.kv_lens, "block_table": inputs.page_table}
    run = partial(attend, q, k, inputs.v, q_v=q_v, scheduler_metadata=plan(), **options, **_descales(inputs))
    return Contender(run, plan)


def fa4(inputs: Inputs, **settings: Any) -> Contender:
    """Dense and packed calls. It compiles each variant at first use."""
    library = import_peer("flash_attn.cute", "FlashAttention-4")
    options = {**_scores(inputs.shape, unbounded=None), **_fa4_pattern(inputs), **settings}
    if inputs.shape.addressing is Addressing.DENSE:
        attend = partial(library.flash_attn_func, **options)
    else:
        attend = partial(library.flash_attn_varlen_func, **_packing(inputs), **options)
    return Contender(partial(attend, inputs.q, inputs.k, inputs.v), unpack=itemgetter(0))


def _fa4_pattern(inputs: Inputs) -> dict[str, Any]:
    """Its block lists are FlexAttention's, made beforehand."""
    options: dict[str, Any] = {}
    if inputs.shape.pattern is None:
        return options
    for option, name in FA4_PATTERNS[inputs.shape.pattern].items():
        function = getattr(import_peer("rapt.bench.peers.cute_patterns", "FlashAttention-4"), name)
        options |= {option: function, "aux_tensors": list(inputs.pattern.tensors)}
    if inputs.pattern.mask_mod is not None:
        record = import_peer("flash_attn.cute.block_sparsity", "FlashAttention-4").BlockSparseTensorsTorch
        mask = flex_block_mask(inputs)
        by_query = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
        by_key = mask.q_num_blocks, mask.q_indices, mask.full_q_num_blocks, mask.full_q_indices
        options["block_sparse_tensors"] = record(*by_query, block_size=mask.BLOCK_SIZE)
        options["block_sparse_tensors_bwd"] = record(*by_key, block_size=mask.BLOCK_SIZE)
    return options


def fa3_settings(shape: Shape) -> Settings:
    """Split-KV off and by its heuristic. Unsplit and unpaged, a group's heads may share a tile or not."""
    if shape.addressing is Addressing.PAGED:
        return vllm_fa3_settings(shape)
    unsplit = [{"num_splits": 1, **packing} for packing in gqa_settings(shape)]
    return [*unsplit, {"num_splits": AUTOMATIC_SPLITS}] if _may_split(shape) else unsplit


def vllm_fa3_settings(shape: Shape) -> Settings:
    counts = [1, AUTOMATIC_SPLITS] if _may_split(shape) else [1]
    if shape.addressing is Addressing.PAGED and sum(shape.q_lens) <= VLLM_GRAPH_TOKENS:
        counts.append(VLLM_GRAPH_SPLITS)
    return [{"num_splits": count} for count in counts]


def gqa_settings(shape: Shape) -> Settings:
    """All that FlashAttention-4 has to choose on Hopper, where it has no split-KV."""
    return [{"pack_gqa": False}, {"pack_gqa": True}] if shape.heads > shape.kv_heads else [{}]


def _may_split(shape: Shape) -> bool:
    return shape.addressing is not Addressing.DENSE or sum(shape.q_lens) * shape.heads < FEWEST_ROWS_UNSPLIT


def _window(shape: Shape, unbounded: int | None = -1) -> tuple[int | None, int | None]:
    return unbounded if shape.window_left is None else shape.window_left, unbounded


def _scores(shape: Shape, unbounded: int | None = -1) -> dict[str, Any]:
    return {
        "softmax_scale": shape.dim**-0.5,
        "causal": shape.causal,
        "window_size": _window(shape, unbounded),
        "softcap": shape.softcap or 0.0,
    }


def _packing(inputs: Inputs) -> dict[str, Any]:
    return {
        "cu_seqlens_q": inputs.q_offsets,
        "cu_seqlens_k": inputs.kv_offsets,
        "max_seqlen_q": max(inputs.shape.q_lens),
        "max_seqlen_k": max(inputs.shape.kv_lens),
    }


def _descales(inputs: Inputs) -> dict[str, Any]:
    shape = inputs.shape
    if not shape.fp8_cache:
        return {}
    ones = torch.ones((), device=inputs.q.device).expand(shape.batch, shape.kv_heads)
    return {"q_descale": ones, "k_descale": ones, "v_descale": ones}


def _planner(library: Any, inputs: Inputs, dim: int, max_kv_len: int, settings: dict[str, Any]) -> partial[Any]:
    """Makes the scheduler metadata, which a server does once a step for all its layers."""
    shape = inputs.shape
    return partial(
        library.get_scheduler_metadata,
        batch_size=shape.batch,
        max_seqlen_q=max(shape.q_lens),
        max_seqlen_k=max_kv_len,
        num_heads_q=shape.heads,
        num_heads_kv=shape.kv_heads,
        headdim=dim,
        headdim_v=shape.v_dim,
        cache_seqlens=inputs.kv_lens,
        qkv_dtype=shape.kv_dtype,
        cu_seqlens_q=inputs.q_offsets,
        page_size=shape.page_size,
        causal=shape.causal,
        window_size=_window(shape),
        has_softcap=shape.softcap is not None,
        **settings,
    )
