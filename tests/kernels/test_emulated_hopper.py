"""The Hopper kernels' logic, on the CPU. `emulator` says what that can and cannot show."""

from functools import cache

import bounds
import calls
import checks
import gradients
import pytest
import sparse_calls
import torch
from calls import Geometry
from conftest import Backend
from emulator import emulated_h100

pytestmark = pytest.mark.interpreter

HOPPER = Backend("hopper", torch.device("cpu"))


@pytest.fixture(autouse=True)
def _emulated():
    with emulated_h100(), bounds.enforced():
        yield


def sequences(lengths, **geometry):
    return calls.random_sequences(lengths, "cpu", Geometry(**{"heads": 2, "kv_heads": 1} | geometry))


def test_dense_forward():
    checks.check(HOPPER, calls.dense(sequences([(300, 300)], dim=128)), causal=True)


def test_paged_forward():
    call = calls.paged(sequences([(1, 700), (70, 200), (0, 5)]))
    checks.check(HOPPER, call, causal=True, window=(500, 0), softcap=5.0, sinks=torch.randn(2))


def test_backward():
    gradients.check(HOPPER, calls.varlen(sequences([(70, 150), (5, 3)], kv_heads=2)), causal=True, deterministic=True)


@pytest.mark.parametrize(
    ("heads", "dim", "storage", "options"),
    [
        (64, 512, {"ragged": False}, {}),
        (70, 576, {"page_size": 6, "extra_rows": 24, "index_dtype": torch.int64}, {"softcap": 5.0}),
    ],
)
def test_sparse(heads, dim, storage, options):
    call = sparse_calls.random_call([130, 0, 1, 200, 64], "cpu", heads=heads, dim=dim, **storage)
    sparse_calls.check(HOPPER, call, v_dim=512, sinks=torch.randn(heads), **options)


@pytest.mark.parametrize(
    ("heads", "dim", "storage", "options"),
    [
        (3, 512, {"ragged": False}, {"deterministic": True}),
        (66, 576, {"page_size": 6, "extra_rows": 24, "index_dtype": torch.int64}, {"softcap": 5.0}),
    ],
)
def test_sparse_backward(heads, dim, storage, options):
    call = sparse_calls.random_call([140, 0, 2], "cpu", heads=heads, dim=dim, **storage)
    sparse_calls.check_gradients(HOPPER, call, v_dim=512, sinks=torch.randn(heads), **options)


def test_sparse_split():
    sparse_calls.check(HOPPER, sparse_calls.random_call([3, 900, 70], "cpu", heads=3, dim=512), sinks=torch.randn(3))


@pytest.mark.parametrize(("step", "fault"), [("consumer_wait", "err by"), ("consumer_release", "deadlock")])
def test_the_emulator_notices_a_missing_step(step, fault, monkeypatch):
    from emulator import translation
    from triton.runtime.errors import InterpreterError

    from rapt.kernels.hopper.mla.common import softmax

    monkeypatch.setattr(softmax, step, lambda pipeline, count: None)
    monkeypatch.setattr(translation, "_translated", cache(translation._translated.__wrapped__))
    with pytest.raises((AssertionError, InterpreterError), match=fault):
        sparse_calls.check(HOPPER, sparse_calls.random_call([9] * 6, "cpu", heads=1, dim=512))
