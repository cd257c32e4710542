"""All that differs between releases of transformers in continuous batching.

| Release | Attention is named | The cache is written by |
|---|---|---|
| 5.17 | "paged|rapt" | attention, to one pool for each layer of a group |
| 5.18 | "paged|rapt" | attention, through an allocator for each kind of layer |
| 5.19 on | "rapt", which the manager refuses | the same |
| 5.24 on | the same | the model, which also copies out every key before attention |
"""

import functools
from typing import Any, NamedTuple

import transformers
from packaging.version import Version
from torch import Tensor
from transformers.generation import continuous_batching

from rapt.problem.errors import UnsupportedError

_BATCHING: Any = continuous_batching  # whose contents depend on the release
_RELEASE = Version(transformers.__version__).release[:2]
_HAS_ALLOCATORS = _RELEASE >= (5, 18)
_HAS_ONE_NAME = _RELEASE >= (5, 19)
_MODEL_UPDATES = _RELEASE >= (5, 24)


class LayerCache(NamedTuple):
    """One layer's part of the cache."""

    group: int  # of layers that share a step's lists of slots
    is_first: bool  # in its group
    ring: int | None  # a sliding layer's slots for each request
    k: Tensor  # [pages, page_size, kv_heads, dim]
    v: Tensor


def layer_cache(cache: Any, layer: int) -> LayerCache:
    try:
        return _from_allocator(cache, layer) if _HAS_ALLOCATORS else _from_pools(cache, layer)
    except AttributeError as error:
        raise UnsupportedError(
            f"Rapt cannot read this model's paged cache in transformers {transformers.__version__} ({error}); "
            'it knows those of 5.17 to 5.27, and latent caches from 5.25 on. Use one of those, or "sdpa"'
        ) from error


def _from_pools(cache: Any, layer: int) -> LayerCache:
    group, place = cache.layer_index_to_group_indices[layer]
    k, v = (pools[place].unflatten(0, (-1, cache.block_size)) for pools in (cache.key_cache, cache.value_cache))
    ring = cache.sliding_windows[layer]
    return LayerCache(group, place == 0, None if ring == 1 else ring, k, v)


def _from_allocator(cache: Any, layer: int) -> LayerCache:
    allocator = cache.layer_to_allocator[layer]
    # A sliding layer's allocator has the same pages, but declines to show them.
    k, v = _BATCHING.cache_allocators.FullAttentionCacheAllocator.get_cache_for_block_table(allocator, layer)
    ring = getattr(allocator, "sliding_window", None)
    return LayerCache(allocator.index, layer == allocator.layer_indices[0], ring, k, v)


def write_and_gather(cache: Any, key: Tensor, value: Tensor, layer: int, read: Any, write: Any) -> Any:
    """Writes [1, kv_heads, tokens, dim], and copies out all requests' keys and values as [keys, kv_heads, dim]."""
    if not _HAS_ONE_NAME:
        return cache.update(key, value, layer, read, write)
    allocator = cache.layer_to_allocator[layer]
    new = key[0].transpose(0, 1), value[0].transpose(0, 1)
    return allocator.update(*new, layer, read[allocator.index], write[allocator.index])


@functools.cache
def install() -> None:
    """From 5.19 on there is no hook, so two methods are wrapped. They act as before for any other attention."""
    if not _HAS_ONE_NAME:
        return
    # Where a later release lacks either, its own check or its own copying stands.
    manager: Any = getattr(_BATCHING, "ContinuousBatchingManager", None)
    cache: Any = getattr(_BATCHING, "PagedAttentionCache", None)
    if hasattr(manager, "switch_to_cb_friendly_attn"):
        manager.switch_to_cb_friendly_attn = _admitting_rapt(manager.switch_to_cb_friendly_attn)
    if _MODEL_UPDATES and hasattr(cache, "update"):
        cache.update = _deferring_to_rapt(cache.update)


def _admitting_rapt(switch: Any) -> Any:
    @functools.wraps(switch)
    def wrapper(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != "rapt":
            switch(self, model, *args, **kwargs)

    return wrapper


def _deferring_to_rapt(update: Any) -> Any:
    def defer(self: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]) -> Any:
        kwargs.update(cache=self, unwritten=(key_states, value_states))
        return key_states, value_states

    # Not `functools.wraps`, which would copy the mark that keeps the compiler out.
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A model expands a latent cache's rows into keys, so it needs them copied out.
        if self.config._attn_implementation != "rapt" or getattr(self.config, "kv_lora_rank", None) is not None:
            return update(self, *args, **kwargs)
        return defer(self, *args, **kwargs)

    return wrapper
