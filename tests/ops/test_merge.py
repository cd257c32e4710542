"""`rapt.merge` joins results over disjoint keys."""

import math

import bounds
import calls
import pytest
import torch
from checks import assert_right, assert_rows_are, run
from hypothesis import strategies as st
from properties import case_count, for_all, numbers

import rapt
from rapt.integrations.flash_attn import flash_attn_func


def attend_in_parts(backend, sequences, cuts, first_part_options):
    parts = []
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        call = calls.varlen([calls.Sequence(q, k[start:end], v[start:end]) for q, k, v in sequences], tail=1)
        parts.append(run(backend, call, **({} if parts else first_part_options)))
    return zip(*parts, strict=True)


def test_parts_merge_into_the_whole(backend):
    sequences = calls.random_sequences([(5, 150), (20, 30), (2, 0), (1, 7)], backend.device)
    outs, lses = attend_in_parts(backend, sequences, [10, 100], {})
    assert_right(calls.varlen(sequences, tail=1), *rapt.merge(outs, lses))


def test_sinks_given_to_one_part(torch_backend):
    sequences = calls.random_sequences([(5, 150), (2, 0)], torch_backend.device, calls.SERVING)
    options = {"sinks": torch.linspace(0, 8, 8, device=torch_backend.device)}
    outs, lses = attend_in_parts(torch_backend, sequences, [70], options)
    assert_right(calls.varlen(sequences, tail=1), *rapt.merge(outs, lses), **options)


@pytest.mark.parametrize(
    ("values", "logs", "value", "log"),
    [
        ([0, 4], [math.log(3), 0], 1, math.log(4)),
        ([0, 0], [-math.inf, -math.inf], 0, -math.inf),
        ([0, 5], [-math.inf, -1e5], 5, -1e5),
        ([math.nan, 5], [math.inf, -1e5], 5, -1e5),
        ([7, math.nan], [math.inf, -math.inf], 0, -math.inf),
        (range(20), [math.inf] * 9 + [1] * 10 + [math.inf], 13.5, 1 + math.log(10)),
        ([2, 4], [3e4, 3e4], 3, 3e4 + math.log(2)),
        ([6], [1.5], 6, 1.5),
        (range(20), [1] * 20, 9.5, 1 + math.log(20)),
    ],
)
def test_closed_forms(device, values, logs, value, log):
    outs = [torch.full((2, 3, 5, 24), x, dtype=torch.float16, device=device).transpose(1, 2) for x in values]
    lses = [torch.full((2, 5, 3), x, dtype=torch.float32, device=device) for x in logs]
    out, lse = rapt.merge(outs, lses)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == ((2, 5, 3, 24), torch.float16, (2, 5, 3), torch.float32)
    assert_rows_are(out, value)
    assert_rows_are(lse, log)


def test_the_empty_rows_of_flash_attention_2(device):
    call = calls.dense(calls.random_sequences([(9, 12)], device, sharpness=6))
    q, k, v = (call.arguments[name] for name in "qkv")
    old = flash_attn_func(q, k[:, :8], v[:, :8], window_size=(-1, 4), return_attn_probs=True)
    new = flash_attn_func(q, k[:, 8:], v[:, 8:], causal=True, return_attn_probs=True)
    assert (new[1][..., :5] == math.inf).all()
    assert_right(call, *rapt.merge([old[0], new[0]], [old[1].mT, new[1].mT]), causal=True)


@pytest.mark.parametrize("other", [1.0, math.inf, -math.inf])
def test_a_part_that_is_nan_is_not_taken_for_an_empty_one(device, other):
    outs = torch.ones(2, 2, 3, 24, dtype=torch.float16, device=device)
    lses = torch.tensor([[math.nan, 0.0], [other, other]], device=device)[..., None].repeat(1, 1, 3)
    for result in rapt.merge(list(outs), list(lses)):
        assert result[0].isnan().all() and result[1].isfinite().all()


def test_bad_arguments():
    out, lse = torch.zeros(3, 2, 8), torch.zeros(3, 2)
    for name, outs, lses in (
        ("outs", [], []),
        ("lses", [out, out], [lse]),
        ("outs", [out, out[:2]], [lse, lse]),
        ("outs", [out, out.half()], [lse, lse]),
        ("lses", [out, out], [lse, lse.T]),
    ):
        with pytest.raises((ValueError, TypeError), match=name):
            rapt.merge(outs, lses)


def test_any_parts_merge_as_the_definition_says(device):
    def holds(count, rows, heads_first, spread):
        outs, lses = torch.randn(count, rows, 3, 48, device=device).half(), torch.randn(count, rows, 3, device=device)
        empty = torch.rand_like(lses) < 0.3
        lses = (spread * lses).masked_fill(empty, -math.inf)
        weights = lses.double().softmax(0).nan_to_num(0)
        exact = (weights[..., None] * outs).sum(0), lses.double().logsumexp(0)
        parts = [calls.embedded(out, pad=16) for out in outs.masked_fill(empty[..., None], math.nan)]
        if heads_first:
            parts[0] = parts[0].transpose(0, 1).contiguous().transpose(0, 1)
        with bounds.enforced():
            out, lse = rapt.merge(parts, [lse.clone() for lse in lses])
        torch.testing.assert_close(out.double(), exact[0], rtol=torch.finfo(torch.float16).eps, atol=1e-5)
        torch.testing.assert_close(lse.double(), exact[1], rtol=1e-6, atol=1e-5)

    choices = st.sampled_from([2, 1, 9, 16]), numbers(5, 0, 1, 23), st.booleans(), st.sampled_from([1, 30, 1e4])
    for_all(holds, *choices, count=case_count(10, share=0.02))
