"""A replayed call sends the driver the same bytes as the full path. `test_replay.py` runs these in a process apart."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import calls
import checks
import pytest
import sparse_calls
import torch
import triton
import triton.language as tl
from calls import SERVING
from mock_cuda import MockH100
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import FlopCounterMode
from triton import knobs
from triton.runtime import JITFunction

import rapt
from rapt.dispatch import self_check
from rapt.ops import operation
from rapt.ops.unpaged import ATTENTION
from rapt.runtime import releases
from rapt.runtime.compiling import side_by_side
from rapt.runtime.launch import launch_kernel
from rapt.runtime.replay import parameters, replays, signature
from rapt.runtime.replay.replays import Replays


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    # Nothing runs, so a self-check could only fail.
    with patch.object(releases, "RUN_ON_HARDWARE", (releases.triton_release(),)):
        yield MockH100(tmp_path_factory.mktemp("cuda"))


def in_full():
    return patch.object(replays, "is_watched", lambda: True)


def is_replayed(gpu, call):
    """Also holds what it launches and returns to what Triton's launcher makes of the host code."""
    seed = torch.get_rng_state()
    with patch.object(JITFunction, "run", autospec=True, side_effect=JITFunction.run) as run, gpu.watch() as launches:
        results = call()
    torch.set_rng_state(seed)
    with in_full(), gpu.watch() as expected:
        full_results = call()
    assert launches and len(launches) == len(expected)
    for launch, right in zip(launches, expected, strict=True):
        assert launch[:2] == right[:2]
        assert launch[2] == right[2]
    assert described(results) == described(full_results)
    return not run.called


def described(results):
    return [(x.shape, x.stride(), x.dtype) for x in (results if isinstance(results, tuple) else [results])]


def dense(batch=2, tokens=512):
    q, k, v = (torch.zeros(batch, tokens, heads, 128, dtype=torch.bfloat16) for heads in (8, 2, 2))
    return {"q": q, "k": k, "v": v, "causal": True, "return_lse": True}


def decode(batch=2, keys=2048):
    return calls.paged(calls.random_sequences([(1, keys)] * batch, "cpu", SERVING), decode=True).arguments


def sparse():
    return sparse_calls.random_call([700], "cpu", dim=16, extra_rows=8).arguments


def train(arguments):
    """Without the autograd engine, which would hide its allocations from the mock."""
    out, _ = rapt.attention(**arguments | {name: arguments[name].requires_grad_() for name in "qkv"})
    with torch.no_grad():
        return out.grad_fn.apply(arguments["q"], None)[1:4]


def test_both_passes_serve_new_sizes(gpu):
    """The second call shows which sizes vary."""
    steps = [partial(train, dense(*sizes)) for sizes in ((2, 512), (3, 520), (3, 528), (3, 539))]
    assert [is_replayed(gpu, step) for step in steps] == [False, False, True, True]


def test_a_plan_for_new_tensors_and_sizes_is_replayed(gpu):
    def step(arguments):
        return rapt.plan_paged(**arguments).run(*list(arguments.values())[:3])

    steps = [partial(step, decode(*sizes)) for sizes in ((2, 2048), (3, 1000), (5, 3000))]
    assert [is_replayed(gpu, step) for step in steps] == [False, False, True]


def test_an_operator_in_a_compiled_function_is_replayed(gpu):
    compiled = torch.compile(rapt.attention, backend="aot_eager", fullgraph=True)
    arguments = dense()
    leaves = [arguments[name].requires_grad_() for name in "qkv"]
    for _ in range(2):
        with patch.object(JITFunction, "run", autospec=True, side_effect=JITFunction.run) as run:
            torch.autograd.grad(compiled(**arguments)[0], leaves, arguments["q"])
    assert not run.called


def first_run(arguments):
    layer = [arguments.pop(name) for name in ("q", "k_cache", "v_cache")]
    return rapt.plan_paged(**arguments).run(*layer)


