"""The states of a mask function's cells, a bounded strip of pairs at a time."""

from itertools import product
from typing import Any

import torch
from torch import Tensor

from rapt.problem.functions.code import CELL
from rapt.reference.functions import evaluate

_STRIP_CELLS = 256


def classify(call: Any, states: Tensor) -> None:
    device, (batch, heads, lines, columns) = states.device, states.shape

    def indices(first: int, end: int, length: int) -> Tensor:
        """The last index repeats to fill its cell."""
        return torch.arange(first * CELL, end * CELL, dtype=torch.int32, device=device).clamp_(max=length - 1)

    for request, head, line, first in product(*map(range, (batch, heads, lines)), range(0, columns, _STRIP_CELLS)):
        end = min(first + _STRIP_CELLS, columns)
        row, key = indices(line, line + 1, call.q_len)[:, None], indices(first, end, call.kv_len)
        zero, *lane = (key.new_full((), number) for number in (0, request, head))
        seen = evaluate(call.exact, (zero, *lane, row, key, zero), device).expand(CELL, len(key))
        seen = seen.unflatten(1, (-1, CELL))
        states[request, head, line, first:end] = seen.any(0).any(1).byte() + seen.all(0).all(1).byte()
