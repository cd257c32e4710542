"""The kernels, and their host version."""

from importlib import import_module
from typing import Any

from rapt.dispatch.impl import Impl, Rule
from rapt.dispatch.reference import reference_impl
from rapt.dispatch.registry import Registry
from rapt.kernels.portable.architectures import COMPILES
from rapt.schedule.assign.host import assign_on_host


def _late(name: str) -> Any:
    """A function of `launch.py`, which imports Triton."""
    return lambda *arguments: getattr(import_module(f"{__package__}.launch"), name)(*arguments)


_NOT_ON_A_GPU = Rule(lambda _, hardware: not hardware.is_gpu, "would wait for the GPU to read the lengths")
ASSIGN = Registry(
    Impl("portable.assign", _late("launch"), rules=COMPILES, configure=_late("configure"), lay_out=_late("lay_out")),
    reference_impl("assign", assign_on_host)._replace(preferences=(_NOT_ON_A_GPU,)),
)
