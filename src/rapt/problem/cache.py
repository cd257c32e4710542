"""Checks of a paged cache, its table and its scales, for the calls that read one and the call that writes one."""

import torch
from torch import Tensor

from rapt.problem.call import check_keys_and_values
from rapt.problem.scalars import positive_number
from rapt.problem.spec import MAX_ROWS
from rapt.problem.tensors import (
    FLOAT_DTYPES,
    FP8_CACHES,
    INDEX_DTYPES,
    broadcast,
    check_lengths,
    check_offsets,
    check_tensor,
)

CACHE_AXES = ("pages", "page_size", "kv_heads", "dim")
Scale = Tensor | float


def check_caches(k_cache: Tensor, v_cache: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    check_tensor("k_cache", k_cache, (dtype, *FP8_CACHES), device, CACHE_AXES)
    check_tensor("v_cache", v_cache, (k_cache.dtype,), device, CACHE_AXES)
    check_keys_and_values("k_cache", k_cache, "v_cache", v_cache)
    if k_cache.shape[1] == 0:
        raise ValueError(f"k_cache has shape {list(k_cache.shape)}; its page size, axis 1, must be at least 1")
    check_pool(k_cache)


def check_pool(k_cache: Tensor) -> None:
    """Kernels take a page's number in 32 bits."""
    if k_cache.shape[0] > MAX_ROWS:
        raise ValueError(f"k_cache has {k_cache.shape[0]} pages; it must have at most {MAX_ROWS}")


def check_table(page_table: Tensor, kv_lens: Tensor, q_offsets: Tensor | None, device: torch.device | None) -> None:
    check_tensor("page_table", page_table, INDEX_DTYPES, device, ("batch", "max_pages"))
    batch, device = page_table.shape[0], page_table.device
    check_lengths("kv_lens", kv_lens, batch, device)
    if q_offsets is not None:
        check_offsets("q_offsets", q_offsets, batch, device)


def check_one_token_each(name: str, tokens: int, batch: int) -> None:
    if tokens != batch:
        raise ValueError(
            f"{name} has {tokens} tokens and page_table has {batch} rows; "
            "without q_offsets each request has one token, so they must be equal"
        )


def cache_scale(name: str, value: Scale | None, cache: Tensor) -> Scale | None:
    """A float or a [kv_heads] view for an FP8 cache, and None for any other."""
    if cache.dtype not in FP8_CACHES:
        if value is not None:
            raise ValueError(f"{name} was given with a cache of dtype {cache.dtype}; only an FP8 cache has scales")
        return None
    if value is None:
        return 1.0
    if isinstance(value, Tensor):
        return broadcast(name, check_tensor(name, value, FLOAT_DTYPES, cache.device), (cache.shape[2],), "[kv_heads]")
    return positive_number(name, value)
