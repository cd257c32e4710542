"""A step of paged attention, scheduled once and run for each layer."""

import itertools
import math
import secrets
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._C import _is_tracing
from torch.compiler import is_dynamo_compiling
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from rapt.dispatch.catalog import config_of, select_to_run
from rapt.dispatch.impl import Selection
from rapt.ops.autocast import autocast
from rapt.ops.launch import allocate_results, on_device, scratch_buffer
from rapt.ops.library import as_returned, check_are_tensors, define, is_traced
from rapt.ops.paged import NO_GRADIENT, SCALE_PARAMETERS, join_scales, split_scales
from rapt.ops.plan_metadata import Watch
from rapt.ops.replay import Replays
from rapt.problem.audit import audit_attention, audit_wanted
from rapt.problem.cache import Scale
from rapt.problem.call import VARLEN, Call, Storage, check_results, describe_storage
from rapt.problem.errors import UnsupportedError
from rapt.problem.hardware import device_hardware
from rapt.problem.memory import check_writable
from rapt.problem.options import Options
from rapt.problem.paged import check_step, describe_paged, layer_inputs
from rapt.problem.scalars import check_flag, wrong_type
from rapt.problem.spec import Lengths
from rapt.problem.tensors import records_gradient, refuse_gradients
from rapt.problem.tracing import fx_node, is_recorded_or_transformed
from rapt.runtime.workspace import Workspace


class Step(NamedTuple):
    """What all layers share."""

    page_table: Tensor
    kv_lens: Tensor
    q_offsets: Tensor | None
    tree_mask: Tensor | None
    options: Options


