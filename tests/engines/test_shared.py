"""What the two engines' back ends share, which needs neither engine."""

import threading

import oracle
import pytest
import torch

from rapt.integrations._start_up import run_together
from rapt.integrations._step_plans import StepPlans
from rapt.ops.plan_metadata import Watch


def test_the_start_runs_on_the_engines_stream(monkeypatch):
    current, seen = threading.local(), []
    monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: setattr(current, "stream", stream))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: getattr(current, "stream", "default"))
    current.stream = "engine"
    run_together([lambda: seen.append(torch.cuda.current_stream())] * 2, torch.device("cuda"))
    assert seen == ["engine"] * 2


@torch.inference_mode()
def test_lengths_that_a_step_computes_are_scheduled_once(monkeypatch):
    """As vLLM's are for cross-attention and chunked local attention."""
    answers, must_schedule = [], Watch.must_schedule
    monkeypatch.setattr(Watch, "must_schedule", lambda watch: answers.append(must_schedule(watch)) or answers[-1])
    lens, offsets = torch.tensor([9], dtype=torch.int32), torch.tensor([0, 3], dtype=torch.int32)
    plans, layers = StepPlans(torch.zeros(1, 1, dtype=torch.int32), lens, q_offsets=offsets), [object() for _ in "ab"]
    q, k, v = torch.randn(3, 2, 32), *torch.randn(2, 1, 16, 2, 32)
    for length in (9, 12):  # the second pass finds what was written in between
        lens.fill_(length)
        for layer in layers:
            oracle.assert_matches(plans.plan(layer, "kind", {}).run(q, k, v), None, q, k[0, :length], v[0, :length])
    assert sum(answers) == 2  # by each plan's first run, and never by a layer after it


@pytest.mark.gpu
@torch.inference_mode()
def test_a_graph_captures_the_planner_and_outlives_the_plan():
    lens, offsets, table = (torch.tensor(x, dtype=torch.int32, device="cuda") for x in ([3], [0, 3], [[0, 1]]))
    q, k, v = (torch.randn(*rows, 2, 128, dtype=torch.bfloat16, device="cuda") for rows in ([3], [2, 16], [2, 16]))

    def step():
        plans = StepPlans(table, lens, q_offsets=offsets, causal=True)
        return [plans.plan(layer, "kind", {}).run(q, k, v) for layer in "ab"]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = step()
    for length in (29, 7):
        lens.fill_(length)
        graph.replay()
        for out in outs:
            oracle.assert_matches(out, None, q, *(x.flatten(0, 1)[:length] for x in (k, v)), causal=True)