@pytest.mark.parametrize("has_threads", [True, False])
@pytest.mark.parametrize(
    "call", [lambda: rapt.paged_attention(**decode()), lambda: first_run(decode()), lambda: train(dense())]
)
def test_a_first_call_compiles_its_kernels_side_by_side_and_launches_each_once(gpu, monkeypatch, call, has_threads):
    compile_kernel, together, met = JITFunction.run, threading.Barrier(3, timeout=60), []

    def run(kernel, *arguments, **options):
        if has_threads and kernel.__name__ != "hopper_whole_k" and len(met) < 3:
            together.wait()
            met.append(kernel.__name__)
        return compile_kernel(kernel, *arguments, **options)

    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr("concurrent.futures.thread._shutdown", not has_threads)
    with gpu.watch() as first:
        call()
    monkeypatch.setattr(JITFunction, "run", compile_kernel)
    with in_full(), gpu.watch() as expected:
        call()
    assert [launch[0] for launch in first] == [launch[0] for launch in expected]
    assert len(set(met)) == 3 * has_threads


def test_threads_that_need_the_same_binary_compile_it_once(gpu):
    @triton.jit
    def fill(values, count):
        tl.store(values, count)

    def host(arguments, _):
        launch_kernel(fill, (1,), *arguments)
        return ()

    def slowly(*arguments, compile_kernel=JITFunction._do_compile):
        time.sleep(0.5)
        return compile_kernel(*arguments)

    with patch.object(JITFunction, "_do_compile", autospec=True, side_effect=slowly) as compiled:
        side_by_side([partial(Replays(host).run, (torch.zeros(4), count), {}) for count in (3, 5)])
    assert compiled.call_count == 1


@triton.jit
def _apply(values, count, FUNCTION: tl.constexpr):
    tl.store(values + tl.arange(0, 256), FUNCTION(tl.arange(0, 256) + count))


@triton.jit
def _twice(x):
    return 2 * x


def test_a_cluster_launch_with_a_function_argument_is_replayed(gpu):
    def host(arguments, options):
        (values,) = arguments
        launch_kernel(_apply, (values.shape[0],), values, values.shape[0], _twice, num_ctas=2)
        return (values,)

    run = partial(Replays(host).run, (torch.zeros(256, dtype=torch.int32),), {})
    assert [is_replayed(gpu, run) for _ in range(2)] == [False, True]


def test_no_program_skips_the_self_check(gpu, monkeypatch):
    monkeypatch.setattr(releases, "RUN_ON_HARDWARE", ())
    monkeypatch.setattr(self_check, "_trusted", set())
    monkeypatch.setattr(self_check, "_check", lambda selection, *_: self_check._trusted.add(selection.impl.name))
    call = partial(rapt.attention, **dense())
    call()
    assert self_check._trusted
    assert [is_replayed(gpu, call) for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    ("function", "make"), [(rapt.attention, dense), (rapt.paged_attention, decode), (rapt.sparse_attention, sparse)]
)
def test_a_second_call_is_replayed_on_its_own_tensors_and_stream(gpu, function, make):
    first, second, third = make(), make(), make()
    assert not is_replayed(gpu, partial(function, **first))
    gpu.stream += 1
    assert is_replayed(gpu, partial(function, **second))
    gpu.stream += 1
    assert is_replayed(gpu, partial(function, **third))
    # The mock's function mode is off here, so PyTorch's quick allocator is used.
    quick = function(**second)
    with in_full():
        assert described(quick) == described(function(**second))


def test_a_plan_replays_each_layer(gpu):
    plan, layers = rapt.plan_paged(**decode()), [decode() for _ in range(2)]
    runs = [partial(plan.run, layer["q"], layer["k_cache"], layer["v_cache"]) for layer in layers]
    assert [is_replayed(gpu, run) for run in runs * 2] == [False, True, True, True]
    assert plan.run(layers[0]["q"].requires_grad_(), layers[0]["k_cache"], layers[0]["v_cache"]).requires_grad


