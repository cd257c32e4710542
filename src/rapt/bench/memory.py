"""Peak device memory of a call."""

from typing import Any

import torch

from rapt.bench.timing import Call


def peak_memory(call: Call) -> tuple[Any, int]:
    """What `call` returns, and the most bytes that it held at once beyond those that were allocated before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = call()
    return result, torch.cuda.max_memory_allocated() - before
