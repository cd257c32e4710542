"""An operation whose backward pass is an operation too."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from rapt.dispatch.registry import Registry
from rapt.ops.differentiation import Gradient, refused
from rapt.ops.operation import LENT, Operation
from rapt.ops.runner import Call, Results
from rapt.problem.hardware import device_hardware
from rapt.problem.memory import holds_its_values
from rapt.problem.options import Options
from rapt.problem.tensors import refuse_learned_slopes, requires_grad
from rapt.problem.tracing import is_traced
from rapt.runtime.replay.replays import Arguments, Keywords, Replays


class Backward(NamedTuple):
    """The backward pass of an operation that gives an output and an LSE."""

    of: tuple[str, ...]  # the arguments and options that have gradients, in the order of the results
    # The record of its arguments: out, lse, grad_out, grad_lse, a flag for each gradient, and the forward call's.
    arguments: Any
    describe: Callable[[Any, Options], Call]
    registry: Registry
    allocate: Callable[[Any, Options], Results]
    problem: Callable[[Any, Options], Any]  # from the forward problem, for `explain` and for early errors


class Differentiable(Operation):
    def __init__(self, name: str, *declared: Any, backward: Backward, **hooks: Any) -> None:
        super().__init__(name, *declared, **hooks, gradient=Gradient(self._save_flat, self._backward_flat))
        self._of, self.backward_problem = backward.of, backward.problem
        self._places = [self.schema.names.index(name) for name in backward.of]
        self.backward = Operation(
            f"{name}_backward",
            *backward[1:-1],
            results=len(backward.of),
            options=[option for option in Options._fields if option not in LENT],
            gradient=refused("attention has no double backward: its gradients cannot be differentiated again"),
        )
        self.recorded = Replays(partial(self._run, check=self._check_backward))

    def _needs_operator(self, arguments: Arguments) -> bool:
        """The dispatcher also unwraps tensor subclasses, and gives lazy tensors their values."""
        return is_traced(arguments[0]) or any(isinstance(x, Tensor) and not holds_its_values(x) for x in arguments[:3])

    def records_gradient(self, arguments: Any, options: Options) -> bool:
        if requires_grad(options.alibi_slopes) and is_grad_enabled():
            refuse_learned_slopes()
        return super().records_gradient(arguments, options)

    def _check_backward(self, call: Call, options: Options) -> None:
        """A backward pass that cannot run is refused now, while the caller's line is in the traceback."""
        problem = self.backward_problem(call.problem, options)
        self.backward.registry.choose(problem, device_hardware(call.lead.device), options.pipeline)

    def _route(self, arguments: Any, options: Keywords, given: Options, traced: bool, recorded: bool) -> Results:
        if not (traced or recorded):
            return self.run(arguments, options)
        # The backward pass needs the LSE. Any other value than False is left to be refused.
        if given.return_lse is False:
            options, given = options | {"return_lse": True}, given._replace(return_lse=True) if traced else given
        if traced:
            return super()._route(arguments, options, given, traced, recorded)
        inputs = [getattr(given if name in Options._fields else arguments, name) for name in self._of]
        return _Recorded.apply(*inputs, (self, arguments, options))

    def save(self, ctx: Any, arguments: Arguments, options: Keywords, results: Results) -> None:
        """Tensors go only through `save_for_backward`, which checkpointing and offloading rely on."""
        values = [*arguments, *options.values()]
        places = [place for place, value in enumerate(values) if value is not None and isinstance(value, Tensor)]
        ctx.save_for_backward(*results, *[values[place] for place in places])
        for place in places:
            values[place] = None
        ctx.call = self, [(*value,) if type(value) is list else value for value in values], places, (*options,)
        ctx.set_materialize_grads(False)

    def differentiate(self, ctx: Any, wanted: tuple[bool, ...], grad_out: Any, grad_lse: Any) -> Results:
        """A gradient or None for each of `Backward.of`."""
        (_, values, places, names), (out, lse, *tensors) = ctx.call, ctx.saved_tensors
        values, count = values.copy(), len(self.arguments._fields)
        for place, tensor in zip(places, tensors, strict=True):
            values[place] = tensor
        arguments = out, lse, grad_out, grad_lse, wanted, self.arguments._make(values[:count])
        options = dict(zip(names, values[count:], strict=True))
        if not _backward_needs_operator(out, grad_out, grad_lse):
            return self.backward.run(arguments, options)
        gradients = self.backward.operator(*self.backward.schema.lower(arguments, Options(**options)))
        return tuple(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True))

    def _save_flat(self, ctx: Any, flat: tuple[Any, ...], results: Results) -> None:
        arguments, options = self.schema.lift(flat)
        # vmap hides this from `__call__`, and a traced program does not pass through that.
        if ctx.needs_input_grad[self.schema.names.index("alibi_slopes")]:
            refuse_learned_slopes()
        self.save(ctx, arguments, options, results)

    def _backward_flat(self, ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> list[Tensor | None]:
        wanted = tuple(ctx.needs_input_grad[place] for place in self._places)
        gradients = dict(zip(self._places, self.differentiate(ctx, wanted, grad_out, grad_lse), strict=True))
        return [gradients.get(place) for place in range(len(self.schema.names))]


class _Recorded(torch.autograd.Function):
    """An operator's autograd without the dispatcher. It takes the tensors of `Backward.of`, then the whole call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Results:
        operation, arguments, options = inputs[-1]
        results = operation.recorded.run(arguments, options)
        operation.save(ctx, arguments, options, results)
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Results:
        return *ctx.call[0].differentiate(ctx, ctx.needs_input_grad[:-1], *incoming), None


def _backward_needs_operator(out: Tensor, *gradients: Tensor | None) -> bool:
    """Grad mode is on under create_graph. The operator then leaves a node that refuses to be differentiated."""
    # The wrappers that torch.func.vjp leaves behind have no storage, nor have those of is_grads_batched.
    if is_traced(out) or is_grad_enabled() or not torch._C._has_storage(out):
        return True
    return any(x is not None and not (torch._C._has_storage(x) and holds_its_values(x)) for x in gradients)
