"""examples/vllm_speed.py at toy sizes, against vLLM's Triton back end in the interpreter."""

import importlib
import multiprocessing
import sys
from pathlib import Path

import pytest
import torch
import vllm_on_cpu

import rapt

sys.path.append(str(Path(__file__).parents[2]))
from tools.performance_page import vllm as page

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


def test_it_reports_each_load(example, capfd, tmp_path):
    assert example.main([*ARGUMENTS, "--json", str(tmp_path / page.FILE)]) == 0
    labels = [line.split(",")[0] for line in capfd.readouterr().out.splitlines() if "," in line]
    assert labels == ["narrow", "start-up", "prefill", "decode", "mixed"]
    (pair,) = page.read(tmp_path / page.FILE).pairs
    assert (pair.baseline, [*pair.loads]) == ("TRITON_ATTN", labels[2:])


@pytest.mark.parametrize("name", [".", "absent/times.json"])
def test_a_file_that_cannot_be_written_is_refused_first(example, name, capfd, tmp_path):
    with pytest.raises(SystemExit):
        example.main([*ARGUMENTS, "--json", str(tmp_path / name)])
    assert "it must name a file" in capfd.readouterr().err


def test_a_wrong_scale_is_not_timed(example, capfd, monkeypatch, tmp_path):
    plan = rapt.plan_paged
    monkeypatch.setattr(rapt, "plan_paged", lambda *args, **own: plan(*args, **own | {"scale": own["scale"] / 2}))
    assert example.main([*ARGUMENTS, "--json", str(tmp_path / page.FILE)]) == 1
    assert "nothing is timed" in capfd.readouterr().out and not any(tmp_path.iterdir())
