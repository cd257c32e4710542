"""The attention function of continuous batching.

The cache is a pool of token slots, allotted in blocks. A step lists the slots to write, and those to read for one
request after another. Layers of one kind form groups that share these lists, so a group is planned once a step.
"""

import weakref
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

import rapt
from rapt.integrations._step_plans import counted
from rapt.integrations.transformers.keywords import Settings, refuse_others
from rapt.integrations.transformers.paged_cache import layer_cache, write_and_gather
from rapt.integrations.transformers.routes import Memo, once
from rapt.integrations.transformers.step_mask import StepMask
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
    settings: Settings,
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
    max_length_k: Any = None,
    unwritten: tuple[Tensor, Tensor] | None = None,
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
    if write_index is None:
        raise UnsupportedError(
            'attn_implementation="paged|rapt" got no paged cache; it is for generate_batch and continuous batching. '
            'For anything else, call model.set_attn_implementation("rapt")'
        )
    refuse_others(others, settings.ignored)
    # Some releases let the model make a mask from the step's positions, which knows nothing of the cache.
    if not (attention_mask is None or isinstance(attention_mask, StepMask)) or dropout or is_causal is False:
        raise UnsupportedError("continuous batching is causal, and takes neither an attention_mask nor dropout")

    if unwritten is not None and (key is not unwritten[0] or value is not unwritten[1]):
        raise UnsupportedError(
            f"{type(module).__name__} changes its keys or values after caching them, so Rapt cannot read them from "
            'the paged cache; use "sdpa" for continuous batching'
        )
    q, layer = query[0].transpose(0, 1), cast(int, module.layer_idx)
    part = None if cache is None else layer_cache(cache, layer)
    span = sliding_window if part is None or part.ring is None else part.ring
    left = None if span is None else integer("sliding_window", span, least=1) - 1
    options: dict[str, Any] = {"window": (left, 0), "scale": scaling, "softcap": softcap}
    options["invariant"] = settings.invariant

    def over_copies(k: Tensor, v: Tensor, kv_offsets: Tensor) -> tuple[Tensor, None]:
        out = rapt.varlen_attention(q, k, v, cu_seq_lens_q, kv_offsets, sinks=s_aux, **options)
        return cast(Tensor, out)[None], None

    if part is None:  # the model has written to the cache, and hands over every key
        return over_copies(key[0].transpose(0, 1), value[0].transpose(0, 1), cu_seq_lens_k)

    group, is_first, ring, k_cache, v_cache = part
    kind, block = "full_attention" if ring is None else "sliding_attention", k_cache.shape[1]
    bounds = cu_seq_lens_k, max_seqlen_k if max_length_k is None else max_length_k
    kv_offsets, longest = (x[kind] if isinstance(x, dict) else x for x in bounds)
    slots = _Slots(read_index[group], write_index[group], kv_offsets)
    one_each = others.get("max_length_q", others.get("max_seqlen_q")) == 1
    decoding = one_each and len(q) == len(cu_seq_lens_q) - 1 and len(slots.read) > 0

    if ring is not None and not (decoding and position_ids is not None and position_ids.shape == (1, len(q))):
        # New tokens take the slots of keys that their own chunk still needs, so the window has to be copied out first.
        k, v = write_and_gather(cache, key, value, layer, read_index, write_index)
        return over_copies(k, v, kv_offsets)

    for pages_of, new in ((k_cache, key), (v_cache, value)):
        pages_of.flatten(0, 1).index_copy_(0, slots.write, new[0].transpose(0, 1))
    options["q_offsets"] = None if decoding else cu_seq_lens_q

    def pages() -> tuple[Tensor, Tensor]:
        if ring is None:
            return _pages(slots, longest, block)
        return _ring_pages(slots, cast(Tensor, position_ids)[0], ring, block)

    if torch.compiler.is_compiling():  # making a plan would break the graph
        out = rapt.paged_attention(q, k_cache, v_cache, *pages(), sinks=s_aux, **options)
    else:
        memo = _memo_of_step(cache, group, is_first, slots.write)
        alike = left, scaling, softcap, q.shape

        def plan() -> rapt.PagedPlan:
            table, kv_lens, options["q_offsets"] = map(counted, (*once(memo, "pages", pages), options["q_offsets"]))
            return rapt.plan_paged(q, k_cache, v_cache, table, kv_lens, **options)

        out = once(memo, alike, plan).run(q, k_cache, v_cache, sinks=s_aux)
    return cast(Tensor, out)[None], None


def _memo_of_step(cache: Any, group: int, is_first: bool, write: Tensor) -> Memo:
    """A group's first layer always starts anew: a CUDA graph is captured on the very tensors of its warm-up run."""
    groups = _GROUPS.setdefault(cache, {})
    if is_first or group not in groups or groups[group].write is not write:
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
