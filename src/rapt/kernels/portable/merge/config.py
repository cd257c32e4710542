"""The launches and the scratch of a merge."""

import torch

from rapt.dispatch.impl import Impl
from rapt.kernels.portable.architectures import COMPILES
from rapt.problem.merge import Merge, Part
from rapt.runtime.workspace import Workspace

# The merge kernel is unrolled over its parts, so this bounds its arguments and how often it is compiled.
PARTS_PER_LAUNCH = 8


def _lay_out(call: Merge, config: None, workspace: Workspace) -> Part | None:
    """Parts that take several launches are combined into one in fp32, so that the result is rounded only once."""
    if len(call.parts) <= PARTS_PER_LAUNCH:
        return None
    shape = call.parts[0].out.shape
    return Part(workspace.take("out", shape, torch.float32), workspace.take("lse", shape[:-1], torch.float32))


def _launch(call: Merge, config: None, running: Part | None, result: Part) -> None:
    from rapt.kernels.portable.merge.kernel import merge

    parts = call.parts
    while running is not None and len(parts) > PARTS_PER_LAUNCH:
        merge(parts[:PARTS_PER_LAUNCH], running)
        parts = (running, *parts[PARTS_PER_LAUNCH:])
    merge(parts, result)


MERGE = Impl("portable.merge", _launch, rules=COMPILES, lay_out=_lay_out)
