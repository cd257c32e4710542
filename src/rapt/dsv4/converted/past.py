"""Rapt's cache inside transformers' `DynamicCache`, where one object stands for all the layers."""

from typing import Any, NoReturn

import torch
from transformers.cache_utils import CacheLayerMixin, DynamicCache

from rapt.dsv4.cache import BLOCK_TOKENS, Cache
from rapt.dsv4.config import Config
from rapt.dsv4.step import Step
from rapt.dsv4.stored import check_version, versioned
from rapt.problem.errors import UnsupportedError


class Past(CacheLayerMixin):
    supports_early_init = False

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.caches: dict[torch.device, Cache] = {}
        self.lengths: list[int] = []  # of each row, without padding
        self.columns = 0

    def __getstate__(self) -> dict[str, Any]:
        return versioned(caches=list(self.caches.values()), lengths=self.lengths, columns=self.columns)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        check_version(stored)
        Past.__init__(self)
        # `torch.load` may have moved the tensors.
        self.caches = {cache._table.device: cache for cache in stored["caches"]}
        self.lengths, self.columns = stored["lengths"], stored["columns"]

    def advance(
        self, config: Config, devices: list[torch.device], dtype: torch.dtype, counts: list[int], width: int
    ) -> dict[torch.device, Step]:
        """A step for each device of the layers. A generation's length is not known, so the pools double when full."""
        if not self.columns:
            self.caches = {
                device: Cache(
                    config,
                    max_sequences=len(counts),
                    max_length=config.max_position_embeddings,
                    blocks=sum(count // BLOCK_TOKENS + 1 for count in counts),
                    layers=[index for index, own in enumerate(devices) if own == device],
                    dtype=dtype,
                    device=device,
                )
                for device in set(devices)
            }
            self.lengths = [0] * len(counts)
            for cache in self.caches.values():
                for _ in counts:
                    cache.add()
        held = {(device, cache._dtype, cache._config) for device, cache in self.caches.items()}
        if held != {(device, dtype, config) for device in devices}:
            raise ValueError("past_key_values was filled by another model, or with another dtype or devices")
        if any(record.all_gaps() for cache in self.caches.values() for record in cache._books.records.values()):
            raise ValueError(
                "an earlier call failed within the layers, and left past_key_values half filled; start with a new one"
            )
        lengths = [length + count for length, count in zip(self.lengths, counts, strict=True)]
        for cache in self.caches.values():
            if (needed := sum(map(cache._books.blocks_for, lengths))) > cache._books.blocks:
                cache._grow(max(needed, 2 * cache._books.blocks))
        steps = {device: cache.step(dict(enumerate(counts))) for device, cache in self.caches.items()}
        self.lengths, self.columns = lengths, self.columns + width
        return steps

    def get_seq_length(self) -> int:
        return self.columns

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.columns + query_length, 0

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError("past_key_values was filled by a converted model, so only such a model can continue it")

    def reorder_cache(self, *args: Any) -> NoReturn:
        raise UnsupportedError(
            "a converted DeepSeek-V4 model cannot reorder, repeat or drop the rows of its cache, as beam search does; "
            "use greedy search or sampling, or pass use_cache=False"
        )

    def crop(self, tokens: int) -> NoReturn:
        raise UnsupportedError("a converted DeepSeek-V4 model cannot crop its cache; rapt.dsv4.Cache has rollback")

    lazy_initialization = update
    batch_repeat_interleave = batch_select_indices = reorder_cache


def past_in(cache: object) -> Past:
    """Takes over an empty cache in place, since its owner may hold on to it."""
    if type(cache) is not DynamicCache or cache.offloading:
        came = "offloaded" if type(cache) is DynamicCache else f"a {type(cache).__name__}"
        raise UnsupportedError(f"past_key_values is {came}; it must be a DynamicCache that is not offloaded")
    if cache.layers and isinstance(cache.layers[0], Past):
        return cache.layers[0]
    if cache.get_seq_length():
        raise UnsupportedError("past_key_values holds a stock model's tokens; it must be empty, or a converted model's")
    past = Past()
    cache.layers, cache.layer_class_to_replicate = [past] * max(len(cache.layers), 1), None
    return past
