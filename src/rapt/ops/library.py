"""What the `torch.library` operators share. The dispatcher is slow, so a call takes an operator only when traced."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.ops.autocast import autocast_kernel
from rapt.ops.batching import vmap_rule
from rapt.ops.differentiation import Gradient, autograd_kernel, refused
from rapt.problem.errors import UnsupportedError
from rapt.problem.memory import holds_its_values
from rapt.problem.tensors import check_are_tensors as check_are_tensors
from rapt.problem.tracing import is_traced as is_traced

# Takes an operator's arguments, then `out` and `workspace`. Returns the output and, if one was made, the LSE.
Runner = Callable[..., tuple[Tensor, Tensor | None]]
_LIBRARY = torch.library.Library("rapt", "FRAGMENT")


def need_dispatcher(values: tuple[object, ...]) -> bool:
    """It unwraps tensor subclasses, and gives lazy tensors their values."""
    return any(isinstance(value, Tensor) and not holds_its_values(value) for value in values)


def backward_needs_operator(out: Tensor, *gradients: Tensor | None) -> bool:
    """Grad mode is on under create_graph. The operator then leaves a node that refuses to be differentiated."""
    # The wrappers that torch.func.vjp leaves behind have no storage, nor have those of is_grads_batched.
    if is_traced(out) or torch.is_grad_enabled() or not torch._C._has_storage(out):
        return True
    for tensor in gradients:
        if tensor is not None and not (torch._C._has_storage(tensor) and holds_its_values(tensor)):
            return True
    return False


def define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *mutated: str,
    gradient: Gradient | None = None,
    autocasts: bool = False,
) -> Any:
    """An operator that every tracer and transform can take. Without `gradient`, a backward pass through it raises."""
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.rapt, name).default
    gradient = gradient or refused(f"a backward pass reached {name}, which has no gradient")
    _LIBRARY.impl(name, torch._disable_dynamo(torch.no_grad()(run)), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, autograd_kernel(operator, gradient, mutated), "Autograd", with_keyset=True)
    for key in ("AutocastCPU", "AutocastCUDA") if autocasts else ():
        _LIBRARY.impl(name, autocast_kernel(operator, key), key)
    torch.library.register_fake(operator, torch.no_grad()(fake), lib=_LIBRARY)
    torch.library.register_vmap(operator, vmap_rule(operator, mutated), lib=_LIBRARY)
    return operator


def define_backward(
    name: str, parameters: str, run: Callable[..., list[Tensor]], fake: Callable[..., list[Tensor]], most: int
) -> Any:
    """It gives `most` tensors, of which the spare ones are empty, since is_grads_batched takes no list of results."""

    def padded(runner: Callable[..., list[Tensor]]) -> Callable[..., tuple[Tensor, ...]]:
        def call(*arguments: Any) -> tuple[Tensor, ...]:
            gradients = runner(*arguments)
            return (*gradients, *(gradients[0].new_empty(0) for _ in range(most - len(gradients))))

        return call

    results = ", ".join(["Tensor"] * most)
    twice = refused("attention has no double backward: its gradients cannot be differentiated again")
    return define(name, f"({parameters}) -> ({results})", padded(run), padded(fake), gradient=twice)


def as_returned(results: tuple[Tensor, Tensor | None], callers_out: Tensor | None) -> tuple[Tensor, Tensor]:
    """An operator can return neither None nor one of its arguments, so an empty tensor stands for each."""
    out, lse = results
    return out if callers_out is None else out.new_empty(0), out.new_empty(0) if lse is None else lse


class Operators(NamedTuple):
    """A call that gives (output, LSE), twice: autograd needs an operator that writes to none of its arguments."""

    pure: Any
    into: Any  # also takes the caller's out and workspace


def define_operators(name: str, parameters: str, run: Runner, fake: Runner, gradient: Gradient) -> Operators:
    def into(runner: Runner) -> Callable[..., tuple[Tensor, Tensor]]:
        return lambda *arguments: as_returned(runner(*arguments), arguments[-2])

    def pure(runner: Runner) -> Callable[..., tuple[Tensor, Tensor]]:
        return lambda *arguments: as_returned(runner(*arguments, None, None), None)

    results = "(Tensor, Tensor)"
    # The twin has no gradient. Where the call has none either, that is the reason to give.
    reason = f"a backward pass reached {name}, which has no gradient when it is given a workspace"
    lent = gradient if gradient.is_refusal else refused(reason)
    into_schema = f"({parameters}, Tensor(a!)? out, Tensor(b!)? workspace) -> {results}"
    return Operators(
        define(name, f"({parameters}) -> {results}", pure(run), pure(fake), gradient=gradient, autocasts=True),
        define(f"{name}_into", into_schema, into(run), into(fake), "out", "workspace", gradient=lent, autocasts=True),
    )


def call_operator(
    operators: Operators, arguments: tuple[Any, ...], out: Tensor | None, workspace: Tensor | None
) -> tuple[Tensor, Tensor]:
    if out is None and workspace is None:
        return operators.pure(*arguments)
    check_are_tensors({}, {"out": out, "workspace": workspace})
    made, lse = operators.into(*arguments, out, workspace)
    return made if out is None else out, lse


def _refuse_backward(gradient: Tensor, shape: list[int], dtype: torch.dtype, reason: str) -> Tensor:
    raise UnsupportedError(reason)


# Stands in a backward graph for a gradient that cannot be computed; see `refused`.
define(
    "refuse_backward",
    "(Tensor gradient, SymInt[] shape, ScalarType dtype, str reason) -> Tensor",
    _refuse_backward,
    lambda gradient, shape, dtype, reason: gradient.new_empty(shape, dtype=dtype),
)
