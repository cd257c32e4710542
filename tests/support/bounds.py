"""Checks every address that a kernel reads or writes under Triton's interpreter.

    with bounds.enforced():
        rapt.paged_attention(...)  # raises at the first stray access, before it is made

A pointer must stay on the elements of the very argument that it came from: not the gaps of a strided view, nor a
neighbouring region of the workspace. Its top bits, which no address uses, carry that argument's number.
Outside the interpreter lane this does nothing, so a test can share its code between lanes.
"""

from contextlib import contextmanager

import numpy
import pytest
from interpreter import ACTIVE

ADDRESS_BITS = 48
# A program's loop that never ends loads something in every round.
MOST_ACCESSES_A_PROGRAM = 20_000


def _outside(tensor, offsets):
    """Which byte offsets from the tensor's start lie in none of its elements."""
    if tensor.numel() == 0:
        return numpy.ones_like(offsets, dtype=bool)
    if tensor.is_contiguous():
        return (offsets < 0) | (offsets >= tensor.nbytes)
    axes = sorted(
        (stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if stride and size > 1
    )
    merged, reach = [], 0
    for stride, size in axes:
        if stride <= reach:  # axes that overlap count as one run without gaps
            merged = [(1, reach + (size - 1) * stride + 1)]
        else:
            merged.append((stride, size))
        reach += (size - 1) * stride
    rest = offsets // tensor.itemsize
    for stride, size in reversed(merged):
        rest = rest - numpy.clip(rest // stride, 0, size - 1) * stride
    return rest != 0


class _Watch:
    """Knows the arguments of the launch that is running."""

    def __init__(self, most_accesses):
        self.most_accesses, self.accesses, self.kernel, self.tensors = most_accesses, 0, None, []

    def mark(self, tensor, handle):
        self.tensors.append(tensor)
        handle.data = handle.data | numpy.uint64(len(self.tensors) << ADDRESS_BITS)

    def check(self, verb, pointers, mask):
        """Returns the pointers without their marks."""
        self.accesses += 1
        assert self.accesses <= self.most_accesses, f"a program of {self.kernel} does not seem to end"
        # A mask that was made from a scalar holds integers.
        rest = pointers.data[numpy.broadcast_to(True if mask is None else mask.data != 0, pointers.data.shape)]
        while rest.size:  # one access may reach several arguments
            number = int(rest[0]) >> ADDRESS_BITS
            same = rest >> numpy.uint64(ADDRESS_BITS) == number
            live, rest = rest[same], rest[~same]
            assert 0 < number <= len(self.tensors), f"{self.kernel} {verb} at an address that no argument leads to"
            tensor = self.tensors[number - 1]
            offsets = live.view(numpy.int64) - ((number << ADDRESS_BITS) + tensor.data_ptr())
            width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            stray = _outside(tensor, offsets)
            if width > tensor.itemsize:
                stray |= _outside(tensor, offsets + width - 1)
            assert not stray.any(), (
                f"{self.kernel} {verb} byte {offsets[stray][0]} of a {tensor.dtype} tensor of shape "
                f"{list(tensor.shape)} and strides {list(tensor.stride())}, which is outside it"
            )
        return type(pointers)(pointers.data & numpy.uint64(2**ADDRESS_BITS - 1), pointers.dtype)


@contextmanager
def enforced(most_accesses=MOST_ACCESSES_A_PROGRAM):
    """A stray access or an endless loop raises Triton's `InterpreterError`, around an `AssertionError`."""
    if not ACTIVE:
        yield
        return
    from triton.runtime import interpreter

    watch, builder = _Watch(most_accesses), interpreter.interpreter_builder
    launch, convert, enter = interpreter.GridExecutor.__call__, interpreter._implicit_cvt, builder.set_grid_idx
    load, store = builder.create_masked_load, builder.create_masked_store
    update, swap = builder.create_atomic_rmw, builder.create_atomic_cas

    def launch_watched(executor, /, *args, **kwargs):
        watch.kernel, watch.tensors = executor.fn.__name__, []
        return launch(executor, *args, **kwargs)

    def convert_and_mark(argument):
        converted = convert(argument)
        if hasattr(argument, "data_ptr"):
            watch.mark(interpreter._unwrap_tensor(argument), converted.handle)
        return converted

    def enter_program(*place):
        watch.accesses = 0
        enter(*place)

    accesses = {
        "create_masked_load": lambda at, mask, *a, **k: load(watch.check("reads", at, mask), mask, *a, **k),
        "create_masked_store": lambda at, x, mask, *a: store(watch.check("writes", at, mask), x, mask, *a),
        "create_atomic_rmw": lambda op, at, x, mask, *a: update(op, watch.check("updates", at, mask), x, mask, *a),
        "create_atomic_cas": lambda at, *a: swap(watch.check("updates", at, None), *a),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.GridExecutor, "__call__", launch_watched)
        patch.setattr(interpreter, "_implicit_cvt", convert_and_mark)
        for name, replacement in (accesses | {"set_grid_idx": enter_program}).items():
            patch.setattr(builder, name, replacement)
        yield
