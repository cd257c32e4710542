"""Works out, from a recorded launch, what Triton's launcher sent to the driver."""

import ctypes
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from rapt.ops.driver import TENSOR_MAP_BYTES, parameter_sizes
from rapt.runtime.recording import Launch
from rapt.runtime.releases import triton_is_before

_NUMBERS: dict[str, Any] = {
    "i1": ctypes.c_int8,
    "u1": ctypes.c_uint8,
    "i32": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "fp32": ctypes.c_float,
}
_POINTER_BYTES = 8
_MOST_PLAIN_SHARED_BYTES = 228 << 10  # more needs a launch attribute


class Unrepeatable(Exception):
    """A launch took a tensor that a replay would not have, or needs more than a replay sends."""


class Place(NamedTuple):
    """So many bytes after one of the call's addresses."""

    address: int  # its position among them
    offset: int


class TensorMap(NamedTuple):
    encoded: bytes
    base: Place


Locator = Callable[[Tensor], Place]
Parameter = bytes | Place | TensorMap


class KernelCall(NamedTuple):
    """It holds no tensor."""

    kernel: Any  # Triton's CompiledKernel, which keeps its module loaded
    grid: tuple[int, ...]
    parameters: list[Parameter]


def kernel_call(launch: Launch, locate: Locator) -> KernelCall:
    kernel, metadata = launch.kernel, launch.kernel.metadata
    if metadata.num_ctas != 1 or metadata.launch_cooperative_grid or metadata.shared > _MOST_PLAIN_SHARED_BYTES:
        raise Unrepeatable(f"{kernel.name} needs a launch attribute")
    if metadata.global_scratch_size or metadata.profile_scratch_size or getattr(metadata, "instrumentation_mode", ""):
        raise Unrepeatable(f"{kernel.name} needs memory from Triton")

    parameters: list[Parameter] = []
    encodings = iter(getattr(metadata, "tensordesc_meta", None) or ())
    for kind, value in _leaves(tuple(kernel.src.signature.values()), launch.arguments):
        if kind in _NUMBERS:
            parameters.append(bytes(_NUMBERS[kind](value)))
        elif kind.startswith("*") and isinstance(value, Tensor):
            parameters.append(locate(value))
        elif kind.startswith("tensordesc") and (encoding := next(encodings, None)):
            parameters += _descriptor(value, encoding, locate)
        else:
            raise Unrepeatable(f"{kernel.name} takes a {kind}")
    parameters += [bytes(_POINTER_BYTES)] * 2  # Triton's two kinds of scratch

    sizes, declared = [_size(parameter) for parameter in parameters], _declared_sizes(kernel, len(parameters))
    if declared is not None and sizes != declared:
        raise Unrepeatable(f"{kernel.name} takes parameters of {declared} bytes, not of {sizes}")
    return KernelCall(kernel, (*launch.grid, 1, 1)[:3], parameters)


def _leaves(kinds: tuple[Any, ...], values: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _leaves(kind, value)
        elif kind != "constexpr":
            yield kind, value


def _descriptor(descriptor: Any, encoding: dict[str, Any], locate: Locator) -> list[Parameter]:
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unused = () if triton_is_before(3, 8) else (None,)
    holder, *numbers = make_tensordesc_arg(descriptor, encoding, *unused)
    # The map is the last field of a C object that has no accessor.
    encoded = ctypes.string_at(id(holder) + type(holder).__basicsize__ - TENSOR_MAP_BYTES, TENSOR_MAP_BYTES)
    rank = len(descriptor.shape)
    shape, strides = map(ctypes.c_int32, numbers[:rank]), map(ctypes.c_int64, numbers[rank:])
    return [TensorMap(encoded, locate(descriptor.base)), *map(bytes, shape), *map(bytes, strides)]


def _size(parameter: Parameter) -> int:
    if isinstance(parameter, bytes):
        return len(parameter)
    return _POINTER_BYTES if isinstance(parameter, Place) else TENSOR_MAP_BYTES


@lru_cache(maxsize=256)
def _declared_sizes(kernel: Any, count: int) -> list[int] | None:
    return parameter_sizes(kernel.function, count)
