"""Measures the error of Rapt's 8-bit modes: on random inputs, on a real model's activations, and in its perplexity.

python examples/eight_bit.py                 # needs transformers
python examples/eight_bit.py --tokens 512    # sooner
"""

import argparse
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from real_model import MODEL, Layer, capture, default_text, plain_attention, relative_error
from torch import Tensor

import rapt


def attend_in_fp8(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """Rounds with one scale for each batch entry and KV head."""
    stored = {}
    for name, x in zip("qkv", (q, k, v), strict=True):
        groups = x.float().unflatten(2, (k.shape[2], -1))
        scale = groups.abs().amax((1, 3, 4)) / 448
        stored[name] = (groups / scale[:, None, :, None, None]).flatten(2, 3).to(torch.float8_e4m3fn)
        stored[f"{name}_scale"] = scale
    return rapt.attention(**stored, **options)


MODES: dict[str, Callable[..., Any]] = {
    "bf16": rapt.attention,
    "qk": partial(rapt.attention, quantize="qk"),
    "qkv": partial(rapt.attention, quantize="qkv"),
    "FP8 inputs": attend_in_fp8,
}


def errors(layer: Layer, device: str) -> list[float]:
    """Of causal attention in each mode, against fp64 on the same bf16 inputs."""
    layer = Layer(*(x.to(device, torch.bfloat16) for x in layer))
    exact = plain_attention(layer, torch.float64)
    return [relative_error(attend(*(x[None] for x in layer), causal=True)[0], exact) for attend in MODES.values()]


def perplexities(tokens: int, device: str) -> Iterable[float]:
    """The rest of the model stays in fp32."""
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    def layer(attend: Callable[..., Any], module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
        return attend(*(x.transpose(1, 2).bfloat16() for x in (q, k, v)), causal=True).float(), None

    text = AutoTokenizer.from_pretrained(MODEL)(default_text(), truncation=True, max_length=tokens, return_tensors="pt")
    ids = text.input_ids.to(device)
    for attend in MODES.values():
        AttentionInterface.register("measured", partial(layer, attend))
        model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="measured")
        with torch.no_grad():
            yield float(model.to(device)(ids, labels=ids, use_cache=False).loss.exp())


def print_row(label: str, cells: Iterable[str]) -> None:
    print(f"{label:<22}", *(f"{cell:>10}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=2048, help="default: %(default)s")
    tokens, device = parser.parse_args().tokens, "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = torch.randn(3, tokens, 4, 128, generator=torch.Generator().manual_seed(0))
    layers = {"unit normals": Layer(q, k, v), "score deviation 4": Layer(4 * q, k, v)}
    layers |= {f"layer {index}": layer for index, layer in capture(default_text(), tokens).items()}
    print_row("relative L2 error", MODES)
    for label, layer in layers.items():
        print_row(label, (f"{error:.1%}" for error in errors(layer, device)))
    print_row("perplexity", (f"{value:.3f}" for value in perplexities(tokens, device)))


if __name__ == "__main__":
    main()
