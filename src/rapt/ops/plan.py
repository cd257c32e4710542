"""A step of paged attention, scheduled once and run for each layer."""

import itertools
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from rapt.ops.autocast import autocast
from rapt.ops.counting import offer_flop_formulas
from rapt.ops.functions import with_lowered
from rapt.ops.library import define
from rapt.ops.operation import as_returned, learnable
from rapt.ops.paged import NO_GRADIENT, cast_queries, forward_only
from rapt.ops.plan_metadata import Watch
from rapt.ops.plan_steps import BIND, REFRESH, RUN, Layer, Planned, Shared
from rapt.ops.runner import Results, output_and_lse
from rapt.ops.schema import Schema
from rapt.problem.errors import UnsupportedError
from rapt.problem.options import FUNCTIONS, Options
from rapt.problem.step import Step, check_step
from rapt.problem.tensors import records_gradient, refuse_gradients, requires_grad
from rapt.problem.tracing import fx_node, has_tracer, is_recorded_or_transformed, is_traced, outside_graphs
from rapt.runtime.replay.replays import Keywords, Replays, Shortcut


class PagedPlan:
    """A scheduled step of paged attention, made by `rapt.plan_paged`.

    Its scratch never moves, so `refresh` and `run` can be captured in a CUDA graph, which the plan must outlive.
    Runs share that scratch: give each stream a plan of its own.

    Both also work under `torch.compile`, once the plan knows its shapes. Making a plan breaks the graph.
    """

    _planned: Planned | None = None
    _refresh_in_next_node = False

    def __init__(self, step: Step, options: Keywords, layer: tuple[Any, ...] | None) -> None:
        self._step, self._options = step, options
        self._functions = {name: value for name, value in options.items() if name in FUNCTIONS and value is not None}
        if layer is None:
            check_step(step, Options(**options), device=None)
        else:
            outside_graphs(self._bind)(*layer, None, schedule=True)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a PagedPlan cannot be copied or pickled, as it is tied to its tensors; call plan_paged again")

    def refresh(self) -> None:
        """Schedules again, after the metadata changed in place. It runs on the device and can be captured."""
        if self._planned is None:
            return
        if is_traced(self._shared.buffer):
            _REFRESH(self._number_for_tracer(), *self._shared)
            # That tracer records only calls that take one of its proxies, such as the next run.
            if not is_dynamo_compiling() and is_fx_symbolic_tracing():
                self._refresh_in_next_node = True
        else:
            self._schedule(self._shared)

    def run(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        *,
        sinks: Tensor | None = None,
        q_scale: Tensor | float | None = None,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
        q_rope: Tensor | None = None,
        out: Tensor | None = None,
        return_lse: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """One layer's attention, with the arguments and results of `rapt.paged_attention`.

        q and the caches must have the planned shapes, dtypes and device. Their strides and the number of pages may
        differ, and q may have fewer rows. If the metadata changed with no `refresh`, it schedules first; where the
        host cannot know that, as in a graph's replay, the results hold NaN.
        """
        layer, results = (q, k_cache, v_cache, sinks, k_scale, v_scale, q_rope, q_scale, out, return_lse), None
        if _is_any_autocast_enabled():
            layer = cast_queries(Layer(*layer))
        if self._functions:
            results = outside_graphs(self._run_with_functions)(Layer(*layer))
        # A replay knows what requires grad among a layer's tensors, but not among the plan's.
        elif self._planned is not None and not (has_tracer() or requires_grad(self._shared.alibi_slopes)):
            schedule = self._watch.must_schedule()
            if (results := self._replay(RUN, self._runs, (*layer, schedule))) is not None and schedule:
                self._watch.note_scheduled()
        if results is None:
            route = outside_graphs(self._first_run) if self._planned is None else self._route
            results = route(Layer(*layer))
        return results if return_lse else results[0]

    def _replay(self, replays: Replays, shortcut: Shortcut, leading: tuple[Any, ...]) -> Results | None:
        results = shortcut.replay(leading, self._watch.tensors, self._watch.addresses)
        return shortcut.learn(replays, leading, (self._shared, self._planned), {}) if results is None else results

    def _run_with_functions(self, layer: Layer) -> Results:
        """They are lowered at every run, so that what they capture may change from layer to layer."""
        if is_recorded_or_transformed():
            raise UnsupportedError(
                "a plan with a score_mod or a mask_mod was run under a tracer or a torch.func transform; "
                "call rapt.paged_attention"
            )
        functions = with_lowered(self._functions, layer.q)
        inputs = *layer.inputs, self._options.get("alibi_slopes"), *learnable(functions.get("score_mod"))
        records_gradient(inputs, layer.out, None)

        def run(layer: Layer) -> Results:
            return self._run(self._shared, layer, functions)

        return forward_only(lambda: self._first_run(layer, run) if self._planned is None else run(layer), inputs)

    def _route(self, layer: Layer) -> Results:
        if not records_gradient((*layer.inputs, self._shared.alibi_slopes), layer.out, None) and not is_traced(layer.q):
            return self._run(self._shared, layer)
        number = self._number_for_tracer()
        if node := fx_node(_run_numbered, number, self._refresh_in_next_node, *layer):
            self._refresh_in_next_node = False
            return node[0]
        refuse_gradients({"out": layer.out})
        offer_flop_formulas()
        made, lse = RUN_OPERATOR(number, *self._shared, *_LAYER.lower(layer, Options()))
        return made if layer.out is None else layer.out, lse

    def _number_for_tracer(self) -> int:
        """torch.compile caches its work across processes. Any other program may be stored, and meet other plans."""
        is_compiled = is_dynamo_compiling() and not torch.compiler.is_exporting()
        return self._number if is_compiled else _PROCESS + self._number

    def _first_run(self, layer: Layer, route: Callable[[Layer], Results] | None = None) -> Results:
        """The run schedules, so that all its kernels compile together. If it fails, the plan may take other shapes."""
        try:
            self._bind(*layer[:3], layer.q_rope, layer.out, schedule=False)
            return (route or self._route)(layer)
        except BaseException:
            self._planned = None
            raise

    def _bind(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, q_rope: Tensor | None, out: Tensor | None, *, schedule: bool
    ) -> None:
        if is_recorded_or_transformed():
            raise UnsupportedError(
                "a plan was made, or given its first tensors, under a tracer or a torch.func transform; "
                "do that beforehand, or call rapt.paged_attention"
            )
        options = self._options if out is None else self._options | {"out": out}
        if self._functions:
            options = with_lowered(options, q)
        q, q_rope = autocast((q, q_rope), k_cache)
        buffer, planned = BIND.run((q, k_cache, v_cache, *self._step, None, None, q_rope, schedule), options)
        self._shared = shared = Shared(buffer, *self._step, options.get("alibi_slopes"))
        self._watch, self._pages = Watch(shared, planned.is_lent), planned.pages
        if schedule:
            self._watch.note_scheduled()
        self._runs, self._refreshes = Shortcut(), Shortcut()
        self._number = next(_NUMBERS)
        _PLANS[self._number], self._planned = self, planned

    def _schedule(self, shared: Shared) -> None:
        self._watch.check_places()
        arguments = shared.buffer, self._pages
        if shared is not self._shared or self._replay(REFRESH, self._refreshes, arguments) is None:
            REFRESH.run((*arguments, shared, self._planned), {})
        self._watch.note_scheduled(shared)

    def _run(self, shared: Shared, layer: Layer, functions: Keywords | None = None) -> Results:
        schedule = self._watch.must_schedule() or self._watch.are_others(shared)
        results = RUN.run((*layer, schedule, shared, self._planned), functions or {})
        self._pages = layer.k_cache.shape[0]  # for RAPT_CHECK
        if schedule:
            self._watch.note_scheduled(shared)
        return results


# An operator cannot take an object, so it finds its plan by number.
_PLANS: weakref.WeakValueDictionary[int, PagedPlan] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count(2)  # torch.compile would specialise a graph for 0 and for 1
_PROCESS = (1 + secrets.randbits(24)) << 36
_SHARED, _LAYER = Schema(Shared, (), ("buffer",)), Schema(Layer, (), ("buffer", "out"))
_LAYER_START = 1 + len(Shared._fields)


def _find(number: int) -> PagedPlan:
    if (plan := _PLANS.get(number - _PROCESS if number >= _PROCESS else number)) is None:
        raise UnsupportedError(
            "this program was traced with a plan that was deleted or belongs to another process; "
            "keep the plan alive, or trace rapt.paged_attention, whose programs can be stored"
        )
    return plan


def _run_numbered(number: int, refresh: bool, *layer: Any) -> Results:
    """`run`, as `torch.fx.symbolic_trace` records it."""
    plan = _find(number)
    if refresh:
        plan.refresh()
    return plan._route(cast_queries(Layer(*layer)))


def _refresh(number: int, *shared: Any) -> None:
    _find(number)._schedule(Shared(*shared))


def run_arguments(flat: Sequence[Any]) -> tuple[Shared, Layer]:
    """Those of `RUN_OPERATOR`, after the plan's number."""
    return Shared(*flat[1:_LAYER_START]), _LAYER.lift(flat[_LAYER_START:])[0]


def _run(*flat: Any) -> Results:
    shared, layer = run_arguments(flat)
    return as_returned(_find(flat[0])._run(shared, layer), layer.out)


def _fake_run(*flat: Any) -> Results:
    _, layer = run_arguments(flat)
    options = Options(out=layer.out, return_lse=layer.return_lse)
    return as_returned(output_and_lse(layer.q, layer.v_cache.shape[-1], options), layer.out)


def _cast(flat: Any) -> tuple[Any, ...]:
    return *flat[:_LAYER_START], *_LAYER.lower(cast_queries(run_arguments(flat)[1]), Options())


_REFRESH = define("plan_refresh", f"(SymInt plan, {_SHARED.parameters}) -> ()", _refresh, lambda *_: None, "buffer")
RUN_OPERATOR = define(
    "plan_run",
    f"(SymInt plan, {_SHARED.parameters}, {_LAYER.parameters}) -> (Tensor, Tensor)",
    _run,
    _fake_run,
    "buffer",
    "out",
    gradient=NO_GRADIENT,
    cast=_cast,
)
