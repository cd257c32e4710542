"""examples/vllm_speed.py at toy sizes, against vLLM's Triton back end in the interpreter."""

import importlib
import multiprocessing
from pathlib import Path

import pytest
import torch
import vllm_on_cpu

import rapt

ARGUMENTS = "--models narrow --caches auto --rounds 1 --baseline TRITON_ATTN --timeout 120".split()


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    module, fork = importlib.import_module("vllm_speed"), multiprocessing.get_context("fork")
    monkeypatch.setattr(multiprocessing, "get_context", lambda *_: fork)  # its engines then have what is patched here
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))  # vLLM's Triton back end asks
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    for name, value in {
        "MODELS": {"narrow": sizes | heads | {"dtype": "float16", "max_position_embeddings": 64}},
        "ENGINE": module.ENGINE | {"max_num_seqs": 2, "max_num_batched_tokens": 32, "enforce_eager": True},
        "WITHOUT_COMPILING": vllm_on_cpu.PLAIN_OPERATORS,
        "CHECKED": module.Load([3, 40], 3),
        "LOADS": dict.fromkeys(module.LOADS, module.Load([20], 1)),
    }.items():
        monkeypatch.setattr(module, name, value)
    threads = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # A fork would wait for OpenMP's threads, which it lacks. vLLM replaces the public function.
    torch._C.set_num_threads(1)
    yield module
    torch._C.set_num_threads(threads)


def test_it_reports_each_load(example, capfd):
    assert example.main(ARGUMENTS) == 0
    labels = [line.split(",")[0] for line in capfd.readouterr().out.splitlines() if "," in line]
    assert labels == ["narrow", "start-up", "prefill", "decode", "mixed"]


def test_a_wrong_scale_is_not_timed(example, capfd, monkeypatch):
    plan = rapt.plan_paged
    monkeypatch.setattr(rapt, "plan_paged", lambda *args, **own: plan(*args, **own | {"scale": own["scale"] / 2}))
    assert example.main(ARGUMENTS) == 1
    assert "nothing is timed" in capfd.readouterr().out