def test_more_programs_than_a_form_holds_do_not_push_each_other_out(gpu, monkeypatch):
    def host(arguments, options):
        values, count = arguments
        launch_kernel(_apply, (1,), values, 3 + int(count) * 16, _twice)  # which ties each program to its count
        return (values,)

    monkeypatch.setattr(replays, "_MOST_PROGRAMS", 3)
    monkeypatch.setattr(replays, "_MOST_SIGNATURES", 1)
    values, own = torch.zeros(256, dtype=torch.int32), Replays(host)
    runs = [partial(own.run, (values, count), {}) for count in range(5)]
    for run in runs:
        run()
    assert [is_replayed(gpu, run) for run in runs[1:]] == [True] * 3 + [False]
    # One that stays in use gets its place.
    for _ in range(replays._MISSES_AN_EVICTION):
        runs[-1]()
    assert is_replayed(gpu, runs[-1])


def test_the_callers_memory_is_checked_every_time(gpu):
    def lent():
        arguments = decode()
        size = rapt.explain(rapt.paged_attention, **arguments).workspace_bytes
        return arguments | {"out": torch.empty_like(arguments["q"]), "workspace": torch.empty(size, dtype=torch.uint8)}

    first, second = lent(), lent()
    assert [is_replayed(gpu, partial(rapt.paged_attention, **given)) for given in (first, second)] == [False, True]
    version = second["out"]._version
    assert rapt.paged_attention(**second) is second["out"] and second["out"]._version > version
    q = second["q"]
    both = q.new_zeros(2 * q.numel() - 8)
    with pytest.raises(ValueError, match="out overlaps q"):
        rapt.paged_attention(**second | {"q": both[: q.numel()].view_as(q), "out": both[-q.numel() :].view_as(q)})


def test_tensors_that_were_one_are_told_apart(gpu):
    arguments = dense() | {"scale": 0.5}
    assert not is_replayed(gpu, partial(rapt.attention, **arguments | {"v": arguments["k"]}))
    assert not is_replayed(gpu, partial(rapt.attention, **arguments))


@pytest.mark.parametrize("change", [{"causal": 1}, {"window": (None, 0.0)}, {"scale": True}])
def test_an_equal_value_of_a_wrong_type_is_still_refused(gpu, change):
    arguments = dense() | {"window": (None, 0), "scale": 1}
    rapt.attention(**arguments)
    with pytest.raises(TypeError):
        rapt.attention(**arguments | change)


def test_dropout_is_replayed_with_a_new_seed(gpu):
    q = torch.zeros(1, 16, 1, 16, dtype=torch.float16)
    call = partial(rapt.attention, q, q, q, dropout_p=0.5)
    assert [is_replayed(gpu, call) for _ in range(2)] == [False, True]
    state = torch.get_rng_state()
    call()
    assert not torch.equal(torch.get_rng_state(), state)


def test_host_code_that_cannot_be_traced_is_tried_once_and_still_runs(gpu):
    def host(arguments, options):
        runs.append(None)
        launch_kernel(_apply, (1,), arguments[0] + 1, 3, _twice)
        return ()

    runs, own = [], Replays(host)
    with gpu.watch() as launches:
        for _ in range(3):
            own.run((torch.zeros(256, dtype=torch.int32),), {})
    assert (len(runs), len(launches)) == (4, 3)


def test_a_program_keeps_no_tensor_alive(gpu):
    arguments = dense() | {"scale": 0.25}
    tensors = [*rapt.attention(**arguments), *(arguments.pop(name) for name in "qkv")]
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
    del tensors
    assert all(storage.expired() for storage in storages)
    assert is_replayed(gpu, partial(rapt.attention, **dense() | arguments))


def test_a_profiler_and_the_audit_get_the_host_code(gpu, monkeypatch):
    call = partial(rapt.attention, **dense())
    call()
    with patch.object(knobs.runtime.launch_enter_hook, "calls", [lambda metadata: None]):
        assert not is_replayed(gpu, call)
    assert is_replayed(gpu, call)
    monkeypatch.setenv("RAPT_CHECK", "1")
    assert not is_replayed(gpu, call)


