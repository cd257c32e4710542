"""One run of host code on symbols: what it allocates, prepares and launches. Nothing is done."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.problem.memory import VECTOR_BYTES, holds_its_values
from rapt.runtime.replay.symbols import Expressions, Stage, Symbol, Untraceable, map_leaves
from rapt.runtime.replay.tensors import Memory, TracedTensor

active: ContextVar["Trace | None"] = ContextVar("trace", default=None)


class Launch(NamedTuple):
    kernel: Any  # Triton's JITFunction
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # all of the kernel's, in order
    options: dict[str, Any]


class Trace(Expressions):
    """Its variables are `n` for the call's numbers, `t` for tensors and `p` for their addresses."""

    def __init__(self, varying: frozenset[int]) -> None:
        """`varying` are the positions of the numbers that become symbols. The program is tied to the others."""
        super().__init__()
        self.statements: list[str] = []  # allocations and steps
        self.launches: list[Launch] = []
        self.numbers = self.tensors = 0
        self.results: Any = None
        self.varying, self._allocations = varying, count()

    def run(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        """Meets tensors and numbers in the order of `signature.read`."""
        arguments, values = map_leaves(self._input, (arguments, tuple(options.values())))
        token = active.set(self)
        try:
            # It is off inside a tensor subclass's `__torch_function__`, and `TracedTensor` needs its own.
            with torch._C._EnableTorchFunction():
                self.results = function(arguments, dict(zip(options, values, strict=True)))
        finally:
            active.reset(token)

    def _input(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            is_float = isinstance(value, float)  # NumPy's too
            return self._number(float(value) if is_float else value) if is_float or type(value) is int else value
        shape, strides = map_leaves(self._number, (value.shape, value.stride()))
        address = Symbol(self, f"p{self.tensors}", value.data_ptr(), Stage.ADDRESSES)
        memory = Memory(f"t{self.tensors}", address, value.data_ptr() % VECTOR_BYTES, value.device, self)
        self.tensors += 1
        tensor = TracedTensor.make(memory, shape, strides, value.dtype)
        tensor.requires_grad = value.requires_grad
        if not holds_its_values(value):
            tensor.is_neg = lambda: True  # type: ignore[method-assign]
        return tensor

    def _number(self, value: Any) -> Any:
        symbol = Symbol(self, f"n{self.numbers}", value, Stage.SIZES)
        self.numbers += 1
        return symbol if self.numbers - 1 in self.varying else symbol.pin()

    def allocate(self, device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: Any) -> Any:
        name = f"r{next(self._allocations)}"
        layout = ", ".join(map(self.spell, (shape, tuple(strides), dtype)))
        self.statements += [f"{name} = allocate({layout})", f"{name}_at = {name}.data_ptr()"]
        # Allocators align blocks to far more than kernels ask.
        address = Symbol(self, f"{name}_at", 0, Stage.ALLOCATED)
        return TracedTensor.make(Memory(name, address, 0, device, self), shape, strides, dtype)

    def step(self, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        if self.launches:
            raise Untraceable(f"{function.__name__} came after a launch")
        self.statements.append(f"{self.spell(function)}({', '.join(map(self.spell, arguments))})")

    def launch(self, kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        named = {name: options.pop(name) for name in kernel.arg_names if name in options}
        bound = kernel.signature.bind(*arguments, **named)
        bound.apply_defaults()
        if all(grid):
            self.launches.append(Launch(kernel, (*grid, 1, 1)[:3], bound.arguments, options))
