"""The few calls of NVIDIA's driver that Rapt makes itself, as `cuda.h` declares them."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 64
_CLUSTER_DIMENSION, _CLUSTER_POLICY, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 5, 6
_SPREAD = 1


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


def launch_config(threads: int, shared_bytes: int, pdl: bool, cluster: int) -> LaunchConfig:
    """Without a grid or a stream."""
    given: list[tuple[int, tuple[int, ...]]] = [(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))] if pdl else []
    if cluster > 1:
        given += [(_CLUSTER_DIMENSION, (cluster, 1, 1)), (_CLUSTER_POLICY, (_SPREAD,))]
    attributes = (LaunchAttribute * len(given))(*(LaunchAttribute(name, 0, value) for name, value in given))
    return LaunchConfig((0, 0, 0), (threads, 1, 1), shared_bytes, None, attributes, len(given))


@cache
def driver() -> ctypes.CDLL:
    """Its functions have no `argtypes`, which are slow. So a bare int has 32 bits, and a pointer must be wrapped."""
    return ctypes.CDLL("libcuda.so.1")


def _current_context() -> int | None:
    context = c_void_p()
    driver().cuCtxGetCurrent(byref(context))
    return context.value


def ensure_context(index: int) -> None:
    """Gives a thread that has no context its device's primary one, as CUDA's runtime would at its first launch."""
    if _current_context() is None:
        device, context = c_int(), c_void_p()
        driver().cuDeviceGet(byref(device), index)
        if not driver().cuDevicePrimaryCtxRetain(byref(context), device):
            driver().cuCtxSetCurrent(context)


def parameter_sizes(function: int, count: int) -> list[int] | None:
    """Of up to `count` parameters: asking for one more is an error, which compute-sanitizer would report.

    None if the driver cannot tell, as before CUDA 12.4.
    """
    if not hasattr(driver(), "cuFuncGetParamInfo"):
        return None
    sizes: list[int] = []
    offset, size = c_size_t(), c_size_t()
    for index in range(count):
        if driver().cuFuncGetParamInfo(c_void_p(function), c_size_t(index), byref(offset), byref(size)):
            break
        sizes.append(size.value)
    return sizes or None


def recover(error: int, index: int, function: Any, arguments: tuple[Any, ...]) -> None:
    """Repeats a failed call if this thread had no context yet, and otherwise raises."""
    if _current_context() is None:
        ensure_context(index)
        error = function(*arguments)
    if error:
        text = c_char_p()
        driver().cuGetErrorString(error, byref(text))
        raise RuntimeError(f"{function.__name__} failed with CUDA error {error}: {(text.value or b'unknown').decode()}")
