"""A group's ranks and what passes between them, by NCCL's rules: contiguous buffers, and batched sends.

NCCL also works on the current device, wherever the tensors are, so each exchange makes theirs the current one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rapt.problem.scalars import wrong_type
from rapt.runtime.launch import captures, on_device

Group = Any  # a `ProcessGroup`, which a torch built without `distributed` lacks, or None for the default one
Checked = TypeVar("Checked")
_SUMMARY_BYTES = 512
_CPU = torch.device("cpu")


class Transfer(NamedTuple):
    """Tensors on their way from the previous rank."""

    received: Sequence[Tensor]
    sent: Sequence[Tensor]  # kept alive until they have left
    requests: Sequence[Any]
    device: torch.device

    def wait(self) -> Sequence[Tensor]:
        with on_device(self.device):
            for request in self.requests:
                request.wait()
        return [tensor.to(self.device) for tensor in self.received]


class Ranks(NamedTuple):
    group: Group
    rank: int
    size: int

    def pass_on(self, tensors: Sequence[Tensor], first_tag: int = 0) -> Transfer:
        """Starts sending to the next rank, and receiving tensors like them from the previous one."""
        device = tensors[0].device
        if self.size == 1:
            return Transfer(tensors, (), (), device)
        way = sending_device(dist.get_backend_config(self.group), device)
        sent = [tensor.contiguous().to(way) for tensor in tensors]
        received = [tensor.new_empty(tensor.shape) for tensor in sent]
        operations = [
            dist.P2POp(operation, tensor, group=self.group, tag=tag, group_peer=(self.rank + offset) % self.size)
            for operation, buffers, offset in ((dist.isend, sent, 1), (dist.irecv, received, -1))
            for tag, tensor in enumerate(buffers, first_tag)
            if tensor.numel()
        ]
        with on_device(device):
            return Transfer(received, sent, dist.batch_isend_irecv(operations) if operations else (), device)

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's, along a new first axis. They travel as bytes, which every back end takes."""
        gathered = tensor.new_empty((self.size, *tensor.shape))
        if tensor.numel():
            own = tensor.contiguous().view(-1).view(torch.uint8)
            # torch 2.13 has the new name, and warns of the old.
            all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            with on_device(tensor.device):
                all_gather(gathered.view(-1).view(torch.uint8), own, group=self.group)
        return gathered

    def all_to_all(self, sent: Tensor, sent_sizes: list[int], received: Tensor, received_sizes: list[int]) -> None:
        """Fills `received`. Both tensors are flat, and hold a run of elements for each rank."""
        way = sending_device(dist.get_backend_config(self.group), sent.device)
        landing = received if way == received.device else torch.empty_like(received, device=way)
        with on_device(sent.device):
            dist.all_to_all_single(landing, sent.to(way), received_sizes, sent_sizes, group=self.group)
        if landing is not received:
            received.copy_(landing)

    def agree(self, like: object, check: Callable[[], tuple[Checked, str]]) -> Checked:
        """Runs `check`, and raises on every rank if it failed on any or if their summaries of the call differ.

        Otherwise some ranks would wait for ever. `like` is the call's first argument, unchecked. The summaries are
        read on the host, so this is left out while a graph is captured.
        """
        own_device = device_of(like)
        if self.size == 1 or captures(own_device):
            return check()[0]
        device = exchange_device(dist.get_backend_config(self.group), own_device)
        try:
            checked, summary = check()
        except Exception as error:
            self._exchange(f"raised {type(error).__name__}: {error}", device)
            raise
        summary += f", on {own_device.type}"
        summaries = self._exchange(summary, device)
        other = next((rank for rank, theirs in enumerate(summaries) if theirs != summaries[self.rank]), None)
        if other is not None:
            raise ValueError(
                f"rank {self.rank} has {summary}, but rank {other} has {summaries[other]}; all ranks must agree"
            )
        return checked

    def all_have(self, summary: str, own_device: torch.device) -> bool:
        if self.size == 1:
            return True
        device = exchange_device(dist.get_backend_config(self.group), own_device)
        return set(self._exchange(summary, device)) == {summary}

    def _exchange(self, summary: str, device: torch.device) -> list[str]:
        own = bytearray(summary.encode()[:_SUMMARY_BYTES].ljust(_SUMMARY_BYTES))
        rows = self.gather(torch.frombuffer(own, dtype=torch.uint8).to(device)).tolist()
        return [bytes(row).decode(errors="replace").rstrip() for row in rows]


def exchange_device(backends: str, own: torch.device) -> torch.device:
    """Of one type on every rank, whatever its arguments. `backends` is as "cpu:gloo,cuda:nccl"."""
    types = [pair.partition(":")[0] for pair in backends.split(",")]
    if "cpu" in types:  # there nothing waits for the GPU
        return _CPU
    return own if own.type == types[0] else torch.device(types[0])


def sending_device(backends: str, own: torch.device) -> torch.device:
    """gloo's collectives take GPU tensors, but its sends would read their addresses as the host's."""
    return _CPU if f"{own.type}:gloo" in backends.split(",") else own


def device_of(unchecked: object) -> torch.device:
    return unchecked.device if isinstance(unchecked, Tensor) else _CPU


def ranks_of(group: Group) -> Ranks:
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("torch.distributed has no process group; call init_process_group first")
    if group is None:
        group = dist.group.WORLD
    elif isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"group does not hold this process, rank {dist.get_rank()}; only its members may call")
    elif not isinstance(group, dist.ProcessGroup):
        raise wrong_type("group", group, "a torch.distributed.ProcessGroup, or None for the default one")
    return Ranks(group, dist.get_rank(group), dist.get_world_size(group))
