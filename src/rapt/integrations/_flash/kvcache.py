"""`flash_attn_with_kvcache` of both versions. Every argument is checked before the cache is written."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.integrations._flash.arguments import STORED_DTYPES, Result, check_qv, check_tokens, count_sequences
from rapt.integrations._flash.cache import Cache
from rapt.integrations._flash.descales import Descales, widened
from rapt.integrations._flash.pages import side_by_side
from rapt.integrations._flash.rotary import Rotary, check_rotary
from rapt.integrations._fp8 import has_fp8_products
from rapt.integrations._overruns import with_overruns
from rapt.integrations._scalars import count
from rapt.ops.paged import forward_only
from rapt.problem.cache import CACHE_AXES, check_caches
from rapt.problem.call import check_heads, check_keys_and_values, check_sinks, expand_slopes
from rapt.problem.errors import UnsupportedError
from rapt.problem.options import Options, check_options
from rapt.problem.spec import Addressing
from rapt.problem.tensors import (
    INDEX_DTYPES,
    check_lengths,
    check_offsets,
    check_shape,
    check_tensor,
)


class Step(NamedTuple):
    """The arguments, unchecked. Those with a default are FlashAttention-3's alone."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Tensor | None
    v: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_interleaved: bool
    cache_seqlens: Tensor | int | None
    cache_batch_idx: Tensor | None
    cache_leftpad: Tensor | None
    table: Tensor | None
    table_name: str
    qv: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k_new: Tensor | None = None
    rotary_seqlens: Tensor | None = None
    descales: Descales = Descales()
    chunk: int = 0

    @classmethod
    def reading(
        cls, q: Tensor, k: Tensor, v: Tensor, kv_lens: Tensor | None, table: Tensor | None, offsets: Tensor
    ) -> "Step":
        """Packed queries over a cache, with nothing to append."""
        return cls(q, k, v, None, None, None, None, False, kv_lens, None, None, table, "block_table", None, offsets)


def attend_cache(step: Step, options: dict[str, Any]) -> Result:
    """Inputs may require grad. Only a backward pass that reaches the results is refused."""
    out, lse = forward_only(lambda: _attend_cache(step, options), (*step, *step.descales, *options.values()))
    return out, lse


def _attend_cache(step: Step, options: dict[str, Any]) -> Result:
    q, k, v, qv = step.q, step.k, step.v, step.qv
    q_offsets, new_offsets = step.cu_seqlens_q, step.cu_seqlens_k_new
    check_tokens("q", q, STORED_DTYPES, None, q_offsets)
    cache = _check_cache(step, q)
    _check_new_tokens(k, v, new_offsets, cache)
    rotary = _check_rotary(step, q, cache)
    descales = step.descales.checked(q, cache.batch, cache.k.shape[2])
    check_options(Options(**options), Addressing.PAGED)
    expand_slopes(options.get("alibi_slopes"), cache.batch, q.shape[-2], q.device)
    check_sinks(options.get("sinks"), q.shape[-2], q.device)
    read_from, values_lead = (cache, False) if qv is None else _with_values_as_keys(cache, q, qv)

    starts = _cached_lengths(step, cache)
    ends = cache.ends(starts, None if k is None else _token_counts(k, new_offsets))
    positions = starts if step.rotary_seqlens is None else step.rotary_seqlens
    ordered = options["causal"] or options["window"] != (None, None) or step.chunk > 0
    if rotary is not None and (tokens := _positions_taken(step, ordered)) is not None:
        ends = with_overruns(ends, rotary.lacks(positions, tokens) & (ends > 0))
    # Rotated queries are no longer FP8, and with a chunk the sequences of the call are not those of the descales.
    if rotary is None and not step.chunk and has_fp8_products(q, cache.k, cache.v, options):
        options, descales = options | descales.as_options(), Descales()
    else:
        q = widened(q)
    read = read_from.reader(q, q_offsets, ends, step.chunk, options)

    if k is not None and v is not None:
        k, v = widened(k), widened(v)
        if rotary is not None:
            q, k = rotary.apply(q, q_offsets, positions, ordered), rotary.apply(k, new_offsets, positions, True)
        cache.append(k, v, new_offsets, ends)
    if qv is not None:
        q = torch.cat((qv, q) if values_lead else (q, qv), -1)
    out, lse = read(descales.on_queries(q, q_offsets))
    return descales.on_output(out, q_offsets, options), lse


