"""Gradients through `rapt.merge`."""

import math

import calls
import gradients
import pytest
import torch

import rapt

pytestmark = pytest.mark.training


def test_parts_have_the_gradients_of_the_whole(native_backend):
    call = calls.dense(calls.random_sequences([(48, 144)] * 2, native_backend.device))
    q, k, v = (leaves := gradients.leaves_of(call.arguments)).values()
    parts = [
        rapt.attention(q, k[:, keys], v[:, keys], return_lse=True, pipeline=native_backend.name)
        for keys in (slice(0, 16), slice(16, 100), slice(100, None))
    ]
    done = gradients.backpropagate(call, *rapt.merge(*zip(*parts, strict=True)), leaves, through_lse=True)
    gradients.assert_right(call, done)


@pytest.mark.parametrize("empty", [-math.inf, math.inf])
def test_against_the_definition_with_empty_parts(device, empty):
    outs, lses = torch.randn(3, 9, 4, 64, device=device).half(), 3 * torch.randn(3, 9, 4, device=device)
    outs[0, :3], lses[0, :3] = 0, -math.inf
    outs[:, 0], lses[:, 0] = 0, -math.inf
    given = torch.randn_like(outs[0]), torch.randn_like(lses[0])
    marked = lses.masked_fill(lses == -math.inf, empty)
    leaves = outs.requires_grad_(), marked.requires_grad_()
    found = torch.autograd.grad(rapt.merge(list(outs), list(marked)), leaves, given)

    exact_leaves = exact_outs, exact_lses = [x.detach()[:, 1:].double().requires_grad_() for x in (outs, lses)]
    merged = (exact_lses.softmax(0)[..., None] * exact_outs).sum(0), exact_lses.logsumexp(0)
    exact = torch.autograd.grad(merged, exact_leaves, [gradient[1:].double() for gradient in given])
    for grad, expected in zip(found, exact, strict=True):
        assert (grad[:, 0] == 0).all() and (grad[0, :3] == 0).all()
        assert (grad[:, 1:] - expected).norm() <= 2 * torch.finfo(torch.float16).eps * expected.norm()
