"""What the tracer takes, with which meaning, and what it refuses."""

import math

import numpy
import pytest
import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

import rapt

LENGTH = 24
TABLE = torch.arange(-30.0, 30).view(3, 4, 5) / 20
COORDINATES = torch.arange(2 * LENGTH).view(LENGTH, 2) % 5


def _unary(name, shift=0.0, module=torch):
    return pytest.param(lambda s, i, j, t: getattr(module, name)(s.abs() + shift if shift else s), id=name)


def _t5_bucket(s, i, j, t):
    distance = (j - i).abs()
    far = 4 + (torch.log(distance.float() / 4) / math.log(17 / 4) * 4).to(torch.long)
    return s + torch.where(distance < 4, distance, torch.min(far, torch.full_like(far, 7))) + (j > i).long() * 2


def _chained(s, i, j, t):
    return s + t(TABLE)[i % 3][j % 4, -1] * t(TABLE)[1, :, j % 5][i % 8 - 4] + t(TABLE)[..., j % 5][0, 2]


def _unpacked(s, i, j, t):
    (y, x), own = t(COORDINATES)[i], t(COORDINATES)[j]
    return s + y - x * own[1]


# Each takes a score, the two indices, and a function that moves a tensor to their device.
SCORES = [
    *map(_unary, ["exp", "exp2", "expm1", "sin", "cos", "tanh", "erf", "sigmoid", "square", "neg", "abs", "relu"]),
    *(_unary(name, 0.5) for name in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal")),
    *(_unary(name, module=functional) for name in ("softplus", "silu", "gelu", "leaky_relu", "logsigmoid")),
    lambda s, i, j, t: s + (i - j) // 3 + (i - j) // -4 * 0.5 + (j - i) // 8,
    lambda s, i, j, t: s + (i - j) % 5 + (i - j) % -3 + (j - i) % 4 + 7 % (j - 30),
    lambda s, i, j, t: s + torch.fmod(i - j, 5) + torch.div(i - j, 4, rounding_mode="trunc") + (i - j) // (j + 1),
    lambda s, i, j, t: s + ((i - j) / 4).floor() + ((i - j) / 4).ceil() / 2 - ((i - j) / 4).round() + (i / 3).int(),
    lambda s, i, j, t: s + ((i - j) / 4).trunc() + (i - j).sign() + (i - j) % 2.5 + (i - j) // 2.5,
    lambda s, i, j, t: s + ((i << 2) | (j >> 1) ^ 5) / 40 + (~i & 3) + 2 ** (j % 3) + ((i - j) >> (j * 2)),
    lambda s, i, j, t: s**3 / 9 + 2**s + (s.abs() + 1) ** -1.5 + (s.abs() + 1) ** s.sin() + (i - j) ** 2 / 99,
    lambda s, i, j, t: (-s.abs() - 1) ** (j % 3).float() + torch.pow(s.abs() + 1, -2) + (s * s + 1) ** 0.5,
    lambda s, i, j, t: torch.maximum(s, (i - j) / 9) + s.clamp(-0.5, 0.7) + torch.clamp(i - j, max=2),
    lambda s, i, j, t: s.masked_fill(torch.logical_xor(i > 5, j < 9), 1.5) + s.where(torch.logical_not(i % 3), 1 - s),
    lambda s, i, j, t: s * (i >= j) + s.detach() * s + (s / 0).isinf() + s.isnan() + s.isfinite(),
    _chained,
    lambda s, i, j, t: t(torch.tensor(2.0)) * s - torch.tensor(3) / (1 + j) + (t(torch.tensor([4])) > i),
    lambda s, i, j, t: s + (i.long() * 2654435761 + j) % 7 + torch.add(i, j, alpha=2) / 30,
    _t5_bucket,
]
BYTES = torch.tensor([255, 0, 200, 129], dtype=torch.uint8)
# Small values, powers at 0, exact powers, casts, wrapping integers and ties.
SCORES += [
    lambda s, i, j, t: s + torch.sigmoid(s - 12 - i).log() + torch.sigmoid(s * (i - j)),
    lambda s, i, j, t: functional.softplus(s - 16).log() + torch.log1p(s * 1e-6) * 1e6 + torch.expm1(s * 1e-6) * 1e6,
    lambda s, i, j, t: torch.log1p(s.tanh() / 5) * 5 + torch.expm1(s / 5),
    lambda s, i, j, t: (s * (i - j) / 10).abs() ** 1.5 + (s * (i - j) / 10) ** (j % 3).float(),
    lambda s, i, j, t: s + (j == (i % 6 + 1.0) ** (i % 3 + 0.0)) + (j * 5 < 5.0 ** (i % 4)) + (j == 3.0 ** (i % 3)),
    lambda s, i, j, t: s + ((i / 4).to(int) == (j / 4).to(int)) + (i - j).to(bool) + (i * 37 + j * 101).byte() / 99,
    lambda s, i, j, t: s + (~t(BYTES)[j % 4]).bool() + (t(BYTES)[i % 4] + t(BYTES)[j % 4]) / 99 + (i * j).char() / 99,
    lambda s, i, j, t: s + ((i.long() * 2654435761 + j * 40503) % 2**32).int() % 7,
    lambda s, i, j, t: s + (torch.where(i > j, 2_000_000_000, 7) * 3 + j) % 7 + torch.clamp(input=s, max=0.5),
    lambda s, i, j, t: torch.maximum(s * 0, s - s.detach()) + s + (i > numpy.int64(3)),
]


@pytest.mark.parametrize("function", SCORES)
def test_operators_and_their_derivatives_mean_what_they_do_on_tensors(general_backend, function):
    device = general_backend.device
    scores = torch.randn(LENGTH, LENGTH, device=device)
    identity, index = torch.eye(LENGTH, 32, device=device)[None, :, None], torch.arange(LENGTH, device=device)
    own, exact = scores.clone().requires_grad_(), scores.double().requires_grad_()
    weights = rapt.attention(
        functional.pad(own, (0, 32 - LENGTH))[None, :, None],
        identity,
        identity,
        scale=1.0,
        score_mod=lambda s, b, h, i, j: function(s, i, j, lambda x: x.to(device)),
        pipeline=general_backend.name,
    )[0, :, 0, :LENGTH]
    if function is _chained:  # a chain of indices means something else on whole tensors
        table, (i, j) = TABLE.to(device), (index[:, None], index)
        logits = exact + table[i % 3, j % 4, -1] * table[1, i % 8 - 4, j % 5] + table[0, 2, j % 5]
    else:
        logits = function(exact, index[:, None], index, lambda x: x.to(device))
    incoming = torch.randn_like(scores)
    weights.backward(incoming), logits.softmax(-1).backward(incoming.double())
    torch.testing.assert_close(weights.double(), logits.softmax(-1), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(own.grad.double(), exact.grad, rtol=1e-3, atol=1e-4)


def test_a_compiled_call_follows_new_numbers_and_sizes():
    def attention(q, reach, kept):
        return rapt.attention(q, q, q, mask_mod=and_masks(lambda b, h, i, j: i - j < reach, lambda b, h, i, j: kept[j]))

    torch.compiler.reset()
    compiled = torch.compile(attention, backend="eager", fullgraph=True)
    for length in range(5, 17):
        arguments = torch.randn(1, length, 1, 8), length - 3, torch.rand(length) < 0.7
        assert torch.equal(compiled(*arguments), attention(*arguments))


def attend(**options):
    torch.manual_seed(0)
    return rapt.attention(*torch.randn(3, 2, LENGTH, 2, 8), **options)


def test_a_learned_exponent_of_a_distance_that_may_be_0():
    exponent, index = torch.full((2,), 0.7, requires_grad=True), torch.arange(LENGTH)
    found = attend(score_mod=lambda s, b, h, i, j: s - (i - j).abs() ** exponent[h] / 10)
    expected = attend(bias=-((index[:, None] - index).abs() ** exponent[:, None, None]) / 10)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), exponent) for out in (found, expected)))


