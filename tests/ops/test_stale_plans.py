"""A plan whose metadata changed behind its back gives the right result, an error or NaN, alike on every back end."""

from contextlib import nullcontext

import calls
import checks
import pytest
import torch
from conftest import TORCH
from test_plans import metadata, tensors

import rapt
from rapt.dispatch.impl import Selection

BEFORE, AFTER = [(1, 40), (30, 30), (1, 5)], [(9, 700), (0, 0), (2, 7)]


def steps(device):
    """Two steps in tensors of the same shapes."""
    return [
        calls.paged(calls.random_sequences(lengths, device), width=48, pool=60, tail=32 - sum(n for n, _ in lengths))
        for lengths in (BEFORE, AFTER)
    ]


def planned(backend, call):
    held = {name: tensor.clone() for name, tensor in metadata(call).items()}
    plan = rapt.plan_paged(*tensors(call), **held, causal=True, pipeline=backend.name)
    plan.run(*tensors(call), return_lse=True)
    return plan, held


def write(held, call, through=lambda tensor: tensor):
    for name, tensor in held.items():
        through(tensor).copy_(call.arguments[name])


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_a_run_follows_a_write_with_no_refresh(backend, mode):
    with mode():
        first, second = steps(backend.device)
        plan, held = planned(backend, first)
        for call in (second, first, second)[: 1 if backend.interpreted else 3]:  # the later ones are replays
            write(held, call)
            checks.assert_right(call, *plan.run(*tensors(call), return_lse=True), causal=True)


def test_a_compiled_run_follows_a_write_with_no_refresh(native_backend):
    first, second = steps(native_backend.device)
    plan, held = planned(native_backend, first)
    run = torch.compile(lambda *layer: plan.run(*layer, return_lse=True), backend="aot_eager", fullgraph=True)
    for call in (first, second):
        write(held, call)
        checks.assert_right(call, *run(*tensors(call)), causal=True)


def test_a_write_between_two_runs_of_a_compiled_function():
    call, _ = steps("cpu")
    plan, held = planned(TORCH.values[0], call)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def run_twice(*layer):
        first = plan.run(*layer)
        held["kv_lens"].sub_(1)
        return first, plan.run(*layer)

    for _ in range(2):
        before = rapt.paged_attention(*tensors(call), **held, causal=True)
        found = run_twice(*tensors(call))
        checks.assert_same_bits(found, (before, rapt.paged_attention(*tensors(call), **held, causal=True)))


def test_a_plan_made_in_inference_mode_is_refreshed_outside_it(backend):
    first, second = steps(backend.device)
    held = {name: tensor.clone() for name, tensor in metadata(first).items()}
    with torch.inference_mode():
        plan = rapt.plan_paged(*tensors(first), **held, causal=True, pipeline=backend.name)
    write(held, second)
    plan.refresh()
    checks.assert_right(second, *plan.run(*tensors(second), return_lse=True), causal=True)


def test_layers_share_one_scheduling(monkeypatch):
    first, second = steps("cpu")
    held = {name: tensor.clone() for name, tensor in metadata(first).items()}
    plan, schedule, scheduled = rapt.plan_paged(*tensors(first), **held), Selection.schedule, []
    monkeypatch.setattr(Selection, "schedule", lambda *arguments: scheduled.append(schedule(*arguments)))
    for count, refresh in enumerate((plan.refresh, lambda: None), 1):
        write(held, second)
        refresh()
        for _ in range(3):
            plan.run(*tensors(second))
        assert len(scheduled) == count


@pytest.mark.parametrize("name", ["kv_lens", "q_offsets"])
def test_a_write_that_pytorch_does_not_count_gives_nan_until_a_refresh(backend, name):
    first, second = steps(backend.device)
    plan, held = planned(backend, first)
    write({name: held[name]}, second, lambda tensor: tensor.data)
    assert all(result.isnan().all() for result in plan.run(*tensors(first), return_lse=True))
    write(held, second, lambda tensor: tensor.data)
    plan.refresh()
    checks.assert_right(second, *plan.run(*tensors(second), return_lse=True), causal=True)


def test_an_uncounted_write_to_the_last_of_many_requests(gpu_backend):
    call = calls.paged(calls.random_sequences([(1, 20)] * 600, gpu_backend.device), decode=True)
    plan, held = planned(gpu_backend, call)
    assert plan.run(*tensors(call)).isfinite().all()
    held["kv_lens"].data[-1] = 19
    assert plan.run(*tensors(call)).isnan().all()


def test_a_graph_that_lacks_its_refresh_gives_nan(gpu_backend):
    first, second = steps(gpu_backend.device)
    plan, held = planned(gpu_backend, first)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = plan.run(*tensors(second), return_lse=True)
    write(held, second)
    graph.replay()
    assert all(result.isnan().all() for result in results)
    plan.refresh()
    graph.replay()
    checks.assert_right(second, *results, causal=True)


def test_a_refresh_that_was_only_captured_does_not_count(gpu_backend):
    first, second = steps(gpu_backend.device)
    plan, held = planned(gpu_backend, first)
    write(held, second)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        plan.refresh()
    checks.assert_right(second, *plan.run(*tensors(second), return_lse=True), causal=True)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("page_table", lambda x: x.resize_(3, 96), r"shape \[3, 96\].*\[3, 48\]"),
        ("page_table", lambda x: x.as_strided_((3, 48), (1, 3)), r"strides \[1, 3\].*\[48, 1\]"),
        ("kv_lens", lambda x: x.resize_(2), r"shape \[2\].*\[3\]"),
        ("kv_lens", lambda x: x.set_(x.clone()), "other memory"),
        ("q_offsets", lambda x: setattr(x, "data", x.clone()), "other memory"),
    ],
)
def test_metadata_that_changed_its_form_is_named(backend, name, change, words):
    call, _ = steps(backend.device)
    plan, held = planned(backend, call)
    change(held[name])
    for step in (plan.refresh, lambda: plan.run(*tensors(call), return_lse=True)):
        with pytest.raises(ValueError, match=f"{name} .*{words}.*call plan_paged again"):
            step()


@pytest.mark.parametrize("name", ["tree_mask", "alibi_slopes", "workspace"])
def test_other_kept_tensors_must_stay_too(name):
    call, _ = steps("cpu")
    kept = {
        "tree_mask": torch.ones(32, 32, dtype=torch.bool),
        "alibi_slopes": torch.ones(4),
        "workspace": torch.empty(4096, dtype=torch.uint8),
    }[name]
    plan = rapt.plan_paged(**call.arguments, causal=True, **{name: kept})
    kept.set_(kept.clone())
    with pytest.raises(ValueError, match=f"{name} has moved"):
        plan.run(*tensors(call))


def test_an_uncounted_write_to_a_plan_for_decode(backend):
    call = calls.paged(calls.random_sequences([(1, 20), (1, 600), (1, 0)], backend.device), decode=True)
    plan, held = planned(backend, call)
    held["kv_lens"].data[0] = 19
    assert all(result.isnan().all() for result in plan.run(*tensors(call), return_lse=True))