class Layer(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor


class _Planned(NamedTuple):
    """What a plan remembers of one of a layer's tensors."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    first_fixed_axis: int  # 1 for a cache: nothing in a plan depends on the number of pages

    def check(self, name: str, tensor: object) -> None:
        if not isinstance(tensor, Tensor):
            raise wrong_type(name, tensor, "a torch.Tensor")
        if tensor.shape[self.first_fixed_axis :] != self.shape[self.first_fixed_axis :]:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but the plan was made for {list(self.shape)}")
        if tensor.dtype != self.dtype:
            raise ValueError(f"{name} has dtype {tensor.dtype}, but the plan was made for {self.dtype}")
        if tensor.device != self.device:
            raise ValueError(f"{name} is on device {tensor.device}, but the plan was made for {self.device}")


class _Shared(NamedTuple):
    """The tensors that a plan keeps. Its operators take them as arguments, so that a tracer sees what they touch."""

    buffer: Tensor
    page_table: Tensor
    kv_lens: Tensor
    q_offsets: Tensor | None
    tree_mask: Tensor | None
    alibi_slopes: Tensor | None

    @property
    def lengths(self) -> Lengths:
        return Lengths(q_offsets=self.q_offsets, kv_lens=self.kv_lens)


class PagedPlan:
    """A scheduled step of paged attention, made by `rapt.plan_paged`.

    Its scratch never moves, so `refresh` and `run` can be captured in a CUDA graph, which the plan must outlive.
    Runs share that scratch: give each stream a plan of its own.

    Both also work under `torch.compile`, once the plan knows its shapes. Making a plan breaks the graph.
    """

    _selection: Selection
    _shared: _Shared
    _scratch: Any
    _watch: Watch
    _refresh_in_next_node = False
    _pages: int  # in the last cache seen, for RAPT_CHECK

    def __init__(self, step: Step, layer: Layer | None) -> None:
        self._step = step
        self._planned: tuple[_Planned, ...] = ()
        self._replays = Replays()
        if layer is None:
            check_step(*step, device=None)
        else:
            _outside_graphs(self._bind)(layer, None)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a PagedPlan cannot be copied or pickled, as it is tied to its tensors; call plan_paged again")

    def refresh(self) -> None:
        """Schedules again, after the lengths or offsets changed in place. It runs on the device and can be captured."""
        if not self._planned:
            return
        if is_traced(self._shared.buffer):
            _REFRESH(self._number_for_tracer(), *self._shared)
            # That tracer records only calls that take one of its proxies, such as the next run.
            if not is_dynamo_compiling() and is_fx_symbolic_tracing():
                self._refresh_in_next_node = True
        else:
            self._schedule(self._shared, self._scratch)

    def run(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        *,
        sinks: Tensor | None = None,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
        out: Tensor | None = None,
        return_lse: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """One layer's attention, with the arguments and results of `rapt.paged_attention`.

        q and the caches must have the planned shapes, dtypes and device. Their strides, and the number of
        pages, may differ from layer to layer. If the lengths changed with no `refresh`, it schedules first; where
        the host cannot know that, as in a graph's replay, the results are NaN.
        """
        if not is_dynamo_compiling() and self._planned and not _is_tracing():
            schedule = self._watch.must_schedule()
            arguments = q, k_cache, v_cache, sinks, k_scale, v_scale, out, return_lse, schedule
            if replayed := self._replays.replay(arguments):
                if schedule:
                    self._watch.note_scheduled()
                result, lse = replayed
                return result if lse is None else (result, lse)

        check_flag("return_lse", return_lse)
        (q,) = autocast((q,), k_cache)
        run = self._bound_run if self._planned else _outside_graphs(self._first_run)
        return run(Layer(q, k_cache, v_cache), out, sinks, k_scale, v_scale, return_lse)

    def _bound_run(
        self,
        layer: Layer,
        out: Tensor | None,
        sinks: Tensor | None,
        k_scale: Tensor | float | None,
        v_scale: Tensor | float | None,
        return_lse: bool,
    ) -> Tensor | tuple[Tensor, Tensor]:
        q, k_cache, v_cache = layer
        differentiable = (*layer, sinks, k_scale, v_scale, self._step.options.alibi_slopes)
        if not records_gradient(differentiable, out, None) and not is_traced(q):
            shared, scales, schedule = self._shared, (k_scale, v_scale), self._watch.must_schedule()
            result, lse = self._replays.run(
                lambda: self._run(shared, self._scratch, layer, sinks, scales, out, return_lse),
                (q, k_cache, v_cache, sinks, *scales, out, return_lse, schedule),
                out,
                shared.buffer,
            )
            if schedule:
                self._watch.note_scheduled()
            return result if lse is None else (result, lse)

        number = self._number_for_tracer()
        refresh = self._refresh_in_next_node
        if node := fx_node(_run_numbered, number, refresh, *layer, out, sinks, k_scale, v_scale, return_lse):
            self._refresh_in_next_node = False
            return node[0]
        check_are_tensors({"q": q, "k_cache": k_cache, "v_cache": v_cache}, {"sinks": sinks, "out": out})
        refuse_gradients({"out": out})
        # The plan's own view of the slopes was made under no_grad, and would hide that they require grad.
        shared = self._shared._replace(alibi_slopes=self._step.options.alibi_slopes)
        made, lse = _RUN(number, *shared, q, k_cache, v_cache, sinks, *split_scales(k_scale, v_scale), out, return_lse)
        result = made if out is None else out
        return (result, lse) if return_lse else result

    def _number_for_tracer(self) -> int:
        """torch.compile caches its work across processes. Any other program may be stored, and meet other plans."""
        is_compiled = is_dynamo_compiling() and not torch.compiler.is_exporting()
        return self._number if is_compiled else _PROCESS + self._number

    def _first_run(self, layer: Layer, out: Tensor | None, *options: Any) -> Tensor | tuple[Tensor, Tensor]:
        """If it fails, the plan is still free to take other shapes."""
        try:
            self._bind(layer, out)
            return self._bound_run(layer, out, *options)
        except BaseException:
            self._planned, self._replays = (), Replays()
            raise

    def _run(
        self,
        shared: _Shared,
        scratch: Any,
        layer: Layer,
        sinks: Tensor | None,
        scales: tuple[Scale | None, Scale | None],
        out: Tensor | None,
        return_lse: bool,
    ) -> tuple[Tensor, Tensor | None]:
        q, k_cache, v_cache = layer
        schedule = self._watch.must_schedule() or self._watch.are_others(shared.lengths)
        for planned, name, tensor in zip(self._planned, Layer._fields, layer, strict=True):
            planned.check(name, tensor)
        if k_cache.shape[0] != v_cache.shape[0]:
            raise ValueError(f"k_cache has {len(k_cache)} pages and v_cache has {len(v_cache)}; they must be equal")
        inputs = layer_inputs(q, k_cache, v_cache, sinks, *scales)
        inputs.update(page_table=shared.page_table, tree_mask=shared.tree_mask, alibi_slopes=shared.alibi_slopes)
        lengths = shared.lengths
        check_results(out, self._out_shape, inputs, lengths)
        if self._step.options.workspace is not None:
            check_writable("workspace", shared.buffer, inputs | {"out": out})
        selection = self._selection_for(describe_storage(q, k_cache, v_cache, out))

        out, lse = allocate_results(q, self._out_shape, out, return_lse)
        with on_device(self._device):
            self._audit(shared, k_cache.shape[0])
            self._pages = k_cache.shape[0]
            if schedule:
                self._schedule(shared, scratch)
            if out.numel():
                call = Call(selection.problem, VARLEN, self._out_shape, inputs, lengths)
                selection.launch(scratch, call.operands(out, lse))
        return out, lse

    def _bind(self, layer: Layer, out: Tensor | None) -> None:
        if is_recorded_or_transformed():
            raise UnsupportedError(
                "a plan was made, or given its first tensors, under a tracer or a torch.func transform; "
                "do that beforehand, or call rapt.paged_attention"
            )
        step, options = self._step, self._step.options
        layer = layer._replace(q=autocast((layer.q,), layer.k_cache)[0])
        # Planning computes nothing from q or the caches, so it is no concern here whether they require grad.
        with torch.no_grad():
            call = describe_paged(
                *layer, step.page_table, step.kv_lens, step.q_offsets, step.tree_mask, options._replace(out=out)
            )
        problem = call.problem
        self._device = call.device
        self._selection = select_to_run(problem, device_hardware(self._device), options.pipeline, self._device)
        self._by_storage = {Storage(problem.q_aligned, problem.kv_aligned, problem.v_in_k): self._selection}
        buffer = scratch_buffer(options.workspace, self._selection.workspace_bytes, self._device, call.named_inputs)
        self._shared = _Shared(
            buffer, step.page_table, step.kv_lens, step.q_offsets, step.tree_mask, call.inputs["alibi_slopes"]
        )
        self._replays = Replays([tensor for tensor in self._shared if tensor is not None])
        kept = {name: getattr(step, name) for name in ("page_table", "kv_lens", "q_offsets", "tree_mask")}
        kept |= {"alibi_slopes": options.alibi_slopes, "workspace": options.workspace}
        self._watch = Watch(kept, self._shared.lengths)
        self._scratch = self._carve(self._shared)
        self._out_shape: tuple[int, ...] = call.out_shape
        self._pages = layer.k_cache.shape[0]
        self._schedule(self._shared, self._scratch)
        self._number = next(_NUMBERS)
        _PLANS[self._number] = _PLANS[_PROCESS + self._number] = self
        self._planned = tuple(
            _Planned(t.shape, t.dtype, t.device, axis) for t, axis in zip(layer, (0, 1, 1), strict=True)
        )

    def _carve(self, shared: _Shared) -> Any:
        return self._selection.carve(Workspace(shared.buffer))

    def _schedule(self, shared: _Shared, scratch: Any) -> None:
        self._watch.check_places()
        with on_device(self._device):
            self._audit(shared, self._pages)
            if math.prod(self._out_shape):
                self._selection.schedule(scratch, shared.lengths)
        self._watch.note_scheduled(shared.lengths)

    def _audit(self, shared: _Shared, pages: int) -> None:
        if audit_wanted(self._device):
            audit_attention(self._selection.problem, shared.lengths, shared.page_table, pages)

    def _selection_for(self, storage: Storage) -> Selection:
        """The planned pipeline and config, told the truth about this layer's addresses and strides."""
        if storage not in self._by_storage:
            planned, hardware = self._selection, device_hardware(self._device)
            problem = planned.problem._replace(
                q_aligned=storage.q_aligned, kv_aligned=storage.kv_aligned, v_in_k=storage.v_in_k
            )
            for rule in planned.pipeline.rules:
                if not rule.holds(problem, hardware):
                    raise UnsupportedError(
                        f"{self._differences(storage)}, and the plan's pipeline {planned.pipeline.name} cannot take "
                        f"that: {rule.reason.format(problem=problem, hardware=hardware)}. Plan with these tensors, "
                        'or with pipeline="portable"'
                    )
            if config_of(planned.pipeline, problem, hardware) != planned.config:
                raise UnsupportedError(
                    f"{self._differences(storage)}, which needs other tiles. Plan with these tensors"
                )
            self._by_storage[storage] = planned._replace(problem=problem)
        return self._by_storage[storage]

    def _differences(self, storage: Storage) -> str:
        planned = self._selection.problem
        differences = []
        if planned.q_aligned != storage.q_aligned:
            differences.append("q or out differs from the plan in 16-byte alignment")
        if planned.kv_aligned != storage.kv_aligned:
            differences.append("k_cache or v_cache differs from the plan in 16-byte alignment")
        if planned.v_in_k != storage.v_in_k:
            differences.append(f"v_cache is {'' if storage.v_in_k else 'not '}a view of k_cache, unlike the plan's")
        return "; ".join(differences)


def _outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


# An operator cannot take an object, so it finds its plan by number.
_PLANS: weakref.WeakValueDictionary[int, PagedPlan] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count(2)  # torch.compile would specialise a graph for 0 and for 1
_PROCESS = (1 + secrets.randbits(24)) << 36
_SHARED = len(_Shared._fields)
_PARAMETERS = (
    "SymInt plan, Tensor(a!) buffer, Tensor page_table, Tensor kv_lens, Tensor? q_offsets, Tensor? tree_mask, "
    "Tensor? alibi_slopes"
)


def _find(number: int) -> PagedPlan:
    if (plan := _PLANS.get(number)) is None:
        raise UnsupportedError(
            "this program was traced with a plan that was deleted or belongs to another process; "
            "keep the plan alive, or trace rapt.paged_attention, whose programs can be stored"
        )
    return plan


def _run_numbered(number: int, refresh: bool, q: Tensor, k_cache: Tensor, v_cache: Tensor, *others: Any) -> Any:
    """`run`, as `torch.fx.symbolic_trace` records it."""
    options = dict(zip(("out", "sinks", "k_scale", "v_scale", "return_lse"), others, strict=True))
    plan = _find(number)
    if refresh:
        plan.refresh()
    return plan.run(q, k_cache, v_cache, **options)


def _refresh(number: int, *flat: Any) -> None:
    plan, shared = _find(number), _Shared(*flat)
    plan._schedule(shared, plan._carve(shared))


def _run(number: int, *flat: Any) -> tuple[Tensor, Tensor]:
    plan, shared = _find(number), _Shared(*flat[:_SHARED])
    if shared.alibi_slopes is not None:
        shared = shared._replace(alibi_slopes=shared.alibi_slopes.expand(len(shared.kv_lens), -1))
    q, k_cache, v_cache, sinks, *scales, out, return_lse = flat[_SHARED:]
    layer = Layer(q, k_cache, v_cache)
    return as_returned(plan._run(shared, plan._carve(shared), layer, sinks, join_scales(*scales), out, return_lse), out)


def _fake_run(number: int, *flat: Any) -> tuple[Tensor, Tensor]:
    q, _, v_cache, *_, out, return_lse = flat[_SHARED:]
    return as_returned(allocate_results(q, (*q.shape[:-1], v_cache.shape[-1]), out, return_lse), out)


_REFRESH = define("plan_refresh", f"({_PARAMETERS}) -> ()", _refresh, lambda *_: None, "buffer")
_RUN = define(
    "plan_run",
    f"({_PARAMETERS}, Tensor q, Tensor k_cache, Tensor v_cache, Tensor? sinks, {SCALE_PARAMETERS}, Tensor(b!)? out, "
    "bool return_lse) -> (Tensor, Tensor)",
    _run,
    _fake_run,
    "buffer",
    "out",
    gradient=NO_GRADIENT,
    autocasts=True,
)
