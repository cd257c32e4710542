"""The Hopper backward kernel for head dims above 256: emulated, and on a GPU."""

import math

import calls
import gradients
import pytest
import torch
from calls import Geometry
from checks import assert_same_bits
from conftest import HOPPER
from test_hopper_shapes import among_nan

import rapt
from rapt.kernels.hopper.backward_d512 import config

pytestmark = pytest.mark.training

GEMMA = Geometry(8, 2, 512, dtype=torch.bfloat16)
on_gpu = pytest.mark.parametrize("backend", [HOPPER])


def split_groups(monkeypatch, shares):
    monkeypatch.setattr(config, "_shares", lambda problem, hardware: shares)


def test_padded_dims_in_uneven_shares_with_every_option(hopper, monkeypatch):
    split_groups(monkeypatch, 2)
    lengths = [(700, 900), (0, 5), (300, 130), (1, 1), (9, 0)] if hopper.on_gpu else [(67, 9)]
    sequences = calls.random_sequences(lengths, hopper.device, Geometry(3, 1, 320, 264))
    options = {"window": (200, 70), "softcap": 5.0, "sinks": torch.randn(3, device=hopper.device)}
    gradients.check(hopper, among_nan(calls.varlen(sequences, gap=1)), through_lse=True, **options)


def test_tiles_with_no_step_one_or_many(hopper, monkeypatch):
    split_groups(monkeypatch, 1)
    lengths = [(1500, 1900), (3, 700), (0, 5), (300, 70)] if hopper.on_gpu else [(70, 170)]
    sequences = calls.random_sequences(lengths, hopper.device, GEMMA if hopper.on_gpu else Geometry(1, 1, 512))
    gradients.check(hopper, calls.dense(sequences, pad=2), window=(330 if hopper.on_gpu else 30, 0))


@on_gpu
def test_rows_that_see_nothing_may_hold_nan(backend, monkeypatch):
    split_groups(monkeypatch, 1)
    clean = calls.dense(calls.random_sequences([(300, 70), (40, 700)], backend.device, GEMMA), pad=2)
    q, k, v = (clean.arguments[name].clone() for name in "qkv")
    q[0, :230] = k[1, :330] = v[1, :330] = math.nan
    done = gradients.run(backend, clean.replace(q=q, k=k, v=v), window=(330, 0))
    gradients.assert_right(clean, done, window=(330, 0))


@on_gpu
@pytest.mark.parametrize("causal", [False, True])
def test_several_bands_give_the_same_bits_every_time(backend, causal):
    call = calls.dense(calls.random_sequences([(1100, 1100)] * 9, backend.device, GEMMA))
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(gradients.run(backend, call, causal=causal))
    gradients.assert_right(call, runs[0], causal=causal)
    assert_same_bits(*(list(done.grads.values()) for done in runs))


@on_gpu
def test_peaked_scores(backend):
    sequences = calls.random_sequences([(1100, 1100)] * 3, backend.device, GEMMA)
    call = calls.dense([calls.saturate(sequence, 18) for sequence in sequences])
    gradients.assert_right(call, gradients.run(backend, call, causal=True), causal=True, cancelling=True, peaked=True)


@on_gpu
def test_dropout_drops_what_the_reference_does(backend):
    call = calls.varlen(calls.random_sequences([(200, 330), (70, 9)], backend.device, Geometry(4, 2, 512)))
    runs = []
    for name in (backend.name, "torch"):
        torch.manual_seed(1)
        runs.append(gradients.run(backend._replace(name=name), call, dropout_p=0.25, causal=True).grads)
    for name, expected in runs[1].items():
        assert (runs[0][name] - expected).float().norm() <= 4 * torch.finfo(
            expected.dtype
        ).eps * expected.float().norm()


@pytest.mark.parametrize(
    ("dim", "v_dim", "options", "pipeline"),
    [
        (512, 512, {"causal": True, "deterministic": True}, "hopper.backward_d512"),
        (64, 264, {}, "hopper.backward_d512"),
        (256, 256, {}, "hopper.backward"),
        (576, 512, {}, "portable.backward"),
        (512, 512, {"mask_mod": lambda b, h, i, j: i >= j}, "portable.backward"),
    ],
)
def test_which_calls_it_takes(dim, v_dim, options, pipeline):
    q, k, v = (torch.empty(1, 999, 4, width, dtype=torch.bfloat16, device="meta") for width in (dim, dim, v_dim))
    assert rapt.explain(rapt.attention, q, k, v, target="sm90", **options).backward_pipeline == pipeline