def _check_cache(step: Step, q: Tensor) -> Cache:
    k, v, table, slots, device = step.k_cache, step.v_cache, step.table, step.cache_batch_idx, q.device
    check_tensor(
        "k_cache", k, (q.dtype,), device, CACHE_AXES if table is not None else ("batch", "keys", "heads", "dim")
    )
    check_caches(k, v, q.dtype, device)
    check_heads(q, "k_cache", k)
    batch = count_sequences(q, step.cu_seqlens_q)
    for name in ("cache_batch_idx", "cache_leftpad"):
        if getattr(step, name) is not None:
            check_lengths(name, getattr(step, name), batch, device)
    if table is not None:
        check_tensor(step.table_name, table, INDEX_DTYPES, device, ("batch", "max_pages"))
    name, stored = ("k_cache", len(k)) if table is None else (step.table_name, len(table))
    if stored < (needed := batch if slots is None else min(batch, 1)):
        raise ValueError(f"{name} holds {stored} sequences; q has {batch}, so it must hold at least {needed}")
    return Cache(k, v, table, slots, step.cache_leftpad, batch)


def _check_new_tokens(k: Tensor | None, v: Tensor | None, offsets: Tensor | None, cache: Cache) -> None:
    if k is None and v is None:  # engines that write the cache themselves still pass offsets
        return
    dtypes, device = (cache.k.dtype,), cache.k.device
    k, v = check_tokens("k", k, dtypes, device, offsets), check_tokens("v", v, dtypes, device, offsets)
    if offsets is not None:
        check_offsets("cu_seqlens_k_new", offsets, cache.batch, device)
    tokens = (cache.batch, k.shape[1]) if offsets is None else k.shape[:1]
    check_shape("k", k, (*tokens, *cache.k.shape[2:]), "q's sequences, with the heads and dim of k_cache")
    check_shape("v", v, (*tokens, *cache.v.shape[2:]), "k's tokens, with the heads and dim of v_cache")


def _check_rotary(step: Step, q: Tensor, cache: Cache) -> Rotary | None:
    rotary = check_rotary(step.rotary_cos, step.rotary_sin, step.rotary_interleaved, q, cache.capacity)
    if rotary is not None and step.k is None:
        raise ValueError("rotary_cos was given without k and v; only a call that appends tokens rotates them")
    if rotary is not None and step.rotary_seqlens is not None:
        check_lengths("rotary_seqlens", step.rotary_seqlens, cache.batch, q.device)
    return rotary


def _token_counts(x: Tensor, offsets: Tensor | None) -> Tensor | int:
    return x.shape[1] if offsets is None else offsets.diff()


def _positions_taken(step: Step, ordered: bool) -> Tensor | int | None:
    """Each sequence's rotary positions, counted. None if they are rows of the cache, which the tables cover."""
    assert step.k is not None
    padded = step.cu_seqlens_q is None and step.cu_seqlens_k_new is None
    if step.rotary_seqlens is None and padded and step.k.shape[1] >= (step.q.shape[1] if ordered else 1):
        return None
    keys, queries = _token_counts(step.k, step.cu_seqlens_k_new), _token_counts(step.q, step.cu_seqlens_q)
    if not ordered:
        queries = queries.clamp(max=1) if isinstance(queries, Tensor) else min(queries, 1)
    if isinstance(keys, Tensor):
        return keys.clamp(min=queries)
    return queries.clamp(min=keys) if isinstance(queries, Tensor) else max(queries, keys)


def _cached_lengths(step: Step, cache: Cache) -> Tensor:
    """Where each sequence ends before the step."""
    given, device = step.cache_seqlens, cache.k.device
    if isinstance(given, Tensor) and not given.ndim and given.device == device:
        given = given.repeat(cache.batch)  # no graph could capture a read on the host
    if isinstance(given, Tensor) and given.ndim:
        check_lengths("cache_seqlens", given, cache.batch, device)
        return given
    if given is None and step.k is not None:
        raise ValueError("cache_seqlens is None; with k and v it must say where in the cache they go")
    length = cache.capacity if given is None else count("cache_seqlens", given, least=0)
    new = step.k.shape[1] if step.k is not None and step.cu_seqlens_k_new is None else 0
    if length + new > cache.capacity:
        raise ValueError(
            f"cache_seqlens is {length}; with {new} new tokens it must fit the {cache.capacity} keys that the cache "
            "holds for a sequence"
        )
    return torch.full((cache.batch,), length, dtype=torch.int32, device=device)


def _with_values_as_keys(cache: Cache, q: Tensor, qv: Tensor) -> tuple[Cache, bool]:
    """q.k + qv.v is one product with k and v side by side. Also returns whether v comes first."""
    check_qv(qv, q, cache.v)
    for left, right in ((cache.v, cache.k), (cache.k, cache.v)):
        if (both := side_by_side(left, right)) is not None:
            check_keys_and_values("k_cache with v_cache, as qv joins them,", both, "v_cache", cache.v)
            return cache._replace(k=both), left is cache.v
    raise UnsupportedError(
        "qv was given, but k_cache and v_cache are stored apart, and joining them would copy the cache; they must be "
        "neighbouring columns of one tensor, such as cache[..., 512:] and cache[..., :512]"
    )
