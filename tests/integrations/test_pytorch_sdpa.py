"""`rapt.integrations.pytorch.scaled_dot_product_attention` against PyTorch's own, in fp64."""

import inspect

import numpy
import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import rapt
from rapt.integrations.pytorch import scaled_dot_product_attention as sdpa

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def check(tensors, mask=None, exact_mask=None, **options):
    """The output, and the gradients of all that is a float."""
    given = [x.requires_grad_() for x in (*tensors, mask) if type(x) is torch.Tensor and x.is_floating_point()]
    exact = [x.detach().cpu().double().requires_grad_() for x in given]
    if exact_mask is None and mask is not None:
        exact_mask = exact[3] if len(exact) == 4 else mask.cpu()
    out = sdpa(*tensors, mask, **options)
    with sdpa_kernel(SDPBackend.MATH):
        expected = functional.scaled_dot_product_attention(*exact[:3], exact_mask, **options)
    grad = torch.randn_like(expected)
    got = out, *torch.autograd.grad(out, given, grad.to(out))
    wanted = expected, *torch.autograd.grad(expected, exact, grad)
    torch.testing.assert_close([x.cpu().double() for x in got], list(wanted), atol=2e-5, rtol=2e-5)


def random(q_axes, k_axes, v_axes, device="cpu", queries=5, keys=7):
    shapes = (*q_axes, queries, 16), (*k_axes, keys, 16), (*v_axes, keys, 8)
    return [torch.randn(shape, device=device) for shape in shapes]


def test_the_signature_is_pytorch_s():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    theirs = [
        (a.name, a.kwarg_only, a.default_value if a.has_default_value() else inspect.Parameter.empty) for a in schema
    ]
    assert [
        (p.name, p.kind is p.KEYWORD_ONLY, p.default) for p in inspect.signature(sdpa).parameters.values()
    ] == theirs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("axes", "enable_gqa"),
    [
        (((), (), ()), False),
        (((3,), (3,), (3,)), False),
        (((2, 4), (2, 4), (2, 4)), False),
        (((2, 3, 2), (2, 3, 2), (2, 3, 2)), False),
        (((2, 4), (1, 1), (4,)), False),
        (((1,), (2, 4), ()), False),
        (((2, 1, 2), (3, 1), (1, 3, 2)), False),
        (((2, 4), (2, 2), (2, 2)), True),
        (((2, 6), (1, 2), (2, 3)), True),
        (((4,), (2,), (1,)), True),
    ],
    ids=str,
)
def test_leading_axes_broadcast(axes, enable_gqa, device):
    check(random(*axes, device), is_causal=True, enable_gqa=enable_gqa, scale=0.4)


@pytest.mark.parametrize(("queries", "keys"), [(7, 3), (1, 6), (0, 4), (4, 0)])
def test_causal_is_top_left_at_any_lengths(queries, keys):
    tensors = random((2, 2), (2, 2), (2, 2), queries=queries, keys=keys)
    if queries and keys:
        check(tensors, is_causal=True)
    else:
        assert torch.equal(sdpa(*tensors, is_causal=True), torch.zeros(2, 2, queries, 8))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("boolean", [True, False])
@pytest.mark.parametrize("shape", [(7,), (5, 7), (2, 5, 1), (3, 1, 1, 7), (2, 1, 2, 5, 7), (1, 1, 1, 5, 7)], ids=str)
def test_masks_and_their_gradients(shape, boolean, device):
    mask = torch.randn(shape, device=device)
    mask = mask > -0.3 if boolean else mask.masked_fill(mask < -0.8, -torch.inf)
    check(random(*[(2, 3, 2)] * 3, device), mask)


def test_a_row_of_the_lowest_float_averages_the_values_as_in_pytorch(device):
    tensors, mask = random((2,), (2,), (2,), device), torch.zeros(5, 7, device=device)
    mask[1], mask[2, :3] = torch.finfo().min, torch.finfo().min
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(sdpa(*tensors, mask), functional.scaled_dot_product_attention(*tensors, mask))


@pytest.mark.parametrize(("corner", "diagonal"), [("causal_upper_left", 0), ("causal_lower_right", 2)])
def test_causal_objects_build_no_mask(corner, diagonal, monkeypatch):
    from torch.nn.attention import bias

    monkeypatch.setattr(bias.CausalBias, "_materialize", None)
    tensors = random((2, 2), (2, 2), (2, 2))
    check(tensors, getattr(bias, corner)(5, 7), torch.ones(5, 7, dtype=torch.bool).tril(diagonal))
    with pytest.raises(ValueError, match="over 5 queries and 6 keys"):
        sdpa(*tensors, getattr(bias, corner)(5, 6))
    with pytest.raises(ValueError, match="only one of the two"):
        sdpa(*tensors, getattr(bias, corner)(5, 7), is_causal=True)


