"""Autograd for the operators, under `torch.autograd` and `torch.func` alike.

`torch.library.register_autograd` fails under `torch.func`, drops tangents in silence and takes no operator that writes
to an argument. So each operator gets a kernel that records one level of differentiation, as those of ATen do.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import Function, forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from rapt.ops.counting import offer_flop_formulas
from rapt.problem.tensors import records_gradient, refuse_gradients, refuse_tangent


class Gradient(NamedTuple):
    save: Callable[[Any, tuple[Any, ...], Any], None]  # (ctx, the operator's arguments, its results)
    backward: Callable[..., Sequence[Any]]  # (ctx, each result's gradient), giving one for each argument
    is_refusal: bool = False


def autograd_kernel(operator: Any, gradient: Gradient, mutated: Sequence[str]) -> Callable[..., Any]:
    names = [argument.name for argument in operator._schema.arguments]

    def below_autograd(keys: Any, arguments: tuple[Any, ...]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def forward(ctx: Any, *flat: Any) -> Any:
        *leaves, (keys, structure) = flat
        arguments = tree_unflatten(leaves, structure)
        # A Function turns both modes off, which would hide the call from the transforms around this one.
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            results = below_autograd(keys, arguments)
        gradient.save(ctx, arguments, results)
        return results

    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return (*tree_leaves(gradient.backward(ctx, *gradients)), None)

    own = {"forward": forward, "backward": backward, "_compiled_autograd_key": Function._compiled_autograd_key}
    methods = {name: staticmethod(method) for name, method in own.items()}
    # An ordinary Function would send torch.func's work back to torch.func.
    function: Any = type(f"rapt_{operator._opname}", (_SingleLevelFunction,), methods)

    def kernel(keys: Any, *arguments: Any) -> Any:
        offer_flop_formulas()  # a stored program calls the operator by itself
        if forward_ad._current_level >= 0:
            for name, argument in zip(names, arguments, strict=True):
                for leaf in tree_leaves(argument):
                    refuse_tangent(name, leaf)
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
            return below_autograd(keys, arguments)
        named = dict(zip(names, arguments, strict=True))
        if any(named[name] is not None and named[name].is_floating_point() for name in mutated):
            # The results would go to memory that autograd does not know to depend on the inputs.
            records_gradient(tree_leaves(arguments), named.get("out"), None)
            refuse_gradients(named)
        leaves, structure = tree_flatten(arguments)
        with enable_single_level_autograd_function():
            return function.apply(*leaves, (keys, structure))

    return kernel


def refused(reason: str) -> Gradient:
    """For an operator without a gradient: it runs, and a backward pass that reaches it raises `UnsupportedError`."""

    def save(ctx: Any, arguments: tuple[Any, ...], results: Any) -> None:
        # No tensor is kept: a cache may be written to before the backward pass, and this error is the one to see.
        leaves = zip(tree_leaves(arguments), ctx.needs_input_grad, strict=False)
        ctx.wanted = [(leaf.shape, leaf.dtype) if is_wanted else None for leaf, is_wanted in leaves]

    def backward(ctx: Any, *gradients: Tensor) -> list[Tensor | None]:
        # An operator raises, not this function, which a compiler runs whether or not a backward pass will come.
        refuse = torch.ops.rapt.refuse_backward.default
        return [wanted and refuse(gradients[0], *wanted, reason) for wanted in ctx.wanted]

    return Gradient(save, backward, is_refusal=True)
