"""Sequences that reach past their memory, where the lengths that Rapt's call gets would no longer show it."""

from torch import Tensor

from rapt.problem.spec import INT32_MAX


def with_overruns(kv_lens: Tensor, overruns: Tensor) -> Tensor:
    """No cache holds this many keys, so such a sequence writes nothing and its rows are NaN."""
    return kv_lens.masked_fill(overruns, INT32_MAX)
