"""The 8-bit modes of the Hopper forward kernel, where its steps and buffers wrap around: emulated, and on a GPU."""

import calls
import oracle
import pytest
import torch
from calls import FP8, Geometry, Sequence

# Longer than any ring of buffers; then a tile whose second warpgroup has no row, and one without keys.
LENGTHS = [(70, 900), (3, 300), (2, 0)]
STORED = ("q", "k", "v", "k_cache", "v_cache")


def assert_close(backend, call, bound, lse_bound, **options):
    out, lse = call.fn(**call.arguments, **options, return_lse=True, pipeline=backend.name)
    for sequence, own_out, own_lse in zip(call.sequences, call.split(out), call.split(lse), strict=True):
        exact, exact_lse = oracle.attend(*sequence, **options)
        assert (own_out - exact).norm() <= bound * exact.norm()
        torch.testing.assert_close(own_lse.double(), exact_lse, atol=lse_bound, rtol=0)


@pytest.mark.parametrize(("mode", "bound"), [("qk", 0.025), ("qkv", 0.05)])
def test_quantized(hopper, mode, bound):
    sequences = calls.random_sequences(LENGTHS, hopper.device, Geometry(2, 1, 128))
    assert_close(hopper, calls.varlen(sequences, gap=3).replace(quantize=mode), bound, 0.1, causal=True)


@pytest.mark.parametrize(
    ("store", "dim"), [(calls.varlen, 256), (lambda x: calls.paged(x, 5), 128)], ids=["varlen", "paged"]
)
def test_fp8_inputs(hopper, store, dim):
    sequences = calls.random_sequences(LENGTHS, hopper.device, Geometry(2, 1, dim))
    call = store([Sequence(*(x.to(FP8).half() for x in sequence)) for sequence in sequences])
    call = call.replace(**{name: x.to(FP8) for name, x in call.arguments.items() if name in STORED})
    assert_close(hopper, call, 0.03, 0.01, causal=True, window=(800, 0))


@pytest.mark.parametrize("mode", ["qk", "qkv"])
def test_huge_scores_that_rise_from_block_to_block(hopper, mode):
    """Blocks come last to first, and each one's own key outweighs all that came before."""
    q, k, v = calls.random_sequences([(4, 600)], hopper.device, Geometry(1, 1, 128))[0]
    q[..., 0], k[[520, 300, 7], 0, 0] = 3e4, torch.tensor([1e3, 2e3, 3e3]).to(k)
    call = calls.varlen([Sequence(q, k, v)], gap=0)
    out = call.fn(**call.arguments, quantize=mode, causal=True, return_lse=True, pipeline=hopper.name)[0]
    torch.testing.assert_close(out, v[7].expand_as(out), atol=0.01, rtol=0.07 if mode == "qkv" else 0)


@pytest.mark.parametrize("mode", ["qk", "qkv"])
def test_a_row_without_keys_ignores_a_nan_query(hopper, mode):
    q, k, v = calls.random_sequences([(8, 4)], hopper.device, Geometry(2, 1, 128))[0]
    q[[0, 7]] = torch.nan
    call = calls.varlen([Sequence(q, k, v)], gap=0)
    out, lse = call.fn(**call.arguments, quantize=mode, causal=True, return_lse=True, pipeline=hopper.name)
    assert not out[:4].any() and lse[:4].isneginf().all()
    assert out[4:7].isfinite().all() and out[7].isnan().all()