def test_a_row_of_a_captured_tensor_unpacks():
    (y, x), own = COORDINATES.T[:, :, None], COORDINATES[:, 1]
    expected = attend(bias=(y - x * own).float())
    torch.testing.assert_close(attend(score_mod=lambda s, b, h, i, j: _unpacked(s, i, j, lambda x: x)), expected)


def test_reductions_over_a_row_of_a_captured_tensor():
    picks, rotary = torch.randint(LENGTH, (LENGTH, 5)), torch.randn(2, LENGTH, 64).div(4).requires_grad_()
    index = torch.arange(LENGTH)

    def picked(b, h, i, j):
        return (picks[i] == j.unsqueeze(-1)).any(dim=-1) | (picks[j] > 3).where(picks[j] < 20, picks[i] > 9).all()

    def scored(s, b, h, i, j):
        return s + torch.dot(rotary[0, i], rotary[1, j]) + (picks[i] < j).sum(-1) / 4

    mask = (picks[:, None] == index[:, None]).any(-1) | torch.where(picks < 20, picks > 3, picks[:, None] > 9).all(-1)
    bias = rotary[0] @ rotary[1].T + (picks[:, None] < index[:, None]).sum(-1) / 4
    found, expected = attend(mask_mod=picked, score_mod=scored), attend(mask=mask, bias=bias)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), rotary) for x in (found, expected)))


def test_pytorchs_ways_to_combine_masks():
    mask_mod = and_masks(noop_mask, or_masks(lambda b, h, i, j: j == i, lambda b, h, i, j: j < i))
    assert torch.equal(attend(mask_mod=mask_mod), attend(causal=True))
    assert torch.equal(attend(mask_mod=lambda *_: True), attend())


