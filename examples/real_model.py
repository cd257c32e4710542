"""Checks Rapt on the queries, keys and values of a real model reading real text.

Random tensors give flat attention. A trained model has sharp peaks, outlier channels and a first token that draws most
of the weight, which is harder on a kernel's arithmetic.

    python examples/real_model.py                        # capture and check; needs transformers
    python examples/real_model.py --save capture.pt      # keep the tensors too
    python examples/real_model.py --load capture.pt      # check them where there is no network
"""

import argparse
import io
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rapt
from rapt.cli.output import CommandError, require_file_path, write_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMAT_VERSION = 1
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PAGE_SIZE = 16
CHUNK_TOKENS = 500  # not a multiple of a page or a tile, so chunks start in the middle of both
DECODE_STEPS = 16
REFERENCE_ROWS = 256


class Layer(NamedTuple):
    """One layer's tensors after RoPE, as [tokens, heads, dim]."""

    q: Tensor
    k: Tensor
    v: Tensor


class Output(NamedTuple):
    pipelines: set[str]
    positions: Tensor  # the token of the text that each row belongs to
    rows: Tensor


def default_text() -> str:
    """Prose and code from Python's language reference, which ships with the interpreter."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in ("execmodel", "objects", "specialnames", "compound"))


def capture(text: str, max_tokens: int) -> dict[int, Layer]:
    """The first, middle and last layers."""
    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, max_length=max_tokens, return_tensors="pt")
    if tokens.input_ids.shape[1] <= DECODE_STEPS:
        raise ValueError(f"there are {tokens.input_ids.shape[1]} tokens of text; more than {DECODE_STEPS} are needed")
    layers: dict[int, Layer] = {}

    def record(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **_: Any) -> tuple[Tensor, None]:
        depth = module.config.num_hidden_layers
        if module.layer_idx in (0, depth // 2, depth - 1):
            layers[module.layer_idx] = Layer(*(x[0].transpose(0, 1).contiguous() for x in (q, k, v)))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2), None

    AttentionInterface.register("record", record)
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="record")
    with torch.no_grad():
        model(tokens.input_ids, use_cache=False)
    return layers


def save(layers: dict[int, Layer], path: Path) -> None:
    stored = {index: tuple(x.cpu() for x in layer) for index, layer in layers.items()}
    content = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION, "model": MODEL, "layers": stored}, content)
    write_file(path, content.getvalue())


def load(path: Path) -> dict[int, Layer]:
    try:
        stored = torch.load(path, weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError):
        stored = None
    if not isinstance(stored, dict) or not stored.get("layers"):
        raise ValueError(f"{path} is not a capture; write one with --save")
    if stored.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {stored.get('format_version')}; this script reads {FORMAT_VERSION}"
        )
    return {index: Layer(*tensors) for index, tensors in stored["layers"].items()}


def plain_attention(layer: Layer, dtype: torch.dtype) -> Tensor:
    """Causal attention in plain PyTorch, with every step in `dtype`."""
    group = layer.q.shape[1] // layer.k.shape[1]
    q = layer.q.to(dtype).transpose(0, 1)
    k, v = (x.to(dtype).repeat_interleave(group, 1).transpose(0, 1) for x in (layer.k, layer.v))
    parts = []
    for rows in torch.arange(len(layer.q), device=q.device).split(REFERENCE_ROWS):
        keys = torch.arange(int(rows[-1]) + 1, device=q.device)
        scores = q[:, rows] @ k[:, keys].mT * q.shape[-1] ** -0.5
        parts.append(scores.masked_fill(keys > rows[:, None], -torch.inf).softmax(-1) @ v[:, keys])
    return torch.cat(parts, 1).transpose(0, 1)


def call(function: Callable[..., Tensor], *arguments: Tensor, **options: Any) -> tuple[str, Tensor]:
    return rapt.explain(function, *arguments, **options).pipeline, function(*arguments, **options)


def run_dense(layer: Layer, pipeline: str | None) -> Output:
    chosen, out = call(rapt.attention, *(x[None] for x in layer), causal=True, pipeline=pipeline)
    return Output({chosen}, torch.arange(len(layer.q)), out[0])


def run_paged(layer: Layer, steps: list[list[range]], pipeline: str | None) -> Output:
    """Runs serving steps. Each request of a step brings the text's tokens in its range, and sees all before them."""
    device, pages = layer.q.device, -(-len(layer.q) // PAGE_SIZE)
    table = torch.randperm(pages, dtype=torch.int32, generator=torch.Generator().manual_seed(0)).to(device)
    pipelines, positions, outs = set(), [], []
    for requests in steps:
        # Slots that no request has reached hold NaN, which a correct kernel never lets through.
        written = torch.arange(max(request.stop for request in requests), device=device)
        caches = [x.new_full((pages, PAGE_SIZE, *x.shape[1:]), torch.nan) for x in (layer.k, layer.v)]
        for cache, rows in zip(caches, (layer.k, layer.v), strict=True):
            cache[table[written // PAGE_SIZE], written % PAGE_SIZE] = rows[written]
        new_tokens = torch.tensor([token for request in requests for token in request])
        kv_lens = torch.tensor([request.stop for request in requests], dtype=torch.int32, device=device)
        q_offsets = None  # one token a request
        if len(new_tokens) > len(requests):
            q_offsets = torch.tensor([0, *map(len, requests)], device=device).cumsum(0, dtype=torch.int32)
        arguments = layer.q[new_tokens], *caches, table.repeat(len(requests), 1), kv_lens
        chosen, out = call(rapt.paged_attention, *arguments, q_offsets=q_offsets, causal=True, pipeline=pipeline)
        pipelines.add(chosen)
        positions.append(new_tokens)
        outs.append(out)
    return Output(pipelines, torch.cat(positions), torch.cat(outs))


def check_layer(index: int, layer: Layer, pipeline: str | None) -> bool:
    length = len(layer.q)
    prompt = length - DECODE_STEPS
    chunks = [range(start, min(start + CHUNK_TOKENS, prompt)) for start in range(0, prompt, CHUNK_TOKENS)]
    decodes = [range(token, token + 1) for token in range(prompt, length)]
    scattered = [range(token, token + 1) for token in range(0, length, max(1, length // DECODE_STEPS))]
    outputs = {
        "dense": run_dense(layer, pipeline),
        "chunked prefill": run_paged(layer, [[chunk] for chunk in chunks], pipeline),
        "decode": run_paged(layer, [[decode] for decode in decodes], pipeline),
        "mixed batch": run_paged(layer, [[chunks[len(chunks) // 2], *scattered]], pipeline),
    }
    exact, plain = plain_attention(layer, torch.float64), plain_attention(layer, layer.q.dtype)
    all_right = True
    for name, (pipelines, positions, rows) in outputs.items():
        error, plain_error = (relative_error(got, exact[positions]) for got in (rows, plain[positions]))
        tolerance = 2 * plain_error + 2 * torch.finfo(layer.q.dtype).eps
        is_right = error <= tolerance  # false for NaN too
        all_right &= is_right
        figures = (f"{figure:.2e}" for figure in (error, plain_error, tolerance))
        print_row(str(index), name, *figures, "ok" if is_right else "WRONG", ", ".join(sorted(pipelines)))
    return all_right


def relative_error(got: Tensor, exact: Tensor) -> float:
    return float((got.double() - exact).norm() / exact.norm())


def print_row(*cells: str) -> None:
    print("{:>5}  {:<15}  {:>8}  {:>8}  {:>9}  {:<6}  {}".format(*cells), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--text", type=Path, metavar="FILE", help="text to read (default: Python's language reference)")
    source.add_argument("--load", type=Path, metavar="FILE", help="check a saved capture and run no model")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the captured tensors, in --dtype")
    parser.add_argument("--tokens", type=int, default=3000, help="the most tokens to use (default: %(default)s)")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="default: %(default)s")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where Rapt runs")
    parser.add_argument("--pipeline", help="force a pipeline or back end, such as hopper")
    arguments = parser.parse_args()
    if arguments.tokens <= DECODE_STEPS:
        parser.error(f"--tokens is {arguments.tokens}; it must be more than {DECODE_STEPS}")
    try:
        torch.empty(0, device=arguments.device)
    except (RuntimeError, AssertionError) as error:
        parser.error(f"--device is {arguments.device}, which PyTorch cannot use: {str(error).splitlines()[0]}")
    return arguments


def check(arguments: argparse.Namespace) -> bool:
    if arguments.save:
        require_file_path("--save", arguments.save)
    if arguments.load:
        layers = load(arguments.load)
    else:
        layers = capture(arguments.text.read_text("utf-8") if arguments.text else default_text(), arguments.tokens)
    layers = {
        index: Layer(*(x[: arguments.tokens].to(arguments.device, DTYPES[arguments.dtype]) for x in layer))
        for index, layer in layers.items()
    }
    if arguments.save:
        save(layers, arguments.save)
    q, k, _ = next(iter(layers.values()))
    print(f"{len(q)} tokens, {q.shape[1]} heads on {k.shape[1]}, dim {q.shape[2]}, {arguments.dtype}, on {q.device}")
    print("Relative L2 error against fp64; the tolerance is twice plain PyTorch's error plus twice epsilon.\n")
    print_row("layer", "call", "Rapt", "PyTorch", "tolerance", "result", "pipeline")
    verdicts = [check_layer(index, layer, arguments.pipeline) for index, layer in layers.items()]
    return all(verdicts)


def main() -> None:
    try:
        all_right = check(parse_arguments())
    except ModuleNotFoundError as error:
        sys.exit(f"error: capturing needs transformers, or pass --load FILE ({error})")
    except (CommandError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    if not all_right:
        sys.exit("FAILED: some results are over the tolerance.")
    print("\nAll results are within the tolerance.")


if __name__ == "__main__":
    main()
