"""What the back end cannot do, refused as the engine starts."""

from collections.abc import Iterator
from typing import Any

from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend
from sglang.srt.runtime_context import get_exec, get_memory, get_parallel, get_spec

from rapt.integrations.sglang.batch import verifies_trees
from rapt.integrations.sglang.releases import has_plain_slots, unsupported_layer_option
from rapt.problem.errors import UnsupportedError

_SPECULATION = ("NONE", "EAGLE", "EAGLE3", "STANDALONE", "NGRAM")


def check_engine(runner: Any, layers: list[Any]) -> None:
    faults = [*_in_options(runner), *_in_pool(runner.token_to_kv_pool), *_in_model(runner)]
    faults += [fault for layer in layers for fault in _in_layer(runner, layer)]
    if faults:
        raise UnsupportedError(f"Rapt's back end does not support {'; '.join(dict.fromkeys(faults))}")


def _in_options(runner: Any) -> Iterator[str]:
    if runner.spec_algorithm.name not in _SPECULATION:
        yield f"--speculative-algorithm {runner.spec_algorithm.name}"
    if get_spec().enable_multi_layer_eagle:
        yield "--enable-multi-layer-eagle"
    if get_exec().dllm.dllm_algorithm is not None:
        yield "--dllm-algorithm"
    if get_parallel().attn_dcp_size > 1 or get_parallel().attn_cp_size > 1:
        yield "context parallelism"
    if get_memory().enable_unified_memory or not has_plain_slots(runner):
        yield "a cache whose slots are virtual, as with --enable-unified-memory"
    if check_cuda_graph_backend(Phase.PREFILL, Backend.FULL):
        yield "--cuda-graph-backend-prefill full"


def _in_pool(pool: Any) -> Iterator[str]:
    """By exact type, since the subclasses hold other formats."""
    if type(pool) is SWAKVPool:
        yield from _in_pool(pool.full_kv_pool)
        yield from _in_pool(pool.swa_kv_pool)
    elif type(pool) is HybridLinearKVPool:
        yield from _in_pool(pool.full_kv_pool)
    elif type(pool) is MHATokenToKVPool:
        if pool.is_quantized_kv_cache:
            yield "a cache with scales for each block, as in FP4"
        if pool.kv_cache_layout not in ("nhd", "hnd"):
            yield f"the cache layout {pool.kv_cache_layout}"
    elif type(pool) is not MLATokenToKVPool:
        yield f"a cache of type {type(pool).__name__}"


def _in_model(runner: Any) -> Iterator[str]:
    # Such a model hands its mask to SGLang's own back ends, and leaves any other causal.
    if runner.model_config.is_multimodal and hasattr(runner.model, "prepare_attn_masks"):
        yield "images whose tokens all see each other"
    if runner.prefill_aware_swa:
        yield "a window that keeps the prompt"
    if runner.is_draft_worker and get_spec().speculative_draft_window_size and not runner.sliding_window_size:
        yield "--speculative-draft-window-size for this draft model"
    if runner.is_draft_worker and isinstance(runner.token_to_kv_pool, SWAKVPool):
        yield "a draft model with a hybrid window pool (pass --disable-hybrid-swa-memory)"


def _in_layer(runner: Any, layer: Any) -> Iterator[str]:
    if layer.is_cross_attention:
        yield "cross-attention"
    if layer.xai_temperature_len > 0:
        yield "Grok's attention temperature"
    if layer.pos_encoding_mode != "NONE":
        yield f"pos_encoding_mode={layer.pos_encoding_mode!r}"
    if layer.logit_cap and layer.logit_capping_method != "tanh":
        yield f"logit_capping_method={layer.logit_capping_method!r}"
    if option := unsupported_layer_option(layer):
        yield f"a layer with {option}"
    if layer.use_irope and runner.attention_chunk_size:
        if runner.attention_chunk_size % runner.page_size:
            yield f"--page-size {runner.page_size} with attention chunks of {runner.attention_chunk_size} tokens"
        if verifies_trees(runner):
            yield "trees of drafts with chunked local attention"
