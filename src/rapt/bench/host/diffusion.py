"""Eager steps of diffusers' transformers, cut to one block, with random weights. diffusers is optional."""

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
TOLERANCE = 2e-2  # relative, between two results in bf16
TEXT_TOKENS = 256
# Of the stored text tokens, the real ones of each prompt. The mask hides the rest.
_PROMPTS = {"HunyuanVideo": (60,), "Qwen-Image": (200, 20)}
_BACKENDS = {"sdpa": "native", "cudnn": "_native_cudnn"}


class Denoiser(NamedTuple):
    model: Any
    batch: dict[str, Any]

    def step(self, backend: str, trains: bool) -> None:
        with import_peer("diffusers", "diffusers").attention_backend(backend), torch.set_grad_enabled(trains):
            out = self.model(**self.batch).sample
            if trains:
                out.float().square().mean().backward()
                self.model.zero_grad()

    def attended(self, backend: str) -> Tensor:
        """The image tokens' attention. With random weights, the model's output hardly depends on it."""
        found: list[Tensor] = []
        with self.model.transformer_blocks[0].attn.register_forward_hook(lambda _, __, out: found.append(out[0])):
            self.step(backend, trains=False)
        return found[0]


@dataclass(frozen=True)
class DiffusionStep(Workload):
    model: Literal["HunyuanVideo", "Qwen-Image"]
    patches: tuple[int, int, int]  # frames, rows and columns
    trains: bool = False
    heads: int = 24

    task = Task.DIFFUSION_STEP
    measures = (Measure.EAGER,)

    def describe(self) -> str:
        prompts = " and ".join(map(str, _PROMPTS[self.model]))
        return (
            f"{self.model} with one block, {self.heads} heads of 128, {'x'.join(map(str, self.patches))} patches, "
            f"{prompts} of {TEXT_TOKENS} text tokens, bf16, {'both passes' if self.trains else 'forward'}"
        )

    def make_inputs(self, draw: Draw) -> Denoiser:
        library, prompts = import_peer("diffusers", "diffusers"), _PROMPTS[self.model]
        (frames, rows, columns), count = self.patches, len(prompts)
        mask = draw.arange(TEXT_TOKENS) < torch.tensor(prompts, device=draw.device)[:, None]
        normal, sizes = partial(draw.normal, dtype=DTYPE), {"num_layers": 1, "num_attention_heads": self.heads}
        torch.manual_seed(0)  # diffusers draws weights from the global generator
        if self.model == "HunyuanVideo":
            kind = library.HunyuanVideoTransformer3DModel
            sizes |= {"num_single_layers": 0, "num_refiner_layers": 0, "guidance_embeds": False}
            batch: dict[str, Any] = {
                "hidden_states": normal(count, 16, frames, 2 * rows, 2 * columns),
                "encoder_hidden_states": normal(count, TEXT_TOKENS, 4096),
                "encoder_attention_mask": mask,
                "pooled_projections": normal(count, 768),
            }
        else:
            kind = library.QwenImageTransformer2DModel
            batch = {
                "hidden_states": normal(count, frames * rows * columns, 64),
                "encoder_hidden_states": normal(count, TEXT_TOKENS, 3584),
                "encoder_hidden_states_mask": mask,
                "img_shapes": [self.patches] * count,
            }
        with draw.device:
            model = torch.nn.Module.to(kind(**sizes), DTYPE)  # diffusers' own `to` warns
            return Denoiser(model, batch | {"timestep": torch.ones(count, dtype=DTYPE)})

    def make_check(self, inputs: Denoiser) -> Check:
        expected = inputs.attended(_BACKENDS["sdpa"]).float()

        def check(result: Tensor) -> Verdict:
            error = float((result - expected).norm() / expected.norm())
            fault = f"attention differs from diffusers' native one by {error:.1e}, over {TOLERANCE:.1e}"
            return Verdict(error, None if error <= TOLERANCE else fault)

        return check

    def rapt(self, inputs: Denoiser, pipeline: str | None) -> Contender:
        if pipeline is not None:
            raise rapt.UnsupportedError("a model's attention takes no pipeline")
        rapt.integrations.diffusers.register()
        return self._on(inputs, "rapt")

    def peers(self) -> Peers:
        return {name: partial(self._on, backend=backend) for name, backend in _BACKENDS.items()}

    def _on(self, inputs: Denoiser, backend: str) -> Contender:
        return Contender(partial(inputs.attended, backend), timed=partial(inputs.step, backend, self.trains))
