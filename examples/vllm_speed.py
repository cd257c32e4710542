"""Times vLLM's engine on its default attention back end and on Rapt, with seeded weights and no network.

    python examples/vllm_speed.py
    python examples/vllm_speed.py --models llama-3-8b --caches auto --compile

Each model, cache and back end has an engine in a process of its own. They start together, from empty compiler caches,
and are then timed one at a time. All eight want an 80 GB card and a dozen cores. Times are wall-clock.
A pair that fails, or disagrees on its log-probabilities, is not timed, and the exit status is then 1.
"""

import argparse
import faulthandler
import importlib.metadata
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
import traceback
import zlib
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 16384,
}
MODELS = {
    # Narrow, so that attention is most of the work.
    "narrow": {"num_hidden_layers": 8, "hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 4096},
    "llama-3-8b": {"num_hidden_layers": 4, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256},
}
ENGINE = {"max_num_seqs": 64, "max_num_batched_tokens": 8192, "block_size": 16, "enable_prefix_caching": True}
WITHOUT_COMPILING = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
GRAPH_SIZES = [1, 4, 16, 64]
# Root mean square, in nats. Rounding gives a few hundredths. With an FP8 cache, FlashAttention rounds q too.
LARGEST_ERROR = {"auto": 0.1, "fp8": 0.3}
OFFLINE = {
    **{"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
    **{"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
}


class Load(NamedTuple):
    lengths: Sequence[int]  # of the prompts
    new_tokens: int


CHECKED = Load([1, 2, 15, 16, 17, 63, 130, 257, 700, 1500, 3000, 9000], 24)
LOADS = {
    "prefill": Load([8000] * 4, 1),
    "decode": Load([2048] * 64, 96),
    "mixed": Load(random.Random(0).choices(range(50, 3000), k=96), 32),
}

llm: Any = None  # of an engine's process


class Started(NamedTuple):
    backend: str
    seconds: float  # until its first requests were answered, without importing vLLM
    logprobs: list[float]


def start(model: str, cache: str, backend: str | None, folder: Path, settings: argparse.Namespace) -> Started:
    global llm
    faulthandler.dump_traceback_later(settings.timeout, exit=True, file=sys.__stderr__)
    os.environ |= OFFLINE
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT", "CUDA_CACHE_PATH"):
        os.environ[name] = str(folder / name)
    from vllm import LLM, ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)  # or a new process would inspect the class
    # 0.26 would take torch's TCP store, which listens on every interface.
    UniProcExecutor._distributed_args = lambda _: (f"file://{folder}/store", 0, 0)
    config = LLAMA | MODELS[model]
    (folder / "config.json").write_text(json.dumps(config))
    token_bytes = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    token_bytes *= 1 if cache == "fp8" else 2
    tokens = max(sum(load.lengths) + len(load.lengths) * (load.new_tokens + 32) for load in LOADS.values())

    began = time.perf_counter()
    llm = LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        attention_backend=backend,
        kv_cache_dtype=cache,
        kv_cache_memory_bytes=token_bytes * max(tokens, 2 * config["max_position_embeddings"]),
        gpu_memory_utilization=0.01,  # so much must be free, whatever the cache's size
        compilation_config={"cudagraph_capture_sizes": GRAPH_SIZES} | ({} if settings.compile else WITHOUT_COMPILING),
        **ENGINE,
    )
    llm.apply_model(seed_weights)
    # Every engine is made to choose the same tokens, so that they can be compared to the end.
    replies = generate(prompts(CHECKED, 0), CHECKED.new_tokens, is_forced=True)
    seconds = time.perf_counter() - began

    for load in LOADS.values():  # whatever is still cold
        generate(prompts(load._replace(lengths=load.lengths[:5]), -1), 4)
    layer, *_ = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    logprobs = [token.logprob for reply in replies for step in reply.logprobs for token in step.values()]
    faulthandler.cancel_dump_traceback_later()
    return Started(layer.attn_backend.get_name(), seconds, logprobs)


def seed_weights(model: Any) -> None:
    """vLLM's dummy weights are so small that every score is 0, which hides errors and draws less power."""
    import torch

    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.data.fill_(1)
        else:
            generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            weight.data.normal_(0, weight.shape[1] ** -0.5 * (1.3 if "qkv" in name else 1), generator=generator)


def prompts(load: Load, seed: int) -> list[list[int]]:
    pick, tokens = random.Random(f"{load} {seed}"), range(3, llm.llm_engine.model_config.get_vocab_size())
    return [pick.choices(tokens, k=length) for length in load.lengths]


def generate(texts: list[list[int]], count: int, is_forced: bool = False) -> list[Any]:
    from vllm import SamplingParams

    greedy = {"temperature": 0, "max_tokens": count, "ignore_eos": True, "detokenize": False}
    sampling = SamplingParams(**greedy)
    if is_forced:
        sampling = [SamplingParams(**greedy, allowed_token_ids=text[:1], logprobs=0) for text in texts]
    results = llm.generate([{"prompt_token_ids": text} for text in texts], sampling, use_tqdm=False)
    return [result.outputs[0] for result in results]


def seconds_for(name: str, seed: int) -> float:
    def timed(count: int) -> float:
        began = time.perf_counter()
        generate(texts, count)
        return time.perf_counter() - began

    load = LOADS[name]
    texts = prompts(load, 0 if name == "decode" else seed)
    if name != "decode":
        return timed(load.new_tokens)
    timed(1)  # fills the prefix cache, so that the difference is of decode steps alone
    return timed(4 + load.new_tokens) - timed(4)


def compare(
    label: str, cache: str, pair: list[ProcessPoolExecutor], starts: list[Future[Started]], rounds: int
) -> dict[str, Any] | None:
    """Prints the times and returns them, each pair as the baseline's and then Rapt's. None if the engines disagree."""
    theirs, ours = (own.result() for own in starts)
    error = statistics.fmean((a - b) ** 2 for a, b in zip(theirs.logprobs, ours.logprobs, strict=True)) ** 0.5
    print(f"\n{label}: the log-probabilities differ by {error:.4f}")
    if not error <= LARGEST_ERROR[cache]:
        print(f"That is more than {LARGEST_ERROR[cache]}, so nothing is timed.")
        return None
    print(f"{'':<12}{theirs.backend:>14}{'Rapt':>10}")
    print(f"{'start-up, s':<12}{theirs.seconds:14.1f}{ours.seconds:10.1f}{ours.seconds - theirs.seconds:+8.1f} s")
    seconds = {}
    for name in LOADS:
        times = [[engine.submit(seconds_for, name, seed).result() for engine in pair] for seed in range(rounds)]
        seconds[name] = times
        default, rapt = (statistics.median(own) for own in zip(*times, strict=True))
        ratios = sorted(a / b for a, b in times)
        spread = f"({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"{name + ', ms':<12}{default * 1e3:14.1f}{rapt * 1e3:10.1f}{default / rapt:8.2f} x {spread}", flush=True)
    return {"baseline": theirs.backend, "error": error, "start_up": [theirs.seconds, ours.seconds], "seconds": seconds}


def save(path: Path, results: list[dict[str, Any]], is_compiled: bool) -> None:
    date, version = datetime.now(UTC).isoformat(timespec="seconds"), importlib.metadata.version("vllm")
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps({"date": date, "vllm": version, "compile": is_compiled, "results": results}) + "\n")
    partial.replace(path)


