"""Sizes at which a backward pass's 32-bit offset would wrap, or a grid axis overflow."""

import calls
import gradients
import pytest
import torch
from checks import assert_rows_are

import rapt

pytestmark = [pytest.mark.gpu, pytest.mark.training, pytest.mark.xdist_group("large")]


@pytest.fixture(autouse=True)
def _give_memory_back():
    yield
    torch.cuda.empty_cache()


def test_queries_past_2_to_the_31(gpu_backend):
    """The last batch entry starts past element 2^31 of q, of dq and of any accumulator. About 23 GB in all."""
    q, k, v = (
        torch.randn(38, rows, heads, 128, dtype=torch.bfloat16, device=gpu_backend.device, requires_grad=True)
        for rows, heads in ((16512, 28), (128, 4), (128, 4))
    )
    assert q[:-1].numel() > 2**31
    out, lse = rapt.attention(q, k, v, return_lse=True, pipeline=gpu_backend.name)
    out_grad = q.detach()  # as random as another, and takes no memory
    grads = torch.autograd.grad(out, (q, k, v), out_grad)
    last = {name: grad[-1:].clone() for name, grad in zip("qkv", grads, strict=True)}
    del grads
    call = calls.dense([calls.Sequence(*(tensor.detach()[-1] for tensor in (q, k, v)))])
    gradients.assert_right(call, gradients.Pass(out[-1:], lse[-1:], out_grad[-1:], None, last))


@pytest.mark.parametrize("kind", ["dense", "varlen"])
@pytest.mark.parametrize(("batch", "kv_heads"), [(65537, 2), (8193, 8)])
def test_more_requests_or_heads_than_a_grid_s_later_axes_hold(gpu_backend, kind, batch, kv_heads):
    device = gpu_backend.device
    q, k, v = (
        torch.zeros(batch, heads, 64, dtype=torch.float16, device=device, requires_grad=True)
        for heads in (2 * kv_heads, kv_heads, kv_heads)
    )
    if kind == "dense":
        out = rapt.attention(q[:, None], k[:, None], v[:, None], pipeline=gpu_backend.name)[:, 0]
    else:
        offsets = torch.arange(batch + 1, dtype=torch.int32, device=device)
        out = rapt.varlen_attention(q, k, v, offsets, offsets, pipeline=gpu_backend.name)
    values = torch.arange(batch, device=device) % 251
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), values.half()[:, None, None].repeat(1, 2 * kv_heads, 64))
    assert_rows_are(dq, 0)
    assert_rows_are(dk, 0)
    assert_rows_are(dv, 2 * values)
