"""Describes a write of new tokens to a paged cache."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from rapt.problem.cache import Scale, cache_scale, check_caches, check_one_token_each, check_table
from rapt.problem.memory import address, check_writable, is_leading_columns
from rapt.problem.spec import MAX_ROWS
from rapt.problem.tensors import COMPUTE_DTYPES, INDEX_DTYPES, check_shape, check_tensor, refuse_gradients

NEW_AXES = ("tokens", "kv_heads", "dim")


class CacheWrite(NamedTuple):
    rows: Tensor  # [tokens, kv_heads, dim]
    cache: Tensor  # [pages, page_size, kv_heads, dim]
    scale: Scale | None  # None unless the cache is FP8; a tensor is expanded to [kv_heads]


class Append(NamedTuple):
    """Token i of a request with n new tokens goes to position kv_len - n + i.

    A token is dropped if no request owns it, if its position is negative, if its request's length is past the
    table, or if its page is not in the pool.
    """

    writes: tuple[CacheWrite, ...]  # keys, then values unless those are columns of the keys
    page_table: Tensor
    kv_lens: Tensor
    q_offsets: Tensor | None

    @property
    def is_empty(self) -> bool:
        rows, cache, _ = self.writes[0]
        return rows.numel() == 0 or cache.numel() == 0 or self.page_table.numel() == 0


class SlotWrite(NamedTuple):
    """Token i goes to row slots[i] % page_size of page slots[i] // page_size, if that is in the pool."""

    writes: tuple[CacheWrite, ...]
    slots: Tensor

    @property
    def is_empty(self) -> bool:
        rows, cache, _ = self.writes[0]
        return rows.numel() == 0 or cache.numel() == 0


def describe_append(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    q_offsets: Tensor | None,
    k_scale: Scale | None,
    v_scale: Scale | None,
) -> Append:
    _check_rows(k, v, k_cache, v_cache)
    check_table(page_table, kv_lens, q_offsets, k.device)
    if q_offsets is None:
        check_one_token_each("k", k.shape[0], page_table.shape[0])
    _check_key_count("a row of page_table", page_table.shape[1] * k_cache.shape[1])
    places = {"page_table": page_table, "kv_lens": kv_lens, "q_offsets": q_offsets}
    return Append(_writes(k, v, k_cache, v_cache, k_scale, v_scale, places), page_table, kv_lens, q_offsets)


def describe_slot_write(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k_scale: Scale | None, v_scale: Scale | None
) -> SlotWrite:
    _check_rows(k, v, k_cache, v_cache)
    check_shape("slots", check_tensor("slots", slots, INDEX_DTYPES, k.device), k.shape[:1], "one for each token of k")
    return SlotWrite(_writes(k, v, k_cache, v_cache, k_scale, v_scale, {"slots": slots}), slots)


def _check_rows(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    check_tensor("k", k, COMPUTE_DTYPES, None, NEW_AXES)
    check_tensor("v", v, (k.dtype,), k.device, NEW_AXES)
    check_caches(k_cache, v_cache, k.dtype, k.device)
    tokens = k.shape[0]
    check_shape("k", k, (tokens, *k_cache.shape[2:]), "[tokens, kv_heads, dim], as in k_cache")
    check_shape("v", v, (tokens, *v_cache.shape[2:]), "k's tokens, then [kv_heads, dim] as in v_cache")
    _check_key_count("k", tokens)


def _check_key_count(name: str, keys: int) -> None:
    if keys > MAX_ROWS:
        raise ValueError(f"{name} holds {keys} keys; it must hold at most {MAX_ROWS}")


def _writes(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k_scale: Scale | None,
    v_scale: Scale | None,
    places: Mapping[str, Tensor | None],
) -> tuple[CacheWrite, ...]:
    keys = CacheWrite(k, k_cache, cache_scale("k_scale", k_scale, k_cache))
    values = CacheWrite(v, v_cache, cache_scale("v_scale", v_scale, v_cache))
    inputs = {"k": k, "v": v, **places, "k_scale": k_scale, "v_scale": v_scale}
    refuse_gradients(inputs | {"k_cache": k_cache, "v_cache": v_cache})
    check_writable("k_cache", k_cache, inputs)
    if is_leading_columns(v_cache, k_cache):
        _check_one_write_serves_both(keys, values)
        return (keys,)
    check_writable("v_cache", v_cache, inputs | {"k_cache": k_cache})
    return keys, values


def _check_one_write_serves_both(keys: CacheWrite, values: CacheWrite) -> None:
    if keys.rows.numel() > 0 and not is_leading_columns(values.rows, keys.rows):
        raise ValueError(
            "v has memory of its own, but v_cache is a view of k_cache's first columns; "
            f"v must be the same view of k: k[..., :{values.rows.shape[-1]}]"
        )
    if _identity(keys.scale) != _identity(values.scale):
        raise ValueError(
            "v_scale differs from k_scale, but v_cache is a view of k_cache's first columns; "
            "they must be the same number or the same tensor"
        )


def _identity(scale: Scale | None) -> object:
    return (address(scale), scale.stride()) if isinstance(scale, Tensor) else scale