def stop(engine: ProcessPoolExecutor) -> None:
    with suppress(RuntimeError):  # it has died
        engine.submit(os._exit, 0)  # vLLM's own shutdown takes seconds


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--caches", nargs="+", choices=LARGEST_ERROR, default=[*LARGEST_ERROR], help="auto is 16 bits")
    parser.add_argument("--baseline", help="one of vLLM's back ends, such as TRITON_ATTN, in place of its default")
    parser.add_argument("--compile", action="store_true", help="use torch.compile and piecewise graphs, as vLLM does")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="default 3")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for an engine to start; default 600")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the times here, if every pair is timed")
    settings = parser.parse_args(arguments)
    if settings.json and (settings.json.is_dir() or not os.access(f"{settings.json.parent}/", os.W_OK)):
        parser.error(f"--json is {settings.json}; it must name a file in a folder that exists and can be written")

    with tempfile.TemporaryDirectory() as work, ExitStack() as stack:
        pairs = {}
        for model, cache in dict.fromkeys(product(settings.models, settings.caches)):
            pair, starts = pairs[model, cache] = [], []
            for backend in (settings.baseline, "CUSTOM"):
                engine = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
                pair.append(engine)
                starts.append(engine.submit(start, model, cache, backend, Path(tempfile.mkdtemp(dir=work)), settings))
        for pair, _ in pairs.values():
            stack.callback(lambda pair=pair: [stop(engine) for engine in pair])
        wait([own for _, starts in pairs.values() for own in starts])

        results = []
        for (model, cache), (pair, starts) in pairs.items():
            layers = MODELS[model]["num_hidden_layers"]
            label = f"{model}, {layers} layers, {cache} cache"
            try:
                if times := compare(label, cache, pair, starts, settings.rounds):
                    results.append({"model": model, "layers": layers, "cache": cache, **times})
            except Exception:
                print(f"\n{label} failed:\n{traceback.format_exc()}")
        if len(results) < len(pairs):
            return 1
        if settings.json:
            save(settings.json, results, settings.compile)
        return 0


if __name__ == "__main__":
    sys.exit(main())
