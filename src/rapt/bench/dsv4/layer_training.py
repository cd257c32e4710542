"""Both passes of a whole layer over one sequence, eagerly, against transformers' layer with the same weights."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rapt import dsv4
from rapt.bench.accuracy import Verdict
from rapt.bench.cases import Measure, Task
from rapt.bench.contenders import Contender
from rapt.bench.dsv4.layer import layer_config, parameter_count, random_layer
from rapt.bench.peers.transformers_layer import whole_sequences
from rapt.bench.workload import Check, Draw, Peers, Workload


class TrainingInputs(NamedTuple):
    layer: Any
    x: Tensor  # [1, tokens, hidden]
    out_grad: Tensor

    def gradients(self, module: nn.Module, forward: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
        """Of x, and of every parameter but the indexer's, in the order of their names."""
        x, parameters = self.x.detach().requires_grad_(), dict(module.named_parameters())
        learnt = [parameters[name] for name in sorted(parameters) if ".indexer." not in name]
        return torch.autograd.grad(forward(x), [x, *learnt], self.out_grad)

    def run(self, pipeline: str | None) -> tuple[Tensor, ...]:
        return self.gradients(self.layer, partial(self.layer, pipeline=pipeline))


@dataclass(frozen=True)
class LayerTraining(Workload):
    kind: str
    tokens: int  # at least the ratio, so that the compressor has a gradient
    sizes: tuple[tuple[str, int], ...] = ()  # where the config differs from the Flash model's
    dtype: torch.dtype = torch.bfloat16

    task = Task.TRAINING_STEP
    measures = (Measure.EAGER,)

    @property
    def _config(self) -> dsv4.Config:
        return layer_config(self.kind, dict(self.sizes))

    def describe(self) -> str:
        return f"{self.kind} layer, both passes over {self.tokens} tokens"

    def bytes_moved(self) -> int:
        """The weights, the input and the output, and their gradients."""
        return 2 * (parameter_count(self._config) + 2 * self.tokens * self._config.hidden_size) * self.dtype.itemsize

    def make_inputs(self, draw: Draw) -> TrainingInputs:
        layer = random_layer(self._config, draw, self.dtype)
        x, out_grad = (draw.normal(1, self.tokens, layer.config.hidden_size, dtype=self.dtype) for _ in range(2))
        return TrainingInputs(layer, x, out_grad)

    def make_check(self, inputs: TrainingInputs) -> Check:
        """Against the torch back end in fp32. Rounding changes a few picks, so each gradient is checked whole."""
        exact = TrainingInputs(copy.deepcopy(inputs.layer).float(), inputs.x.float(), inputs.out_grad.float()).run(
            "torch"
        )

        def worst_error(gradients: tuple[Tensor, ...]) -> float:
            return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(gradients, exact, strict=True)]).max())

        tolerance = 2 * worst_error(inputs.run("torch")) + 2 * torch.finfo(self.dtype).eps

        def check(gradients: tuple[Tensor, ...]) -> Verdict:
            error = worst_error(gradients)
            fault = f"a gradient's relative error {error:.1e} is over the tolerance of {tolerance:.1e}"
            return Verdict(error, None if error <= tolerance else fault)

        return check

    def rapt(self, inputs: TrainingInputs, pipeline: str | None) -> Contender:
        return Contender(partial(inputs.run, pipeline))

    def peers(self) -> Peers:
        return {"transformers": _transformers}


def _transformers(inputs: TrainingInputs) -> Contender:
    return Contender(partial(inputs.gradients, *whole_sequences(inputs.layer, inputs.x)))
