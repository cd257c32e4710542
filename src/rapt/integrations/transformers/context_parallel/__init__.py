"""Context-parallel training of a transformers language model. `ContextParallel` is public."""

from rapt.integrations.transformers.context_parallel.model import ContextParallel

__all__ = ["ContextParallel"]