def test_a_replay_is_sent_on_the_tensors_device(gpu, monkeypatch):
    @contextmanager
    def switch(index):
        with patch.object(gpu, "device", index):
            yield

    monkeypatch.setattr(torch.cuda, "device", switch)
    call, devices = partial(rapt.attention, **dense()), []
    call()
    with switch(1), gpu.watch(lambda: devices.append(gpu.device) or 0):
        call()
    assert devices == [0]


def test_every_fact_of_a_tensor_counts():
    q, x = torch.zeros(4), torch.zeros(1, 4, 4)

    def is_same(other):
        reading = signature.read((q, other, True), {})
        return reading is not None and reading[0] == signature.read((q, x, True), {})[0]

    assert is_same(x.clone())
    others = [x[:, :3], x.mT, x.as_strided(x.shape, (32, 4, 1)), x.int(), x.to("meta"), x.to_sparse(), x._neg_view()]
    others += [x.clone().requires_grad_(), torch.zeros(17)[1:].view_as(x), torch._efficientzerotensor(x.shape), x[0]]
    assert [is_same(other) for other in others] == [False] * len(others)


def test_a_replay_comes_before_all_else_but_not_before_a_cast_a_mode_or_a_gradient(gpu):
    arguments = dense()
    call = partial(rapt.attention, **arguments)
    assert [is_replayed(gpu, call) for _ in range(2)] == [False, True]
    with patch.object(operation, "Options", None):
        call()
    with torch.autocast("cpu", torch.bfloat16):
        call()
        assert is_replayed(gpu, call)
    with patch.object(ATTENTION, "describe", side_effect=KeyError), torch.autocast("cpu", torch.float16):
        with pytest.raises(KeyError):
            call()
    with patch.object(ATTENTION, "dispatch", side_effect=KeyError), FlopCounterMode(display=False):
        with pytest.raises(KeyError):
            call()
    arguments["q"].requires_grad_()
    with torch.no_grad():
        call()
    assert call()[0].requires_grad


def test_a_layout_that_another_function_takes_is_still_refused(gpu):
    arguments = dense() | {"layout": "bshd_bshd_bshd"}
    tensors = [arguments.pop(name) for name in "qkv"]
    rapt.packed_attention(*tensors, **arguments)
    with pytest.raises(ValueError, match="layout"):
        rapt.attention(*tensors, **arguments)


@pytest.mark.parametrize(("function", "make"), [(rapt.attention, dense), (rapt.sparse_attention, sparse)])
def test_a_new_thread_may_replay_in_the_middle_of_anothers_launch(gpu, function, make):
    ours, theirs, interruptions = partial(function, **make()), partial(function, **make()), []
    ours()

    def interrupt():
        if not interruptions:
            interruptions.append(None)
            with ThreadPoolExecutor(1) as thread:
                interruptions.append(thread.submit(theirs))
        return 0

    with gpu.watch() as expected:
        ours()
    with patch.object(JITFunction, "run", None), gpu.watch(interrupt) as launches:
        ours()
    interruptions[1].result()
    assert launches[len(expected) :] == expected != launches[: len(expected)]


def test_deterministic_mode_still_fills_the_results(gpu):
    call = partial(rapt.attention, **dense())
    call()
    with checks.dirty_allocations():
        assert all(result.isnan().all() for result in call())


def test_the_drivers_error_is_raised(gpu):
    call = partial(rapt.attention, **dense())
    call()
    with gpu.watch(lambda: 719), pytest.raises(RuntimeError, match=r"cuLaunchKernelEx .* 719: the mock refuses"):
        call()
    assert is_replayed(gpu, call)


def test_a_kernel_with_other_parameters_is_not_replayed(gpu):
    call, declared = partial(rapt.attention, **dense() | {"scale": 0.125}), parameters._declared_sizes
    with patch.object(parameters, "_declared_sizes", lambda *asked: [4, *declared(*asked)[:-1]]):
        assert not any(is_replayed(gpu, call) for _ in range(2))
