"""Rapt as an attention implementation of Hugging Face transformers. All but `register` is private."""

from collections.abc import Collection
from functools import partial

from rapt.problem.scalars import wrong_type

__all__ = ["register"]


def register(*, ignore: Collection[str] = ()) -> None:
    """Makes `attn_implementation="rapt"` available, and `"paged|rapt"` for continuous batching.

    Args:
        ignore: Keyword arguments that a model hands down to its attention function but that have no bearing on
            attention. Any other that Rapt does not know raises `rapt.UnsupportedError`. A later call replaces the list.
    """
    if isinstance(ignore, str) or not isinstance(ignore, Collection) or not all(isinstance(n, str) for n in ignore):
        raise wrong_type("ignore", ignore, "a list of the names of keyword arguments")
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError(f"this needs transformers: pip install transformers ({error})", name=error.name) from error

    from rapt.integrations.transformers import batching, layer, masks
    from rapt.integrations.transformers.keywords import BYSTANDERS

    ignored = BYSTANDERS.union(ignore)
    AttentionInterface.register("rapt", partial(layer.attend, ignored))
    AttentionMaskInterface.register("rapt", masks.make_mask)
    # Continuous batching describes its step in keyword arguments, so this name must have no mask function.
    AttentionInterface.register("paged|rapt", partial(batching.attend, ignored))
