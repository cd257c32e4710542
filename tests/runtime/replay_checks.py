"""A replayed call sends the driver the same bytes as the full path. `test_replay.py` runs these in a process apart."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import calls
import checks
import pytest
import sparse_calls
import torch
from calls import SERVING
from mock_cuda import MockH100
from rapt.ops.replay import Replays
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import FlopCounterMode
from triton import knobs
from triton.runtime import JITFunction

import rapt
from rapt.ops import autograd, parameters, replay, signature, start_up
from rapt.runtime import releases


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    # Nothing runs, so a self-check could only fail.
    with patch.object(releases, "RUN_ON_HARDWARE", (releases.triton_release(),)):
        yield MockH100(tmp_path_factory.mktemp("cuda"))


def in_full():
    return patch.multiple(Replays, replay=lambda *_: None, run=lambda self, in_full, *_: in_full())


def is_replayed(gpu, call):
    """Also holds what it launches and returns to the full path's."""
    with patch.object(JITFunction, "run", autospec=True, side_effect=JITFunction.run) as run, gpu.watch() as launches:
        results = call()
    with in_full(), gpu.watch() as expected:
        full_results = call()
    assert launches and launches == expected
    assert described(results) == described(full_results)
    return not run.called


def described(results):
    return [(x.shape, x.stride(), x.dtype) for x in (results if isinstance(results, tuple) else [results])]


def dense():
    q, k, v = (torch.zeros(2, 512, heads, 128, dtype=torch.bfloat16) for heads in (8, 2, 2))
    return {"q": q, "k": k, "v": v, "causal": True, "return_lse": True}


def decode():
    return calls.paged(calls.random_sequences([(1, 2048)] * 2, "cpu", SERVING), decode=True).arguments


def sparse():
    return sparse_calls.random_call([700], "cpu", dim=16, extra_rows=8).arguments


@pytest.mark.parametrize("has_threads", [True, False])
def test_a_first_call_compiles_its_kernels_side_by_side_and_launches_each_once(gpu, monkeypatch, has_threads):
    compile_kernel, together, met = JITFunction.run, threading.Barrier(3, timeout=60), []

    def run(kernel, *arguments, warmup, **options):
        if warmup:
            together.wait()
            met.append(kernel.__name__)
        return compile_kernel(kernel, *arguments, warmup=warmup, **options)

    monkeypatch.setattr(start_up, "_started", set())
    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr("concurrent.futures.thread._shutdown", not has_threads)
    with in_full(), gpu.watch() as first:
        rapt.paged_attention(**decode())
    assert len(first) == 3
    with in_full():
        rapt.paged_attention(**decode())
    assert sorted(met) == ["plan_work", "portable_forward", "split_kv_combine"] * has_threads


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
    assert [is_replayed(gpu, run) for run in runs] == [False, True]
    assert plan.run(layers[0]["q"].requires_grad_(), layers[0]["k_cache"], layers[0]["v_cache"]).requires_grad


def test_more_layouts_than_a_key_holds_do_not_push_each_other_out(gpu):
    arguments = decode()
    plan, pages = rapt.plan_paged(**arguments), len(arguments["k_cache"])
    caches = [torch.zeros(pages + more, *arguments["k_cache"].shape[1:]).bfloat16() for more in range(9)]
    runs = [partial(plan.run, arguments["q"], cache, cache.clone()) for cache in caches]
    for run in runs:
        run()
    assert [is_replayed(gpu, run) for run in runs] == [True] * 8 + [False]
    # One that stays in use gets its place.
    for _ in range(replay._MISSES_AN_EVICTION):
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


def test_a_call_with_a_tensor_of_its_own_making_is_never_replayed(gpu):
    q = torch.zeros(1, 16, 1, 16, dtype=torch.float16)
    with patch.object(replay, "recording", side_effect=replay.recording) as recording:
        assert not any(is_replayed(gpu, partial(rapt.attention, q, q, q, dropout_p=0.5)) for _ in range(4))
    assert recording.call_count == 2


def test_a_recording_keeps_no_tensor_alive(gpu):
    arguments = dense() | {"scale": 0.25}
    tensors = [*rapt.attention(**arguments), *(arguments.pop(name) for name in "qkv")]
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
    del tensors
    assert all(storage.expired() for storage in storages)
    assert is_replayed(gpu, partial(rapt.attention, **dense() | arguments))


def test_a_profiler_the_audit_and_another_device_get_the_full_path(gpu, monkeypatch):
    call = partial(rapt.attention, **dense())
    call()
    with patch.object(knobs.runtime.launch_enter_hook, "calls", [lambda metadata: None]):
        assert not is_replayed(gpu, call)
    with patch.object(gpu, "device", 1):
        assert not is_replayed(gpu, call)
    assert is_replayed(gpu, call)
    monkeypatch.setenv("RAPT_CHECK", "1")
    assert not is_replayed(gpu, call)


@pytest.mark.parametrize("guards", [signature.GUARDS, None], ids=["compiled", "python"])
def test_every_fact_of_a_tensor_counts(guards, monkeypatch):
    monkeypatch.setattr(signature, "GUARDS", guards)
    q, x = torch.zeros(4), torch.zeros(1, 4, 4)
    key, tensors, _ = signature.sign((q, x, True), ())
    matches = signature.matcher(tensors)

    def is_same(other):
        signed = signature.sign((q, other, True), ())
        return signed is not None and signed[0] == key and matches(*signed[1])

    assert is_same(x.clone())
    others = [x[:, :3], x.mT, x.as_strided(x.shape, (32, 4, 1)), x.int(), x.to("meta"), x.to_sparse(), x._neg_view()]
    others += [x.clone().requires_grad_(), torch.zeros(17)[1:].view_as(x), torch._efficientzerotensor(x.shape)]
    assert [is_same(other) for other in others] == [False] * len(others)


def test_a_replay_comes_before_all_else_but_not_before_a_cast_a_mode_or_a_gradient(gpu):
    arguments = dense()
    call = partial(rapt.attention, **arguments)
    call()
    with patch.object(autograd, "Options", None):
        call()
    with torch.autocast("cpu", torch.bfloat16):
        call()
        assert is_replayed(gpu, call)
    with patch.object(autograd, "_attend_directly", side_effect=KeyError), torch.autocast("cpu", torch.float16):
        with pytest.raises(KeyError):
            call()
    with patch.object(autograd, "_attend_traced", side_effect=KeyError), FlopCounterMode(display=False):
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
