"""What the host can know of changes to the tensors that a plan keeps by reference."""

from torch import Tensor

from rapt.ops.plan_steps import Shared
from rapt.problem.hardware import is_capturing


class Watch:
    """The tensors must keep their place in memory. A work list follows from what the table and the lengths hold."""

    def __init__(self, shared: Shared, is_lent: bool) -> None:
        self._shared, self._device = shared, shared.buffer.device
        self.tensors = tuple([tensor for tensor in shared if tensor is not None])
        self.addresses = tuple(map(Tensor.data_ptr, self.tensors))
        self._kept = self.tensors if is_lent else self.tensors[1:]
        self._places = [(tensor.shape, tensor.stride(), tensor.data_ptr()) for tensor in self._kept]
        lengths = [tensor for tensor in (shared.page_table, shared.kv_lens, shared.q_offsets) if tensor is not None]
        # An inference tensor has no version counter.
        self._counted = [tensor for tensor in lengths if not tensor.is_inference()]
        self._all_counted = len(self._counted) == len(lengths)
        self._own = _addresses(shared)
        self._scheduled_from: list[int] | None = None
        self._versions: list[int] | None = None

    def check_places(self) -> None:
        if [(tensor.shape, tensor.stride(), tensor.data_ptr()) for tensor in self._kept] == self._places:
            return
        for tensor, (shape, strides, address) in zip(self._kept, self._places, strict=True):
            if tensor.shape != shape:
                change = f"has shape {list(tensor.shape)}, but the plan was made for {list(shape)}"
            elif tensor.stride() != strides:
                change = f"has strides {list(tensor.stride())}, but the plan was made for {list(strides)}"
            elif tensor.data_ptr() != address:
                change = "has moved to other memory since the plan was made"
            else:
                continue
            name = next(name for name, own in self._shared._asdict().items() if own is tensor)
            subject = {"buffer": "workspace", "causal_flags": "causal"}.get(name, name)
            raise ValueError(f"{subject} {change}; change only its contents, or call plan_paged again")

    def note_scheduled(self, shared: Shared | None = None) -> None:
        """`shared` has the lengths that the planner read, by default the plan's own."""
        self._scheduled_from = self._own if shared is None or shared is self._shared else _addresses(shared)
        self._versions = [tensor._version for tensor in self._counted]
        # A planner that was only captured has not run.
        self._versions_tell = self._all_counted and not is_capturing(self._device)

    def must_schedule(self) -> bool:
        """Whether a run has to schedule first. A graph schedules only where its maker or a counted write says so."""
        self.check_places()
        if [tensor._version for tensor in self._counted] != self._versions:
            return True
        return not (self._versions_tell or is_capturing(self._device))

    def are_others(self, shared: Shared) -> bool:
        """A compiled function turns a write into a new tensor, and counts it only when it returns."""
        return _addresses(shared) != self._scheduled_from


def _addresses(shared: Shared) -> list[int]:
    return [tensor.data_ptr() for tensor in shared[1:4] if tensor is not None]