@pytest.mark.parametrize("boolean", [True, False])
def test_a_mask_and_is_causal_both_apply_as_in_pytorch_s_fused_kernels(boolean):
    q, k, _ = random((2, 2), (2, 2), (2, 2))
    mask = torch.arange(7)[None] % 3 != 1 if boolean else torch.randn(5, 7)
    causal = torch.ones(5, 7, dtype=torch.bool).tril()  # the newest releases refuse to be given both
    both = mask & causal if boolean else mask.masked_fill(~causal, -torch.inf)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        expected = functional.scaled_dot_product_attention(q, k, k, both)
    torch.testing.assert_close(sdpa(q, k, k, mask, is_causal=True), expected)


def test_a_transformer_s_call_takes_hopper_in_place_and_keeps_its_layout(monkeypatch):
    attention, seen = rapt.attention, []

    def recording(*tensors, **options):
        seen.append(([x.data_ptr() for x in tensors], rapt.explain(attention, *tensors, **options, target="sm90")))
        return attention(*tensors, **options)

    monkeypatch.setattr(rapt, "attention", recording)
    tensors = [torch.randn(2, 9, heads, 64, dtype=torch.bfloat16).transpose(1, 2) for heads in (4, 2, 2)]
    out = sdpa(*tensors, is_causal=True, enable_gqa=True)
    ((addresses, report),) = seen
    assert addresses == [x.data_ptr() for x in tensors] and out.stride() == tensors[0].stride()
    assert (report.pipeline, report.backward_pipeline) == ("hopper.whole_k", "hopper.backward")
    check([x.float() for x in tensors], is_causal=True, enable_gqa=True)


def test_symbolic_trace():
    program, x = torch.fx.symbolic_trace(lambda q: sdpa(q, q, q, is_causal=True)), torch.randn(2, 3, 5, 8)
    torch.testing.assert_close(program(x), functional.scaled_dot_product_attention(x, x, x, is_causal=True))


def test_dropout_and_autocast():
    q, k, _ = random((8, 4), (8, 4), (8, 4))
    weights, kept = (sdpa(q, k, torch.eye(7), dropout_p=p) for p in (0.0, 0.25))
    assert 0.2 < (kept == 0).float().mean() < 0.3
    torch.testing.assert_close(kept[kept != 0], weights[kept != 0] / 0.75)
    assert not sdpa(q, k, torch.eye(7), dropout_p=1.0).any()
    with torch.autocast("cpu", torch.bfloat16):
        assert sdpa(q, k.half(), torch.eye(7)).dtype == torch.bfloat16


@pytest.mark.parametrize("held", [torch.tensor, numpy.float32])
def test_numbers_may_be_tensors_or_numpy_values(held):
    tensors = random((2, 4), (2, 4), (2, 4))
    assert torch.equal(sdpa(*tensors, dropout_p=held(0.0), scale=held(0.75)), sdpa(*tensors, scale=0.75))


def test_it_compiles_whole():
    tensors, mask = random((2, 1, 4), (3, 2), (3, 2)), torch.randn(3, 1, 5, 7)
    compiled = torch.compile(sdpa, fullgraph=True, backend="eager")
    assert torch.equal(compiled(*tensors, mask, enable_gqa=True), sdpa(*tensors, mask, enable_gqa=True))


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"attn_mask": torch.ones(3, 2, 4, 5, 7)}, ValueError, r"attn_mask has shape \[3, 2, 4, 5, 7\]"),
        ({"attn_mask": torch.ones(5, 7, dtype=torch.long)}, TypeError, "attn_mask has dtype"),
        ({"attn_mask": "causal"}, TypeError, "attn_mask is 'causal'"),
        ({"key": torch.ones(2, 2, 7, 16)}, ValueError, "enable_gqa=True"),
        ({"key": torch.ones(2, 3, 7, 16), "enable_gqa": True}, ValueError, "key 3"),
        ({"key": torch.ones(7, 16), "enable_gqa": True}, ValueError, "with enable_gqa"),
        ({"query": torch.ones(16)}, ValueError, r"query has shape \[16\]"),
        ({"value": torch.ones(2, 4, 7, 8, dtype=torch.float64)}, TypeError, "value has dtype"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        ({"is_causal": 1}, TypeError, "is_causal is 1"),
    ],
)
def test_bad_arguments(changes, kind, message):
    with pytest.raises(kind, match=message):
        sdpa(**dict(zip(("query", "key", "value"), random((2, 4), (2, 4), (2, 4)), strict=True)) | changes)
