"""Gradients under masks, score options and every geometry, and the gradients of the bias and the sinks."""

import itertools
import math

import calls
import gradients
import pytest
import torch
from calls import SERVING, Geometry
from checks import assert_rows_are

import rapt

pytestmark = pytest.mark.training

BANDS = [
    {"causal": True, "window": (0, 0)},
    {"causal": True, "window": (63, None)},
    {"window": (128, 5)},
    {"window": (17, 130), "align": "top_left"},
    {"window": (40, None)},
]


def sinks_for(backend, heads=4):
    """All of a size that bears on the result."""
    return torch.linspace(2, 5, heads, device=backend.device)


def short_batch(backend, geometry):
    """It includes a sequence with keys and no queries, and the reverse."""
    lengths = [(0, 7), (33, 65), (3, 0)] + ([] if backend.interpreted else [(0, 0), (1, 700), (129, 129), (300, 150)])
    return calls.random_sequences(lengths, backend.device, geometry)


def test_alignment_and_a_bound_on_the_right(native_backend):
    call = calls.varlen(calls.ragged(native_backend))
    gradients.check(native_backend, call, causal=True, align="top_left")
    gradients.check(native_backend, call, window=(None, 7), scale=0.3)


@pytest.mark.parametrize("band", BANDS, ids=str)
def test_windows(cpu_backend, band):
    lengths = [(140, 150)] if cpu_backend.interpreted else [(700, 700), (129, 600), (300, 130)]
    gradients.check(cpu_backend, calls.varlen(calls.random_sequences(lengths, "cpu", calls.PAIR)), **band)


def test_window_softcap_sinks_and_gaps_together(native_backend):
    call = calls.varlen(calls.ragged(native_backend, SERVING), gap=3, head=1, tail=140)
    options = {"scale": 0.15, "softcap": 8.0, "sinks": sinks_for(native_backend, 8).bfloat16()}
    for index, band in enumerate(BANDS if native_backend.on_gpu else BANDS[2:3]):
        gradients.check(native_backend, call, through_lse=index % 2 == 0, **band, **options)


@pytest.mark.parametrize("softcap", [1.5, 50.0])
def test_softcap(cpu_backend, softcap):
    gradients.check(cpu_backend, calls.varlen(short_batch(cpu_backend, calls.PAIR)), causal=True, softcap=softcap)


def test_a_saturated_softcap_passes_no_gradient(cpu_backend):
    (sequence,) = calls.random_sequences([(1, 3)], "cpu")
    sequence.q[:], sequence.k[:2], sequence.k[2] = 32, 32, -32
    done = gradients.run(cpu_backend, calls.varlen([sequence]), softcap=50.0, restride=torch.ones_like)
    for name, values in {"q": 0, "k": 0, "v": [1, 1, 0]}.items():
        assert_rows_are(done.grads[name], values)


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_scale_that_is_not_positive(cpu_backend, scale):
    gradients.check(cpu_backend, calls.varlen(short_batch(cpu_backend, calls.PAIR)), causal=True, scale=scale)


def test_scores_far_from_zero(backend):
    """Every score is -512 or +512, so an exponential overflows wherever it meets the wrong LSE, or none."""
    for sign in (-1, 1):
        sequences = calls.random_sequences([(5, 5), (70, 70)], backend.device)
        for q, k, _ in sequences:
            q[:], k[:] = 8, 8 * sign
        call = calls.varlen(sequences, tail=1)
        done = gradients.run(backend, call, causal=True, restride=lambda gradient: gradient * 0 + 1)
        assert all(grad.isfinite().all() for grad in done.grads.values())
        for dv in gradients.key_side(call).split(done.grads["v"]):
            # Row i spreads its weight evenly over i + 1 keys, and two query heads share each KV head.
            shares = 2 / torch.arange(1, len(dv) + 1, dtype=torch.float64)
            assert_rows_are(dv, shares.flip(0).cumsum(0).flip(0))


@pytest.mark.parametrize("through_lse", [False, True])
def test_sinks(cpu_backend, through_lse):
    call = calls.dense(short_batch(cpu_backend, calls.PAIR), pad=1)
    gradients.check(cpu_backend, call, causal=True, sinks=sinks_for(cpu_backend, 2), through_lse=through_lse)


def test_sinks_of_extreme_size(cpu_backend):
    sinks = torch.tensor([-math.inf, -200, 200, 0])
    call = calls.varlen(calls.ramps([(1, 3), (1, 0)], "cpu"))
    done = gradients.run(cpu_backend, call, sinks=sinks, restride=torch.ones_like)
    # The last sink has a quarter of the weight of a row whose 64 outputs are 0.75 each.
    assert_rows_are(done.grads["sinks"], [0, 0, 0, -64 * 0.75 / 4])


BIAS_SHAPES = [*itertools.product((3, 1), (2, 1), [35], [60]), (3, 1, 1, 60), (2, 35, 1), (35, 60)]


