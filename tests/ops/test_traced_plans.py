"""A traced program follows its plan's metadata, or says that it cannot."""

import gc
import subprocess
import sys

import pytest
import torch
from checks import assert_same_bits
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from traced_calls import Module

import rapt

pytestmark = [
    pytest.mark.filterwarnings(r"ignore:`torch\.jit\.\w+` is deprecated"),
    pytest.mark.filterwarnings("error::torch.jit.TracerWarning"),
]


def exported(strict):
    dynamic = ((None, {0: Dim("pages")}),)
    return lambda fn, inputs: torch.export.export(Module(fn), inputs, dynamic_shapes=dynamic, strict=strict).module()


TRACERS = {
    "symbolic_trace": lambda fn, inputs: torch.fx.symbolic_trace(fn),
    "jit.trace": lambda fn, inputs: torch.jit.trace(fn, inputs),
    "make_fx": lambda fn, inputs: make_fx(fn)(*inputs),
    "export": exported(strict=False),
    "strict-export": exported(strict=True),
}


def layer(pages=5):
    return torch.randn(2, 4, 16), torch.randn(pages, 8, 2, 16)


def metadata():
    return torch.tensor([[2, 0], [1, 3]]), torch.tensor([12, 7])


@pytest.mark.parametrize("refreshes", [False, True])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_program_follows_the_metadata(tracer, refreshes):
    (q, cache), (table, lens), slopes = layer(), metadata(), torch.rand(4)
    plan = rapt.plan_paged(q, cache, cache, table, lens, alibi_slopes=slopes)

    def step(q, cache):
        if refreshes:
            plan.refresh()
        return plan.run(q, cache, cache, return_lse=True)

    program = TRACERS[tracer](step, (q, cache))
    for _ in range(3):  # TorchScript optimises a program after its first runs
        q, cache = layer(pages=9)
        (lens.data if refreshes else lens).add_(1)  # only a refresh follows a write that is not counted
        table += 1
        expected = rapt.paged_attention(q, cache, cache, table, lens, alibi_slopes=slopes, return_lse=True)
        assert_same_bits(program(q, cache), expected)


def test_vmap_over_a_plans_queries():
    q, cache = layer()
    plan, queries = rapt.plan_paged(q, cache, cache, *metadata()), torch.randn(3, *q.shape)
    expected = torch.stack([plan.run(entry, cache, cache) for entry in queries])
    assert_same_bits(torch.vmap(lambda entry: plan.run(entry, cache, cache))(queries), expected)


@pytest.mark.parametrize("tracer", ["symbolic_trace", "jit.trace", "make_fx", "export"])
def test_a_plan_cannot_be_made_while_tracing(tracer):
    table, lens = metadata()
    with pytest.raises(rapt.UnsupportedError, match=r"a plan was made.* under a tracer"):
        TRACERS[tracer](lambda q, cache: rapt.plan_paged(q, cache, cache, table, lens).run(q, cache, cache), layer())


def test_a_program_that_outlives_its_plan():
    q, cache = layer()
    plans = [rapt.plan_paged(q, cache, cache, *metadata())]
    program = make_fx(lambda q, cache: plans[0].run(q, cache, cache))(q, cache)
    plans.clear()
    gc.collect()
    with pytest.raises(rapt.UnsupportedError, match="a plan that was deleted"):
        program(q, cache)


def test_a_stored_jit_trace_takes_no_plan_of_another_process(tmp_path):
    """Each process has made one plan, and the two differ only in scale."""
    script = """
import sys, torch, rapt
path, scale = sys.argv[1], float(sys.argv[2])
q, cache = torch.randn(1, 4, 16), torch.randn(1, 8, 2, 16)
plan = rapt.plan_paged(q, cache, cache, torch.tensor([[0]]), torch.tensor([7]), scale=scale)
if scale == 1:
    torch.jit.trace(lambda q, cache: plan.run(q, cache, cache), (q, cache)).save(path)
else:
    torch.jit.load(path)(q, cache)
"""
    command = [sys.executable, "-c", script, tmp_path / "program.pt"]
    saved, loaded = (subprocess.run([*command, scale], capture_output=True, text=True, timeout=120) for scale in "12")
    assert saved.returncode == 0, saved.stderr
    assert "belongs to another process" in loaded.stderr
