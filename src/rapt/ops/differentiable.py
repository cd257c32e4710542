"""An operation whose backward pass is an operation too."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C._autograd import _top_saved_tensors_default_hooks

from rapt.dispatch.registry import Registry
from rapt.ops.differentiation import Gradient, refused
from rapt.ops.operation import LENT, Operation, learnable
from rapt.ops.runner import Call, Results
from rapt.problem.functions.derivative import learned_views
from rapt.problem.hardware import device_hardware
from rapt.problem.memory import holds_its_values
from rapt.problem.options import Options
from rapt.problem.tensors import refuse_learned_slopes, requires_grad
from rapt.problem.tracing import has_tracer, is_traced
from rapt.runtime.replay.replays import Arguments, Keywords, Replays, Shortcut, for_each_signature
from rapt.runtime.replay.symbols import leaves, map_leaves


class Backward(NamedTuple):
    """The backward pass of an operation that gives an output and an LSE."""

    of: tuple[str, ...]  # the arguments and options that have gradients, in the order of the results
    # One more result holds the gradients of score_mod's tensors: see `learned_sizes`.
    # The record of its arguments: grad_out, grad_lse, out, lse, a flag for each gradient, and the forward call's.
    arguments: Any
    describe: Callable[[Any, Options], Call]
    registry: Registry
    allocate: Callable[[Any, Options], Results]
    problem: Callable[[Any, Options], Any]  # from the forward problem, for `explain` and for early errors


class _Saved(NamedTuple):
    """A forward call without its tensors, which go only through `save_for_backward`: checkpointing relies on that."""

    operation: "Differentiable"
    wanted: tuple[bool, ...]
    values: tuple[Any, ...]  # the arguments, then the options, with an ellipsis for each tensor
    options: tuple[str, ...]
    # Those of the results and the tensors, and the backward passes of calls like this one.
    addresses: tuple[int, ...] = ()
    shortcut: Shortcut | None = None


class Differentiable(Operation):
    """Any results after the output and the LSE have no gradient."""

    def __init__(
        self, name: str, *declared: Any, backward: Backward, cast: Callable[[Any], Any], results: int = 2
    ) -> None:
        gradient = Gradient(self._save_flat, self._backward_flat)
        super().__init__(name, *declared, results=results, cast=cast, gradient=gradient)
        self._of, self.backward_problem = backward.of, backward.problem
        self._places = [self.schema.names.index(name) for name in backward.of]
        self.backward = Operation(
            f"{name}_backward",
            *backward[1:-1],
            results=len(backward.of) + 1,
            options=[option for option in Options._fields if option not in LENT],
            gradient=refused("attention has no double backward: its gradients cannot be differentiated again"),
        )
        self._recordings = Replays(self._record)

    def records_gradient(self, arguments: Any, options: Options) -> bool:
        if requires_grad(options.alibi_slopes) and is_grad_enabled():
            refuse_learned_slopes()
        return super().records_gradient(arguments, options)

    def _needs_operator(self, arguments: Arguments) -> bool:
        """The dispatcher also unwraps tensor subclasses, and gives lazy tensors their values."""
        return is_traced(arguments[0]) or any(isinstance(x, Tensor) and not holds_its_values(x) for x in arguments[:3])

    def _route(self, arguments: Any, options: Keywords, given: Options, traced: bool, recorded: bool) -> Results:
        if recorded and not traced:
            return _Recorded.apply(*self._recordings.run(arguments, options))
        return super()._route(arguments, options, _with_lse(given), traced, recorded)

    def _replay_recorded(self, arguments: Arguments, options: Keywords) -> Results | None:
        recording = self._recordings.replay(arguments, options)
        return None if recording is None else _attach(*recording)

    def _record(self, values: Arguments, keywords: Keywords) -> tuple[Any, ...]:
        """Runs the forward pass, and gives the arguments of `_Recorded`."""
        options = Options(**keywords)
        arguments = self.prepare(self.arguments(*values), options)
        inputs = [getattr(options if name in Options._fields else arguments, name) for name in self._of]
        inputs += learnable(options.score_mod)

        def check_backward(call: Call) -> None:
            """One that cannot run is refused now, while the caller's line is in the traceback."""
            problem = self.backward_problem(call.problem, options)
            self.backward.registry.choose(problem, device_hardware(call.lead.device), options.pipeline)

        with torch.no_grad():
            results = self._launch(arguments, _with_lse(options), check_backward)
        saved, tensors = self._take_apart(arguments, keywords, results, tuple(map(requires_grad, inputs)))
        saved = saved._replace(addresses=tuple(x.data_ptr() for x in tensors), shortcut=for_each_signature(Shortcut))
        while inputs[-1] is None:
            inputs.pop()
        return (saved, tensors, results if options.return_lse or results[2:] else results[:1]), *inputs

    def _take_apart(
        self, arguments: Arguments, options: Keywords, results: Results, wanted: tuple[bool, ...]
    ) -> tuple[_Saved, tuple[Tensor, ...]]:
        values: list[Any] = [tuple(x) if isinstance(x, list) else x for x in (*arguments, *options.values())]
        rest = map_leaves(lambda leaf: ... if isinstance(leaf, Tensor) else leaf, tuple(values))
        return _Saved(self, wanted, rest, tuple(options)), (
            *results[:2],
            *(x for x in leaves(values) if isinstance(x, Tensor)),
        )

    def differentiate(
        self, saved: _Saved, tensors: Arguments, incoming: Arguments, shortcut: Shortcut | None
    ) -> Results:
        """A gradient or None for each of `Backward.of`, then for each of score_mod's tensors."""
        kept, count = iter(tensors[2:]), len(saved.values) - len(saved.options)
        values = map_leaves(lambda leaf: next(kept) if leaf is ... else leaf, saved.values)
        rest = *tensors[:2], saved.wanted, self.arguments._make(values[:count])
        options = dict(zip(saved.options, values[count:], strict=True))
        # Grad mode is on under create_graph. The operator then leaves a node that refuses to be differentiated.
        if not (is_grad_enabled() or is_traced(tensors[0])) and all(map(_is_plain, (tensors[0], *incoming))):
            gradients = shortcut and shortcut.learn(self.backward.replays, incoming, rest, options)
            gradients = gradients or self.backward.run(incoming + rest, options)
        else:
            gradients = self.backward.dispatch(incoming + rest, Options(**options))
        count = len(self._of)
        own = [x if is_wanted else None for x, is_wanted in zip(gradients[:count], saved.wanted, strict=False)]
        if any(learned := saved.wanted[count:]):
            own += learned_views(gradients[count], options["score_mod"], learned)
        return *own, *[None] * (len(saved.wanted) - len(own))

    def _save_flat(self, ctx: Any, flat: tuple[Any, ...], results: Results) -> None:
        # vmap hides this from `__call__`, and a traced program does not pass through that.
        if ctx.needs_input_grad[self.schema.names.index("alibi_slopes")]:
            refuse_learned_slopes()
        arguments, options = self._variants[len(flat) > len(self.schema.names), False].schema.lift(flat)
        # Autograd sees the items of lists. Those of score_mod's tensors come first, after its code.
        first = len(self.schema.names) + 1
        ctx.places = *self._places, *range(first, first + len(learnable(options.get("score_mod"))))
        wanted = tuple(ctx.needs_input_grad[place] for place in ctx.places)
        ctx.call, tensors = self._take_apart(arguments, options, results, wanted)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    def _backward_flat(self, ctx: Any, *incoming: Tensor | None) -> list[Tensor | None]:
        found = self.differentiate(ctx.call, ctx.saved_tensors, incoming[:2], None)
        gradients = dict(zip(ctx.places, found, strict=True))
        return [gradients.get(place) for place in range(len(ctx.needs_input_grad) - 1)]


