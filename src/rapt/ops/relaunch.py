"""Turns a recorded launch into a function of the call's addresses, which goes straight to Triton's launcher."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import Tensor

from rapt.recording import Launch

# Finds a tensor among the call's addresses: which one, and how many bytes after it. None if it is not there.
Locator = Callable[[Tensor], tuple[int, int] | None]
Relaunch = Callable[[list[int], int], None]  # takes the addresses and a stream


class Unlocated(Exception):
    """A launch took a tensor that a replay would not have."""


class _Descriptor:
    """As much of a TMA descriptor as the launcher reads. It stands for its own base, and so holds no tensor."""

    def __init__(self, fields: dict[str, Any], address: int) -> None:
        self.__dict__.update(fields)
        self._address = address

    @property
    def base(self) -> "_Descriptor":
        return self

    def data_ptr(self) -> int:
        return self._address


def _source(value: Any, locate: Locator, constants: list[Any]) -> str | None:
    """An expression in `addresses` and `constants`, or None for a value that holds no address."""
    if isinstance(value, Tensor):
        if (place := locate(value)) is None:
            raise Unlocated
        return f"addresses[{place[0]}] + {_constant(place[1], constants)}"
    if isinstance(value, tuple):
        sources = [_source(item, locate, constants) for item in value]
        if not any(sources):
            return None
        items = (source or _constant(item, constants) for source, item in zip(sources, value, strict=True))
        return f"({', '.join(items)},)"
    if hasattr(value, "block_shape"):
        fields = {name: item for name, item in vars(value).items() if name != "base"}
        return f"descriptor({_constant(fields, constants)}, {_source(value.base, locate, constants)})"
    return None


def _constant(value: Any, constants: list[Any]) -> str:
    constants.append(value)
    return f"constants[{len(constants) - 1}]"


@lru_cache(maxsize=256)
def _compiled(source: str) -> Callable[[list[int], list[Any]], tuple[Any, ...]]:
    """Walking the nested arguments in every call would cost more than the launch. No caller's text is in `source`."""
    return eval(f"lambda addresses, constants: {source}", {"descriptor": _Descriptor})


def prepare_relaunch(launch: Launch, locate: Locator) -> Relaunch:
    constants: list[Any] = []
    build = _compiled(_source(launch.arguments, locate, constants) or _constant(launch.arguments, constants))
    kernel, (x, y, z) = launch.kernel, (*launch.grid, 1, 1)[:3]
    run, metadata = kernel.run, kernel.packed_metadata

    def relaunch(addresses: list[int], stream: int) -> None:
        # The Nones are for the launch hooks. Reading the function keeps the kernel, and so its module, alive.
        run(x, y, z, stream, kernel.function, metadata, None, None, None, *build(addresses, constants))

    return relaunch
