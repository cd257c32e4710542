"""Requests whose tables begin with the same pages read those pages together, with no hint."""

import bounds
import calls
import checks
import conftest
import pytest
import torch
from calls import Geometry
from forks import eager_sharing, forked, shared_keys  # noqa: F401

import rapt

pytestmark = pytest.mark.usefixtures("eager_sharing")

# Two groups in mixed order, the second with the first's opening too; a loner, an idle request and a long chunk.
REQUESTS = [(1, 1100), (1, 1200, 0, 300), (2, 1050, 0, 1040), (1, 40), (0, 0), (1, 700, 1, 650), (70, 1110, 0, 1040)]
REQUESTS += [(1, 1101, 0, 1100)]


@pytest.fixture(params=[conftest.INTERPRETER, conftest.PORTABLE, conftest.EMULATED, conftest.HOPPER])
def backend(request):
    with conftest.emulating(request.param), bounds.enforced():
        yield request.param


def planned(backend, call, **options):
    """A plan, and what runs it."""
    layer = {name: call.arguments[name] for name in ("q", "k_cache", "v_cache")}
    scales = {name: value for name, value in call.arguments.items() if name.endswith("_scale")}
    step = {name: value for name, value in call.arguments.items() if name not in scales}
    plan = rapt.plan_paged(**step, **options, pipeline=backend.name)
    return plan, lambda **own: plan.run(**layer | scales | own, return_lse=True)


def test_groups_in_any_order_with_drafts_and_sinks(backend):
    call = forked(REQUESTS, backend.device, Geometry(3, 1), tail=2)
    drafts = torch.rand(79, 70, device=backend.device) < 0.7
    options, sinks = {"causal": True, "tree_mask": drafts}, torch.randn(3, device=backend.device)
    plan, run = planned(backend, call, **options)
    assert [keys // 128 * 128 for keys in shared_keys(plan)] == [1024, 640, 1024, 0, 0, 640, 0, 1024]
    checks.assert_right(call, *run(sinks=sinks), **options, sinks=sinks)


def test_an_fp8_cache_in_pages_of_one(backend):
    call = forked([(1, 600), (1, 530, 0, 529), (1, 777, 0, 600)], backend.device, Geometry(4, 2), 1, decode=True)
    call = calls.quantised(call, torch.tensor([0.02, 0.3], device=backend.device), 0.03)
    assert shared_keys(planned(backend, call)[0]) == [512] * 3
    checks.check(backend, call)


def test_a_latent_cache(backend):
    call = forked([(1, 600), (1, 530, 0, 520)], backend.device, Geometry(5, 1, 576), 8, calls.latent, decode=True)
    assert shared_keys(planned(backend, call)[0]) == [512] * 2
    checks.check(backend, call)


def test_tables_that_agree_only_where_they_are_sampled(backend):
    call = forked([(1, 1100), (1, 1100, 0, 1100)], backend.device, Geometry(2, 1), decode=True)
    table, (first, second) = call.arguments["page_table"], call.sequences
    table[1, 40] = table[0, 3]
    second.k[640:656], second.v[640:656] = first.k[48:64], first.v[48:64]
    plan, run = planned(backend, call)
    assert set(shared_keys(plan)) <= {512, 640} and min(shared_keys(plan)) > 0
    checks.assert_right(call, *run())


def test_a_table_that_changes_without_a_refresh(backend):
    call = forked([(1, 600), (1, 600, 0, 600)], backend.device, Geometry(2, 1), decode=True)
    table, (first, second) = call.arguments["page_table"], call.sequences
    _, run = planned(backend, call)
    table.data[1, 5] = table[0, 3]  # which the host cannot see
    second.k[80:96], second.v[80:96] = first.k[48:64], first.v[48:64]
    out, lse = run()
    assert out[1].isnan().any()
    checks.assert_right(call, out, lse, only=[0])
    table[1, 5] = table[0, 3]
    checks.assert_right(call, *run())


def test_fewer_rows_than_were_planned(backend):
    call = forked([(1, 600), (1, 600, 0, 600), (1, 550, 0, 540)], backend.device, Geometry(2, 1), decode=True)
    _, run = planned(backend, call)
    fewer = call._replace(sequences=call.sequences[:2], starts=[0, 1])
    checks.assert_right(fewer, *run(q=call.arguments["q"][:2].clone()))


def test_an_invariant_call_shares_nothing(backend):
    call = forked([(1, 600), (1, 600, 0, 600)], backend.device, Geometry(2, 1), decode=True)
    assert shared_keys(planned(backend, call, invariant=True)[0]) == [0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(32, 8), (28, 4)])
def test_a_graph_follows_the_groups_as_they_change(gpu_backend, heads):
    geometry, batch = Geometry(*heads, 128, dtype=torch.bfloat16), 300
    roots = [(1, 4000), (1, 2500), (1, 900)]

    def step(kinds):
        members = [(1, 4200 + n, n % kinds, roots[n % kinds][1]) if kinds else (1, 700 + n) for n in range(batch - 3)]
        return forked(roots + members, "cuda", geometry, width=300, pool=90_000, decode=True, fill=0)

    held = step(0)
    plan, run = planned(gpu_backend, held)
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plan.refresh()
        results = run()
    for kinds in (1, 3, 0):
        call = step(kinds)
        for name, tensor in held.arguments.items():
            tensor.copy_(call.arguments[name])
        graph.replay()
        assert sum(keys > 0 for keys in shared_keys(plan)) == (batch - 3 + kinds if kinds else 0)
        checks.assert_right(call, *results, only=[0, 1, 2, *range(3, batch, 13)])
