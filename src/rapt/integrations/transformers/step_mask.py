"""What a model gets in place of a mask."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.utils.import_utils import is_tracing

from rapt.integrations.transformers import packing
from rapt.integrations.transformers.calls import ModelCall
from rapt.integrations.transformers.documents import Documents
from rapt.integrations.transformers.routes import UNBOUNDED, Dense, Memo, Packed, Route, cut, moved, once, takes_offsets


class Step(NamedTuple):
    batch: int
    queries: int
    keys: int
    shift: int | Tensor  # the first query's own key; a static cache counts on the device
    device: torch.device

    @property
    def extent(self) -> tuple[int, int, int, torch.device]:
        return self.batch, self.queries, self.keys, self.device

    @property
    def has_no_other_keys(self) -> bool:
        return not isinstance(self.shift, Tensor) and self.shift == 0 and self.queries == self.keys


class Origin(NamedTuple):
    """What a mask was made from."""

    causal: bool  # apart from overlays
    padded: Dense | None  # if the mask is a window less padding: that, with a boolean for each key
    real: Tensor | None  # [batch, queries]: False for padding
    by_positions: bool  # transformers has cut it wherever positions do not count on


class StepMask:
    """One step's mask, as the route that its layers take to Rapt.

    Most models only pass it on. To one that indexes it or computes with it, it acts as the additive tensor of eager
    attention. That is made at the first use, and takes the route's place from then on, since it may have been changed.
    """

    ndim = 4

    def __init__(
        self, route: Route, evaluate: Callable[[], Tensor], step: Step, dtype: torch.dtype, origin: Origin
    ) -> None:
        self.route, self.evaluate, self.step, self.origin = route, evaluate, step, origin
        self.shape, self.dtype, self.device = (step.batch, 1, step.queries, step.keys), dtype, step.device
        self.examined = False  # for documents, so that no layer need look at its positions
        self.memo: Memo = {}
        self.additive: Tensor | None = None

    def within(self, call: ModelCall) -> "StepMask":
        """The mask with the call's documents kept apart, if it is over the call's own tokens."""
        if self.examined and call.documents is None:
            return self
        mask, found, step = self._with(self.route, self.evaluate), call.documents, self.step
        ends_with_queries = isinstance(step.shift, Tensor) or step.keys == step.shift + step.queries
        own = self.origin.causal or (ends_with_queries and not call.crosses)
        if found is not None and own and found.starts.shape == (step.batch, step.queries):
            mask, call.separated = self.separated(found), True
        mask.examined = True
        return mask

    def separated(self, documents: Documents) -> "StepMask":
        step, origin, route, evaluate = self.step, self.origin, self.route, self.evaluate
        if origin.by_positions:
            return self._with(route, evaluate)
        found = Documents(*[None if x is None else x.to(step.device) for x in documents])  # type: ignore[arg-type]

        def same() -> Tensor:
            return found.labels(step.keys, step.shift).as_tensor()

        narrowed: Route | None = None
        if step.has_no_other_keys and takes_offsets(route):
            offsets = packing.offsets_at(found.starts)
            offsets = packing.cut_at_both(route.q_offsets, offsets) if isinstance(route, Packed) else offsets
            narrowed = Packed(route.window, offsets, offsets)
        elif step.has_no_other_keys and origin.padded is not None and origin.real is not None:
            spans = None if is_tracing(origin.real) else packing.around_padding(found.starts, origin.real)
            narrowed = None if spans is None else Packed(origin.padded.window, spans[0], spans[0], spans[1])
        if narrowed is None:
            narrowed = self.dense_route().narrowed(found.labels(step.keys, step.shift).as_function(), *step.extent)
        mask = self._with(narrowed, lambda: evaluate() & same())
        if self.additive is not None:
            mask.additive = self.additive.masked_fill(~same(), torch.finfo(self.dtype).min)
        return mask

    def _with(self, route: Route, evaluate: Callable[[], Tensor]) -> "StepMask":
        mask = StepMask(route, evaluate, self.step, self.dtype, self.origin)
        mask.additive = self.additive
        return mask

    @property
    def hides_nothing(self) -> bool:
        route = self.route
        return isinstance(route, Dense) and route.is_plain and route.window == UNBOUNDED and self.additive is None

    def dense_route(self) -> Dense:
        """For what a varlen call cannot take."""
        route, padded = self.route, cast(Dense, self.origin.padded)
        if not isinstance(route, Packed):
            return route if isinstance(route, Dense) else padded
        whole = Dense(route.window) if route.kv_lens is None else padded
        return once(self.memo, "dense", lambda: cut(whole, route[1:3], *self.step.extent))

    def as_tensor(self) -> Tensor:
        if self.additive is None:
            hidden = ~self.evaluate()
            self.additive = hidden.to(self.dtype) * torch.finfo(self.dtype).min
        return self.additive

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> "StepMask | Tensor":
        """A model that is spread over devices moves its mask from layer to layer."""
        only_moves = (
            len(args) == 1 and isinstance(args[0], torch.device | str | int) and set(kwargs) <= {"non_blocking"}
        )
        if not only_moves or self.additive is not None:
            return self.as_tensor().to(*args, **kwargs)
        device = torch.device(args[0])
        return self if device == self.device else once(self.memo, device, lambda: self._copy_on(device))

    def _copy_on(self, device: torch.device) -> "StepMask":
        (step, origin, route), evaluate = moved((self.step, self.origin, self.route), device), self.evaluate
        mask = StepMask(route, lambda: evaluate().to(device), step._replace(device=device), self.dtype, origin)
        mask.examined = self.examined
        return mask

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'StepMask' object has no attribute {name!r}")
        return getattr(self.as_tensor(), name)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(StepMask, StepMask.as_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)


def _forward(name: str) -> Callable[..., Any]:
    return lambda mask, *others: getattr(mask.as_tensor(), name)(*others)


# Python looks for operators on the class, not through `__getattr__`.
for _name in "getitem setitem len neg add radd sub rsub mul rmul truediv eq ne lt le gt ge".split():
    setattr(StepMask, f"__{_name}__", _forward(f"__{_name}__"))
