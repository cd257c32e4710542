"""Calls so large that each persistent worker takes several tiles, and carries its barriers' phases across them."""

import calls
import pytest
import torch
from calls import SERVING
from checks import assert_same_bits, check, run
from conftest import HOPPER_FORWARD, PORTABLE

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[PORTABLE, HOPPER_FORWARD])
def gpu_backend(request):
    return request.param


def equal(backend, batch, queries, keys):
    return calls.dense(calls.random_sequences([(queries, keys)] * batch, backend.device, SERVING))


def uneven(backend, geometry):
    """From no key blocks to many, so that tiles of odd and even block counts follow each other."""
    lengths = [(0, 9), (700, 0), (1500, 1500), (900, 300), (1, 6000), *torch.randint(1, 900, (70, 2)).tolist()]
    return calls.random_sequences(lengths + [(1, keys) for keys in range(1, 3000, 61)], backend.device, geometry)


def test_dense_causal_with_odd_and_even_tile_counts(gpu_backend):
    for batch, queries, keys in (
        (12, 1024, 1024),
        (13, 1056, 1056),
        (11, 1089, 1089),
        (150, 96, 96),
        (9, 1400, 600),
        (31, 330, 2000),
    ):
        check(gpu_backend, equal(gpu_backend, batch, queries, keys), causal=True)


def test_dense_without_a_mask(gpu_backend):
    for keys in (128, 384, 1000):
        check(gpu_backend, equal(gpu_backend, 13, 1000, keys))


def test_dense_windows(gpu_backend):
    call = calls.dense(calls.random_sequences([(1504, 1504)] * 18, gpu_backend.device))
    for left in (17, 300):
        check(gpu_backend, call, causal=True, window=(left, 0))


def test_varlen(gpu_backend):
    call = calls.varlen(uneven(gpu_backend, calls.DEFAULT), tail=500)
    check(gpu_backend, call, causal=True)
    check(gpu_backend, call, window=(200, 50))


def test_paged(gpu_backend):
    check(gpu_backend, calls.paged(uneven(gpu_backend, SERVING), tail=500), causal=True)


def test_paged_windows(gpu_backend):
    call = calls.without_old_pages(calls.paged(uneven(gpu_backend, calls.DEFAULT)), 200)
    check(gpu_backend, call, causal=True, window=(200, 0))


def test_paged_dim_256(gpu_backend):
    check(gpu_backend, calls.paged(uneven(gpu_backend, calls.Geometry(dim=256, dtype=torch.bfloat16))), causal=True)


def test_decode(gpu_backend):
    lengths = [(1, keys) for keys in torch.randint(0, 1200, (450,)).tolist()]
    call = calls.paged(calls.random_sequences(lengths, gpu_backend.device, SERVING), decode=True)
    check(gpu_backend, call, causal=True)


def test_every_run_gives_the_same_bits(gpu_backend):
    """A race in the planner or between producer and consumers shows in few runs."""
    for call in (equal(gpu_backend, 12, 1024, 1024), calls.paged(uneven(gpu_backend, SERVING))):
        first = run(gpu_backend, call, causal=True)
        for _ in range(50):
            assert_same_bits(run(gpu_backend, call, causal=True), first)


def test_an_almost_uniform_batch_is_planned_alike_every_time(gpu_backend):
    call = calls.paged(calls.random_sequences([(3, 40)] * 100 + [(2, 40)] * 28, gpu_backend.device))
    expected, _ = check(gpu_backend, call, causal=True)
    out, differences = torch.empty_like(expected), 0
    for _ in range(2000):
        call.fn(**call.arguments, causal=True, pipeline=gpu_backend.name, out=out.fill_(torch.nan), return_lse=True)
        differences += (out != expected).sum()
    assert differences == 0
