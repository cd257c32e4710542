"""The three routes of a call that has a backward pass: straight to the kernels, through autograd, or as an operator."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.dispatch.catalog import select, select_backward
from rapt.ops.autocast import autocast
from rapt.ops.backward import allocate_gradients, run_backward
from rapt.ops.differentiation import Gradient
from rapt.ops.launch import allocate_results, draw_seed, run_attention
from rapt.ops.library import (
    backward_needs_operator,
    call_operator,
    check_are_tensors,
    define_backward,
    define_operators,
    is_traced,
    need_dispatcher,
)
from rapt.ops.replay import Replays
from rapt.problem.call import VARLEN, Call, check_seed
from rapt.problem.hardware import device_hardware
from rapt.problem.layouts import LAYOUTS, unpack
from rapt.problem.options import Options, check_options, window_bounds
from rapt.problem.scalars import check_choice
from rapt.problem.spec import Addressing, Lengths
from rapt.problem.tensors import refuse_gradients
from rapt.problem.tracing import fx_node, without_guards
from rapt.problem.unpaged import (
    Inputs,
    attention_records_gradient,
    backward_problem,
    describe_unpaged,
    refuse_learned_slopes,
    requires_grad,
)


class _Arguments(NamedTuple):
    """A call laid flat, as autograd and the dispatcher need it. Tensors come first, led by the differentiable ones."""

    first: Tensor
    second: Tensor | None
    third: Tensor | None
    bias: Tensor | None
    sinks: Tensor | None
    mask: Tensor | None
    alibi_slopes: Tensor | None
    q_offsets: Tensor | None
    q_lens: Tensor | None
    kv_offsets: Tensor | None
    kv_lens: Tensor | None
    dropout_seed: Tensor | None
    layout: str
    causal: bool
    left: int | None
    right: int | None
    align: str
    scale: float | None
    softcap: float | None
    dropout_p: float
    deterministic: bool | None
    pipeline: str | None

    def inputs(self) -> Inputs:
        check_choice("layout", self.layout, LAYOUTS)
        tensors = tuple(tensor for tensor in (self.first, self.second, self.third) if tensor is not None)
        return Inputs(self.layout, tensors, Lengths(self.q_offsets, self.q_lens, self.kv_offsets, self.kv_lens))

    def options(self) -> Options:
        shared = {name: getattr(self, name) for name in _SHARED_WITH_OPTIONS}
        return Options(window=(self.left, self.right), return_lse=True, **shared)


_REPLAYS = Replays()
_SHARED_WITH_OPTIONS = tuple(name for name in _Arguments._fields if name in Options._fields)
_TENSORS = _Arguments._fields.index("layout")
_BIAS, _SINKS, _SLOPES = map(_Arguments._fields.index, ("bias", "sinks", "alibi_slopes"))
# In a packed call, q may be qkv and k may be kv.
_PARAMETERS = (
    "Tensor q, Tensor? k, Tensor? v, Tensor? bias, Tensor? sinks, Tensor? mask, Tensor? alibi_slopes, "
    "Tensor? q_offsets, Tensor? q_lens, Tensor? kv_offsets, Tensor? kv_lens, Tensor? dropout_seed, str layout, "
    "bool causal, SymInt? left, SymInt? right, str align, float? scale, float? softcap, float dropout_p, "
    "bool? deterministic, str? pipeline"
)


def attend(
    layout: str, tensors: tuple[Tensor, ...], lengths: tuple[Tensor | None, ...], given: tuple[Any, ...]
) -> Tensor | tuple[Tensor, Tensor]:
    """`lengths` and `given` are the fields of `Lengths` and of `Options`."""
    if replayed := _REPLAYS.replay((*tensors, layout, *lengths, *given)):
        out, lse = replayed
        return out if lse is None else (out, lse)

    inputs, options = Inputs(layout, autocast(tensors), Lengths(*lengths)), Options(*given)
    recorded = attention_records_gradient(inputs, options)
    if is_traced(inputs.tensors[0]) or need_dispatcher(inputs.tensors):
        if node := fx_node(attend, layout, tensors, lengths, given):
            return node[0]
        out, lse = _attend_traced(inputs, options)
    elif recorded:
        out, lse = _attend_recorded(inputs, options)
    elif len(inputs.tensors) < 3:  # kernels get views into the middle of a packed tensor
        out, lse = _attend_directly(inputs, options)
    else:
        arguments = (*inputs.tensors, layout, *lengths, *given)
        out, lse = _REPLAYS.run(lambda: _attend_directly(inputs, options), arguments, options.out, options.workspace)
    return (out, lse) if options.return_lse and lse is not None else out


def _attend_directly(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor | None]:
    call = describe_unpaged(inputs, options)
    return run_attention(call, options, draw_seed(call.problem.dropout_p, call.device))


def _flatten(inputs: Inputs, options: Options, device: torch.device) -> tuple[Any, ...]:
    """Checks the scalars, draws the seed, and gives the fields of `_Arguments`."""
    packed = LAYOUTS[inputs.layout].q_format == VARLEN
    scoring = check_options(options, Addressing.VARLEN if packed else Addressing.DENSE)
    return (
        *(*inputs.tensors, None, None)[:3],
        *(options.bias, options.sinks, options.mask, options.alibi_slopes),
        *inputs.lengths,
        draw_seed(scoring.dropout_p, device),
        *(inputs.layout, options.causal, *window_bounds(options.window), options.align),
        *(scoring.scale, scoring.softcap, scoring.dropout_p, options.deterministic, options.pipeline),
    )


def _attend_recorded(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        call = describe_unpaged(inputs, options)
    # A backward pass that cannot run is refused here, where the caller's line is still in the traceback.
    hardware = device_hardware(call.device)
    select(call.problem, hardware, options.pipeline)
    learned_bias = options.bias if requires_grad(options.bias) else None
    select_backward(backward_problem(call.problem, options.deterministic, learned_bias), hardware, options.pipeline)
    return _Attention.apply(*_flatten(inputs, options, call.device), call)


def _attend_traced(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    names = (("qkv",), ("q", "kv"), ("q", "k", "v"))[len(inputs.tensors) - 1]
    optional = {"bias": options.bias, "sinks": options.sinks, "mask": options.mask}
    optional |= {"alibi_slopes": options.alibi_slopes, **inputs.lengths._asdict()}
    check_are_tensors(dict(zip(names, inputs.tensors, strict=True)), optional)
    refuse_gradients({"out": options.out})
    arguments = _flatten(inputs, options, inputs.tensors[0].device)
    return call_operator(ATTENTION, arguments, options.out, options.workspace)


def _run(*flat: Any) -> tuple[Tensor, Tensor | None]:
    arguments = _Arguments(*flat[:-2])
    options = arguments.options()._replace(out=flat[-2], workspace=flat[-1])
    call = describe_unpaged(arguments.inputs(), options)
    check_seed(call, arguments.dropout_seed)
    return run_attention(call, options, arguments.dropout_seed)


def _fake(*flat: Any) -> tuple[Tensor, Tensor | None]:
    arguments, out = _Arguments(*flat[:-2]), flat[-2]
    inputs = arguments.inputs()
    with without_guards(arguments.first):
        describe_unpaged(inputs, arguments.options()._replace(out=out))
    q, _, v = unpack(LAYOUTS[inputs.layout], inputs.tensors)
    return allocate_results(q, (*q.shape[:-1], v.shape[-1]), out, return_lse=True)


def _run_backward(
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    of_bias: bool,
    of_sinks: bool,
    *flat: Any,
) -> list[Tensor]:
    arguments = _Arguments(*flat)
    inputs, options = arguments.inputs(), arguments.options()
    gradients = allocate_gradients(inputs, options, of_bias, of_sinks)
    run_backward(
        inputs, options, out, lse, grad_out, grad_lse, dropout_seed=arguments.dropout_seed, gradients=gradients
    )
    return gradients.listed()


def _fake_backward(
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    of_bias: bool,
    of_sinks: bool,
    *flat: Any,
) -> list[Tensor]:
    arguments = _Arguments(*flat)
    return allocate_gradients(arguments.inputs(), arguments.options(), of_bias, of_sinks).listed()


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
    if ctx.needs_input_grad[_SLOPES]:  # vmap hides this from `attend`, and a traced program does not pass through it
        refuse_learned_slopes()
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.scalars = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    of_bias, of_sinks = ctx.needs_input_grad[_BIAS], ctx.needs_input_grad[_SINKS]
    run = ATTENTION_BACKWARD if backward_needs_operator(out, grad_out, grad_lse) else _run_backward
    results = iter(run(out, lse, grad_out, grad_lse, of_bias, of_sinks, *tensors, *ctx.scalars))
    made = [*(tensor is not None for tensor in tensors[:_BIAS]), of_bias, of_sinks]
    gradients = [next(results) if is_made else None for is_made in made]
    return (*gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients)))


class _Attention(torch.autograd.Function):
    """The operator's autograd without the dispatcher. The described call follows the fields of `_Arguments`."""

    @staticmethod
    def forward(ctx: Any, *flat: Any) -> tuple[Tensor, Tensor | None]:
        arguments = _Arguments(*flat[:-1])
        call: Call = flat[-1]
        results = run_attention(call, Options(return_lse=True, pipeline=arguments.pipeline), arguments.dropout_seed)
        _save(ctx, arguments, results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        return _backward(ctx, *gradients)


ATTENTION = define_operators("attention", _PARAMETERS, _run, _fake, Gradient(_save, _backward))
ATTENTION_BACKWARD = define_backward(
    "attention_backward",
    f"Tensor out, Tensor lse, Tensor? grad_out, Tensor? grad_lse, bool of_bias, bool of_sinks, {_PARAMETERS}",
    _run_backward,
    _fake_backward,
    most=_SINKS + 1,
)