class _Recorded(torch.autograd.Function):
    """Ties the results of a forward pass to the tensors of `Backward.of`, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, call: tuple[_Saved, tuple[Tensor, ...], Results], *inputs: Tensor | None) -> Results:
        ctx.call, tensors, results = call
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.has_hooks = _top_saved_tensors_default_hooks(True) is not None
        return results

    @staticmethod
    def backward(ctx: Any, grad_out: Any, grad_lse: Any = None, *_: Any) -> Results:
        saved, tensors, incoming = ctx.call, ctx.saved_tensors, (grad_out, grad_lse)
        # Tensors that no hook has packed, and that have not moved, are as the forward pass read them.
        is_same = not (ctx.has_hooks or has_tracer()) and (*map(Tensor.data_ptr, tensors),) == saved.addresses
        # A shortcut would give the gradients of score_mod's tensors in one piece.
        is_same = is_same and len(saved.wanted) == len(saved.operation._of)
        gradients = is_same and saved.shortcut.replay(incoming, tensors, saved.addresses)
        return None, *(
            gradients or saved.operation.differentiate(saved, tensors, incoming, saved.shortcut if is_same else None)
        )


# `_Recorded.apply` without its care for torch.func, whose tensors no replay takes.
# A `super` at this level would change how Python 3.12 compiles the others, into a form that Dynamo cannot trace.
_attach = vars(torch._C._FunctionBase)["apply"].__get__(None, _Recorded)


def _with_lse(options: Options) -> Options:
    """The backward pass needs it. Any other value than False is left to be refused."""
    return options._replace(return_lse=True) if options.return_lse is False else options


def _is_plain(tensor: Tensor | None) -> bool:
    """The wrappers that torch.func.vjp leaves behind have no storage, nor have those of is_grads_batched."""
    return tensor is None or (torch._C._has_storage(tensor) and holds_its_values(tensor))
