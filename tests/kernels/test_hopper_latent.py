"""The Hopper kernel for a paged latent cache: emulated, and on a GPU."""

import bounds
import calls
import checks
import pytest
import torch
from calls import Geometry

import rapt


@pytest.fixture
def latent(hopper):
    with bounds.enforced():
        yield hopper._replace(name="hopper.latent")


def latent_call(backend, lengths, geometry, page_size=64, **options):
    geometry = geometry._replace(dtype=torch.bfloat16) if backend.on_gpu and geometry.dim == 576 else geometry
    return calls.latent(calls.random_sequences(lengths, backend.device, geometry), page_size, **options)


@pytest.mark.parametrize(("heads", "page_size"), [(16, 1), (128, 64)])
def test_decode_with_split_keys(latent, heads, page_size):
    lengths = [(1, 40_000 if latent.on_gpu else 700), (1, 0), (1, 1), (1, 64), (1, 65)]
    lengths += [(1, 13 * n) for n in range(300 * latent.on_gpu)]
    call = latent_call(latent, lengths, Geometry(heads, 1, 576), page_size, decode=True)
    checks.check(latent, call, scale=192**-0.5)


@pytest.mark.parametrize(
    ("geometry", "page_size", "options"),
    [
        (Geometry(128, 1, 576), 64, {}),
        (Geometry(70, 1, 512), 7, {"window": (100, 0), "softcap": 5.0}),
        (Geometry(10, 2, 576), 16, {"window": (100, 0)}),
    ],
)
def test_mixed_steps(latent, geometry, page_size, options):
    lengths = [(3, 300), (0, 5), (1, 70), (2, 0), (4, 2), (150, 900) if latent.on_gpu else (2, 64)]
    call = latent_call(latent, lengths, geometry, page_size, tail=2)
    checks.check(latent, call, causal=True, sinks=torch.randn(geometry.heads, device=latent.device), **options)


def test_a_tree_of_drafts(latent):
    call = latent_call(latent, [(7, 7), (5, 131)], Geometry(16, 1, 576))
    checks.check(latent, call, tree_mask=torch.rand(12, 7, device=latent.device) < 0.5)


@pytest.mark.parametrize(("dtype", "options"), [(calls.FP8, {}), (torch.float8_e5m2, {"softcap": 5.0})])
def test_an_fp8_cache_and_queries_in_two_parts(latent, dtype, options):
    lengths = [(1, 200), (2, 0), (3, 70)] + [(1, 9000), (150, 900)] * latent.on_gpu
    call = calls.quantised(latent_call(latent, lengths, Geometry(16, 1, 576), tail=1), 0.02, 0.02, dtype)
    q, cache = call.arguments["q"], call.arguments["k_cache"]
    call = call.replace(q=q[..., :512].clone(), q_rope=q[..., 512:].clone(), v_cache=cache[..., :512])
    checks.check(latent, call, causal=True, **options)


def test_a_page_outside_the_pool_spoils_only_its_request(latent):
    call = latent_call(latent, [(1, 200), (1, 70)], Geometry(128, 1, 576), decode=True)
    expected, _ = checks.run(latent, call)
    call.arguments["page_table"][0, 1:3] = torch.tensor([-5, len(call.arguments["k_cache"])])
    out, _ = checks.run(latent, call)
    assert out.isfinite().all() and torch.equal(out[1], expected[1])


@pytest.mark.parametrize(
    ("own_values", "options", "pipeline"),
    [(False, {}, "hopper.latent"), (True, {}, "portable.forward"), (False, {"invariant": True}, "hopper.latent")],
)
def test_which_calls_get_it(own_values, options, pipeline):
    arguments = calls.latent(calls.random_sequences([(1, 40)], "cpu", Geometry(128, 1, 576)), 64).arguments
    if own_values:
        arguments["v_cache"] = arguments["v_cache"].clone()
    assert rapt.explain(rapt.paged_attention, **arguments, **options, target="sm90").pipeline == pipeline
