"""What the `torch.library` operators share. The dispatcher is slow, so a call takes an operator only when traced."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.problem.errors import UnsupportedError
from rapt.problem.memory import holds_its_values
from rapt.problem.scalars import wrong_type
from rapt.problem.tensors import check_strided
from rapt.problem.tracing import is_traced as is_traced

# Takes an operator's arguments, then `out` and `workspace`. Returns the output and, if one was made, the LSE.
Runner = Callable[..., tuple[Tensor, Tensor | None]]


def need_dispatcher(values: tuple[object, ...]) -> bool:
    """It unwraps tensor subclasses, and gives lazy tensors their values."""
    return any(isinstance(value, Tensor) and not holds_its_values(value) for value in values)


def backward_needs_operator(out: Tensor, *gradients: Tensor | None) -> bool:
    """Grad mode is on under create_graph. The operator then leaves a node that refuses to be differentiated."""
    return is_traced(out) or torch.is_grad_enabled() or need_dispatcher(gradients)


def check_are_tensors(required: Mapping[str, object], optional: Mapping[str, object]) -> None:
    """The dispatcher would refuse these too, but less clearly."""
    for name, value in {**required, **optional}.items():
        if isinstance(value, Tensor):
            check_strided(name, value)
        elif value is not None or name in required:
            raise wrong_type(name, value, "a torch.Tensor")


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], *mutated: str) -> Any:
    operator = torch.library.custom_op(f"rapt::{name}", run, mutates_args=mutated, schema=schema)
    operator.register_fake(fake)
    return operator


def refuse_double_backward(ctx: Any, *gradients: Any) -> None:
    raise UnsupportedError("attention has no double backward: its gradients cannot be differentiated again")


def as_returned(results: tuple[Tensor, Tensor | None], callers_out: Tensor | None) -> tuple[Tensor, Tensor]:
    """An operator can return neither None nor one of its arguments, so an empty tensor stands for each."""
    out, lse = results
    return out if callers_out is None else out.new_empty(0), out.new_empty(0) if lse is None else lse


class Operators(NamedTuple):
    """A call that gives (output, LSE), twice: autograd needs an operator that writes to none of its arguments."""

    pure: Any
    into: Any  # also takes the caller's out and workspace


def define_operators(name: str, parameters: str, run: Runner, fake: Runner) -> Operators:
    def into(runner: Runner) -> Callable[..., tuple[Tensor, Tensor]]:
        return lambda *arguments: as_returned(runner(*arguments), arguments[-2])

    def pure(runner: Runner) -> Callable[..., tuple[Tensor, Tensor]]:
        return lambda *arguments: as_returned(runner(*arguments, None, None), None)

    results = "(Tensor, Tensor)"
    into_schema = f"({parameters}, Tensor(a!)? out, Tensor(b!)? workspace) -> {results}"
    return Operators(
        define(name, f"({parameters}) -> {results}", pure(run), pure(fake)),
        define(f"{name}_into", into_schema, into(run), into(fake), "out", "workspace"),
    )


def call_operator(
    operators: Operators, arguments: tuple[Any, ...], out: Tensor | None, workspace: Tensor | None
) -> tuple[Tensor, Tensor]:
    if out is None and workspace is None:
        return operators.pure(*arguments)
    check_are_tensors({}, {"out": out, "workspace": workspace})
    made, lse = operators.into(*arguments, out, workspace)
    return made if out is None else out, lse
