"""The Hopper kernels weigh a block against an earlier peak, and must notice when that is too low."""

import itertools

import calls
import checks
import oracle
import pytest
import torch
from calls import Geometry
from torch.nn.attention import SDPBackend, sdpa_kernel

import rapt

KEYS = 520


def rising(device, dtype, nats):
    """Scores rise towards key 0, which the kernels visit last: in each row, by up to `nats` every hundred keys."""
    (sequence,) = calls.random_sequences([(20, KEYS)], device, Geometry(1, 1, dtype=dtype))
    sequence.q[:, 0, 0] = torch.linspace(-1, 8, 20)
    sequence.k[:, 0, 0] = torch.arange(KEYS, 0, -1) * nats / 100
    return sequence


@pytest.mark.parametrize("name", ["hopper.forward", "hopper.whole_k"])
@pytest.mark.parametrize("nats", [3, 12, 100])
def test_scores_that_keep_rising(hopper, name, nats):
    for dtype in (torch.float16, torch.bfloat16) if hopper.on_gpu else (torch.float16,):
        checks.check(hopper._replace(name=name), calls.dense([rising(hopper.device, dtype, nats)]))


def test_a_bias_that_keeps_rising_after_hidden_keys(hopper):
    bias = (torch.arange(KEYS, 0, -1) * torch.linspace(0, 0.5, 20)[:, None]).to(hopper.device, torch.float16)
    bias[::2, 300:] = -torch.inf
    sequences = calls.random_sequences([(20, KEYS)], hopper.device, Geometry(1, 1))
    checks.check(hopper, calls.dense(sequences), bias=bias)


def test_a_row_s_bits_do_not_depend_on_a_neighbour_that_overflows(hopper):
    steep = rising(hopper.device, torch.float16, 30)
    calm = steep._replace(q=steep.q.clone())
    calm.q[5:, 0, 0] = 0
    results = [checks.run(hopper, calls.paged([own]), invariant=True) for own in (steep, calm)]
    checks.assert_same_bits(*([result[:5] for result in pair] for pair in results))


@pytest.mark.parametrize("name", ["hopper.forward", "hopper.whole_k"])
def test_dropout_on_scores_that_keep_rising(hopper, name):
    checks.check_dropout(name, calls.dense([rising(hopper.device, torch.float16, 12)]))


@pytest.mark.parametrize("name", ["hopper.forward", "hopper.whole_k"])
def test_a_saturated_row_is_its_key_s_value(hopper, name):
    """Key 0, which comes last, outweighs the peak by 7 to 25 nats: first within the range of a weight, then past it."""
    for dtype in (torch.float16, torch.bfloat16) if hopper.on_gpu else (torch.float16,):
        (sequence,) = calls.random_sequences([(64, 200)], hopper.device, Geometry(1, 1, dtype=dtype), sharpness=0)
        sequence.q[:, 0, 0] = torch.cat([torch.linspace(7, 11, 40), torch.linspace(11, 25, 24)])
        sequence.k[:, 0, 0] = torch.tensor([8] + [-16] * 198 + [0])
        call = calls.dense([sequence])
        out, _ = checks.check(hopper._replace(name=name), call)
        assert checks.assert_saturated_rows_are_exact(call, out) >= 36


KEY_OF_ROW = {"sink": lambda token: 0 * token, "induction": lambda token: token // 2}


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("name", ["hopper.forward", "hopper.whole_k"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_saturated_gradients_err_at_most_twice_as_much_as_cudnn_s(name, dtype, dim):
    def gradients(attend, tensors, d_out):
        leaves = [x.detach().requires_grad_() for x in tensors]
        return torch.autograd.grad(attend(*leaves), leaves, d_out)

    def sdpa(*tensors):
        return torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True)

    def ours(*tensors):
        return rapt.attention(*tensors, layout="bhsd", causal=True, pipeline=name)

    worst = {}
    for (head, key_of), nats in itertools.product(KEY_OF_ROW.items(), range(6, 28, 2)):
        (sequence,) = calls.random_sequences([(1024, 1024)], "cuda", Geometry(4, 4, dim, dtype=dtype), sharpness=1)
        tensors = [x.transpose(0, 1)[None].contiguous() for x in calls.saturate(sequence, nats, key_of=key_of)]
        d_out = torch.randn_like(tensors[0])
        exact = gradients(sdpa, [x.double() for x in tensors], d_out.double())
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            peer = gradients(sdpa, tensors, d_out)
        for own, a, b, x in zip("qkv", gradients(ours, tensors, d_out), peer, exact, strict=True):
            worst[head, nats, own] = ((a - x).norm() / (b - x).norm()).item()
    assert not {case: ratio for case, ratio in worst.items() if not ratio <= 2}


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("name", ["hopper.forward", "hopper.whole_k"])
@pytest.mark.parametrize("size", [1e31, 1e35, 1e-31])
def test_huge_values_under_rising_scores(name, size):
    for nats in (0.3, 1, 3):
        q, k, v = rising("cuda", torch.bfloat16, nats)
        v = (v.abs().float() * size).bfloat16()
        out = rapt.attention(q[None], k[None], v[None], pipeline=name)[0]
        torch.testing.assert_close(out.double() / size, oracle.attend(q, k, v)[0] / size, rtol=2**-6, atol=0)
