"""What calls would launch on a GPU: grids within its limits, on the right device, and few kernels to compile."""

import contextlib
import itertools
import sys

import calls
import pytest
import torch
from conftest import Backend
from drawn_calls import FORMS, build, cases
from dry_replays import dry_h100
from hypothesis import strategies as st
from offline import absent_gpu
from properties import for_all
from test_properties import run_case

import rapt
from rapt.runtime.launch import on_device

pytestmark = pytest.mark.offline


def dry_run():
    return absent_gpu("sm90", wanted=lambda launch: False)


def every_call(pipeline, batch, queries, keys, heads=8):
    """Both passes of dense and varlen attention, then a serving step, a merge and an assignment."""

    def empty(*shape, dtype=torch.float16):
        return torch.empty(shape, dtype=dtype, device="meta")

    q, kv = empty(batch, queries, heads, 64).requires_grad_(), empty(batch, keys, heads, 64).requires_grad_()
    offsets, lens = empty(batch + 1, dtype=torch.int32), empty(batch, dtype=torch.int32)
    packed, options = [x.flatten(0, 1) for x in (q, kv, kv)], {"causal": True, "pipeline": pipeline, "return_lse": True}
    for out, _ in (rapt.attention(q, kv, kv, **options), rapt.varlen_attention(*packed, offsets, offsets, **options)):
        out.backward(torch.empty_like(out))
    with torch.no_grad():
        cache = *(empty(batch + 1, 16, heads, 64) for _ in "kv"), empty(batch, -(-keys // 16), dtype=torch.int32), lens
        rapt.append_kv(packed[0], packed[0], *cache, q_offsets=offsets)
        out, lse = rapt.paged_attention(packed[0], *cache, q_offsets=offsets, **options)
        rapt.merge([out, out], [lse, lse])


@pytest.mark.parametrize("pipeline", ["portable", "hopper"])
@pytest.mark.parametrize("sizes", [(65537, 1, 1), (8193, 1, 1), (1, 2**24, 2**24), (2, 3, 5, 70_000)], ids=str)
def test_only_a_grid_s_first_axis_is_long(pipeline, sizes):
    with dry_run() as launches:
        every_call(pipeline, *sizes)
    assert max(launch.grid[0] for launch in launches) in range(65536, 2**31)
    assert max(size for launch in launches for size in launch.grid[1:]) <= 65535


@pytest.mark.parametrize("pipeline", ["portable", "hopper"])
def test_new_sizes_need_no_new_kernel_in_either_pass(pipeline):
    with dry_run() as warm:
        for sizes in itertools.product((2, 70), (1, 300), (40, 5000)):
            every_call(pipeline, *sizes)
    with dry_run() as later:
        for sizes in zip((1, 3, 15, 16, 17, 257), (1, 16, 2, 333, 17, 128), (1, 240, 256, 272, 16, 4096), strict=True):
            every_call(pipeline, *sizes)
    known = {launch.key for launch in warm}
    assert [launch.name for launch in later if launch.key not in known] == []


def test_every_launch_is_made_on_the_tensors_device(monkeypatch):
    entered = []

    @contextlib.contextmanager
    def count_launches_inside(device):
        before = len(launches)
        yield
        entered.extend([device] * (len(launches) - before))

    with dry_run() as launches:
        every_call("portable", 2, 3, 5)  # imports the kernels
        launches.clear()
        for module in list(sys.modules.values()):
            if module.__name__.startswith("rapt.") and getattr(module, "on_device", None) is on_device:
                monkeypatch.setattr(module, "on_device", count_launches_inside)
        every_call("portable", 2, 3, 5)
        call = calls.paged(calls.random_sequences([(1, 5)], "meta"))
        rapt.plan_paged(**call.arguments).run(*list(call.arguments.values())[:3])
    assert entered == [torch.device("meta")] * len(launches)

    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    switch = on_device(torch.device("cuda", 1))
    assert isinstance(switch, torch.cuda.device) and switch.idx == 1


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_form_of_the_property_tests_needs_few_kernels(form):
    """A dense call has kernels for split keys and for whole tiles, and a backward pass for a loss with the LSE."""
    for name in ("portable", "hopper") if form.suits_hopper else ("portable",):
        backend = Backend(name, torch.device("cpu"))

        def launch_kernels(case, backend=backend):
            run_case(backend, case, *build(case, "cpu"))

        with dry_run() as launches:
            for_all(launch_kernels, cases(st.just(form), longest=(70, 70), peaked=False), count=5)
        for function in {launch.function for launch in launches}:
            most = 3 if function == "list_blocks" else 2  # one for each of the kernels that walk its lists
            assert len({launch.key for launch in launches if launch.function == function}) <= most, function


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_property_tests_calls_are_replayed_as_they_would_run(form):
    for name in ("portable", "hopper") if form.suits_hopper else ("portable",):
        backend = Backend(name, torch.device("cpu"))

        def launch_kernels(case, backend=backend):
            run_case(backend, case, *build(case, "cpu"))

        with dry_h100() as dry:
            for_all(launch_kernels, cases(st.just(form), longest=(70, 70), peaked=False), count=8)
        assert dry.replayed
