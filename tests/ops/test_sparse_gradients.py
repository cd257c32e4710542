"""Sparse attention's backward pass, and its operators."""

import math
from functools import partial

import bounds
import checks
import pytest
import sparse_calls
import torch
from sparse_calls import check_gradients, from_lists, random_call
from test_operators import OperatorCalls

import rapt

pytestmark = pytest.mark.training


def with_sinks(call):
    q = call.arguments["q"]
    return call.replace(sinks=torch.randn(q.shape[1], device=q.device))


@pytest.mark.parametrize("deterministic", [False, True])
def test_every_gradient(general_backend, deterministic):
    call = random_call([40, 0, 3], general_backend.device, heads=34, dim=80, page_size=6, extra_rows=24)
    check_gradients(general_backend, with_sinks(call), v_dim=64, softcap=5.0, deterministic=deterministic)


@pytest.mark.parametrize(("dim", "v_dim", "dtype"), [(80, 72, torch.bfloat16), (200, 130, torch.float32)])
def test_odd_geometry(general_backend, dim, v_dim, dtype):
    call = random_call([20, 0, 3], general_backend.device, heads=3, dim=dim, dtype=dtype, ragged=False)
    check_gradients(general_backend, call, sparse_calls.random_incoming(call.replace(v_dim=v_dim), False), v_dim=v_dim)


@pytest.mark.parametrize("dim", [512, 576])
def test_deepseek_sizes(native_backend, dim):
    call = random_call([640, 17, 130], native_backend.device, heads=64, dim=dim, dtype=torch.bfloat16, rows=2000)
    check_gradients(native_backend, with_sinks(call), v_dim=512)


def everything(device, dtype):
    """Lists on both sides of a block's end, and a second tile of heads that is nearly empty."""
    storage = {"rows": 300, "page_size": 6, "extra_rows": 24, "index_dtype": torch.int64}
    call = random_call([200, 0, 1, 64, 65], device, heads=70, dim=576, dtype=dtype, **storage)
    return with_sinks(call).replace(v_dim=512, softcap=5.0)


@pytest.mark.parametrize(("deterministic", "dtype"), [(False, torch.float16), (True, torch.bfloat16)])
def test_every_gradient_of_latent_rows(gpu_backend, deterministic, dtype):
    check_gradients(gpu_backend, everything(gpu_backend.device, dtype), deterministic=deterministic)


@pytest.mark.parametrize(("scale", "size"), [(1.0, 1.0), (2.0**-14, 2.0**-7)], ids=["peaked", "faint"])
def test_extreme_scales(gpu_backend, scale, size):
    """A faint dS would underflow fp16 if it took the scale before it was rounded."""
    call = random_call([200, 3, 70], gpu_backend.device, heads=64, dim=576, rows=300)
    incoming = [size * given for given in sparse_calls.random_incoming(call.replace(v_dim=512))]
    call.arguments["q"] *= max(1, 2**-6 / scale)
    check_gradients(gpu_backend, call, incoming, v_dim=512, scale=scale)


def gradients_of(q, kv, indices, incoming, **options):
    leaves = q.detach().requires_grad_(), kv.detach().requires_grad_()
    return torch.autograd.grad(rapt.sparse_attention(*leaves, indices, **options), leaves, incoming)


def assert_rows_agree(found, q, kv, indices, incoming):
    """Each token's gradient and each row's, to within a part of its own size."""
    expected = gradients_of(q.float(), kv.float(), indices, incoming.float(), pipeline="torch")
    for grad, reference in zip(found, expected, strict=True):
        errors, sizes = (x.double().flatten(1).norm(dim=1) for x in (grad - reference, reference))
        assert (errors / sizes).max() < torch.finfo(q.dtype).eps


