"""What a call may ask of its arguments while PyTorch traces it, and sizes may be symbols."""

import contextlib
from collections.abc import Iterator

import torch

from rapt.problem.memory import is_fake


def is_traced(tensor: object) -> bool:
    """Whether something watches operators, and would miss a kernel launched behind its back."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or is_fake(tensor)


def is_symbolic(value: object) -> bool:
    """Whether `value` is an integer that follows a dynamic size. Dynamo shows those to Python as plain ones."""
    if not torch.compiler.is_dynamo_compiling():
        return isinstance(value, torch.SymInt)
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return isinstance(value, int) and not isinstance(value, bool) and not has_static_value(value)


@contextlib.contextmanager
def without_guards(tensor: torch.Tensor) -> Iterator[None]:
    """Lets a fake implementation check the example's sizes without tying the graph to what it asked of them.

    The checks end at the first that depends on data. Nothing is lost, since the real call makes them all again.
    """
    shape_env = getattr(getattr(tensor, "fake_mode", None), "shape_env", None)
    if shape_env is None:
        yield
        return
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode  # imports SymPy

    with shape_env.suppress_guards(), contextlib.suppress(GuardOnDataDependentSymNode):
        yield
