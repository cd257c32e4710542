"""The implementation record of a kernel that has no config and no scratch."""

from importlib import import_module
from typing import Any

from rapt.dispatch.impl import Impl
from rapt.kernels.portable.architectures import COMPILES


def plain_impl(name: str, module: str, function: str) -> Impl:
    """The launcher, which takes only the problem, is imported from this package at its first use."""

    def launch(problem: Any, *_: Any) -> None:
        getattr(import_module(f"{__package__}.{module}"), function)(problem)

    return Impl(f"portable.{name}", launch, rules=COMPILES)
