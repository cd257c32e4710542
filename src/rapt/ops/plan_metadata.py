"""What the host can know of changes to the tensors that a plan keeps by reference."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from rapt.ops.signature import matcher
from rapt.problem.hardware import is_capturing


class Watch:
    """`kept` must keep their place in memory. A work list follows from the contents of `lengths`."""

    def __init__(self, kept: Mapping[str, Tensor | None], lengths: Sequence[Tensor | None]) -> None:
        given = {name: tensor for name, tensor in kept.items() if tensor is not None}
        self._kept = [(name, x, x.shape, x.stride(), x.data_ptr()) for name, x in given.items()]
        self._tensors = list({id(tensor): tensor for tensor in given.values()}.values())
        self._matches, self._addresses = matcher(self._tensors), [*map(Tensor.data_ptr, self._tensors)]
        present = [tensor for tensor in lengths if tensor is not None]
        self._device = present[0].device
        # An inference tensor has no version counter.
        self._counted = [tensor for tensor in present if not tensor.is_inference()]
        self._all_counted = len(self._counted) == len(present)
        self._versions: list[int] | None = None
        self._versions_tell = False
        self._own = self._scheduled_from = _addresses(lengths)

    def check_places(self) -> None:
        if self._matches(*self._tensors) and [*map(Tensor.data_ptr, self._tensors)] == self._addresses:
            return
        for name, tensor, shape, strides, address in self._kept:
            if tensor.shape != shape:
                change = f"has shape {list(tensor.shape)}, but the plan was made for {list(shape)}"
            elif tensor.stride() != strides:
                change = f"has strides {list(tensor.stride())}, but the plan was made for {list(strides)}"
            elif tensor.data_ptr() != address:
                change = "has moved to other memory since the plan was made"
            else:
                continue
            raise ValueError(f"{name} {change}; change only its contents, or call plan_paged again")

    def note_scheduled(self, lengths: Sequence[Tensor | None] | None = None) -> None:
        """`lengths` are what the planner read, by default the plan's own."""
        self._scheduled_from = self._own if lengths is None else _addresses(lengths)
        self._versions = [tensor._version for tensor in self._counted]
        # A planner that was only captured has not run.
        self._versions_tell = self._all_counted and not is_capturing(self._device)

    def must_schedule(self) -> bool:
        """Whether a run has to schedule first. A graph schedules only where its maker or a counted write says so."""
        self.check_places()
        if [tensor._version for tensor in self._counted] != self._versions:
            return True
        return not (self._versions_tell or is_capturing(self._device))

    def are_others(self, lengths: Sequence[Tensor | None]) -> bool:
        """A compiled function turns a write into a new tensor, and counts it only when it returns."""
        return _addresses(lengths) != self._scheduled_from


def _addresses(lengths: Sequence[Tensor | None]) -> list[int]:
    return [tensor.data_ptr() for tensor in lengths if tensor is not None]