def test_nothing_that_a_function_captures_goes_stale(native_backend):
    q, state = torch.randn(1, 200, 2, 64, device=native_backend.device).half(), {}

    def mask_mod(b, h, i, j):
        return (i - j < state["reach"]) & state["kept"][j]

    for reach, size in [(5, 200), (5, 300), (1, 208), (16, 201), (-3, 200), (0, 200), (150, 200)]:
        state.update(reach=reach, kept=torch.rand(size, device=q.device) < 0.8)
        index = torch.arange(200, device=q.device)
        expected = rapt.attention(q, q, q, mask=mask_mod(0, 0, index[:, None], index), pipeline="torch")
        found = rapt.attention(q, q, q, mask_mod=mask_mod, pipeline=native_backend.name)
        torch.testing.assert_close(found, expected, rtol=4e-3, atol=4e-3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"mask_mod": lambda b, h, i, j: i >= j and j > 0},
            rapt.UnsupportedError,
            "mask_mod .* branches .*torch.where",
        ),
        ({"mask_mod": lambda b, h, i, j: 0 < j < i}, rapt.UnsupportedError, "branches"),
        ({"mask_mod": lambda b, h, i, j: [True, False][h]}, rapt.UnsupportedError, "not lists"),
        ({"mask_mod": lambda b, h, i, j: i - j}, TypeError, "mask_mod returned torch.int32; it must return a boolean"),
        ({"mask_mod": lambda b, h, i, j: None}, TypeError, "returned NoneType"),
        ({"mask_mod": lambda b, h, i, j: i // 0 > j}, ZeroDivisionError, "zero"),
        ({"mask_mod": lambda b, h, i, j: TABLE.double()[0, 0, j] > 0}, rapt.UnsupportedError, "float64"),
        ({"mask_mod": lambda b, h, i, j: i.double() > j}, rapt.UnsupportedError, "float64"),
        ({"score_mod": lambda s, b, h, i, j: s + TABLE.double()[0, 0, j]}, rapt.UnsupportedError, "float64"),
        ({"mask_mod": lambda b, h, i, j: (i / 4).type("torch.LongTensor") > j}, rapt.UnsupportedError, "torch.dtype"),
        ({"mask_mod": torch.ones(3, 3)}, TypeError, "mask_mod .* must be a function"),
        ({"score_mod": lambda s, b, h, i, j: i > j}, TypeError, "score_mod returned torch.bool"),
        ({"score_mod": lambda s, b, h, i, j: math.exp(s)}, rapt.UnsupportedError, "not math's"),
        ({"score_mod": lambda s, b, h, i, j: torch.lgamma(s)}, rapt.UnsupportedError, "score_mod .* uses lgamma"),
        ({"score_mod": lambda s, b, h, i, j: s.add_(1)}, rapt.UnsupportedError, "uses add_"),
        ({"score_mod": lambda s, b, h, i, j: s - s.max(-1)}, rapt.UnsupportedError, "reduction"),
        ({"score_mod": lambda s, b, h, i, j: s + TABLE}, rapt.UnsupportedError, r"shape \[3, 4, 5\]"),
        ({"score_mod": lambda s, b, h, i, j: TABLE[h] * 2}, rapt.UnsupportedError, "index on every axis"),
        ({"score_mod": lambda s, b, h, i, j: TABLE[h, i] * 2}, rapt.UnsupportedError, "reduce the last"),
        ({"score_mod": lambda s, b, h, i, j: TABLE[h].sum()}, rapt.UnsupportedError, "index on every axis"),
        ({"score_mod": lambda s, b, h, i, j: torch.ones(3, 65)[h].sum()}, rapt.UnsupportedError, r"\[3, 65\]"),
        ({"score_mod": lambda s, b, h, i, j: TABLE[h, i].sum(0, True)}, rapt.UnsupportedError, "its one axis"),
        ({"score_mod": lambda s, b, h, i, j: TABLE[h, i].dot(TABLE[h, :, j])}, ValueError, r"rows of \[4, 5\]"),
        ({"score_mod": lambda s, b, h, i, j: TABLE[h, i, s]}, rapt.UnsupportedError, "other than an integer"),
        ({"score_mod": lambda s, b, h, i, j: TABLE[b, h, i, j]}, ValueError, "too many indices"),
        ({"score_mod": lambda s, b, h, i, j: TABLE.to("meta")[b, h, i]}, ValueError, "of score_mod is on device meta"),
        ({"block_mask": torch.ones(3, 3)}, TypeError, "block_mask .* must be a rapt.BlockMask"),
    ],
)
def test_bad_functions_are_refused_by_cause(options, error, message):
    with pytest.raises(error, match=message):
        attend(**options)


def test_out_may_not_be_a_captured_tensor():
    out = torch.zeros(2, LENGTH, 2, 8)
    with pytest.raises(ValueError, match="captured tensor 1 of score_mod"):
        attend(score_mod=lambda s, b, h, i, j: s + out[b, j, h, 0], out=out)


def test_a_captured_tensor_that_changed_before_the_backward_pass_is_noticed():
    q, kept = torch.randn(1, 4, 1, 8, requires_grad=True), torch.ones(4, dtype=torch.bool)
    out = rapt.attention(q, q, q, mask_mod=lambda b, h, i, j: kept[j])
    kept[0] = False
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