def test_many_tokens_add_to_the_same_rows(gpu_backend):
    """More programs than run at once. Some entries are past the pool, and so no rows."""
    q, kv, incoming = (torch.randn(*shape, 512, device="cuda").bfloat16() for shape in ((600, 64), (500,), (600, 64)))
    indices = torch.randint(-1, 520, (600, 200), device="cuda", dtype=torch.int32)
    order, attend = torch.randperm(600), partial(gradients_of, pipeline=gpu_backend.name)
    fixed = attend(q, kv, indices, incoming, deterministic=True)
    shuffled = attend(q[order], kv, indices[order], incoming[order], deterministic=True)
    checks.assert_same_bits(fixed[0][order], shuffled[0])
    checks.assert_same_bits(fixed[1], shuffled[1])
    for found in (fixed, attend(q, kv, indices, incoming)):
        assert_rows_agree(found, q, kv, indices, incoming)


@pytest.mark.parametrize("deterministic", [False, True])
def test_rows_whose_gradients_differ_in_size(gpu_backend, deterministic):
    """Each token has 70 rows of its own, and all share the last 30."""
    q, kv, incoming = (torch.randn(*shape, 512, device="cuda").bfloat16() for shape in ((16, 64), (1150,), (16, 64)))
    incoming *= 2.0 ** torch.arange(-80, 80, 10, device="cuda")[:, None, None]
    rows = torch.arange(1150, device="cuda", dtype=torch.int32)
    indices = torch.cat([rows[:-30].view(16, 70), rows[-30:].expand(16, 30)], 1)
    options = {"pipeline": gpu_backend.name, "deterministic": deterministic}
    assert_rows_agree(gradients_of(q, kv, indices, incoming, **options), q, kv, indices, incoming)


def test_a_token_with_no_rows_passes_on_nothing(general_backend):
    check_no_rows(general_backend, random_call([5, 4], general_backend.device, ragged=False))


def test_a_token_with_no_wide_rows_passes_on_nothing(gpu_backend):
    check_no_rows(gpu_backend, random_call([5, 4], "cuda", heads=64, dim=512, dtype=torch.bfloat16, ragged=False))


def check_no_rows(backend, call):
    call = from_lists([call.lists[0], [-1] * 5], call.arguments["q"], call.arguments["kv"], ragged=False)
    incoming = sparse_calls.random_incoming(call)
    clean = check_gradients(backend, call, incoming)
    for given in incoming:
        given[1] = math.nan
    for name, grad in sparse_calls.gradients(backend, call, incoming).items():
        torch.testing.assert_close(grad, clean[name])


def test_incoming_gradients_whose_values_are_not_in_memory(general_backend):
    """PyTorch passes on lazy negations, and gives `sgn` a gradient of zeros that has no address."""
    call = random_call([5, 4], general_backend.device)
    incoming = [given.contiguous() for given in sparse_calls.random_incoming(call)]
    zeros = [torch._efficientzerotensor(given.shape, dtype=given.dtype, device=given.device) for given in incoming]
    with bounds.enforced():
        check_gradients(general_backend, call, [torch._neg_view(given) for given in incoming])
        assert not any(grad.any() for grad in sparse_calls.gradients(general_backend, call, zeros).values())


