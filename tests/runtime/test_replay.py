"""Repeated calls skip the host's work, and nothing else."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import calls
import checks
import pytest
import torch

import rapt
from rapt.ops.unpaged import ATTENTION
from rapt.runtime import releases


@pytest.mark.offline
def test_replays_send_the_driver_the_same_bytes():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:xdist", Path(__file__).with_name("replay_checks.py")]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


@pytest.mark.gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="only NVIDIA's launches are replayed")
@pytest.mark.parametrize("kernel", ["forward", "whole_k"])
def test_replays_are_right_on_a_gpu(gpu_backend, kernel, monkeypatch):
    first, second = (calls.varlen(calls.random_sequences([(70, 300), (5, 5)], "cuda", calls.SERVING)) for _ in range(2))
    options = {"causal": True, "return_lse": True, "pipeline": f"{gpu_backend.name}.{kernel}"}
    if releases.triton_release() not in releases.RUN_ON_HARDWARE:  # a call that runs a self-check is not traced
        rapt.varlen_attention(**first.arguments, **options)
    rapt.varlen_attention(**first.arguments, **options)
    monkeypatch.setattr(ATTENTION, "describe", None)  # so that the host code would fail
    checks.assert_right(second, *rapt.varlen_attention(**second.arguments, **options), causal=True)
    with ThreadPoolExecutor(1) as thread:  # which has no CUDA context yet
        results = thread.submit(rapt.varlen_attention, **first.arguments, **options).result()
    checks.assert_right(first, *results, causal=True)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("pipeline", ["hopper.forward", "hopper.whole_k"])
def test_a_new_thread_s_first_launch_may_need_tma(pipeline):
    call = calls.dense(calls.random_sequences([(70, 300)], "cuda", calls.SERVING))
    options = {"return_lse": True, "pipeline": pipeline}
    rapt.attention(**call.arguments, **options)  # leaves the kernel loaded, and memory in the allocator's cache
    with ThreadPoolExecutor(1) as thread:
        results = thread.submit(rapt.attention, **call.arguments, **options, causal=True).result()
    checks.assert_right(call, *results, causal=True)
