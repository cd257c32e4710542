"""Rapt among PyTorch's machinery: registered operators, compilation, autocast and checkpointing."""

import calls
import gradients
import packing
import pytest
import torch
from checks import assert_right, assert_same_bits
from torch.fx.experimental import _config as shape_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import rapt

pytestmark = pytest.mark.training

SMALL = calls.Geometry(4, 2, 16)


@pytest.fixture(autouse=True)
def _one_compilation_a_function():
    # With duck shapes, axes that happen to start out equal are taken to be so for good.
    with torch._dynamo.config.patch(error_on_recompile=True), shape_config.patch(use_duck_shape=False):
        yield
    torch.compiler.reset()


class OperatorCalls(TorchDispatchMode):
    """Gathers the calls of Rapt's operators, so that no test repeats a private schema."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "rapt":
            self.seen.append((operator, args, kwargs or {}))
        return operator(*args, **kwargs or {})


def small(lengths):
    return calls.random_sequences(lengths, "cpu", SMALL)


def differentiated(call, **options):
    leaves = gradients.leaves_of(call.arguments | options)
    out, lse = call.fn(**call.arguments | options | leaves, return_lse=True)
    (out.sum() + lse.sum()).backward()


def packed_step():
    rapt.packed_attention(torch.randn(5, 2, 2, 3, 16, requires_grad=True), layout="sbh3d").sum().backward()


def merge_step():
    outs, lses = ([torch.randn(*shape, requires_grad=True) for _ in "ab"] for shape in ((5, 2, 16), (5, 2)))
    rapt.merge(outs, lses)[0].sum().backward()


def paged_call(lengths=((3, 20), (1, 7))):
    return calls.paged(small(lengths), fill=0)


def append(arguments, new):
    rapt.append_kv(new, -new, **{name: value for name, value in arguments.items() if name != "q"})


STEPS = {
    "dense": lambda: differentiated(
        calls.dense(small([(5, 9)] * 2), "bhsd"), bias=torch.randn(4, 5, 9), sinks=torch.randn(4), window=(3, 1)
    ),
    "varlen": lambda: differentiated(calls.varlen(small([(5, 9), (2, 3)]), gap=1, fill=0), causal=True, dropout_p=0.2),
    "packed": packed_step,
    "merge": merge_step,
    "paged": lambda: rapt.paged_attention(**paged_call().arguments, return_lse=True),
    "paged-into": lambda: rapt.paged_attention(**paged_call().arguments, out=torch.zeros(4, 4, 16).half()),
    "append": lambda: append(paged_call().arguments, torch.randn(4, 2, 16).half()),
    "write": lambda: rapt.write_kv(
        *torch.randn(2, 3, 2, 16), *(torch.zeros(2, 4, 2, 16) for _ in "kv"), torch.arange(3)
    ),
}


@pytest.mark.parametrize("step", STEPS)
def test_opcheck(step):
    with OperatorCalls() as operator_calls:
        STEPS[step]()
    assert operator_calls.seen
    for index, (operator, args, kwargs) in enumerate(operator_calls.seen):
        if index:  # a backward pass, which is not differentiated again
            args = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        assert set(torch.library.opcheck(operator, args, kwargs).values()) == {"SUCCESS"}


def check_compiled(fn, each_call, compiler="aot_eager", **options):
    """One graph serves all the calls, forward and backward."""
    compiled = torch.compile(fn, fullgraph=True, dynamic=True, backend=compiler)
    for call in each_call:
        leaves = gradients.leaves_of(call.arguments | options)
        out, lse = compiled(**call.arguments | options | leaves, return_lse=True)
        # Nothing is poisoned: that takes deterministic mode, which may not change between a graph's two passes.
        given = gradients.incoming(call, out), gradients.incoming(call, lse)
        grads = torch.autograd.grad((out, lse), list(leaves.values()), given)
        done = gradients.Pass(out.detach(), lse.detach(), *given, dict(zip(leaves, grads, strict=True)))
        assert_right(call, done.out, done.lse, **options)
        gradients.assert_right(call, done, **options)


RAGGED_BATCHES = [[(5, 9), (6, 14)], [(30, 31), (0, 2), (7, 70)]]


def test_dense_call_compiled_by_inductor():
    batches = [[(5, 9)] * 3, [(40, 33)] * 2]
    each_call = [calls.dense(small(lengths), "bhsd") for lengths in batches]
    check_compiled(rapt.attention, each_call, "inductor", causal=True, sinks=torch.linspace(1, 2, 4))


def test_compiled_varlen_call():
    each_call = [calls.varlen(small(lengths), gap=1) for lengths in RAGGED_BATCHES]
    check_compiled(rapt.varlen_attention, each_call, window=(8, 1), softcap=9.0)


def test_compiled_on_a_gpu(gpu_backend):
    def attend(q, k, v, **options):
        return rapt.attention(q, k, v, pipeline=gpu_backend.name, **options)

    batches = [[(48, 80)] * 3, [(272, 144)] * 2]
    each_call = [calls.dense(calls.random_sequences(lengths, gpu_backend.device)) for lengths in batches]
    check_compiled(attend, each_call, causal=True)


def test_compiled_packing_merging_and_dropout_equal_eager():
    def step(q, kv):
        halves = kv[:, :3], kv[:, 3:]
        parts = [rapt.packed_attention(q, x, layout="bshd_bs2hd", dropout_p=0.3, return_lse=True) for x in halves]
        return rapt.merge([out for out, _ in parts], [lse for _, lse in parts])[0]

    def results(fn, leaves):
        torch.manual_seed(1)
        out = fn(*leaves)
        return out, *torch.autograd.grad(out.square().sum(), leaves)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    leaves = [tensor.requires_grad_() for tensor in packing.pack(small([(5, 9)] * 3), "bshd_bs2hd").tensors]
    assert_same_bits(results(compiled, leaves), results(step, leaves))


def test_compiled_serving_step():
    def step(arguments, new):
        append(arguments, new)
        return rapt.paged_attention(**arguments, causal=True, return_lse=True)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ([(3, 70), (2, 7), (2, 30)], [(9, 40), (1, 100), (5, 5), (2, 9), (1, 1)]):
        arguments = paged_call(lengths).arguments
        twin = {name: tensor.clone() for name, tensor in arguments.items()}
        new = torch.randn(len(arguments["q"]), 2, 16).half()
        assert_same_bits(compiled(arguments, new), step(twin, new))
        assert_same_bits(arguments["v_cache"], twin["v_cache"])


def test_autocast_narrows_the_inputs_and_widens_their_gradients():
    call = calls.dense(calls.random_sequences([(20, 30)] * 2, "cpu", SMALL._replace(dtype=torch.bfloat16)))
    leaves = {name: call.arguments[name].float().requires_grad_() for name in "qkv"}
    with torch.autocast("cpu", torch.bfloat16):
        out, lse = rapt.attention(**leaves, causal=True, return_lse=True)
        done = gradients.backpropagate(call, out, lse, leaves)
    assert_right(call, done.out, done.lse, causal=True)
    assert {grad.dtype for grad in done.grads.values()} == {torch.float32}
    narrowed = {name: grad.bfloat16() for name, grad in done.grads.items()}
    gradients.assert_right(call, done._replace(grads=narrowed), causal=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_dropout(reentrant):
    call = calls.dense(small([(20, 30)] * 2))

    def step(q, k, v):
        return rapt.attention(q, k, v, causal=True, dropout_p=0.3).square()

    def grads(fn):
        torch.manual_seed(1)
        leaves = gradients.leaves_of(call.arguments).values()
        fn(*leaves).sum().backward()
        return [leaf.grad for leaf in leaves]

    assert_same_bits(grads(lambda *qkv: checkpoint(step, *qkv, use_reentrant=reentrant)), grads(step))


@pytest.mark.parametrize("name", ["out", "workspace", "alibi_slopes"])
def test_what_cannot_go_with_a_gradient_is_refused(name):
    call = calls.dense(small([(5, 9)]))
    given = {
        "out": torch.empty_like(call.arguments["q"]),
        "workspace": torch.empty(1 << 20, dtype=torch.uint8),
        "alibi_slopes": torch.ones(4, requires_grad=True),
    }
    with pytest.raises(rapt.UnsupportedError, match=name):
        rapt.attention(**gradients.leaves_of(call.arguments), **{name: given[name]})


def test_a_second_derivative_is_refused_and_not_silently_zero():
    leaves = gradients.leaves_of(calls.dense(small([(5, 9)])).arguments)
    with pytest.raises((RuntimeError, rapt.UnsupportedError), match=r"twice|second|double"):
        (dq,) = torch.autograd.grad(rapt.attention(**leaves).sum(), leaves["q"], create_graph=True)
        (dq.sum() + leaves["q"].sum()).backward()


def test_changing_an_input_before_backward_is_noticed():
    leaves = gradients.leaves_of(calls.dense(small([(5, 9)])).arguments)
    out = rapt.attention(**leaves)
    leaves["k"].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
