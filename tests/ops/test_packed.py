"""`rapt.packed_attention`: every layout, read in place, with one gradient for each packed tensor."""

import calls
import gradients
import packing
import pytest
import torch
from calls import Geometry
from checks import assert_right, dirty_allocations

import rapt

pytestmark = pytest.mark.training

UNGROUPED = Geometry(4, 4, dtype=torch.bfloat16)


def check_packed(backend, layout, lengths, geometry, pad=None):
    packed = packing.pack(calls.random_sequences(lengths, backend.device, geometry), layout, pad=pad)
    leaves = [tensor.requires_grad_() for tensor in packed.tensors]
    options = {"causal": True, "deterministic": False, "return_lse": True, "pipeline": backend.name}
    with dirty_allocations():
        out, lse = rapt.packed_attention(*leaves, layout=layout, **packed.metadata, **options)
        out_grad = gradients.incoming(packed.queries, out)
        grads = packed.unstacked(torch.autograd.grad(out, leaves, out_grad))
    assert_right(packed.queries, out.detach(), lse.detach(), causal=True)
    done = gradients.Pass(out, lse, out_grad, None, grads)
    gradients.assert_right(packed.queries, done, keys=packed.keys, causal=True)


@pytest.mark.parametrize("layout", packing.LAYOUTS)
def test_every_layout_with_padding(torch_backend, layout):
    # Axes of 3 and of 2 entries could be taken for the stacking axis.
    if "3" in layout:
        check_packed(torch_backend, layout, [(3, 3), (0, 0), (2, 2)], Geometry(3, 3, 16), pad=0)
    else:
        check_packed(torch_backend, layout, [(5, 9), (7, 2)], Geometry(4, 2, 16), pad=2)


@pytest.mark.parametrize("layout", ["bs3hd", "sb3hd", "bsh3d", "sbh3d"])
def test_q_k_and_v_in_one_tensor(gpu_backend, layout):
    check_packed(gpu_backend, layout, [(272, 272)] * 3, UNGROUPED)


@pytest.mark.parametrize("layout", [layout for layout in packing.LAYOUTS if "3" not in layout])
def test_q_apart(gpu_backend, layout):
    if not layout.startswith("thd"):
        check_packed(gpu_backend, layout, [(144, 272)] * 3, calls.DEFAULT)
    else:
        # Keys that are a padded batch need no lengths if all are as long.
        keys = (272, 272, 272) if "s" in layout else (272, 5, 130)
        check_packed(gpu_backend, layout, list(zip((144, 0, 150), keys, strict=True)), calls.DEFAULT)


def test_the_gradient_goes_straight_into_the_packed_tensor():
    qkv = torch.randn(2, 5, 3, 2, 16, requires_grad=True)
    out = rapt.packed_attention(qkv, layout="bs3hd")
    (source,) = (node for node, _ in out.grad_fn.next_functions if node is not None)
    assert source.variable is qkv


@pytest.mark.parametrize(
    ("shapes", "arguments", "named"),
    [
        ([(2, 5, 3, 2, 16)], {"layout": "b3shd"}, "layout"),
        ([(2, 5, 2, 3, 16)], {"layout": "bs3hd"}, "qkv"),
        ([(2, 5, 3, 2, 16)] * 2, {"layout": "bs3hd"}, "tensors"),
        ([(2, 5, 2, 16), (2, 5, 3, 2, 16)], {"layout": "bshd_bs2hd"}, "kv"),
        ([(5, 3, 2, 16)], {"layout": "t3hd"}, "q_offsets"),
        ([(2, 5, 3, 2, 16)], {"layout": "bs3hd", "q_offsets": calls.ints([0, 5, 10], "cpu")}, "q_offsets"),
    ],
)
def test_bad_arguments_are_named(shapes, arguments, named):
    with pytest.raises((ValueError, TypeError), match=named):
        rapt.packed_attention(*map(torch.zeros, shapes), **arguments)
