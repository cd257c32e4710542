"""`torch.vmap` for the operators: one call for each entry of the mapped axis."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from rapt.problem.errors import UnsupportedError


def vmap_rule(operator: Any, mutated: Sequence[str]) -> Callable[..., Any]:
    names = [argument.name for argument in operator._schema.arguments]

    def rule(info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
        if info.batch_size == 0:
            raise UnsupportedError("vmap was given an empty axis; it must have at least one entry")
        for name, argument, axis in zip(names, arguments, in_dims, strict=True):
            # Scratch is bytes, and the entries may take turns at it.
            if name in mutated and axis is None and argument is not None and argument.dtype != torch.uint8:
                raise ValueError(f"{name} is written to under vmap, but is not mapped; each entry needs its own")
        leaves, structure = tree_flatten(arguments)
        mapped = list(zip(leaves, tree_leaves(in_dims), strict=True))
        results = []
        for index in range(info.batch_size):
            entry = [leaf if axis is None else leaf.select(axis, index) for leaf, axis in mapped]
            results.append(operator(*tree_unflatten(entry, structure)))
        if results[0] is None:
            return None, None
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(torch.stack(entries) for entries in zip(*results, strict=True)), 0

    return rule
