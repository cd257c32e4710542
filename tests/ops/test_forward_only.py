"""A paged call runs whether or not its inputs require grad, and only a backward pass that reaches it is refused."""

import pytest
import torch
from checks import assert_same_bits

import rapt
from rapt.ops.paged import forward_only

pytestmark = pytest.mark.training

ROUTES = {
    "eager": lambda fn: fn,
    "compiled": lambda fn: torch.compile(fn, fullgraph=True, backend="aot_eager"),
    "inductor": lambda fn: torch.compile(fn, fullgraph=True),
}
routes = pytest.mark.parametrize("route", ["eager", "compiled"])
entries = pytest.mark.parametrize("entry", ["call", "plan"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


def layer(device="cpu"):
    shapes = {"q": (2, 4, 64), "k_cache": (4, 16, 2, 64), "v_cache": (4, 16, 2, 64)}
    tensors = {name: torch.randn(shape, device=device, dtype=torch.float16) for name, shape in shapes.items()}
    return tensors | {"sinks": torch.randn(4, device=device)}


def metadata(device="cpu"):
    return torch.tensor([[2, 0], [1, 3]], device=device), torch.tensor([20, 7], device=device)


def reader(entry, tensors, **options):
    table, lens = metadata(tensors["q"].device)
    if entry == "plan":
        return rapt.plan_paged(tensors["q"], tensors["k_cache"], tensors["v_cache"], table, lens, **options).run
    return lambda **given: rapt.paged_attention(**given, page_table=table, kv_lens=lens, **options)


def assert_refused_late(run, tensors, leaf):
    leaf.requires_grad_()
    with torch.no_grad():
        expected = run(**tensors, return_lse=True)
    assert not any(result.requires_grad for result in expected)
    for index in range(2):
        results = run(**tensors, return_lse=True)
        assert_same_bits(results, expected)
        # The leaf has a second path to the loss, so a missing gradient would not show as an error.
        loss = results[index].sum() + leaf.sum()
        with pytest.raises(rapt.UnsupportedError, match="backward pass reached a paged call"):
            torch.autograd.grad(loss, leaf)


@routes
@entries
@pytest.mark.parametrize("name", ["q", "k_cache", "v_cache", "sinks"])
def test_an_input_that_requires_grad(name, entry, route):
    tensors = layer()
    assert_refused_late(ROUTES[route](reader(entry, tensors)), tensors, tensors[name])


@entries
def test_under_inductor(entry):
    tensors = layer()
    assert_refused_late(ROUTES["inductor"](reader(entry, tensors)), tensors, tensors["q"])


@entries
def test_on_a_gpu_after_a_replay(entry, gpu_backend):
    tensors = layer(gpu_backend.device)
    run = reader(entry, tensors, pipeline=gpu_backend.name)
    for _ in range(3):
        run(**tensors, return_lse=True)
    assert_refused_late(run, tensors, tensors["q"])


@routes
@entries
def test_slopes_that_require_grad(entry, route):
    tensors, slopes = layer(), torch.rand(4, requires_grad=True)
    assert_refused_late(ROUTES[route](reader(entry, tensors, alibi_slopes=slopes)), tensors, slopes)


@entries
def test_a_scale_that_requires_grad(entry):
    tensors = {name: x.to(torch.float8_e4m3fn) if "cache" in name else x for name, x in layer().items()}
    assert_refused_late(reader(entry, tensors), tensors | {"v_scale": (scale := torch.ones(2))}, scale)


@routes
@entries
def test_with_a_workspace(entry, route):
    tensors = layer()
    run = reader(entry, tensors, workspace=torch.empty(1 << 20, dtype=torch.uint8))
    assert_refused_late(ROUTES[route](run), tensors, tensors["q"])


@entries
def test_a_backward_pass_that_stops_short_of_the_call(entry):
    tensors, weight = layer(), torch.ones((), requires_grad=True)
    tensors["q"].requires_grad_()
    out = reader(entry, tensors)(**tensors).float()
    torch.testing.assert_close(torch.autograd.grad((out * weight).sum(), weight)[0], out.sum())


@entries
def test_the_refusal_outlives_a_write_to_the_cache(entry):
    tensors = layer()
    tensors["q"].requires_grad_()
    out = reader(entry, tensors)(**tensors)
    tensors["k_cache"].zero_()
    with pytest.raises(rapt.UnsupportedError, match="paged call"):
        out.sum().backward()


@entries
def test_under_func_grad(entry):
    tensors = layer()
    run, q = reader(entry, tensors), tensors.pop("q")
    with pytest.raises(rapt.UnsupportedError, match="paged call"):
        torch.func.grad(lambda x: run(q=x, **tensors).sum())(q)


@entries
@pytest.mark.parametrize("name", ["q", "out"])
def test_out_is_refused_at_once(name, entry):
    tensors = layer()
    run = reader(entry, tensors)
    tensors["out"] = torch.zeros_like(tensors["q"])
    tensors[name].requires_grad_()
    with pytest.raises(rapt.UnsupportedError, match=r"out (was given|requires grad)"):
        run(**tensors)
    assert not tensors["out"].any()


class Step(torch.nn.Module):
    def forward(self, q, k, k_cache, v_cache):
        rapt.append_kv(k, k, k_cache, v_cache, *metadata())
        return rapt.paged_attention(q, k_cache, v_cache, *metadata())


def step_inputs():
    q, k_cache, v_cache, _ = layer().values()
    return q, torch.randn(2, 2, 64).half(), k_cache, v_cache


@pytest.mark.parametrize("exported", [False, True])
def test_an_append_is_refused_at_once_and_a_read_late(exported):
    """The program was exported from inputs that did not require grad."""
    step = torch.export.export(Step(), step_inputs()).module() if exported else Step()
    q, k, k_cache, v_cache = step_inputs()
    before = k_cache.clone()
    with pytest.raises(rapt.UnsupportedError, match="k requires grad"):
        step(q, k.clone().requires_grad_(), k_cache, v_cache)
    assert_same_bits(k_cache, before)
    out = step(q.requires_grad_(), k, k_cache, v_cache)
    with pytest.raises(rapt.UnsupportedError, match="paged call"):
        out.sum().backward()


@routes
def test_an_append_and_a_read_as_one_call(route):
    def step(*inputs):
        return forward_only(lambda: (Step()(*inputs), None), inputs)

    q, k, k_cache, v_cache = step_inputs()
    expected = Step()(q, k, k_cache.clone(), v_cache.clone())
    out, lse = ROUTES[route](step)(q, k.requires_grad_(), k_cache, v_cache)
    assert_same_bits(out, expected)
    assert lse is None and not k_cache.requires_grad
    with pytest.raises(rapt.UnsupportedError, match="paged call"):
        torch.autograd.grad(out.sum() + k.sum(), k)
