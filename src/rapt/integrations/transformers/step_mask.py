"""What a model gets in place of a mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rapt.integrations.transformers.routes import UNBOUNDED, Dense, Memo, Route, moved, once


class StepMask:
    """One step's mask, as the route that its layers take to Rapt.

    Most models only pass it on. To one that indexes it or computes with it, it acts as the additive tensor of eager
    attention. That is made at the first use, and takes the route's place from then on, since it may have been changed.
    """

    ndim = 4

    def __init__(
        self,
        route: Route,
        evaluate: Callable[[], Tensor],
        shape: tuple[int, int, int, int],
        dtype: torch.dtype,
        device: torch.device,
        may_be_packed: bool,
    ) -> None:
        self.route, self.evaluate = route, evaluate
        self.shape, self.dtype, self.device = shape, dtype, device
        self.may_be_packed = may_be_packed  # though transformers did not look, as there is a cache
        self.memo: Memo = {}
        self.additive: Tensor | None = None

    @property
    def hides_nothing(self) -> bool:
        route = self.route
        plain = isinstance(route, Dense) and route.kv_lens is None and route.mask is None
        return plain and route.window == UNBOUNDED and self.additive is None

    def dense_route(self) -> Dense:
        return self.route if isinstance(self.route, Dense) else Dense(mask=once(self.memo, "pairs", self.evaluate))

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
        route, evaluate = moved(self.route, device), self.evaluate
        return StepMask(route, lambda: evaluate().to(device), self.shape, self.dtype, device, self.may_be_packed)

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
