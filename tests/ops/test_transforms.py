"""`torch.func` and batched gradients give what loops over `torch.autograd` give."""

import pytest
import torch
from checks import assert_same_bits
from torch.autograd import forward_ad
from torch.func import functionalize, grad, jacrev, jvp, vjp, vmap
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from traced_calls import CASES

import rapt
from rapt.integrations import pytorch

pytestmark = pytest.mark.training

differentiable = pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.differentiable])


def loss_of(case):
    return lambda *inputs: case.fn(*inputs)[0].square().sum()


def floats(inputs):
    return tuple(i for i, x in enumerate(inputs) if x.is_floating_point())


def by_autograd(loss, inputs):
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    return torch.autograd.grad(loss(*inputs), [x for x in inputs if x.requires_grad])


def stacked(entries, axis=0):
    return tuple(torch.stack(tensors, axis) for tensors in zip(*entries, strict=True))


def attend(q, k, **options):
    return rapt.attention(q, k, k, layout="bhsd", **options)


@differentiable
@pytest.mark.parametrize("around", [lambda fn: fn, functionalize], ids=["plain", "functionalized"])
def test_grad(name, around):
    inputs, loss = CASES[name].inputs(), loss_of(CASES[name])
    assert_same_bits(grad(around(loss), floats(inputs))(*inputs), by_autograd(loss, inputs))


@differentiable
def test_vjp_pulled_back_later_without_grad(name):
    (first, *rest), loss = CASES[name].inputs(), loss_of(CASES[name])
    _, pull_back = vjp(lambda x: loss(x, *rest), first)
    with torch.no_grad():
        gradients = pull_back(torch.ones(()))
    assert_same_bits(gradients, by_autograd(loss, (first, *rest))[:1])


@pytest.mark.parametrize("name", CASES)
def test_vmap_over_every_input(name):
    case = CASES[name]
    entries = [case.inputs() for _ in range(3)]
    assert_close(vmap(case.fn, in_dims=1)(*stacked(entries, 1)), stacked([case.fn(*entry) for entry in entries]))


def test_vmap_over_the_lengths_alone():
    q, lens = torch.randn(2, 2, 5, 16), torch.tensor([[1, 5], [3, 2], [0, 4]])
    assert_same_bits(
        vmap(lambda n: attend(q, q, kv_lens=n))(lens), torch.stack([attend(q, q, kv_lens=n) for n in lens])
    )


def test_vmap_over_what_functions_and_block_masks_capture():
    q = 3 * torch.randn(2, 2, 70, 16)

    def loss(table, mask):
        blocks = rapt.BlockMask.from_dense(mask)
        return attend(q, q.flip(2), score_mod=lambda s, b, h, i, j: s + table[h, j], block_mask=blocks).sin().sum()

    entries = [(torch.randn(2, 70), torch.rand(70, 70) < 0.7) for _ in range(3)]
    assert_close([vmap(grad(loss))(*stacked(entries))], stacked([(grad(loss)(*entry),) for entry in entries]))


@differentiable
def test_per_sample_gradients(name):
    entries, loss = [CASES[name].inputs() for _ in range(3)], loss_of(CASES[name])
    gradients = vmap(grad(loss, floats(entries[0])))(*stacked(entries))
    assert_close(gradients, stacked([by_autograd(loss, entry) for entry in entries]))


@differentiable
def test_batched_incoming_gradients(name):
    first, *rest = CASES[name].inputs()
    out = CASES[name].fn(first.requires_grad_(), *rest)[0]
    incoming = torch.randn(3, *out.shape)
    expected = stacked([torch.autograd.grad(out, first, entry, retain_graph=True) for entry in incoming])
    assert_close(torch.autograd.grad(out, first, incoming, is_grads_batched=True), expected)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("into", "serving")])
def test_functionalize(name):
    inputs = CASES[name].inputs()
    assert_same_bits(functionalize(CASES[name].fn)(*inputs), CASES[name].fn(*inputs))


def summed(fn):
    return lambda *inputs: fn(*inputs).square().sum()


def backward_through_vmap(fn):
    return lambda q, k: by_autograd(summed(vmap(fn, (0, None))), (torch.stack([q, -q]), k))


