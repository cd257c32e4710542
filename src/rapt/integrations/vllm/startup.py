"""Runs each kind of call once as the engine starts, on requests without keys.

So its kernels compile side by side before the first request, and what Rapt refuses is refused then.
"""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rapt.integrations._start_up import paged_sizes, run_together, varlen_sizes
from rapt.integrations._step_plans import StepPlans
from rapt.integrations.vllm.multimodal import token_ranges
from rapt.problem.functions.code import CELL

_TOKENS, _PAGES = 64, 2


class _Examples:
    """Tensors as vLLM makes them for a builder's layers."""

    def __init__(self, builder: Any, layer_names: list[str]) -> None:
        self.config, self.spec, self.device = builder.vllm_config, builder.kv_cache_spec, builder.device
        self.layers = [self.config.compilation_config.static_forward_context[name] for name in layer_names]

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self.config.model_config.dtype, device=self.device)

    def ints(self, *shape: int) -> Tensor:
        return self.zeros(*shape, dtype=torch.int32)

    def step(self, tokens: int, requests: int, pages: int = _PAGES, has_ranges: bool = False) -> Any:
        offsets, lens = self.ints(requests + 1), self.ints(requests)
        plans = StepPlans(
            self.ints(requests, pages), lens, q_offsets=offsets if tokens > requests else None, causal=True
        )
        ranges = token_ranges({0: [(0, 1)]}, offsets, lens, tokens) if has_ranges else None
        return SimpleNamespace(
            num_actual_tokens=tokens, query_start_loc=offsets, mm_prefix_range_tensor=ranges, plans=plans
        )

    def paged_steps(self) -> list[Any]:
        sizes = paged_sizes(self.spec.block_size)
        return [self.step(requests * tokens, requests, pages) for requests, tokens, pages in sizes]

    def varlen_sizes(self) -> Iterator[tuple[int, int]]:
        limits = self.config.scheduler_config
        return varlen_sizes(limits.max_num_batched_tokens, limits.max_num_seqs)


def compile_ahead(builder: Any, layer_names: list[str]) -> None:
    examples = _Examples(builder, layer_names)
    tasks: list[Callable[[], Any]] = []
    kinds = {(x.impl.kind, x.impl.has_cache, x.has_sink, x.use_mm_prefix, x.head_size_v): x for x in examples.layers}
    for layer in kinds.values():
        if not layer.impl.has_cache:
            tasks.append(partial(_encode, examples, layer))
            continue
        steps = examples.paged_steps()
        if layer.use_mm_prefix and examples.config.model_config.is_mm_prefix_lm:
            # Only the longer skips hidden blocks.
            steps += [examples.step(tokens, 2, has_ranges=True) for tokens in (CELL, 2 * CELL)]
        tasks += [partial(_write, examples, layer), *[partial(_attend, examples, layer, step) for step in steps]]
    run_together(tasks, examples.device)


def compile_latent_ahead(builder: Any, layer_names: list[str]) -> None:
    examples = _Examples(builder, layer_names)
    layer, spec = examples.layers[0], examples.spec
    cache = examples.zeros(_PAGES, spec.block_size, spec.head_size, dtype=spec.dtype)
    cache = cache.view(torch.float8_e4m3fn) if cache.itemsize == 1 else cache
    heads = layer.num_heads * examples.config.parallel_config.decode_context_parallel_size

    def decode(step: Any) -> None:
        # As vLLM's product leaves them: the latent part by head, and the rotary part within whole queries.
        latent = examples.zeros(heads, step.num_actual_tokens, layer.kv_lora_rank).transpose(0, 1)
        rotary = examples.zeros(step.num_actual_tokens, heads, layer.qk_head_dim)[..., layer.qk_nope_head_dim :]
        # Context parallelism gathers them as one tensor.
        q = (latent, rotary) if heads == layer.num_heads else torch.cat((latent, rotary), -1)
        layer.impl.forward_mqa(q, cache, step, layer)

    def prefill(causal: bool, return_lse: bool) -> None:
        for tokens, requests in examples.varlen_sizes():
            offsets = examples.ints(requests + 1)
            for keys in [tokens] if causal else [tokens, len(qk) // 8, len(qk)]:
                tensors = qk[:tokens], qk[:keys], v[:keys], offsets, offsets
                layer.prefill_backend.attend(*tensors, causal=causal, return_lse=return_lse)

    tasks: list[Callable[[], Any]] = [partial(decode, step) for step in examples.paged_steps()]
    if hasattr(layer.prefill_backend, "attend"):  # the user may have chosen another
        # A chunk of context fills vLLM's workspace, whatever the limit on a step's tokens.
        rows = max(examples.config.scheduler_config.max_num_batched_tokens, builder.chunked_prefill_workspace_size)
        qk, v = (examples.zeros(rows, layer.num_heads, dim) for dim in (layer.qk_head_dim, layer.v_head_dim))
        tasks += [partial(prefill, True, False), partial(prefill, True, True), partial(prefill, False, True)]
    run_together(tasks, examples.device)


def _cache(examples: _Examples, layer: Any) -> Tensor:
    shape = _PAGES, layer.num_kv_heads, examples.spec.block_size, layer.head_size + layer.head_size_v
    return examples.zeros(*shape, dtype=examples.spec.dtype)


def _new_rows(examples: _Examples, layer: Any, tokens: int) -> list[Tensor]:
    return [examples.zeros(tokens, layer.num_kv_heads, dim) for dim in (layer.head_size, layer.head_size_v)]


def _write(examples: _Examples, layer: Any) -> None:
    slots = examples.zeros(_TOKENS, dtype=torch.int64)
    layer.impl.do_kv_cache_update(layer, *_new_rows(examples, layer, _TOKENS), _cache(examples, layer), slots)


def _attend(examples: _Examples, layer: Any, step: Any) -> None:
    tokens = step.num_actual_tokens
    q, out = (examples.zeros(tokens, layer.num_heads, dim) for dim in (layer.head_size, layer.head_size_v))
    cache = _cache(examples, layer) if layer.impl.has_cache else None
    # Past `forward`, which vLLM wraps for cross-attention and for shared caches.
    layer.impl.attend(layer, q, *_new_rows(examples, layer, tokens), cache, step, out)


def _encode(examples: _Examples, layer: Any) -> None:
    for tokens, requests in examples.varlen_sizes():
        _attend(examples, layer, examples.step(tokens, requests))
