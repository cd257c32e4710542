"""Defines `torch.library` operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rapt.ops.autocast import autocast_kernel
from rapt.ops.batching import vmap_rule
from rapt.ops.differentiation import Gradient, autograd_kernel, refused
from rapt.problem.errors import UnsupportedError

_LIBRARY = torch.library.Library("rapt", "FRAGMENT")


def define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *mutated: str,
    gradient: Gradient | None = None,
    cast: Callable[[Sequence[Any]], Sequence[Any]] | None = None,
) -> Any:
    """An operator that every tracer and transform can take. Without `gradient`, a backward pass through it raises."""
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.rapt, name).default
    gradient = gradient or refused(f"a backward pass reached {name}, which has no gradient")
    _LIBRARY.impl(name, torch._disable_dynamo(torch.no_grad()(run)), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, autograd_kernel(operator, gradient, mutated), "Autograd", with_keyset=True)
    for key in ("AutocastCPU", "AutocastCUDA"):
        if cast is not None:
            _LIBRARY.impl(name, autocast_kernel(operator, key, cast), key)
    torch.library.register_fake(operator, torch.no_grad()(fake), lib=_LIBRARY)
    torch.library.register_vmap(operator, vmap_rule(operator, mutated), lib=_LIBRARY)
    return operator


def _refuse_backward(gradient: Tensor, shape: list[int], dtype: torch.dtype, reason: str) -> Tensor:
    raise UnsupportedError(reason)


# Stands in a backward graph for a gradient that cannot be computed; see `refused`.
define(
    "refuse_backward",
    "(Tensor gradient, SymInt[] shape, ScalarType dtype, str reason) -> Tensor",
    _refuse_backward,
    lambda gradient, shape, dtype, reason: gradient.new_empty(shape, dtype=dtype),
)
