"""The Hopper forward kernel over caches that TMA cannot bring, of small pages or of FP8: emulated, and on a GPU."""

import bounds
import calls
import checks
import mods
import pytest
import torch
from calls import Geometry

E5M2 = torch.float8_e5m2


@pytest.fixture(autouse=True)
def _in_bounds():
    with bounds.enforced():
        yield


def step(backend, geometry, page_size):
    lengths = [(1, 300), (40, 170), (0, 5), (2, 0)] + [(300, 2100), (1, 9000), (129, 129)] * backend.on_gpu
    return calls.paged(calls.random_sequences(lengths, backend.device, geometry), page_size, tail=1)


@pytest.mark.parametrize(
    ("geometry", "page_size", "options"),
    [(Geometry(2, 1, 128), 1, {}), (Geometry(3, 1, 80, 40), 7, {"window": (100, 0), "softcap": 5.0})],
)
def test_small_pages(hopper, geometry, page_size, options):
    call = step(hopper, geometry, page_size)
    checks.check(hopper, calls.without_old_pages(call, 100) if options else call, causal=True, **options)


@pytest.mark.parametrize(
    ("geometry", "page_size", "dtype", "options"),
    [
        (Geometry(2, 1, 128, dtype=torch.bfloat16), 16, calls.FP8, {}),
        (Geometry(2, 2), 1, E5M2, {"softcap": 5.0}),
        (Geometry(2, 1, 192, 128), 5, calls.FP8, {"score_mod": mods.gated}),
    ],
)
def test_fp8(hopper, geometry, page_size, dtype, options):
    k_scale = torch.tensor([0.011, 0.3][: geometry.kv_heads], device=hopper.device)
    call = calls.quantised(step(hopper, geometry, page_size), k_scale, 0.02, dtype)
    checks.check(hopper, call, causal=True, sinks=torch.randn(2, device=hopper.device), **options)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("dims", [(256, 256), (512, 512)], ids=str)
def test_wide_heads(dims):
    from conftest import HOPPER_FORWARD

    (backend,) = HOPPER_FORWARD.values
    call = step(backend, Geometry(2, 1, *dims, torch.bfloat16), 1)
    checks.check(backend, call, causal=True)
    checks.check(backend, calls.quantised(call, 0.02, 0.03), causal=True)


def test_queries_outside_the_range_of_fp16(hopper):
    """The first head's scale brings huge queries back, and the second's tiny ones. It is also negative."""
    (sequence,) = calls.random_sequences([(3, 150)], hopper.device, Geometry(2, 2, 128, dtype=torch.bfloat16))
    gains = torch.tensor([2.0**30, 2.0**-30], device=hopper.device)[:, None]
    sequence.q.mul_(gains)[1] = 0
    sequence.k.div_(gains)
    k_scale = torch.tensor([0.02, -0.02], device=hopper.device) / gains[:, 0]
    checks.check(hopper, calls.quantised(calls.paged([sequence]), k_scale, 0.02), causal=True)


@pytest.mark.parametrize("page_size", [1, 16])
def test_hidden_pages_are_never_read(hopper, page_size):
    call = calls.paged(calls.random_sequences([(70, 520), (1, 400)], hopper.device, calls.PAIR), page_size)
    call.arguments["page_table"][:, 64 // page_size : 256 // page_size] = 0
    checks.check(hopper, call, causal=True, mask_mod=lambda b, h, i, j: (j < 64) | ((j >= 256) & (j % 7 != 0)))


def test_a_page_outside_the_pool_spoils_only_its_request(hopper):
    call = calls.paged(calls.random_sequences([(1, 200), (1, 70)], hopper.device, Geometry(2, 1, 128)), 1)
    expected, _ = checks.run(hopper, call)
    call.arguments["page_table"][0, 1:4] = torch.tensor([-5, len(call.arguments["k_cache"]), 2**31 - 1])
    out, _ = checks.run(hopper, call)
    assert out.isfinite().all() and torch.equal(out[1], expected[1])
