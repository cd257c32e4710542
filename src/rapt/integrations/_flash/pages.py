"""Other views of a cache's memory, with which a page table can say what the kernels have no argument for."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rapt.problem.errors import UnsupportedError
from rapt.problem.memory import address, is_fake
from rapt.problem.spec import MAX_ROWS

# The page size is compiled into a kernel, so a cache's length must not become it.
_PAGE_SIZES = (128, 16, 1)


def page_size_dividing(*lengths: int) -> int:
    return next(size for size in _PAGE_SIZES if all(length % size == 0 for length in lengths))


class Pages(NamedTuple):
    """A cache that is not paged has one page for each sequence."""

    k: Tensor  # [pages, page_size, kv_heads, dim]
    v: Tensor
    table: Tensor

    @property
    def size(self) -> int:
        return self.k.shape[1]

    def can_split(self, size: int) -> bool:
        """Whether one table can name both caches' pages of `size`."""
        steps = _steps(self.k, size)[1:]
        return size == self.size or (steps == _steps(self.v, size)[1:] and self._count(size, *steps) <= MAX_ROWS)

    def _count(self, size: int, page_step: int, part_step: int) -> int:
        return (len(self.k) - 1) * page_step + (self.size // size - 1) * part_step + 1 if len(self.k) else 0

    def split(self, size: int) -> "Pages":
        """The same keys in pages of `size`, which divides the present one.

        Unless the old pages follow one another evenly, the new view has pages that the table never names, and that
        overlap the others. It can then be read, but not written.
        """
        parts = self.size // size
        if parts == 1:
            return self
        if not self.can_split(size):
            raise UnsupportedError(
                f"k_cache has strides {list(self.k.stride())} and v_cache has {list(self.v.stride())}; with "
                "cache_leftpad or attention_chunk their first two must be in the same proportion, as those of "
                "contiguous caches are"
            )
        (k_unit, *steps), v_unit = _steps(self.k, size), _steps(self.v, size)[0]
        count = self._count(size, *steps)
        k, v = (
            cache.as_strided((count, size, *cache.shape[2:]), (unit, *cache.stride()[1:]))
            for cache, unit in ((self.k, k_unit), (self.v, v_unit))
        )
        within = torch.arange(parts, device=k.device) * steps[1]
        return Pages(k, v, torch.add(within, self.table[:, :, None], alpha=steps[0]).flatten(1))

    def from_keys(self, sequence: Tensor, first_key: Tensor, keys: int) -> "Pages":
        """A row of the table for each entry: up to `keys` of that sequence, from a key that starts a page."""
        width = self.table.shape[1]
        column = (first_key // self.size)[:, None] + torch.arange(min(keys // self.size, width), device=self.k.device)
        return self._replace(table=self.table[sequence[:, None], column.clamp(0, width - 1)])


def _steps(cache: Tensor, size: int) -> tuple[int, int, int]:
    """A stride for the new pages, and how many of it lie between two old pages and between two parts of one."""
    part = size * cache.stride(1)
    page = cache.stride(0) if len(cache) > 1 else cache.shape[1] * cache.stride(1)
    if page == cache.shape[1] * cache.stride(1):
        return part, cache.shape[1] // size, 1
    unit = math.gcd(page, part)
    return unit, page // unit, part // unit


def side_by_side(left: Tensor, right: Tensor) -> Tensor | None:
    """Both as one view, if `right` is the columns of the same tensor that follow `left`."""
    if is_fake(left) or left.untyped_storage() is not right.untyped_storage():
        return None
    # `view` gives an axis of one entry, such as a latent cache's one head, a stride that follows the width.
    if any(size > 1 and a != b for size, a, b in zip(right.shape, left.stride(), right.stride(), strict=True)):
        return None
    if address(right) != address(left) + left.shape[-1] * left.stride(-1) * left.itemsize:
        return None
    return left.as_strided((*left.shape[:-1], left.shape[-1] + right.shape[-1]), left.stride())
