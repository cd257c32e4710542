"""Runs the Hopper kernels on CPU tensors, on top of Triton's interpreter, which has no Gluon.

    with emulated_h100():
        rapt.attention(q, k, v, pipeline="hopper")

It models partitions, shared memory, barriers, asynchronous copies and products, each in its least kind order: a copy
spoils its target at once and lands only when no partition can run, and a product reads its operands both when it starts
and when it is waited for. So it finds wrong addresses, wrong phases, races between partitions and deadlocks.

It knows nothing of layouts, registers, fences, the warps within a partition or the compiler, and it replaces inline
assembly by what that is meant to do. It is no substitute for a run on a GPU.
"""

from contextlib import contextmanager

import pytest

from rapt.problem.hardware import TARGETS, standing_in


@contextmanager
def emulated_h100(processors=3):
    """For the interpreter lane, and for fp16: the interpreter's bf16 arithmetic is wrong."""
    import triton.language as tl
    from triton.experimental.gluon._runtime import GluonJITFunction

    from emulator import language, translation

    with pytest.MonkeyPatch.context() as patch, standing_in(TARGETS["sm90"]._replace(processors=processors)):
        patch.setattr(GluonJITFunction, "run", translation.launch)
        patch.setattr(tl, "inline_asm_elementwise", language.inline_asm_elementwise)
        patch.setattr(tl.block_type, "layout", None, raising=False)
        yield
