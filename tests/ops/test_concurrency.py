"""Bits do not depend on what else runs: on another stream, or in another thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import calls
import gradients
import pytest
import sparse_calls
import torch
from calls import SERVING, Geometry
from forks import forked

import rapt

LATENT = Geometry(128, 1, 576, dtype=torch.bfloat16)
WIDE = Geometry(dim=256, dtype=torch.bfloat16)


def sequences_for(backend, lengths, geometry):
    """On a GPU, several tiles for each worker. The CPU only proves the test."""
    lengths = lengths if backend.on_gpu else [(min(queries, 9), min(keys, 40)) for queries, keys in lengths[:3]]
    return calls.random_sequences(lengths, backend.device, geometry)


def uneven():
    return [(700, 900), (1, 6000), (0, 9), (300, 0), *torch.randint(1, 700, (30, 2)).tolist(), *[(1, 500)] * 40]


def both_passes(backend, call, **options):
    leaves = gradients.leaves_of(call.arguments)
    arguments = call.arguments | leaves | options | {"deterministic": True, "pipeline": backend.name}
    out_grad = gradients.incoming(call, call.arguments["q"][..., : call.arguments["v"].shape[-1]])

    def step():
        out, lse = call.fn(**arguments, return_lse=True)
        return out.detach(), lse.detach(), *torch.autograd.grad(out, list(leaves.values()), out_grad)

    return step


def planned(backend, call, **options):
    """Its results include the work lists, as the planner leaves them in a workspace of 0xFF."""
    arguments = call.arguments | options | {"causal": True, "pipeline": backend.name}
    scales = {name: arguments.pop(name, None) for name in ("k_scale", "v_scale")}
    size = rapt.explain(rapt.plan_paged, **arguments).workspace_bytes
    workspace = torch.empty(size, dtype=torch.uint8, device=backend.device)
    plan = rapt.plan_paged(**arguments, workspace=workspace)

    def step():
        workspace.fill_(0xFF)
        plan.refresh()
        lists = workspace.clone()
        return lists, *plan.run(*(arguments[name] for name in ("q", "k_cache", "v_cache")), **scales, return_lse=True)

    return step


def dense(backend, batch, geometry):
    return calls.dense(sequences_for(backend, [(1100, 1100)] * batch, geometry))


def sparse(backend):
    lengths = [640, 0, 5000, *torch.randint(1, 700, (300,)).tolist()] if backend.on_gpu else [9, 0, 40]
    call = sparse_calls.random_call(lengths, backend.device, heads=64, dim=512, dtype=torch.bfloat16, rows=4096)
    leaves = {name: call.arguments[name].requires_grad_() for name in ("q", "kv")}
    out_grad = torch.randn_like(leaves["q"])

    def step():
        out, lse = rapt.sparse_attention(**call.arguments, return_lse=True, deterministic=True, pipeline=backend.name)
        return out.detach(), lse.detach(), *torch.autograd.grad(out, list(leaves.values()), out_grad)

    return step


def in_fp8(backend):
    return planned(backend, calls.quantised(calls.paged(sequences_for(backend, uneven(), SERVING), 1), 0.02, 0.03))


def forks(backend):
    requests = [(1, 9000), (1, 5000)] + [(1 + n % 3, 9100 + n, n % 2, 4800) for n in range(100)]
    requests = requests if backend.on_gpu else [(1, 40), (2, 50, 0, 32)]
    return planned(backend, forked(requests, backend.device, SERVING))


def documents(backend):
    """Workers claim its tiles in whatever order they become free."""
    return both_passes(backend, dense(backend, 14, SERVING), mask_mod=lambda b, h, i, j: (i * i >> 17) == (j * j >> 17))


def with_short_tiles(backend):
    return backend._replace(name=f"{backend.name}.whole_k") if backend.on_gpu else backend


STEPS = {
    "sparse": sparse,
    "whole-k": lambda b: both_passes(with_short_tiles(b), dense(b, 3, SERVING), causal=True),
    "dense-64": lambda b: both_passes(b, dense(b, 14, calls.DEFAULT)),
    "dense-128-shared-keys": lambda b: both_passes(b, dense(b, 3, SERVING), causal=True),
    "dense-256": lambda b: both_passes(b, dense(b, 6, WIDE), causal=True),
    "dense-192": lambda b: both_passes(b, dense(b, 6, Geometry(4, 2, 192, 128, torch.bfloat16)), causal=True),
    "latent": lambda b: planned(b, calls.latent(sequences_for(b, [(2, 70 * n) for n in range(90)], LATENT), 64)),
    "varlen": lambda b: both_passes(b, calls.varlen(sequences_for(b, uneven(), calls.DEFAULT)), window=(300, 20)),
    "paged": lambda b: planned(b, calls.paged(sequences_for(b, uneven(), SERVING), tail=50)),
    "fp8": in_fp8,
    "forks": forks,
    "documents": documents,
    "invariant": lambda b: planned(b, calls.paged(sequences_for(b, uneven(), SERVING)), invariant=True),
    "decode": lambda b: planned(
        b, calls.paged(sequences_for(b, [(1, 9 * n) for n in range(300)], SERVING), decode=True)
    ),
}


def changed_runs(step, expected, runs, between=lambda: None):
    """How many runs give other bits. It is counted on the device, so that the host stays ahead."""
    changed = torch.zeros((), dtype=torch.int64, device=expected[0].device)
    for _ in range(runs):
        between()
        pairs = zip(step(), expected, strict=True)
        changed += torch.stack([(a.view(torch.uint8) != b.view(torch.uint8)).any() for a, b in pairs]).any()
    return changed.item()


def new_stream(device):
    """`torch.cuda.stream` does nothing with None."""
    return torch.cuda.Stream() if device.type == "cuda" else None


def settle(device):
    if device.type == "cuda":
        torch.cuda.synchronize()


@pytest.mark.parametrize("name", STEPS)
def test_bits_repeat_while_another_stream_keeps_the_gpu_busy(native_backend, name):
    device, step = native_backend.device, STEPS[name](native_backend)
    expected = step()
    assert all(result.isfinite().all() for result in expected[:1] + expected[-2:-1])
    matrix, stream = (
        torch.ones(2 * [4096 if native_backend.on_gpu else 8], device=device).bfloat16(),
        new_stream(device),
    )
    settle(device)

    def occupy():
        # Products of varying length, so that they take processors away at every point of the step.
        with torch.cuda.stream(stream):
            for rows in torch.randint(1, len(matrix), (4,)).tolist():
                matrix[:rows] @ matrix

    assert changed_runs(step, expected, 1000 if native_backend.on_gpu else 2, occupy) == 0
    settle(device)


@pytest.mark.parametrize("names", [("paged", "paged"), ("varlen", "varlen"), ("decode", "dense-64")], ids="+".join)
def test_two_threads_on_two_streams(native_backend, names):
    device, steps = native_backend.device, [STEPS[name](native_backend) for name in names]
    alone, start = [step() for step in steps], threading.Barrier(2, timeout=60)
    settle(device)

    def repeat(step, expected):
        with torch.cuda.stream(new_stream(device)):
            start.wait()
            return changed_runs(step, expected, 200 if native_backend.on_gpu else 5)

    with ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=[torch.get_num_threads()]) as pool:
        assert list(pool.map(repeat, steps, alone)) == [0, 0]


def test_a_changed_bit_is_counted():
    results = iter([0.0, -0.0, 0.0])
    assert changed_runs(lambda: [torch.tensor([next(results)])], [torch.zeros(1)], 3) == 1
