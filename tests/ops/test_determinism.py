"""`deterministic=True`: the same gradient bits every run, from a workspace that is linear in length."""

import calls
import gradients
import pytest
import torch
from calls import Geometry
from checks import assert_same_bits, dirty_allocations

import rapt

pytestmark = pytest.mark.training

GROUPED = Geometry(16, 2, 128, dtype=torch.bfloat16)
TARGETS = [("sm90", "hopper"), ("sm90", "portable"), ("gfx942", "portable")]


def assert_repeats(backend, call, only, *, deterministic=True, **options):
    """The gradients are right, and come out the same again: 20 times on a GPU, where programs race."""
    leaves = gradients.leaves_of(call.arguments | options)
    arguments = call.arguments | options | leaves
    out, lse = call.fn(**arguments, deterministic=deterministic, pipeline=backend.name, return_lse=True)
    out_grad = gradients.incoming(call, out)

    def differentiate():
        return torch.autograd.grad(out, list(leaves.values()), out_grad, retain_graph=True)

    first = differentiate()
    for _ in range(19 if backend.on_gpu else 1):
        assert_same_bits(differentiate(), first, "the gradients of two runs")
    done = gradients.Pass(out, lse, out_grad, None, dict(zip(leaves, first, strict=True)))
    gradients.assert_right(call, done, only=only, **options)


@pytest.mark.parametrize("causal", [False, True])
def test_dense(backend, causal):
    # On a GPU: several waves of programs, then less than one with ragged edges.
    for lengths in [[(2048, 2048)] * 14, [(700, 1100)]] if backend.on_gpu else [[(20, 140)]]:
        call = calls.dense(calls.random_sequences(lengths, backend.device, GROUPED))
        assert_repeats(backend, call, [len(lengths) - 1], causal=causal)


def test_windowed_varlen(native_backend):
    sequences = calls.ragged(native_backend)
    only = range(len(sequences) + 3 * native_backend.on_gpu)
    bands = [{"window": (100, 5)}]
    if native_backend.on_gpu:
        sequences += calls.random_sequences([(1500, 1500), (3000, 2100), (900, 4000)] * 5, native_backend.device)
        bands += [{"window": (700, None), "causal": True}, {"window": (300, 400), "align": "top_left"}]
    for band in bands:
        assert_repeats(native_backend, calls.varlen(sequences, tail=3), only, **band)


def test_bias_and_sinks(cpu_backend):
    call = calls.dense(calls.random_sequences([(35, 70)] * 2, "cpu"))
    assert_repeats(cpu_backend, call, None, bias=torch.randn(35, 70), sinks=torch.linspace(2, 5, 4))


def test_the_default_follows_pytorch(gpu_backend):
    call = calls.dense(calls.random_sequences([(1024, 1024)] * 4, gpu_backend.device, GROUPED))
    with dirty_allocations():  # which turns PyTorch's deterministic mode on
        assert_repeats(gpu_backend, call, [0], deterministic=None)


def workspace_bytes(target, pipeline, kind, length):
    q, kv = (torch.empty(length, heads, 128, dtype=torch.bfloat16, device="meta") for heads in (16, 2))
    offsets = torch.empty(5, dtype=torch.int32, device="meta")
    call = {
        "dense": (rapt.attention, q[None], kv[None], kv[None]),
        "varlen": (rapt.varlen_attention, q, kv, kv, offsets, offsets),
    }[kind]
    return rapt.explain(*call, deterministic=True, target=target, pipeline=pipeline).backward_workspace_bytes


@pytest.mark.parametrize("kind", ["dense", "varlen"])
@pytest.mark.parametrize(("target", "pipeline"), TARGETS)
def test_workspace_is_linear_in_length(target, pipeline, kind):
    short, long = (workspace_bytes(target, pipeline, kind, length) for length in (16 << 10, 160 << 10))
    assert 0 < long <= 10.1 * short
    # One fp32 copy each of dq and of dk and dv for every query head is the most that a linear scheme needs.
    assert long <= 1.1 * (160 << 10) * 16 * 3 * 128 * 4


@pytest.mark.parametrize("name", ["q_offsets", "kv_offsets"])
def test_bad_offsets_neither_hang_nor_leave_the_tensors(native_backend, name):
    """V is 0 inside its tensor and 1,000 around it, so a stray read shows in dq."""
    call = calls.varlen(calls.random_sequences([(400, 400)] * 3, native_backend.device))
    v = call.arguments["v"]
    call = call.replace(v=torch.stack([torch.full_like(v, 1000), torch.zeros_like(v), torch.full_like(v, 1000)])[1])
    options = {"window": (700, None), "deterministic": True, "pipeline": native_backend.name, "return_lse": True}
    huge = 2**31 - 1
    for offsets in ([0, 900, 300, 1200], [-600, 150, 700, 1200], [0, 600, 1300, 2700], [0, huge, -huge - 1, huge]):
        arguments = call.arguments | {name: calls.ints(offsets, native_backend.device)}
        q = arguments.pop("q").detach().requires_grad_()
        with dirty_allocations():
            out, _ = call.fn(q, **arguments, **options)
            (d_q,) = torch.autograd.grad(out, q, torch.ones_like(out))
        assert not (d_q.abs() > 0).any(), offsets  # rows that overlapping requests skip stay NaN
