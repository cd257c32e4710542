"""FP8 caches: stored value times scale is the true value."""

import calls
import pytest
import torch
from checks import assert_rows_are, check, run


def test_float_scales(backend):
    call = calls.paged(calls.ragged(backend, calls.SERVING), tail=1)
    for k_scale, v_scale in ((0.013, 0.4), (1.7, 0.01)):
        check(backend, calls.quantised(call, k_scale, v_scale), causal=True)


def test_a_scale_for_each_head_applies_before_the_soft_cap(backend):
    device = backend.device
    k_scale, v_scale = torch.tensor([[0.011, 0.3], [0.7, 0.02]], device=device).T
    call = calls.quantised(calls.paged(calls.decodes(backend), decode=True), k_scale, v_scale)
    check(backend, call, softcap=4.0, sinks=torch.randn(4, device=device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_e5m2(backend, dtype):
    call = calls.paged(calls.ragged(backend, calls.SERVING._replace(dtype=dtype)), tail=1)
    # The first pair fills the format's range, and the second its subnormals.
    for k_scale, v_scale in ((1e-4, 1e-4), (2e4, 3e4)):
        check(backend, calls.quantised(call, k_scale, v_scale, torch.float8_e5m2), causal=True)


def test_scales_default_to_1(backend):
    call = calls.quantised(calls.paged(calls.ragged(backend, calls.SERVING)), 1.0, 1.0)
    check(backend, call.replace(k_scale=None, v_scale=None), causal=True)


def test_long_sums_keep_fp32_precision(backend):
    keys = 131072 if backend.on_gpu else 2048
    (sequence,) = calls.random_sequences([(1, keys)], backend.device, calls.SERVING, sharpness=0)
    for first, second in ((1, 1 / 16), (1 / 16, 1)):
        sequence.v[: keys // 2], sequence.v[keys // 2 :] = first, second
        call = calls.quantised(calls.paged([sequence]), 0.5, 0.5)
        # Enough requests over the same pages that a GPU's workers each take whole ones.
        for batch in (1, 264) if backend.on_gpu else (1,):
            repeated = call.replace(
                q=call.arguments["q"].repeat(batch, 1, 1),
                page_table=call.arguments["page_table"].repeat(batch, 1),
                kv_lens=call.arguments["kv_lens"].repeat(batch),
                q_offsets=calls.ints(range(batch + 1), backend.device),
            )
            assert_rows_are(run(backend, repeated, causal=True)[0], 0.53125)
