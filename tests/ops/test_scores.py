"""What happens to a score before the softmax: scale, soft cap, bias, ALiBi and sinks, and scores of extreme size."""

import math

import calls
import pytest
import torch
from checks import assert_rows_are, check, run

import rapt


def sinks_for(backend, heads=4):
    """From negligible to dominant."""
    return torch.linspace(-4, 9, heads, device=backend.device)


def test_scale(unpaged_backend):
    call = calls.paged(calls.ragged(unpaged_backend))
    for scale in (0.01, 1.0):
        check(unpaged_backend, call, causal=True, scale=scale)


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_scale_that_is_not_positive(general_backend, scale):
    check(general_backend, calls.paged(calls.ragged(general_backend)), causal=True, scale=scale)


def test_softcap(unpaged_backend):
    call = calls.varlen(calls.ragged(unpaged_backend))
    for softcap in (1.5, 50.0):
        check(unpaged_backend, call, causal=True, softcap=softcap)


def test_softcap_of_huge_scores(unpaged_backend):
    (sequence,) = calls.random_sequences([(1, 2)], unpaged_backend.device)
    sequence.q[:] = 32
    sequence.k[0], sequence.k[1] = 32, -32
    sequence.v[0], sequence.v[1] = 1, 2
    out, lse = run(unpaged_backend, calls.varlen([sequence]), causal=True, softcap=50.0)
    assert_rows_are(out, 1)
    assert_rows_are(lse, 50)


def test_sinks(unpaged_backend):
    check(
        unpaged_backend,
        calls.paged(calls.ragged(unpaged_backend), tail=2),
        causal=True,
        sinks=sinks_for(unpaged_backend),
    )


def test_sinks_of_extreme_size(unpaged_backend):
    sinks = torch.tensor([-math.inf, -200, 200, 0], device=unpaged_backend.device)
    out, lse = run(
        unpaged_backend, calls.paged(calls.ramps([(1, 3), (1, 0)], unpaged_backend.device)), causal=True, sinks=sinks
    )
    assert_rows_are(out, [[1, 1, 0, 0.75], [0, 0, 0, 0]])
    assert_rows_are(lse, [[math.log(3), math.log(3), 200, math.log(4)], sinks.tolist()])


@pytest.mark.parametrize("store", [calls.dense, calls.varlen, calls.paged])
def test_window_scale_softcap_and_sinks_together(unpaged_backend, store):
    sequences = calls.ragged(unpaged_backend, calls.SERVING)
    call = store(sequences[-2:-1] * 2) if store is calls.dense else store(sequences, tail=2)
    sinks = sinks_for(unpaged_backend, 8).bfloat16()
    check(unpaged_backend, call, causal=True, window=(100, 5), scale=0.15, softcap=8.0, sinks=sinks)


def test_bias_broadcasts(general_backend):
    call = calls.dense(calls.random_sequences([(48, 80)] * 3, general_backend.device), "sbhd")
    for shape in ((3, 4, 48, 80), (3, 1, 1, 80), (4, 48, 80), (48, 80)):
        check(general_backend, call, bias=2 * torch.randn(shape, dtype=torch.float16, device=general_backend.device))


def test_bias_used_as_a_mask(general_backend):
    call = calls.dense(calls.random_sequences([(48, 400)], general_backend.device))
    bias = torch.randn(1, 4, 48, 400, dtype=torch.float16, device=general_backend.device)
    bias[..., :300] = -math.inf
    bias[..., 7, :] = -math.inf
    bias[..., 390:] += torch.finfo(torch.float16).min / 2
    check(general_backend, call, bias=bias)


def test_an_fp64_bias_beyond_fp32_saturates(general_backend):
    q, k, v = torch.randn(3, 1, 20, 2, 16, device=general_backend.device)
    bias = torch.zeros(20, 20, dtype=torch.float64, device=general_backend.device)
    bias[0], bias[1], bias[2, 7] = torch.finfo(torch.float64).min, -math.inf, 1e300
    out = rapt.attention(q, k, v, bias=bias, pipeline=general_backend.name)
    torch.testing.assert_close(out[0, :3], torch.stack([v[0].mean(0), torch.zeros_like(v[0, 0]), v[0, 7]]))


def test_alibi(general_backend):
    slopes = rapt.alibi_slopes(4).to(general_backend.device)
    sequences = calls.ragged(general_backend)
    check(general_backend, calls.varlen(sequences), alibi_slopes=slopes)
    each_its_own = slopes * torch.rand(len(sequences), 4, device=general_backend.device)
    check(general_backend, calls.paged(sequences), causal=True, alibi_slopes=each_its_own)


@pytest.mark.parametrize(
    ("heads", "exponents"),
    [
        (1, [8]),
        (8, [1, 2, 3, 4, 5, 6, 7, 8]),
        (6, [2, 4, 6, 8, 1, 3]),
        (12, [1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5]),
    ],
)
def test_standard_alibi_slopes(heads, exponents):
    torch.testing.assert_close(rapt.alibi_slopes(heads), torch.tensor([2.0**-exponent for exponent in exponents]))


def test_every_dense_option_together(general_backend):
    device = general_backend.device
    call = calls.dense(calls.random_sequences([(50, 150), (37, 20), (3, 0)], device), pad=1)
    bias = torch.randn(3, 4, 151, 51, device=device).mT
    bias[1, :, 37:] = bias[1, :, :, 20:] = math.nan  # padding
    check(
        general_backend,
        call,
        window=(30, 40),
        align="top_left",
        scale=0.2,
        softcap=3.0,
        bias=bias,
        mask=torch.rand(3, 1, 51, 151, device=device) < 0.7,
        alibi_slopes=torch.rand(3, 4, device=device) / 4,
        sinks=sinks_for(general_backend),
    )


@pytest.mark.parametrize(
    ("geometry", "values"), [(calls.DEFAULT, [200]), (calls.SERVING, [3e3, 3e4, 1.3e5])], ids=["fp16", "bf16"]
)
def test_huge_finite_inputs(backend, geometry, values):
    """The scores overflow fp16, and a fused multiply-add leaves enough of score - max to overflow the exponential."""
    sequences = calls.random_sequences([(1, 1)] * len(values) + [(1, 300)], backend.device, geometry)
    for sequence, value in zip(sequences, [*values, values[-1]], strict=True):
        for tensor in sequence:
            tensor.fill_(value)
    call = calls.paged(sequences)
    out, lse = run(backend, call, causal=True)
    stored = call.arguments["q"][:, 0, 0].double()
    assert_rows_are(out, stored)
    assert_rows_are(lse, stored**2 * geometry.dim**0.5 + call.arguments["kv_lens"].log())


def test_scores_far_below_zero_are_not_taken_for_masked(backend):
    (sequence,) = calls.ramps([(5, 5)], backend.device)
    sequence.q[:], sequence.k[:] = 128, -128
    out, _ = run(backend, calls.paged([sequence]), causal=True)
    assert_rows_are(out, [0, 0.5, 1, 1.5, 2])
