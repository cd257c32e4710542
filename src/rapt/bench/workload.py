"""Cases that are not one dense or paged call. Each kind brings its own inputs, check and contenders."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from rapt.bench.accuracy import Verdict
from rapt.bench.cases import Case, Measure, Task
from rapt.bench.contenders import Contender

Check = Callable[[Any], Verdict]
Peers = dict[str, Callable[[Any], Contender]]


class Workload(ABC):
    """A call without its data. Subclasses are frozen dataclasses, whose fields are the `shape` of the JSON."""

    task: ClassVar[Task]
    measures: ClassVar[tuple[Measure, ...]] = (Measure.DEVICE,)
    # Those that the call takes by name. Any other pipeline's name stands for its back end.
    pipeline_names: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def describe(self) -> str: ...

    def flops(self) -> int:
        return 0

    def bytes_moved(self) -> int:
        """The least memory traffic."""
        return 0

    @abstractmethod
    def make_inputs(self, draw: "Draw") -> Any: ...

    @abstractmethod
    def make_check(self, inputs: Any) -> Check: ...

    @abstractmethod
    def rapt(self, inputs: Any, pipeline: str | None) -> Contender: ...

    @abstractmethod
    def peers(self) -> Peers:
        """Names that differ only after a space are configs of one peer, of which the best is kept."""

    def case(self, suite: str, label: str) -> Case:
        return Case(suite, label, self, tuple(dict.fromkeys(map(family, self.peers()))), self.measures, self.task)


def family(peer: str) -> str:
    return peer.partition(" ")[0]


class Draw:
    """Seeded random tensors on one device. Integers are int32."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *size: int, dtype: torch.dtype) -> Tensor:
        return self.fill(torch.empty(size, dtype=dtype, device=self.device))

    def fill(self, tensor: Tensor, deviation: float = 1.0) -> Tensor:
        return tensor.normal_(std=deviation, generator=self._generator)

    def integers(self, end: int, *size: int) -> Tensor:
        return torch.randint(end, size, dtype=torch.int32, device=self.device, generator=self._generator)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, dtype=torch.int32, device=self.device, generator=self._generator)

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device)
