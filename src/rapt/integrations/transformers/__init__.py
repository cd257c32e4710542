"""Rapt as an attention implementation of Hugging Face transformers. `register` and `context_parallel` are public."""

from collections.abc import Collection
from functools import partial
from typing import Any

from torch import Tensor

from rapt.problem.scalars import check_flag, wrong_type

__all__ = ["register"]


def register(*, ignore: Collection[str] = (), invariant: bool = False) -> None:
    """Makes `attn_implementation="rapt"` available, and `"paged|rapt"` for continuous batching.

    Args:
        ignore: Keyword arguments that a model hands down to its attention function but that have no bearing on
            attention. Any other that Rapt does not know raises `rapt.UnsupportedError`. A later call replaces the list.
        invariant: Gives every call `invariant=True`, so that attention has the same bits in training and in `generate`.
    """
    if isinstance(ignore, str) or not isinstance(ignore, Collection) or not all(isinstance(n, str) for n in ignore):
        raise wrong_type("ignore", ignore, "a list of the names of keyword arguments")
    check_flag("invariant", invariant)
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError(f"this needs transformers: pip install transformers ({error})", name=error.name) from error

    from rapt.integrations.transformers import batching, hooks, keywords, layer, masks, paged_cache

    hooks.install()
    paged_cache.install()
    settings = keywords.registered = keywords.Settings(keywords.BYSTANDERS.union(ignore), invariant)

    def attend(*args: Any, **given: Any) -> tuple[Tensor, None]:
        function = batching.attend if "write_index" in given else layer.attend
        return function(settings, *args, **given)

    AttentionInterface.register("rapt", attend)
    AttentionMaskInterface.register("rapt", masks.make_mask)
    # Continuous batching goes by this name up to transformers 5.18, and must find no mask function under it.
    AttentionInterface.register("paged|rapt", partial(batching.attend, settings))
