"""The watch over addresses in the interpreter sees each kind of stray access."""

import bounds
import pytest
import torch

pytestmark = pytest.mark.interpreter

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def copy_one(tensors, source, target, wanted):
    value = tl.load(tensors[0] + source, wanted != 0, 0.0)
    tl.store(tensors[1] + target, value, wanted != 0)


@triton.jit
def wait_for_zero(flag):
    while tl.load(flag) != 0:
        pass


def test_only_an_argument_s_own_elements_are_allowed():
    storage = torch.arange(64.0)
    gapped, neighbour = storage[8:32].view(3, 8)[:, :5], storage[32:36]
    with bounds.enforced():
        copy_one[(1,)]((gapped, neighbour), 20, 3, 1)
        copy_one[(1,)]((gapped, neighbour), -99, 99, 0)
        assert neighbour.tolist() == [32, 33, 34, 28]
        before = storage.clone()
        for source, target, message in (
            (-1, 0, "reads byte -4"),
            (5, 0, "reads byte 20"),  # between two rows
            (24, 0, "reads byte 96"),  # in the other argument
            (0, 4, "writes byte 16"),
            (2**50, 0, "no argument"),
        ):
            with pytest.raises(triton.runtime.errors.InterpreterError, match=message):
                copy_one[(1,)]((gapped, neighbour), source, target, 1)
    assert torch.equal(storage, before)


def test_an_endless_loop_is_stopped():
    with bounds.enforced(most_accesses=50), pytest.raises(triton.runtime.errors.InterpreterError, match="not seem"):
        wait_for_zero[(1,)](torch.ones(1))
