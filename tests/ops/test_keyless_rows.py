"""NaN in the incoming gradient of a row without keys, as a norm of its zero output gives, changes no gradient."""

import math

import calls
import checks
import gradients
import pytest
import sparse_calls
import torch

import rapt

BANDS = {
    "first rows": {"causal": True},
    "last rows": {"align": "top_left", "window": (5, 2)},
}


def assert_nan_is_ignored(backend, call, *, through_lse, **options):
    arguments = call.arguments | options | {"pipeline": backend.name, "return_lse": True, "deterministic": True}
    keyless = call.fn(**arguments | {"sinks": None})[1] == -math.inf
    assert any(rows.any() and not rows.all() for rows in call.split(keyless))
    leaves = gradients.leaves_of(arguments)
    out, lse = call.fn(**arguments | leaves)
    results = (out, lse) if through_lse else (out,)
    given = [gradients.incoming(call, result) for result in results]
    planted = [gradient.clone() for gradient in given]
    for gradient in planted:
        gradient[keyless] = math.nan
    with checks.dirty_allocations():
        grads = torch.autograd.grad(results, list(leaves.values()), planted)
    done = gradients.Pass(out, lse, given[0], given[1] if through_lse else None, dict(zip(leaves, grads, strict=True)))
    gradients.assert_right(call, done, by_rows=True, **options)


@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("sinks", [False, True], ids=["plain", "sinks"])
def test_rows_outside_the_band(backend, band, sinks):
    lengths = [(70, 30), (3, 0)] if backend.interpreted else [(340, 300), (3, 0), (200, 9), (128, 59), (130, 123)]
    geometry = calls.lean(backend)
    call = calls.varlen(calls.random_sequences(lengths, backend.device, geometry))
    options = {"sinks": torch.randn(geometry.heads, device=backend.device)} if sinks else {}
    assert_nan_is_ignored(backend, call, through_lse=not sinks, **BANDS[band], **options)


@pytest.mark.parametrize("band", BANDS)
def test_on_the_hopper_kernel_s_tiles(hopper, band):
    lengths = [(140, 70), (64, 59), (100, 9)]
    for dim in (64, 128, 256) if hopper.on_gpu else (128,):
        call = calls.varlen(calls.random_sequences(lengths, hopper.device, calls.Geometry(1, 1, dim)))
        assert_nan_is_ignored(hopper, call, through_lse=True, **BANDS[band])


@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.parametrize("sinks", [False, True], ids=["plain", "sinks"])
def test_rows_that_a_mask_hides(general_backend, name, sinks):
    device = general_backend.device
    call = calls.dense(calls.random_sequences([(20, 48)], device, calls.PAIR))
    seen = (torch.rand(20, 48, device=device) < 0.7) & (torch.arange(20, device=device) % 3 > 0)[:, None]
    options = {name: seen if name == "mask" else seen.half().log()}
    options |= {"sinks": torch.randn(2, device=device)} if sinks else {}
    assert_nan_is_ignored(general_backend, call, through_lse=not sinks, **options)


def test_a_sparse_token_without_rows(general_backend):
    call = sparse_calls.random_call([5, 0, 70], general_backend.device, heads=4, dim=64)
    leaves = {name: call.arguments[name].requires_grad_() for name in ("q", "kv")}
    leaves["sinks"] = torch.randn(4, device=general_backend.device, requires_grad=True)
    out = rapt.sparse_attention(**call.arguments | leaves, deterministic=True, pipeline=general_backend.name)
    given = torch.randn_like(out)
    planted = given.index_fill(0, torch.tensor([1], device=out.device), math.nan)
    clean, found = (torch.autograd.grad(out, list(leaves.values()), x, retain_graph=True) for x in (given, planted))
    torch.testing.assert_close(found, clean, rtol=0, atol=0)


def test_through_a_merge_of_parts_with_sinks():
    q, k, v = (torch.randn(1, tokens, 2, 8, requires_grad=True) for tokens in (6, 6, 6))
    sinks = torch.randn(2, requires_grad=True)
    parts = [
        rapt.attention(q, k[:, keys], v[:, keys], causal=True, sinks=own, return_lse=True)
        for keys, own in ((slice(3), sinks), (slice(3, 6), None))
    ]
    out, _ = rapt.merge(*zip(*parts, strict=True))
    given = torch.randn_like(out)
    planted = given.index_fill(1, torch.arange(3), math.nan)
    clean, found = (torch.autograd.grad(out, (q, k, sinks), x, retain_graph=True) for x in (given, planted))
    torch.testing.assert_close(found, clean, rtol=0, atol=0)
