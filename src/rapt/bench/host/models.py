"""Whole eager training steps of transformers' models, with random weights. transformers is optional."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import rapt
from rapt.bench.accuracy import Verdict
from rapt.bench.cases import Measure, Task
from rapt.bench.contenders import Contender
from rapt.bench.peers.optional import import_peer
from rapt.bench.workload import Check, Draw, Peers, Workload

DTYPE = torch.bfloat16
LOSS_TOLERANCE = 2e-3  # relative
IMAGE_CLASSES = 1000
_DESCRIPTIONS = {
    "gpt2": "GPT-2 small, {} sequences of 1024 tokens, its default dropout of 0.1",
    "vit": "ViT-B/16, {} images of 224x224, its default of no dropout",
}


class Trainee(NamedTuple):
    model: Any
    batch: dict[str, Any]

    def with_attention(self, name: str) -> "Trainee":
        model = copy.deepcopy(self.model)
        model.set_attn_implementation(name)
        if model.config._attn_implementation != name:  # transformers only warns
            raise RuntimeError(f"transformers did not switch {type(model).__name__} to {name}")
        return Trainee(model, self.batch)

    def loss(self, autocast: bool = True) -> Any:
        with torch.autocast(self.batch["labels"].device.type, DTYPE, enabled=autocast):
            return self.model(**self.batch).loss

    def loss_and_gradients(self, autocast: bool = True) -> list[Tensor]:
        """Without dropout, which each attention draws its own way, and for matrices: a key's bias has no gradient."""
        self.model.eval()
        loss = self.loss(autocast)
        self.model.train()
        return [loss.detach(), *torch.autograd.grad(loss, [p for p in self.model.parameters() if p.ndim > 1])]


@dataclass(frozen=True)
class TrainingStep(Workload):
    model: Literal["gpt2", "vit"]
    batch: int
    sizes: tuple[tuple[str, int], ...] = ()  # where the config differs from transformers' default

    task = Task.TRAINING_STEP
    measures = (Measure.EAGER,)

    def describe(self) -> str:
        return f"{_DESCRIPTIONS[self.model].format(self.batch)}, fp32 weights under bf16 autocast, fused AdamW"

    def make_inputs(self, draw: Draw) -> Trainee:
        library, sizes = import_peer("transformers", "transformers"), dict(self.sizes)
        torch.manual_seed(0)  # transformers draws weights from the global generator
        if self.model == "gpt2":
            kind, config = library.GPT2LMHeadModel, library.GPT2Config(use_cache=False, **sizes)
            ids = draw.integers(config.vocab_size, self.batch, config.n_positions).long()
            batch = {"input_ids": ids, "labels": ids}
        else:
            kind, config = library.ViTForImageClassification, library.ViTConfig(num_labels=IMAGE_CLASSES, **sizes)
            pixels = draw.normal(self.batch, 3, config.image_size, config.image_size, dtype=torch.float32)
            batch = {"pixel_values": pixels, "labels": draw.integers(IMAGE_CLASSES, self.batch).long()}
        with draw.device:
            return Trainee(kind(config), batch)

    def make_check(self, inputs: Trainee) -> Check:
        """With random weights the loss hardly depends on attention, so gradients are checked too, against fp32's."""
        reference = inputs.with_attention("sdpa")
        (_, *exact), (plain_loss, *plain) = reference.loss_and_gradients(False), reference.loss_and_gradients()

        def worst_error(gradients: list[Tensor]) -> float:
            return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(gradients, exact, strict=True)]).max())

        tolerance = 2 * worst_error(plain) + 2 * torch.finfo(DTYPE).eps

        def check(result: list[Tensor]) -> Verdict:
            loss, error = result[0], worst_error(result[1:])
            if not abs(loss / plain_loss - 1) <= LOSS_TOLERANCE:
                return Verdict(error, f"the loss is {loss:.4f}, and with sdpa it is {plain_loss:.4f}")
            fault = f"a gradient's relative error {error:.1e} is over the tolerance of {tolerance:.1e}"
            return Verdict(error, None if error <= tolerance else fault)

        return check

    def rapt(self, inputs: Trainee, pipeline: str | None) -> Contender:
        if pipeline is not None:
            raise rapt.UnsupportedError("a model's attention takes no pipeline")
        rapt.integrations.transformers.register()
        return _training(inputs, "rapt")

    def peers(self) -> Peers:
        return {"sdpa": partial(_training, attention="sdpa")}


def _training(inputs: Trainee, attention: str) -> Contender:
    trainee = inputs.with_attention(attention)
    optimiser = torch.optim.AdamW(trainee.model.parameters(), lr=5e-5, fused=True)  # as in transformers' Trainer

    def step() -> None:
        trainee.loss().backward()
        optimiser.step()
        optimiser.zero_grad()

    return Contender(trainee.loss_and_gradients, timed=step)
