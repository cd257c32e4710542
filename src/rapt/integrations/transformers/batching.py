"""The attention function of `attn_implementation="paged|rapt"`, which continuous batching calls.

The cache is a pool of token slots, allotted in blocks. A step lists the slots to write, and those to read for one
request after another. Layers of one kind form groups that share these lists, so a group is planned once a step.
"""

import weakref
from collections.abc import Collection
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

import rapt
from rapt.integrations.transformers.keywords import refuse_others
from rapt.integrations.transformers.routes import Memo, once
from rapt.problem.errors import UnsupportedError
from rapt.problem.scalars import integer


class _Slots(NamedTuple):
    """A step's lists for one group of layers."""

    read: Tensor  # empty if no request has a past
    write: Tensor
    kv_offsets: Tensor  # into `read`


class _Group(NamedTuple):
    write: Tensor  # tells one step from the next
    memo: Memo


_GROUPS: weakref.WeakKeyDictionary[Any, dict[int, _Group]] = weakref.WeakKeyDictionary()


def attend(
    ignored: Collection[str],
    /,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    cache: Any = None,
    cu_seq_lens_q: Any = None,
    cu_seq_lens_k: Any = None,
    max_seqlen_k: Any = None,
    read_index: Any = None,
    write_index: Any = None,
    position_ids: Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Writes the new keys and values, [1, kv_heads, tokens, dim], and returns [1, tokens, heads, v_dim]."""
    if cache is None:
        raise UnsupportedError(
            'attn_implementation="paged|rapt" got no paged cache; it is for generate_batch and continuous batching. '
            'For anything else, call model.set_attn_implementation("rapt")'
        )
    refuse_others(others, ignored)
    if attention_mask is not None or dropout or is_causal is False:
        raise UnsupportedError("continuous batching is causal, and takes neither an attention_mask nor dropout")

    layer = cast(int, module.layer_idx)
    group, place = cache.layer_index_to_group_indices[layer]
    ring = cache.sliding_windows[layer]  # a sliding layer's slots for each request, or 1 if it keeps every key
    kind = "full_attention" if ring == 1 else "sliding_attention"
    kv_offsets, longest = (x[kind] if isinstance(x, dict) else x for x in (cu_seq_lens_k, max_seqlen_k))
    slots = _Slots(read_index[group], write_index[group], kv_offsets)
    span = sliding_window if ring == 1 else ring
    left = None if span is None else integer("sliding_window", span, least=1) - 1
    options: dict[str, Any] = {"window": (left, 0), "scale": scaling, "softcap": softcap}
    q = query[0].transpose(0, 1)
    decoding = others.get("max_seqlen_q") == 1 and len(q) == len(cu_seq_lens_q) - 1 and len(slots.read) > 0

    if ring > 1 and not (decoding and position_ids is not None and position_ids.shape == (1, len(q))):
        # New tokens take the slots of keys that their own chunk still needs, so the window has to be copied out first.
        k, v = cache.update(key, value, layer, read_index, write_index)
        out = rapt.varlen_attention(q, k, v, cu_seq_lens_q, kv_offsets, sinks=s_aux, **options)
        return cast(Tensor, out)[None], None

    caches = []
    for pool, new in ((cache.key_cache[place], key), (cache.value_cache[place], value)):
        pool.index_copy_(0, slots.write, new[0].transpose(0, 1))
        caches.append(pool.unflatten(0, (-1, cache.block_size)))
    k_cache, v_cache = caches
    options["q_offsets"] = None if decoding else cu_seq_lens_q

    def pages() -> tuple[Tensor, Tensor]:
        if ring == 1:
            return _pages(slots, longest, cache.block_size)
        return _ring_pages(slots, cast(Tensor, position_ids)[0], ring, cache.block_size)

    if torch.compiler.is_compiling():  # making a plan would break the graph
        out = rapt.paged_attention(q, k_cache, v_cache, *pages(), sinks=s_aux, **options)
    else:
        memo = _memo_of_step(cache, group, place, slots.write)
        alike = left, scaling, softcap, q.shape
        plan = once(memo, alike, lambda: rapt.plan_paged(q, k_cache, v_cache, *once(memo, "pages", pages), **options))
        out = plan.run(q, k_cache, v_cache, sinks=s_aux)
    return cast(Tensor, out)[None], None


def _memo_of_step(cache: Any, group: int, place: int, write: Tensor) -> Memo:
    """A group's first layer always starts anew: a CUDA graph is captured on the very tensors of its warm-up run."""
    groups = _GROUPS.setdefault(cache, {})
    if place == 0 or group not in groups or groups[group].write is not write:
        groups[group] = _Group(write, {})
    return groups[group].memo


def _pages(slots: _Slots, longest: int, block: int) -> tuple[Tensor, Tensor]:
    """The page table and the lengths. Every block's first slot names its page."""
    listed = slots.read if len(slots.read) else slots.write
    firsts = slots.kv_offsets[:-1, None] + torch.arange(0, longest, block, device=listed.device)
    return (listed[firsts.clamp(max=len(listed) - 1)] // block).int(), slots.kv_offsets.diff()


def _ring_pages(slots: _Slots, positions: Tensor, ring: int, block: int) -> tuple[Tensor, Tensor]:
    """Likewise for one new token a request. It sees all that its ring holds, so the keys may be in any order."""
    kv_lens = slots.kv_offsets.diff()
    newest = kv_lens[:, None] - 1
    # The read list goes from the oldest key to the newest, and position p lies in the ring's slot p % ring.
    ranks = (torch.arange(0, ring, block, device=positions.device) - (positions[:, None] - newest)) % ring
    listed = slots.read[(slots.kv_offsets[:-1, None] + ranks).clamp(max=len(slots.read) - 1)]
    return (torch.where(ranks == newest, slots.write[:, None], listed) // block).int(), kv_lens
