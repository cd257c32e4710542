"""The few calls of NVIDIA's driver that Rapt makes itself, as `cuda.h` declares them."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 64
PROGRAMMATIC_STREAM_SERIALIZATION = 6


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


@cache
def driver() -> ctypes.CDLL:
    """Its functions have no `argtypes`, which are slow. So a bare int has 32 bits, and a pointer must be wrapped."""
    return ctypes.CDLL("libcuda.so.1")


def current_context() -> int | None:
    context = c_void_p()
    driver().cuCtxGetCurrent(byref(context))
    return context.value


def ensure_context(index: int) -> None:
    """Gives a thread that has no context its device's primary one, as CUDA's runtime would at its first launch."""
    if current_context() is None:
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


def recover(error: int, context: int | None, function: Any, arguments: tuple[Any, ...]) -> None:
    """Repeats a failed call in `context` if this thread has none yet, and otherwise raises."""
    if current_context() is None:
        error = driver().cuCtxSetCurrent(c_void_p(context)) or function(*arguments)
    if error:
        text = c_char_p()
        driver().cuGetErrorString(error, byref(text))
        raise RuntimeError(f"{function.__name__} failed with CUDA error {error}: {(text.value or b'unknown').decode()}")
