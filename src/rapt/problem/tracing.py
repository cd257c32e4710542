"""What a call may ask of its arguments while PyTorch traces it, and sizes may be symbols."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting
from torch.fx import Proxy
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils._pytree import tree_leaves

from rapt.problem.hardware import stand_ins

T = TypeVar("T")


def has_tracer() -> bool:
    """Or a transform. Dispatch modes are left out, since a replay minds those by itself."""
    return is_compiling() or _is_tracing() or _are_functorch_transforms_active() or is_fx_symbolic_tracing()


def is_traced(tensor: object) -> bool:
    """Whether a call must take its operator: a tracer or a transform would miss a kernel launched behind its back."""
    # Meta tensors have nothing to compute, unless kernels are being compiled for an absent GPU.
    is_meta = getattr(tensor, "is_meta", False) is True
    return (
        has_tracer() or _len_torch_dispatch_stack() > 0 or isinstance(tensor, FakeTensor) or (is_meta and not stand_ins)
    )


def is_recorded_or_transformed() -> bool:
    """Whether a program is being recorded, or `torch.func` is at work. Neither can take state made meanwhile."""
    by_fx = not is_dynamo_compiling() and (is_exporting() or is_fx_symbolic_tracing())
    return by_fx or _is_tracing() or _are_functorch_transforms_active()


def fx_node(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any] | None:
    """Records a whole call for `torch.fx.symbolic_trace`, if an argument is its proxy.

    A proxy has no truth value, so the result comes in a tuple.
    """
    if is_dynamo_compiling():
        return None
    for leaf in tree_leaves((args, kwargs)):
        if isinstance(leaf, Proxy):
            torch.fx.node.has_side_effect(function)  # a call that writes to a cache or to `out` is not dead code
            return (leaf.tracer.create_proxy("call_function", function, args, kwargs),)
    return None


def is_traced_size(value: object, *, whole: bool) -> bool:
    """`torch.jit.trace` gives sizes, and numbers made of them, as tensors. It warns when one is read as a constant."""
    if not isinstance(value, torch.Tensor) or not torch.jit.is_tracing():
        return False
    return value.ndim == 0 and not value.requires_grad and not (whole and value.is_floating_point())


def is_symbolic(value: object) -> bool:
    """Whether `value` is an integer that follows a dynamic size. Dynamo shows those to Python as plain ones."""
    if not is_dynamo_compiling():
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


def outside_graphs(function: Callable[..., T]) -> Callable[..., T]:
    """Under `torch.compile`, one graph break around the function in place of many inside it."""
    return torch.compiler.disable(function) if is_compiling() else function
