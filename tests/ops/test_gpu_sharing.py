"""Results keep their bits while another process uses the GPU, which then swaps kernels out halfway."""

import subprocess
import sys

import pytest
import torch
from checks import assert_same_bits

import rapt

pytestmark = [pytest.mark.gpu, pytest.mark.training]

BUSY = """
import torch
x = torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda")
(x @ x).sum().item()
print("busy", flush=True)
while True:
    (x @ x).sum().item()
"""


@pytest.fixture
def another_process():
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "busy\n"
            yield
        finally:
            process.kill()


@pytest.mark.usefixtures("another_process")
def test_both_passes(gpu_backend):
    # Each pass must outlast a time slice, which is about 2 ms.
    q, k, v = (
        torch.randn(6, 8192, heads, 128, dtype=torch.bfloat16, device=gpu_backend.device, requires_grad=True)
        for heads in (16, 2, 2)
    )
    out_grad = torch.randn_like(q)

    def step():
        out, lse = rapt.attention(q, k, v, deterministic=True, pipeline=gpu_backend.name, return_lse=True)
        return out, lse, *torch.autograd.grad(out, (q, k, v), out_grad)

    first = step()
    assert all(result.isfinite().all() for result in first)
    for _ in range(5):
        assert_same_bits(step(), first)
