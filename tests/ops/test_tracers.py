"""Every public call under each of PyTorch's tracers: the program gives the eager result, on inputs it has not seen."""

import io

import pytest
import torch
from checks import assert_same_bits
from torch._dynamo.decorators import mark_unbacked
from torch._functorch.aot_autograd import aot_function
from torch._functorch.compilers import nop
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import make_fx
from traced_calls import CASES, Module

import rapt
from rapt.problem.tracing import has_tracer

pytestmark = [
    pytest.mark.filterwarnings(r"ignore:`torch\.jit\.\w+` is deprecated"),
    # A size that a trace keeps as a constant is a failure. The standard slopes are rightly one.
    pytest.mark.filterwarnings("error:(?!torch.tensor results):torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:torch.tensor results are registered as constants"),
    # Of PyTorch's own, when it stores a program.
    pytest.mark.filterwarnings("ignore:.*(LeafSpec|buffer is not writable)"),
]


@pytest.fixture(autouse=True)
def _one_compilation_a_function():
    # With duck shapes, axes that happen to start out equal are taken to be so for good.
    with torch._dynamo.config.patch(error_on_recompile=True), shape_config.patch(use_duck_shape=False):
        yield
    torch.compiler.reset()


def learned(case, inputs):
    return tuple(x.clone().requires_grad_(case.differentiable and x.is_floating_point()) for x in inputs)


def results_and_gradients(fn, inputs):
    results = fn(*inputs)
    leaves = [x for x in inputs if x.requires_grad]
    if not leaves:
        return results
    return *results, *torch.autograd.grad(results, leaves, [x.detach().cos().nan_to_num() for x in results])


def assert_like_eager(program, case, inputs):
    inputs = learned(case, inputs)
    assert_same_bits(results_and_gradients(program, inputs), results_and_gradients(case.fn, inputs))


def symbolic_trace(case, inputs):
    program = torch.fx.symbolic_trace(case.fn)
    program.graph.eliminate_dead_code()
    program.recompile()
    return program


