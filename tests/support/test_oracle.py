"""The oracle agrees with PyTorch and with values worked out on paper, and its checks catch small faults."""

import math

import oracle
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention


def inputs(queries, keys, dtype=torch.float64):
    return [torch.randn(rows, heads, 32).to(dtype) for rows, heads in ((queries, 6), (keys, 2), (keys, 2))]


def ramp(queries, keys, **options):
    v = torch.arange(keys, dtype=torch.float64).view(keys, 1, 1)
    out, lse = oracle.attend(torch.zeros(queries, 1, 1), torch.zeros(keys, 1, 1), v, **options)
    return out.flatten().tolist(), lse.exp().flatten().tolist()


def test_agrees_with_pytorch():
    q, k, v = inputs(7, 12)
    bias = torch.randn(6, 7, 12, dtype=torch.float64)
    for ours, theirs in [
        ({}, {}),
        ({"causal": True, "align": "top_left", "scale": 0.3}, {"is_causal": True, "scale": 0.3}),
        ({"bias": bias}, {"attn_mask": bias}),
        ({"mask": bias > -1}, {"attn_mask": bias > -1}),
    ]:
        expected = scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), enable_gqa=True, **theirs)
        torch.testing.assert_close(oracle.attend(q, k, v, **ours)[0], expected.transpose(0, 1))


@pytest.mark.parametrize(
    ("queries", "keys", "options", "means", "counts"),
    [
        (2, 5, {"causal": True}, [1.5, 2], [4, 5]),
        (3, 2, {"causal": True}, [0, 0, 0.5], [0, 1, 2]),
        (2, 9, {"window": (2, 1)}, [6.5, 7], [4, 3]),
        (2, 9, {"window": (-1, 2), "align": "top_left"}, [1, 1.5], [3, 4]),
        (1, 3, {"sinks": torch.zeros(1)}, [0.75], [4]),
        (1, 0, {"sinks": torch.zeros(1)}, [0], [1]),
        (1, 3, {"alibi_slopes": torch.tensor([math.log(2)])}, [2.5 / 1.75], [1.75]),
        (2, 4, {"tree_mask": torch.eye(2, 3, dtype=torch.bool)}, [1, 4 / 3], [3, 3]),
    ],
)
def test_agrees_with_closed_forms(queries, keys, options, means, counts):
    assert ramp(queries, keys, **options) == (pytest.approx(means), pytest.approx(counts))


def test_catches_small_faults():
    q, k, v = inputs(1000, 900, torch.bfloat16)
    exact, exact_lse = oracle.attend(q, k, v, causal=True)

    def judge(spoil_out=lambda out: None, spoil_lse=lambda lse: None):
        out, lse = exact.bfloat16(), exact_lse.float()
        spoil_out(out)
        spoil_lse(lse)
        oracle.assert_matches(out, lse, q, k, v, causal=True)

    judge()
    for fault in (
        lambda out: out.mul_(1.04),
        lambda out: out[900, 3].mul_(1.2),
        lambda out: out[0, 0, 0].fill_(1e-30),  # a row that sees no key
        lambda out: out[500, 0, 0].fill_(math.nan),
    ):
        with pytest.raises(AssertionError):
            judge(spoil_out=fault)
    for fault in (lambda lse: lse[999, 5].add_(1 / 900), lambda lse: lse[0, 0].fill_(-1e30)):
        with pytest.raises(AssertionError, match="LSE"):
            judge(spoil_lse=fault)
