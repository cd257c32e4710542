"""CUDA graphs: one capture stays right while lengths, tables and inputs change in place."""

import calls
import pytest
import torch
from calls import SERVING
from checks import assert_right, assert_rows_are

import rapt

pytestmark = pytest.mark.gpu

WIDTH = 256
CAPACITY = 16 * WIDTH


def capture(step):
    """Returns a function that replays `step` over poisoned results. Capture fails on any read by the host."""
    step()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()

    def replay():
        for result in results:
            result.fill_(torch.nan)
        graph.replay()
        return results

    return replay


def fixed_buffers(steps):
    """Arguments that can hold those of any of the calls in `steps`."""
    return {name: max((call.arguments[name] for call in steps), key=len).clone() for name in steps[0].arguments}


def load(buffers, call):
    for name, tensor in call.arguments.items():
        if tensor.is_floating_point():
            buffers[name].fill_(torch.nan)
        buffers[name][: len(tensor)] = tensor


def planned_step(backend, buffers):
    plan = rapt.plan_paged(**buffers, causal=True, pipeline=backend.name)

    def step():
        plan.refresh()
        return plan.run(buffers["q"], buffers["k_cache"], buffers["v_cache"], return_lse=True)

    return step


def assert_replays_follow(steps, buffers, replay):
    for call in steps:
        load(buffers, call)
        assert_right(call, *replay(), causal=True)


def test_planned_decode_from_one_key_to_capacity(gpu_backend):
    lengths = [[1] * 5, [CAPACITY] * 5, [0] * 5, [CAPACITY, 0, 1, 17, 0], [129, 2049, CAPACITY - 1, 16, 700], [1] * 5]
    steps = [
        calls.paged(
            calls.random_sequences([(1, n) for n in keys], gpu_backend.device, SERVING), decode=True, width=WIDTH
        )
        for keys in lengths
    ]
    buffers = fixed_buffers(steps)
    assert_replays_follow(steps, buffers, capture(planned_step(gpu_backend, buffers)))


def test_a_replay_with_lengths_past_the_table_gives_nan_in_their_rows(gpu_backend):
    call = calls.paged(calls.ramps([(1, 64), (1, 33), (1, 64)], gpu_backend.device, SERVING), decode=True, width=4)
    replay = capture(planned_step(gpu_backend, call.arguments))
    call.arguments["kv_lens"].copy_(calls.ints([65, 33, 2**31 - 1], gpu_backend.device))
    out = replay()[0]
    assert out[::2].isnan().all()
    assert_rows_are(out[1], 16)


def test_planned_mix_of_prefill_and_decode(gpu_backend):
    lengths = [
        [(1, 1), (0, 0), (0, 0), (0, 0)],
        [(597, CAPACITY), (1, CAPACITY), (1, 3), (1, 900)],
        [(150, 150)] * 4,
        [(0, 0)] * 4,
        [(0, 0), (1, CAPACITY), (0, 0), (4, 3000)],
    ]
    steps = [calls.paged(calls.random_sequences(step, gpu_backend.device, SERVING), width=WIDTH) for step in lengths]
    buffers = fixed_buffers(steps)
    assert_replays_follow(steps, buffers, capture(planned_step(gpu_backend, buffers)))


@pytest.mark.parametrize("store", [calls.varlen, calls.paged])
def test_calls_without_a_plan(gpu_backend, store):
    lengths = [[(5, 5), (1, 1)], [(300, 300), (1, 2000)], [(0, 7), (129, 1000)]]
    placement = {"width": WIDTH} if store is calls.paged else {}
    steps = [store(calls.random_sequences(step, gpu_backend.device), **placement) for step in lengths]
    buffers = fixed_buffers(steps)
    replay = capture(lambda: steps[0].fn(**buffers, causal=True, pipeline=gpu_backend.name, return_lse=True))
    assert_replays_follow(steps, buffers, replay)


def test_a_decode_loop_that_appends_inside_the_graph(gpu_backend):
    device, start = gpu_backend.device, 14
    call = calls.paged(calls.ramps([(1, 64)], device), decode=True)
    q, k_cache, v_cache, page_table, kv_lens = call.arguments.values()
    metadata = page_table, kv_lens.fill_(start)
    plan = rapt.plan_paged(**call.arguments, causal=True, pipeline=gpu_backend.name)
    k, v = q.new_zeros(2, 1, 2, 64)

    def step():
        rapt.append_kv(k, v, k_cache, v_cache, *metadata)
        plan.refresh()
        return plan.run(q, k_cache, v_cache, return_lse=True)

    v.fill_(start - 1)
    replay = capture(step)
    v_cache[page_table[0, 1:].long()] = torch.nan
    for position in range(start, 50):
        kv_lens += 1
        v.fill_(position)
        assert_rows_are(replay()[0], position / 2)


def test_larger_eager_calls_leave_a_graphs_scratch_alone(gpu_backend):
    small, large = (
        calls.paged(calls.random_sequences(lengths, gpu_backend.device, SERVING), decode=True)
        for lengths in ([(1, 3000)], [(1, 300)] * 256)
    )
    options = {"causal": True, "pipeline": gpu_backend.name, "return_lse": True}
    replay = capture(lambda: small.fn(**small.arguments, **options))
    large.fn(**large.arguments, **options)
    canaries = [torch.full((2**bits,), 7, dtype=torch.uint8, device=gpu_backend.device) for bits in [*range(9, 25)] * 3]
    assert_right(small, *replay(), causal=True)
    assert all((canary == 7).all() for canary in canaries)
