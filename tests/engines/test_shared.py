"""What the two engines' back ends share, which needs neither engine."""

import threading
from contextlib import contextmanager

import oracle
import torch

from rapt.integrations._start_up import run_together
from rapt.integrations._step_plans import StepPlans
from rapt.ops.plan_metadata import Watch


def test_the_start_runs_on_the_engines_stream(monkeypatch):
    current, seen = threading.local(), []

    @contextmanager
    def stream(own):
        current.stream = own
        yield

    monkeypatch.setattr(torch.cpu, "stream", stream)
    monkeypatch.setattr(torch.cpu, "current_stream", lambda device=None: getattr(current, "stream", "default"))
    with stream("engine"):
        run_together([lambda: seen.append(torch.cpu.current_stream())] * 2, torch.device("cpu"))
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
    assert answers and not any(answers)