def backward_through_the_value_of_grad(fn):
    """The inner transform must not hide the call from autograd."""
    return lambda q, k: by_autograd(lambda *xs: torch.func.grad_and_value(summed(fn))(*xs)[1], (q, k))


COMPOSED = {
    "jacrev": lambda fn: jacrev(fn, (0, 1)),
    "backward-through-vmap": backward_through_vmap,
    "backward-through-value": backward_through_the_value_of_grad,
    "compiled-per-sample": lambda fn: (
        lambda q, k: torch.compile(vmap(grad(summed(fn), (0, 1)), (0, None)), fullgraph=True, backend="aot_eager")(
            torch.stack([q, -q]), k
        )
    ),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")  # of PyTorch's own attention
@pytest.mark.parametrize("transform", COMPOSED)
@pytest.mark.parametrize("ours", [attend, lambda q, k: pytorch.scaled_dot_product_attention(q, k, k)])
def test_compositions_equal_sdpa(ours, transform):
    q, k = torch.randn(1, 2, 3, 4), torch.randn(1, 2, 5, 4)
    expected = COMPOSED[transform](lambda q, k: scaled_dot_product_attention(q, k, k))(q, k)
    assert_close(COMPOSED[transform](ours)(q, k), expected)
    torch.compiler.reset()


def test_per_sample_gradients_on_a_gpu(gpu_backend):
    q, k = torch.randn(2, 3, 1, 2, 80, 64, device=gpu_backend.device, dtype=torch.float16)

    def loss(q, k):
        return attend(q, k, causal=True, deterministic=True, pipeline=gpu_backend.name).float().square().sum()

    assert_close(
        vmap(grad(loss, (0, 1)))(q, k), stacked([by_autograd(loss, entry) for entry in zip(q, k, strict=True)])
    )


def test_dropout_follows_the_randomness_of_vmap():
    q = torch.randn(1, 2, 9, 16).expand(2, -1, -1, -1, -1)

    def dropped(**options):
        return vmap(lambda x: attend(x, x, dropout_p=0.5), **options)(q)

    assert torch.equal(*dropped(randomness="same"))
    assert not torch.equal(*dropped(randomness="different"))
    with pytest.raises(RuntimeError, match="randomness"):
        dropped()


def dual(q):
    with forward_ad.dual_level():
        return attend(forward_ad.make_dual(q, q), q)


REFUSED = {
    "jvp": (lambda q: jvp(attend, (q, q), (q, q)), "forward-mode"),
    "dual": (dual, "forward-mode"),
    "jvp-of-vmap": (lambda q: jvp(vmap(attend), (q[None], q[None]), (q[None], q[None])), "forward-mode"),
    "hessian": (lambda q: torch.func.hessian(summed(attend))(q, q), "forward-mode"),
    "grad-of-grad": (lambda q: grad(summed(grad(summed(attend))))(q, q), "double backward"),
    "mapped-slopes": (
        lambda q: vmap(lambda s: attend(q, q, alibi_slopes=s))(torch.ones(3, 2, requires_grad=True)),
        "alibi_slopes requires grad",
    ),
    "mapped-out": (
        lambda q: vmap(lambda x, out: attend(x, q, out=out))(q[None].requires_grad_(), q[None].clone()),
        "requires grad",
    ),
    "shared-out": (lambda q: vmap(lambda x: attend(x, q, out=torch.empty(q.shape)))(q[None]), "out .* not mapped"),
    "empty-axis": (lambda q: vmap(attend)(q[None][:0], q[None][:0]), "empty axis"),
}


@pytest.mark.filterwarnings(r"ignore:`torch\.jit\.script` is deprecated")  # forward mode loads scripts
@pytest.mark.parametrize("what", REFUSED)
def test_what_cannot_work_is_refused(what):
    step, cause = REFUSED[what]
    with pytest.raises(ValueError, match=cause):
        step(torch.randn(1, 2, 3, 4))


@pytest.mark.filterwarnings(r"ignore:`torch\.jit\.script` is deprecated")
def test_forward_mode_may_pass_a_call_by():
    q = torch.randn(1, 2, 3, 4)
    _, tangent = jvp(lambda x: x * attend(q, q), (q,), (torch.ones_like(q),))
    assert_same_bits(tangent, attend(q, q))
