"""At ten times the length or the batch, time and memory grow no faster than the job.

Times on a GPU mean something only if no other process uses it, so they are skipped under `pytest -n`.
"""

import time
from typing import NamedTuple

import calls
import pytest
import torch
from conftest import IN_WORKER
from test_concurrency import both_passes

# Long kernels run at lower clocks than short ones, and larger inputs no longer fit in L2.
TIME_MARGIN = 1.6
MEMORY_MARGIN = 1.1


class Job(NamedTuple):
    kind: str
    batch: int
    length: int
    grows: str  # "batch" or "length"
    work: int  # how many times as much work that makes
    options: dict


JOBS = {
    "causal-length": Job("dense", 1, 8192, "length", 100, {"causal": True}),
    "causal-batch": Job("dense", 8, 2048, "batch", 10, {"causal": True}),
    "window-length": Job("varlen", 2, 8192, "length", 10, {"window": (16, 0)}),
    "varlen-batch": Job("varlen", 32, 512, "batch", 10, {"causal": True}),
    "decode-length": Job("decode", 16, 8192, "length", 10, {}),
    "decode-batch": Job("decode", 128, 1024, "batch", 10, {}),
}


def step_of(backend, job, factor):
    job = job if backend.on_gpu else job._replace(batch=1, length=16)
    job = job._replace(**{job.grows: getattr(job, job.grows) * factor})
    lengths = [(1 if job.kind == "decode" else job.length, job.length)] * job.batch
    sequences = calls.random_sequences(lengths, backend.device, calls.SERVING)
    if job.kind == "decode":
        call = calls.paged(sequences, decode=True)
        return lambda: call.fn(**call.arguments, pipeline=backend.name, return_lse=True)
    return both_passes(backend, getattr(calls, job.kind)(sequences), **job.options)


def seconds(step, on_gpu):
    if not on_gpu:
        start = time.thread_time()
        step()
        return time.thread_time() - start + 0.01  # the clock's tick, on some systems
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(5_000_000)  # the host queues the whole step meanwhile
    start.record()
    step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


@pytest.mark.parametrize("name", JOBS)
def test_time(native_backend, name):
    if native_backend.on_gpu and IN_WORKER:
        pytest.skip("needs the GPU to itself: run this file without -n")
    steps = [step_of(native_backend, JOBS[name], factor) for factor in (1, 10)]
    usual, tenfold = (min(seconds(step, native_backend.on_gpu) for _ in range(4)) for step in steps)
    assert tenfold <= TIME_MARGIN * JOBS[name].work * usual


def peak_bytes(step):
    # Autograd's thread lets go of the gradients a moment after it returns them. Unheld, they could be freed too late.
    first_results = step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    step()
    del first_results
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("name", JOBS)
def test_memory(gpu_backend, name):
    usual, tenfold = (peak_bytes(step_of(gpu_backend, JOBS[name], factor)) for factor in (1, 10))
    torch.cuda.empty_cache()
    assert 0 < tenfold <= MEMORY_MARGIN * 10 * usual
