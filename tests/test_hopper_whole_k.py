"""The Hopper forward kernel with one warpgroup: emulated, and on a GPU."""

from contextlib import nullcontext

import calls
import checks
import pytest
import torch
from calls import Geometry
from conftest import Backend
from emulator import emulated_h100

import rapt
from rapt.pipelines import hopper_whole_k
from rapt.pipelines.families import COMMON_CALL


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.interpreter),
        pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hopper]),
    ]
)
def whole_k(request):
    with emulated_h100() if request.param == "cpu" else nullcontext():
        yield Backend("hopper.whole_k", torch.device(request.param))


def sequences(backend, lengths, dim):
    return calls.random_sequences(lengths, backend.device, Geometry(3, 1, dim))


def test_dense(whole_k):
    checks.check(whole_k, calls.dense(sequences(whole_k, [(77, 530)], 128)), causal=True)


def test_ragged_with_options(whole_k):
    call = calls.varlen(sequences(whole_k, [(50, 260), (0, 3), (2, 1)], 256), gap=1)
    checks.check(whole_k, call, window=(200, 7), softcap=5.0, sinks=torch.randn(3, device=whole_k.device))


def test_paged_without_lookahead(whole_k, monkeypatch):
    problem = COMMON_CALL._replace(dim=64, v_dim=64)
    monkeypatch.setitem(hopper_whole_k._BUFFERS, 64, hopper_whole_k._choices(problem, None)[-1])
    checks.check(whole_k, calls.paged(sequences(whole_k, [(1, 700), (30, 200)], 64)), causal=True)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("causal", [False, True])
def test_many_tiles_a_worker(causal):
    backend = Backend("hopper.whole_k", torch.device("cuda"))
    checks.check(backend, calls.dense(sequences(backend, [(3001, 3001)] * 3, 128)), causal=causal)


@pytest.mark.parametrize(("batch", "pipeline"), [(1, "hopper.whole_k"), (8, "hopper.forward")])
def test_it_takes_the_calls_that_leave_the_gpu_underfilled(batch, pipeline):
    q = torch.empty(batch, 512, 8, 128, dtype=torch.bfloat16, device="meta")
    report = rapt.explain(rapt.attention, q, q, q, target="sm90")
    assert (report.pipeline, report.backward_pipeline) == (pipeline, "hopper.backward")