@pytest.mark.parametrize("shape", BIAS_SHAPES, ids=str)
def test_bias_gradient_is_summed_over_broadcast_axes(cpu_backend, shape):
    call = calls.dense(calls.random_sequences([(35, 60)] * 3, "cpu", calls.PAIR), "sbhd")
    gradients.check(cpu_backend, call, bias=2 * torch.randn(shape).half(), causal=True, through_lse=True)


def test_bias_used_as_a_mask(general_backend):
    call = calls.dense(calls.random_sequences([(48, 208)] * (1 + general_backend.on_gpu), general_backend.device))
    bias = torch.randn(1, 4, 48, 208, dtype=torch.float16, device=general_backend.device)
    bias[..., :140] = -math.inf
    bias[..., 7, :] = -math.inf
    gradients.check(general_backend, call, bias=bias)


@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.bfloat16).min])
def test_a_huge_finite_bias_on_all_keys_of_a_row(general_backend, low):
    """As in PyTorch, the bias swallows the scores of such a row, which then weighs its keys alike."""
    sequences = calls.random_sequences([(16, 80)], general_backend.device, Geometry(2, 1, dtype=torch.bfloat16))
    sequences[0].q[:5] = 0  # or fp64 would still see their scores beside -1e9
    bias = torch.randn(16, 80, device=general_backend.device).bfloat16()
    bias[:5], bias[5:, :30] = low, low
    gradients.check(general_backend, calls.dense(sequences), bias=bias, causal=True)


def test_mask(cpu_backend):
    mask = torch.rand(2, 1, 35, 70) < 0.5
    mask[:, :, 7] = mask[..., 11] = False
    gradients.check(cpu_backend, calls.dense(calls.random_sequences([(35, 70)] * 2, "cpu", calls.PAIR)), mask=mask)


def test_alibi(cpu_backend):
    sequences = short_batch(cpu_backend, calls.PAIR)
    gradients.check(cpu_backend, calls.varlen(sequences), alibi_slopes=rapt.alibi_slopes(2))


def test_every_dense_option_together(general_backend):
    device = general_backend.device
    call = calls.dense(calls.random_sequences([(50, 150), (37, 20), (3, 0)], device), pad=1)
    bias = torch.randn(3, 4, 151, 51, device=device).mT
    bias[1, :, 37:] = bias[1, :, :, 20:] = math.nan  # padding
    gradients.check(
        general_backend,
        call,
        through_lse=True,
        window=(30, 40),
        align="top_left",
        scale=0.2,
        softcap=3.0,
        bias=bias,
        mask=torch.rand(3, 1, 51, 151, device=device) < 0.7,
        alibi_slopes=torch.rand(3, 4, device=device) / 4,
        sinks=sinks_for(general_backend),
    )


@pytest.mark.parametrize("geometry", [Geometry(14, 2, 128, dtype=torch.bfloat16), Geometry(71, 1)], ids=["7", "71"])
def test_group_sizes(native_backend, geometry):
    shapes = [(2, 45, 45, True)]
    if native_backend.on_gpu:
        shapes += [(2, 130, 200, False), (1, 3, 700, True), (3, 641, 641, True), (1, 513, 384, False)]
    for batch, queries, keys, causal in shapes:
        sequences = calls.random_sequences([(queries, keys)] * batch, native_backend.device, geometry)
        gradients.check(native_backend, calls.dense(sequences), causal=causal)


def test_dim_256_in_groups_of_3(native_backend):
    call = calls.varlen(short_batch(native_backend, Geometry(6, 2, 256, dtype=torch.bfloat16)), tail=2)
    for causal in (True, False) if native_backend.on_gpu else (True,):
        gradients.check(native_backend, call, causal=causal)


@pytest.mark.parametrize(("dim", "v_dim"), [(80, 80), (192, 128), (512, 512)])
def test_other_head_dims(general_backend, dim, v_dim):
    call = calls.varlen(short_batch(general_backend, calls.lean(general_backend)._replace(dim=dim, v_dim=v_dim)))
    # NaN lies just past each row, where a block of the next power of two would reach.
    padded = {name: calls.embedded(call.arguments[name], pad=16) for name in "qkv"}
    gradients.check(general_backend, call.replace(**padded), causal=True, restride=lambda x: calls.embedded(x, pad=16))


@pytest.mark.parametrize(
    "geometry", [Geometry(3, 1, 8), Geometry(1, 1, v_dim=128), Geometry(1, 1, dtype=torch.float32)], ids=str
)
def test_narrow_heads_wide_values_and_fp32(cpu_backend, geometry):
    gradients.check(cpu_backend, calls.varlen(short_batch(cpu_backend, geometry)), causal=True)


def test_torch_back_end_on_every_device(torch_backend):
    sequences = calls.ragged(torch_backend, Geometry(6, 2, 48, 32, torch.bfloat16))
    call = calls.varlen(sequences, gap=1)
    gradients.check(torch_backend, call, causal=True, sinks=sinks_for(torch_backend, 6), through_lse=True)