def jit_trace(case, inputs):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(case.fn, inputs), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def stored_export(case, inputs):
    file = io.BytesIO()
    program = torch.export.export(Module(case.fn), inputs, dynamic_shapes=case.dynamic_shapes())
    torch.export.save(program.run_decompositions(), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def compiled(case, inputs):
    program = torch.compile(case.fn, fullgraph=True, dynamic=True, backend="aot_eager")
    program(*learned(case, inputs))
    return program


def compiled_unbacked(case, inputs):
    """No guard may look at the value of such a size."""
    inputs = learned(case, inputs)
    for tensor, axes in zip(inputs, case.axes, strict=True):
        mark_unbacked(tensor, [i for i, axis in enumerate(axes) if isinstance(axis, str)])
    program = torch.compile(case.fn, fullgraph=True, backend="aot_eager")
    program(*inputs)
    return program


FOR_ANY_SIZES = {
    "symbolic_trace": symbolic_trace,
    "jit.trace": jit_trace,
    "make_fx-symbolic": lambda case, inputs: make_fx(case.fn, tracing_mode="symbolic")(*inputs),
    "stored-export": stored_export,
    "compile": compiled,
    "compile-unbacked": compiled_unbacked,
}
FOR_THESE_SIZES = {
    "make_fx-real": lambda fn, inputs: make_fx(fn)(*inputs),
    "make_fx-pre-dispatch": lambda fn, inputs: make_fx(fn, pre_dispatch=True)(*inputs),
    "make_fx-fake": lambda fn, inputs: make_fx(fn, tracing_mode="fake")(*inputs),
    "aot_function": lambda fn, inputs: aot_function(fn, nop),
}


@pytest.mark.parametrize("tracer", FOR_ANY_SIZES)
@pytest.mark.parametrize("name", CASES)
def test_a_program_for_any_sizes(name, tracer):
    case = CASES[name]
    assert_like_eager(FOR_ANY_SIZES[tracer](case, case.inputs()), case, case.inputs(1))


@pytest.mark.parametrize("tracer", FOR_THESE_SIZES)
@pytest.mark.parametrize("name", CASES)
def test_a_program_for_the_traced_sizes(name, tracer):
    case = CASES[name]
    assert_like_eager(FOR_THESE_SIZES[tracer](case.fn, case.inputs()), case, case.inputs())


@pytest.mark.parametrize("tracer", ["symbolic_trace", "jit.trace", "stored-export"])
@pytest.mark.parametrize("name", ["dense", "packed", "sparse", "merge"])
def test_a_program_follows_autocast_when_it_runs(name, tracer):
    case = CASES[name]
    program = FOR_ANY_SIZES[tracer](case, case.inputs())
    with torch.autocast("cpu"):
        assert_like_eager(program, case, case.inputs(1))


def test_a_serving_jit_trace_takes_its_caches_dtype_under_autocast():
    case = CASES["serving"]
    program = jit_trace(case, case.inputs())
    q, k, k_cache, v_cache, *metadata = case.inputs(1)
    with torch.autocast("cpu"):
        assert_like_eager(program, case, (q, k, k_cache.half(), v_cache.half(), *metadata))


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")  # Dynamo reads it
@pytest.mark.parametrize("tracer", ["symbolic_trace", "make_fx-symbolic"])
def test_compiled_autograd(tracer):
    case = CASES["packed"]
    (qkv,) = learned(case, case.inputs())
    (expected,) = torch.autograd.grad(case.fn(qkv)[0].sum(), qkv)
    loss = FOR_ANY_SIZES[tracer](case, case.inputs())(qkv)[0].sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_same_bits(qkv.grad, expected)


def described(tensors):
    return [(x.shape, x.stride(), x.dtype) for x in tensors]


@pytest.mark.parametrize("name", CASES)
def test_fake_and_meta_tensors(name):
    case = CASES[name]
    inputs = learned(case, case.inputs())
    expected = described(results_and_gradients(case.fn, inputs))
    assert described(results_and_gradients(case.fn, learned(case, case.inputs(device="meta")))) == expected
    with FakeTensorMode() as mode:
        assert described(results_and_gradients(case.fn, [mode.from_tensor(x) for x in inputs])) == expected


def test_symbolic_trace_follows_sizes_and_any_one_proxy():
    q = torch.randn(2, 5, 4, 16)

    def attend(k):
        slopes = rapt.alibi_slopes(k.shape[2])
        return rapt.attention(q, k, k, window=(k.shape[1] // 2, 0), scale=1 / k.shape[1], alibi_slopes=slopes)

    k = torch.randn(2, 9, 4, 16)
    assert_same_bits(torch.fx.symbolic_trace(attend)(k), attend(k))


def test_jit_trace_warns_of_an_option_that_it_keeps_as_a_constant():
    def attend(x):
        return rapt.attention(x, x, x, scale=x.shape[-1] ** -1.0, window=(x.shape[-1] // 4, 0))

    with pytest.warns(torch.jit.TracerWarning, match="constant"):
        program = torch.jit.trace(attend, torch.randn(2, 5, 4, 16))
    x = torch.randn(3, 9, 4, 16)
    assert_same_bits(program(x), attend(x))


WATCHERS = {
    "jit.trace": lambda fn, x: torch.jit.trace(fn, x, check_trace=False),
    "make_fx": lambda fn, x: make_fx(fn)(x),
    "pre-dispatch": lambda fn, x: make_fx(fn, pre_dispatch=True)(x),
    "symbolic_trace": lambda fn, x: torch.fx.symbolic_trace(fn),
    "functionalize": lambda fn, x: torch.func.functionalize(fn)(x),
    "vmap": lambda fn, x: torch.vmap(fn)(x),
}


@pytest.mark.parametrize("tracer", ["jit.trace", "make_fx", "symbolic_trace"])
def test_a_program_draws_its_own_dropout(tracer):
    def attend(x):
        return rapt.attention(x, x, x, dropout_p=0.5)

    x = torch.randn(2, 5, 4, 16)
    program, results = WATCHERS[tracer](attend, x), []
    for fn in (program, attend):
        torch.manual_seed(7)
        results.append((fn(x), fn(x)))
    assert_same_bits(*results)


@pytest.mark.parametrize("watcher", ["jit.trace", "pre-dispatch", "functionalize", "vmap"])
def test_no_replay_is_looked_for_under_a_tracer(watcher):
    """A replay would launch its kernels behind the tracer's back."""
    x, answers = torch.randn(3), []

    def ask(y):
        answers.append(not has_tracer())
        return y + 1

    WATCHERS[watcher](ask, x)
    ask(x)
    assert answers == [False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("tracer", ["symbolic_trace", "jit.trace", "make_fx-symbolic", "stored-export"])
@pytest.mark.parametrize("name", ["dense", "decode"])
def test_a_call_that_is_already_recorded_is_still_traced(name, tracer):
    case = CASES[name]
    inputs, others = case.inputs(device="cuda"), case.inputs(device="cuda")
    for _ in range(3):
        case.fn(*inputs)
    assert_same_bits(FOR_ANY_SIZES[tracer](case, inputs)(*others), case.fn(*others))


def test_return_lse_may_be_an_argument_of_a_symbolic_trace():
    program = torch.fx.symbolic_trace(lambda x, asked: rapt.attention(x, x, x, return_lse=asked))
    x = torch.randn(1, 3, 2, 8)
    assert_same_bits(program(x, True), rapt.attention(x, x, x, return_lse=True))
    assert_same_bits(program(x, False), rapt.attention(x, x, x))
