"""The benchmark's peaked scores: that they are peaked, and that its check sees the fault that unit normals hide."""

import json
from dataclasses import replace

import pytest
import torch
from test_bench import CEILINGS, CPU, SMALL, fake_bench

from rapt.bench.cases import Case, dense, paged, varlen
from rapt.bench.gradient_accuracy import GradientReference
from rapt.bench.inputs import make_inputs
from rapt.bench.results import Run, describe_environment
from rapt.bench.suites import select_cases
from rapt.cli.bench import run_and_report

SHAPES = [dense(2, 200, 4, 2), varlen([150, 200], 4, 2), paged([(150, 170), (200, 200)], 4, 2)]


def scores(inputs, request):
    q, (k, _) = inputs.queries(request), inputs.keys_and_values(request)
    return torch.einsum("qhgd,khd->qhgk", q.float().unflatten(1, (2, 2)), k.float()) * inputs.shape.dim**-0.5


@pytest.mark.parametrize("shape", SHAPES)
def test_the_scores_have_the_deviation_and_the_sink_that_the_shape_says(shape):
    wide, sunk = (make_inputs(replace(shape, **kind), CPU) for kind in ({"score_deviation": 4.0}, {"sink_gap": 21.0}))
    for request in range(shape.batch):
        assert scores(wide, request).std() == pytest.approx(4, rel=0.03)
        sink, others = scores(sunk, request)[..., 0], scores(sunk, request)[..., 1:]
        assert (sink.mean(), others.mean(), others.std()) == pytest.approx((21, 0, 1), abs=0.3)


def fused_gradients(inputs, stale_max):
    """As a fused kernel computes them, for one head. Under a stale maximum the top weight is not 1, and is rounded."""
    q, k, v, out_grad = (x[0, :, 0].float() for x in (inputs.q, inputs.k, inputs.v, inputs.out_grad))
    scale = q.shape[1] ** -0.5
    logits = (q @ k.T * scale).masked_fill(torch.ones(len(q), len(k), dtype=torch.bool).triu(1), -torch.inf)
    p = (logits - (0 if stale_max else logits.amax(1, keepdim=True))).exp()
    row_sum = p.sum(1, keepdim=True)
    out = (p.bfloat16().float() @ v / row_sum).bfloat16().float()
    p = p / row_sum
    ds = (p * (out_grad @ v.T - (out * out_grad).sum(1, keepdim=True))).bfloat16().float() * scale
    return [x.bfloat16()[None, :, None] for x in (ds @ k, ds.T @ q, p.bfloat16().float().T @ out_grad)]


@pytest.mark.training
@pytest.mark.parametrize("case", select_cases(["peaked-backward/sink*"]), ids=lambda case: case.label)
def test_a_rounded_top_weight_passes_on_unit_normals_and_is_caught_beside_a_sink(case):
    shape = replace(case.shape, q_lens=(512,), kv_lens=(512,), heads=1, kv_heads=1)
    plain, sunk = make_inputs(replace(shape, sink_gap=None), CPU), make_inputs(shape, CPU)
    assert GradientReference(plain).check(fused_gradients(plain, stale_max=True)).fault is None
    assert GradientReference(sunk).check(fused_gradients(sunk, stale_max=False)).fault is None
    assert GradientReference(sunk).check(fused_gradients(sunk, stale_max=True)).fault.startswith("dq")


@pytest.mark.training
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("length", "gap"), [(512, 18.0), (1024, 21.0)])
def test_a_sound_fused_kernel_passes_by_a_margin_and_a_faulty_one_fails_on_any_data(length, gap, seed):
    inputs = make_inputs(dense(1, length, 1, causal=True, sink_gap=gap), CPU, seed)
    reference = GradientReference(inputs)
    error, fault = reference.check(fused_gradients(inputs, stale_max=False))
    assert fault is None and error < 0.6 * max(reference.tolerances)
    assert reference.check(fused_gradients(inputs, stale_max=True)).fault


def test_errors_are_printed_and_saved(capsys, tmp_path):
    case = Case("tiny", "wide", replace(SMALL, score_deviation=4.0), ("sdpa",))
    path = tmp_path / "run.json"
    assert run_and_report(Run("rapt bench", describe_environment(CPU), CEILINGS), [case], fake_bench(), path)
    (saved,) = json.loads(path.read_text())["results"]
    row = next(line for line in capsys.readouterr().out.splitlines() if "wide" in line)
    assert saved["shape"]["score_deviation"] == 4 and len(saved["entries"]) == 2
    assert all(entry["error"] > 0 and f"{entry['error']:.1e}" in row for entry in saved["entries"])
