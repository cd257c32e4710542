"""The standard ALiBi slopes."""

import torch
from torch import Tensor

from rapt.problem.scalars import integer
from rapt.problem.tracing import fx_node, is_traced

_MOST_HEADS = 1 << 20


def alibi_slopes(heads: int, *, device: torch.device | str | int | None = None) -> Tensor:
    """The standard slopes for any head count, [heads] in fp32, for the `alibi_slopes` option.

    With n the largest power of two up to `heads`, the first n are 2 ** (-8 * (h + 1) / n). The rest are every other
    slope of 2n heads, starting with the first.
    """
    if is_traced(None) and (node := fx_node(alibi_slopes, heads, device=device)):
        return node[0]
    heads = integer("heads", heads, least=1, most=_MOST_HEADS)
    try:
        device = None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f'device is {device!r}; it must name a device, such as "cpu" or "cuda:0"') from error
    n = 1 << (heads.bit_length() - 1)
    exponents = [-8 * (h + 1) / n for h in range(n)] + [-4 * (2 * h + 1) / n for h in range(heads - n)]
    return torch.tensor([2.0**exponent for exponent in exponents], dtype=torch.float32, device=device)
