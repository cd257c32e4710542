"""What a call asks of its host program: allocations, compilations, synchronisation, streams and devices."""

import random
from concurrent.futures import ThreadPoolExecutor

import calls
import pytest
import torch
from checks import assert_right, assert_rows_are

import rapt

pytestmark = pytest.mark.gpu

ALLOCATOR_STATISTIC = "requested_bytes.all.allocated"  # a running total, before the allocator rounds it up


def options(backend):
    return {"causal": True, "pipeline": backend.name, "return_lse": True}


def each_kind(backend):
    sequences = calls.ragged(backend)
    return [
        calls.dense(calls.random_sequences([(48, 80)] * 3, backend.device), "bhsd"),
        calls.dense(sequences, pad=1),
        calls.varlen(sequences),
        calls.paged(sequences),
        calls.paged(calls.decodes(backend), decode=True),
    ]


def bytes_allocated_by(fn, **arguments):
    before = torch.cuda.memory_stats()[ALLOCATOR_STATISTIC]
    fn(**arguments)
    return torch.cuda.memory_stats()[ALLOCATOR_STATISTIC] - before


def test_a_call_allocates_only_its_results_and_the_reported_workspace(gpu_backend):
    for call in each_kind(gpu_backend):
        arguments = call.arguments | options(gpu_backend)
        out, lse = call.fn(**arguments)
        size = rapt.explain(call.fn, **arguments).workspace_bytes
        assert out.nbytes <= bytes_allocated_by(call.fn, **arguments) <= out.nbytes + lse.nbytes + size
        workspace = torch.empty(size, dtype=torch.uint8, device=gpu_backend.device)
        assert bytes_allocated_by(call.fn, **arguments, out=out, workspace=workspace) == lse.nbytes


def test_a_plan_allocates_nothing_once_it_is_made(gpu_backend):
    call = calls.paged(calls.ragged(gpu_backend))
    plan = rapt.plan_paged(**call.arguments, causal=True, pipeline=gpu_backend.name)
    tensors = {name: call.arguments[name] for name in ("q", "k_cache", "v_cache")}
    out, lse = plan.run(**tensors, return_lse=True)
    assert bytes_allocated_by(plan.refresh) == 0
    assert bytes_allocated_by(plan.run, **tensors, out=out, return_lse=True) == lse.nbytes


def test_no_call_waits_for_the_device(gpu_backend):
    for call in each_kind(gpu_backend):
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = call.fn(**call.arguments, **options(gpu_backend))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_right(call, *results, causal=True)


def step_of(kind, backend, batch, queries, keys):
    """The lengths need not be served right, only launched: all requests share one sequence's memory."""
    q, kv = (torch.zeros(1, heads, 64, dtype=torch.float16, device=backend.device) for heads in (4, 2))
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=backend.device)
    if kind == "dense":
        kv = kv.repeat(batch, keys, 1, 1)
        return rapt.attention(q.repeat(batch, queries, 1, 1), kv, kv, **options(backend))
    if kind == "varlen":
        q, kv = q.repeat(batch * queries, 1, 1), kv.repeat(batch * keys, 1, 1)
        return rapt.varlen_attention(q, kv, kv, offsets * queries, offsets * keys, **options(backend))
    cache, table = kv.repeat(batch + 1, 16, 1, 1), offsets.new_zeros(batch, -(-keys // 16))
    metadata = {"page_table": table, "kv_lens": offsets.new_full((batch,), keys)}
    if kind == "decode":
        return rapt.paged_attention(q.repeat(batch, 1, 1), cache, cache, **metadata, **options(backend))
    q = q.repeat(batch * queries, 1, 1)
    return rapt.paged_attention(q, cache, cache, **metadata, q_offsets=offsets * queries, **options(backend))


@pytest.mark.parametrize("kind", ["dense", "varlen", "paged", "decode"])
def test_new_batch_sizes_lengths_and_table_widths_compile_nothing(gpu_backend, kind, monkeypatch):
    from triton.runtime import JITFunction

    # Counting the kernels launched, and not compilations, makes this independent of the tests that ran before.
    launched, real_run = set(), JITFunction.run

    def recording_run(*args, **kwargs):
        kernel = real_run(*args, **kwargs)
        launched.add((kernel.name, kernel.hash))
        return kernel

    monkeypatch.setattr(JITFunction, "run", recording_run)
    # A config may follow the regime (few rows or many, keys split or not, prefixes sought or not), but never a size.
    for batch in (2, 70):
        for queries in (1, 10, 300):
            for keys in (40, 8000):
                step_of(kind, gpu_backend, batch, queries, keys)

    warm = set(launched)
    assert warm
    pick = random.Random(0).choice
    for _ in range(200):
        batch, queries = pick([1, 2, 3, 15, 16, 17, 64, 257]), pick([1, 2, 15, 16, 17, 128, 333])
        step_of(kind, gpu_backend, batch, queries, pick([1, 16, 17, 240, 256, 272, 1000, 4096]))
        assert launched == warm, f"a batch of {batch} with {queries} queries each needed a new kernel"


def stall():
    """Keeps the current stream busy for some milliseconds, while the host runs ahead."""
    torch.cuda._sleep(50_000_000)


def test_work_is_queued_on_the_current_stream(gpu_backend):
    call = calls.paged(calls.ramps([(1, 64)], gpu_backend.device), decode=True)
    q, k_cache, v_cache, _, kv_lens = call.arguments.values()
    plan = rapt.plan_paged(**call.arguments, causal=True, pipeline=gpu_backend.name)
    plan.run(q, k_cache, v_cache, return_lse=True)  # compiles, which would outlast the stall
    torch.cuda.synchronize()
    outs = []
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        for keys in (5, 33):
            kv_lens.fill_(keys)
            plan.refresh()
            outs.append(plan.run(q, k_cache, v_cache, return_lse=True)[0])
            outs.append(call.fn(**call.arguments, **options(gpu_backend))[0])
    torch.cuda.synchronize()
    assert_rows_are(torch.stack(outs), [2, 2, 16, 16])


def test_streams_share_no_scratch(gpu_backend):
    steps = [calls.paged(calls.random_sequences([(1, keys)], gpu_backend.device), decode=True) for keys in (9000, 5000)]
    steps[0].fn(**steps[0].arguments, **options(gpu_backend))
    torch.cuda.synchronize()
    results = []
    for call in steps:
        with torch.cuda.stream(torch.cuda.Stream()):
            stall()
            results.append([call.fn(**call.arguments, **options(gpu_backend)) for _ in range(20)])
    torch.cuda.synchronize()
    for call, runs in zip(steps, results, strict=True):
        for out, lse in runs:
            assert_right(call, out, lse, causal=True)


def test_a_call_from_a_new_thread(gpu_backend):
    call = calls.paged(calls.ragged(gpu_backend))
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(call.fn, **call.arguments, **options(gpu_backend)).result()
    assert_right(call, *results, causal=True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_than_the_current_one(gpu_backend):
    call = calls.paged(calls.random_sequences([(1, 900), (40, 40)], "cuda:1"))
    assert_right(call, *call.fn(**call.arguments, **options(gpu_backend)), causal=True)
    assert torch.cuda.current_device() == 0


def test_metadata_on_the_host_is_refused():
    call = calls.varlen(calls.random_sequences([(3, 3)], "cuda"))
    with pytest.raises(ValueError, match="q_offsets"):
        call.fn(**call.arguments | {"q_offsets": call.arguments["q_offsets"].cpu()})
