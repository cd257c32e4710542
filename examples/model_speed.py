"""Times a model shaped like Llama 3 8B, with random weights and fewer layers, with Rapt and with PyTorch's SDPA.

    python examples/model_speed.py
    python examples/model_speed.py --device cpu --layers 1 --heads 4 --vocabulary 256 --length 64 --steps 2 --rounds 1

It needs transformers and downloads nothing. Times are wall-clock, so they include the host's work. The exit status
is 1, and nothing is timed, if the two disagree on the logits. `rapt bench 'host/step-*'` times smaller models'
training steps, with their optimiser.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Cache, DynamicCache, LlamaConfig, PreTrainedModel

import rapt
from rapt.bench.timing import wall_us

CONTENDERS = ("rapt", "sdpa")
HEAD_DIM, GROUP = 128, 4
LARGEST_ERROR = {torch.bfloat16: 5e-2, torch.float32: 1e-4}  # relative L2 between the two, after rounding in each layer
CHECKED_TOKENS = 16


class Batch(NamedTuple):
    ids: Tensor
    real: Tensor  # 0 for padding, on the left as generation needs it


def build_model(settings: argparse.Namespace) -> PreTrainedModel:
    width = settings.heads * HEAD_DIM
    config = LlamaConfig(
        vocab_size=settings.vocabulary,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=settings.layers,
        num_attention_heads=settings.heads,
        num_key_value_heads=settings.heads // GROUP,
        max_position_embeddings=settings.length + settings.steps,
        rope_parameters={"rope_type": "default", "rope_theta": 500_000.0},
    )
    dtype = torch.bfloat16 if settings.device.type == "cuda" else torch.float32
    with settings.device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def make_batches(settings: argparse.Namespace) -> dict[str, Batch]:
    """The padded batch's lengths fall evenly from the whole length towards half of it."""
    device, length = settings.device, settings.length
    ids = torch.randint(settings.vocabulary, (settings.batch, length), device=device)
    padding = torch.arange(settings.batch, device=device) * length // (2 * settings.batch)
    real = (torch.arange(length, device=device) >= padding[:, None]).long()
    return {"full": Batch(ids, torch.ones_like(real)), "padded": Batch(ids, real)}


@torch.no_grad()
def prefill(model: PreTrainedModel, batch: Batch, kept: int = 1) -> tuple[Tensor, Cache]:
    cache = DynamicCache(config=model.config)
    return model(batch.ids, attention_mask=batch.real, past_key_values=cache, logits_to_keep=kept).logits, cache


@torch.no_grad()
def decode(model: PreTrainedModel, batch: Batch, cache: Cache, steps: int) -> Tensor:
    real = batch.real
    for _ in range(steps):
        real = torch.cat([real, real[:, -1:]], dim=1)
        logits = model(batch.ids[:, -1:], attention_mask=real, past_key_values=cache).logits
    return logits


def train(model: PreTrainedModel, batch: Batch) -> None:
    """Both passes, without an optimiser. Padding goes on the right."""
    real = batch.real.flip(1)
    model(
        batch.ids, attention_mask=real, labels=batch.ids.masked_fill(real == 0, -100), use_cache=False
    ).loss.backward()
    model.zero_grad()


def disagreement(model: PreTrainedModel, batch: Batch) -> float:
    """The larger of the errors in a prompt's last logits and in those of the step after it."""
    results = []
    for name in CONTENDERS:
        model.set_attn_implementation(name)
        logits, cache = prefill(model, batch, min(CHECKED_TOKENS, int(batch.real.sum(1).min())))
        results.append((logits.float(), decode(model, batch, cache, 1).float()))
    return float(
        torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(*results, strict=True)]).max()
    )


def time_round(model: PreTrainedModel, batch: Batch, steps: int) -> dict[str, float]:
    caches = []
    return {
        "prefill": wall_us([lambda: caches.append(prefill(model, batch)[1])]) / 1e3,
        "decode step": wall_us([lambda: decode(model, batch, caches.pop(), steps)]) / 1e3 / steps,
        "training step": wall_us([lambda: train(model, batch)]) / 1e3,
    }


def measure(model: PreTrainedModel, batch: Batch, settings: argparse.Namespace) -> dict[str, list[float]]:
    """Each task's median for each contender. They take turns, after a round that compiles the kernels."""
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in CONTENDERS}
    for _ in range(1 + settings.rounds):
        for name in CONTENDERS:
            model.set_attn_implementation(name)
            rounds[name].append(time_round(model, batch, settings.steps))
    tasks = rounds[CONTENDERS[0]][0]
    return {
        task: [statistics.median(times[task] for times in rounds[name][1:]) for name in CONTENDERS] for task in tasks
    }


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    sizes = {"layers": 4, "heads": 32, "vocabulary": 128_256, "batch": 2, "length": 8192, "steps": 32, "rounds": 5}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default {default}")
    settings = parser.parse_args(arguments)
    if settings.heads % GROUP:
        parser.error(f"--heads must be a multiple of {GROUP}, the query heads for each KV head")

    if settings.device.type == "cuda" and settings.device.index is not None:
        torch.cuda.set_device(settings.device)  # the clock waits for the current one
    rapt.integrations.transformers.register()
    torch.manual_seed(0)
    model, batches = build_model(settings), make_batches(settings)
    where = torch.cuda.get_device_name(settings.device) if settings.device.type == "cuda" else "the CPU"
    print(f"{settings.layers} layers, {settings.batch} x {settings.length} tokens, {model.dtype}, on {where}")
    for label, batch in batches.items():
        error = disagreement(model, batch)
        print(f"The logits of the {label} batch differ by {error:.1e}.")
        if not error <= LARGEST_ERROR[model.dtype]:
            print(f"That is more than {LARGEST_ERROR[model.dtype]:.0e}, so nothing is timed.")
            return 1

    print(f"\n{'batch':<7} {'task':<14} {'rapt ms':>9} {'sdpa ms':>9} {'sdpa / rapt':>12}")
    for label, batch in batches.items():
        for task, (ours, theirs) in measure(model, batch, settings).items():
            print(f"{label:<7} {task:<14} {ours:9.2f} {theirs:9.2f} {theirs / ours:12.2f}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
