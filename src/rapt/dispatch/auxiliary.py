"""The pipelines of `merge` and `append_kv`: a portable kernel and a PyTorch routine for each."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Protocol, TypeVar

import torch

from rapt.dispatch.reference import NOT_ON_A_GPU
from rapt.kernels.portable.forward.config import HAS_COMPILER
from rapt.problem.append import Append
from rapt.problem.errors import UnsupportedError
from rapt.problem.hardware import Hardware
from rapt.problem.merge import Merge, Part
from rapt.reference.append import append as torch_append
from rapt.reference.merge import merge as torch_merge
from rapt.runtime.workspace import Workspace

# The merge kernel is unrolled over its parts, so this bounds its arguments and how often it is compiled.
PARTS_PER_LAUNCH = 8


class MergePipeline(NamedTuple):
    name: str
    lay_out: Callable[[Merge, Workspace], Part | None]
    launch: Callable[[Merge, Part | None, Part], None]  # the call, its scratch, the result


class AppendPipeline(NamedTuple):
    name: str
    launch: Callable[[Append], None]


def _lay_out_running_merge(call: Merge, workspace: Workspace) -> Part | None:
    """Parts that take several launches are folded into one in fp32, so that the result is rounded only once."""
    if len(call.parts) <= PARTS_PER_LAUNCH:
        return None
    shape = call.parts[0].out.shape
    return Part(workspace.take("out", shape, torch.float32), workspace.take("lse", shape[:-1], torch.float32))


def _portable_merge(call: Merge, running: Part | None, result: Part) -> None:
    from rapt.kernels.portable.merge.kernel import merge

    parts = call.parts
    while running is not None and len(parts) > PARTS_PER_LAUNCH:
        merge(parts[:PARTS_PER_LAUNCH], running)
        parts = (running, *parts[PARTS_PER_LAUNCH:])
    merge(parts, result)


def _portable_append(call: Append) -> None:
    from rapt.kernels.portable.cache.append import append

    append(call)


MERGE = (
    MergePipeline("portable.merge", _lay_out_running_merge, _portable_merge),
    MergePipeline("torch.merge", lambda call, workspace: None, lambda call, _, result: torch_merge(call.parts, result)),
)
APPEND = (AppendPipeline("portable.append", _portable_append), AppendPipeline("torch.append", torch_append))


class _Named(Protocol):
    @property
    def name(self) -> str: ...


Auxiliary = TypeVar("Auxiliary", bound=_Named)


def choose(
    pipelines: tuple[Auxiliary, ...], hardware: Hardware, forced: str | None
) -> tuple[Auxiliary, dict[str, str]]:
    """The first pipeline that runs on this hardware, and why each of the others was not taken."""
    index, rejected = _choose(tuple(pipeline.name for pipeline in pipelines), hardware, forced)
    return pipelines[index], rejected


@cache
def _choose(names: tuple[str, ...], hardware: Hardware, forced: str | None) -> tuple[int, dict[str, str]]:
    candidates = [name for name in names if forced in (None, name, _backend(name))]
    if not candidates:
        known = ", ".join(sorted({*names, *map(_backend, names)}))
        error = UnsupportedError if forced == "hopper" else ValueError
        raise error(f"pipeline is {forced!r}; for this call it must be None or one of {known}")
    obstacles = {name: _obstacle(name, hardware, forced) for name in names}
    chosen = next((name for name in candidates if obstacles[name] is None), None)
    if chosen is None:
        reasons = "".join(f"\n  {name}: {obstacles[name]}" for name in candidates)
        subject = "no pipeline can" if forced is None else f"pipeline={forced!r} cannot"
        raise UnsupportedError(f"{subject} run this call on {hardware.arch}:{reasons}")
    passed_over = f"{chosen} is preferred" if forced is None else f"pipeline={forced!r} was asked for"
    return names.index(chosen), {name: obstacles[name] or passed_over for name in names if name != chosen}


def _backend(name: str) -> str:
    return name.partition(".")[0]


def _obstacle(name: str, hardware: Hardware, forced: str | None) -> str | None:
    if _backend(name) == "torch":
        return NOT_ON_A_GPU.reason if hardware.is_gpu and forced is None else None
    if not hardware.has_triton:
        return "needs Triton, which is not installed"
    if not hardware.is_gpu and hardware.arch != "interpreter":
        return "needs an NVIDIA or AMD GPU, or TRITON_INTERPRET=1"
    return None if HAS_COMPILER.holds(None, hardware) else HAS_COMPILER.explain(None, hardware)