def test_tied_huge_scores_share_the_gradient(torch_backend):
    """Beside 2**30, the LSE has no room for the log of the two rows and the sink."""
    q = torch.full((1, 1, 1), 2.0**15, device=torch_backend.device)
    call = from_lists([[0, 1]], q, q.new_full((2, 1), 2.0**15)).replace(sinks=q.new_full((1,), 2.0**30))
    grads = sparse_calls.gradients(torch_backend, call, (torch.zeros_like(q), q.new_full((1, 1), 3.0)))
    torch.testing.assert_close(grads["sinks"], q.new_ones(1))
    torch.testing.assert_close(grads["kv"], q.new_full((2, 1), 2.0**15))


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_fixed_point_sums_follow_each_row_s_magnitude(general_backend, size):
    """With one row a token, a row's gradient is the sum of its tokens' incoming ones."""
    q = torch.zeros(4, 1, 16, device=general_backend.device)
    call = from_lists([[0], [0], [1], [2]], q, q.new_ones(4, 16)).replace(deterministic=True)
    incoming = torch.tensor([size, 2 * size, 1, math.nan]).to(q)[:, None, None].expand_as(q)
    d_kv = sparse_calls.gradients(general_backend, call, (incoming,))["kv"]
    expected = torch.tensor([3 * size, 1, math.nan, 0]).to(q)[:, None].expand_as(d_kv)
    torch.testing.assert_close(d_kv, expected, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("deterministic", [True, None], ids=["asked", "pytorchs-setting"])
def test_deterministic_sums_do_not_depend_on_the_order_of_tokens(kernel_device, deterministic, request):
    request.addfinalizer(partial(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode()))
    torch.set_deterministic_debug_mode("default" if deterministic else "error")
    tokens = 12 if kernel_device.type == "cpu" else 2048
    q, kv, incoming = (
        torch.randn(shape, device=kernel_device) for shape in ((tokens, 2, 16), (3, 16), (tokens, 2, 16))
    )
    indices, kv = torch.tensor([0, 1, 2], device=kernel_device).expand(tokens, 3), kv.requires_grad_()

    def row_gradients(order):
        out = rapt.sparse_attention(q[order], kv, indices, deterministic=deterministic)
        return torch.autograd.grad(out, kv, incoming[order])[0]

    checks.assert_same_bits(row_gradients(torch.randperm(tokens)), row_gradients(torch.arange(tokens)))


def test_no_tokens(general_backend):
    call = random_call([3], general_backend.device, ragged=False)
    call = with_sinks(call.replace(q=call.arguments["q"][:0], indices=call.arguments["indices"][:0]))
    grads = sparse_calls.gradients(general_backend, call, sparse_calls.random_incoming(call))
    assert (grads["kv"] == 0).all() and (grads["sinks"] == 0).all()


def clean_arguments(tokens=3):
    q, kv, extra_kv, sinks = (torch.randn(shape, requires_grad=True) for shape in ((tokens, 2, 8), (5, 8), (2, 8), 2))
    return {"q": q, "kv": kv, "extra_kv": extra_kv, "sinks": sinks, "indices": torch.randint(-1, 7, (tokens, 4))}


def test_operators_pass_opcheck():
    with OperatorCalls() as calls:
        rapt.sparse_attention(**clean_arguments(), v_dim=6, softcap=3.0)
    ((operator, flat, _),) = calls.seen
    torch.library.opcheck(operator, flat)


def test_compiles_whole_with_dynamic_lengths():
    compiled = torch.compile(rapt.sparse_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 9):
        arguments = clean_arguments(tokens)
        leaves = [arguments[name] for name in sparse_calls.DIFFERENTIABLE]
        outs = [attend(**arguments, v_dim=6) for attend in (compiled, rapt.sparse_attention)]
        torch.testing.assert_close(*[(out, *torch.autograd.grad(out.square().sum(), leaves)) for out in outs])


def test_autocast_and_double_backward():
    arguments = clean_arguments()
    with torch.autocast("cpu", torch.bfloat16):
        out = rapt.sparse_attention(**arguments)
    assert out.dtype == torch.bfloat16
    (d_q,) = torch.autograd.grad(out.square().sum(), arguments["q"], create_graph=True)
    with pytest.raises(rapt.UnsupportedError, match="double backward"):
        d_q.sum().backward()


def test_one_key_beside_a_faint_sink(general_backend):
    """The key's weight is nearly 1, so its gradient is the small difference of two large terms."""
    call = sparse_calls.random_call([1, 1], general_backend.device, heads=3, dim=64)
    call.arguments["q"] /= 8
    sinks = torch.full((3,), -3.0, device=general_backend.device)
    check_gradients(general_backend, call, sparse_calls.random_incoming(call, False), sinks=sinks)
