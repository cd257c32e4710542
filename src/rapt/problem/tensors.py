"""Checks of one tensor argument: its type, dtype, device and shape."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rapt.problem.errors import UnsupportedError
from rapt.problem.memory import check_writable, holds_its_values
from rapt.problem.scalars import wrong_type

FP8 = torch.float8_e4m3fn
FP8_CACHES = (FP8, torch.float8_e5m2)
COMPUTE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
FLOAT_DTYPES = (*COMPUTE_DTYPES, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)


def result_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == FP8 else q.dtype


def refuse_tangent(name: str, value: object) -> None:
    """The kernels would drop it in silence."""
    if isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
        raise UnsupportedError(f"{name} is under forward-mode differentiation; Rapt has reverse mode only")


def check_strided(name: str, tensor: Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        advice = ", and rapt.varlen_attention takes sequences of different lengths" if tensor.is_nested else ""
        raise TypeError(f"{name} is a sparse or nested tensor; it must be an ordinary strided one{advice}")


def check_are_tensors(required: Mapping[str, object], optional: Mapping[str, object]) -> None:
    """The dispatcher would refuse these too, but less clearly."""
    for name, value in {**required, **optional}.items():
        if isinstance(value, Tensor):
            check_strided(name, value)
        elif value is not None or name in required:
            raise wrong_type(name, value, "a torch.Tensor")


def check_addressable(name: str, tensor: Tensor) -> None:
    check_strided(name, tensor)
    if forward_ad._current_level >= 0:
        refuse_tangent(name, tensor)
    if not torch.compiler.is_dynamo_compiling() and not holds_its_values(tensor):
        if type(tensor) is Tensor:
            raise TypeError(f"{name} is a lazy negation or zero, whose values are not in memory; pass its clone()")
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, which kernels cannot read; pass the tensor that it wraps"
        )


def check_tensor(
    name: str,
    value: object,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None = None,
    axes: Sequence[str] | None = None,
) -> Tensor:
    """`value` as a strided tensor of one of `dtypes`, on `device` and with one axis for each name in `axes`."""
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a torch.Tensor")
    check_addressable(name, value)
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on device {value.device}; it must be on {device}, with the call's other tensors")
    if axes is not None and value.ndim != len(axes):
        raise ValueError(f"{name} has shape {list(value.shape)}; it must be {len(axes)}-D: [{', '.join(axes)}]")
    return value


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {list(shape)}: {meaning}")


def check_lengths(name: str, value: object, batch: int, device: torch.device) -> None:
    check_shape(name, check_tensor(name, value, INDEX_DTYPES, device), (batch,), "one length for each request")


def check_offsets(name: str, value: object, batch: int, device: torch.device) -> None:
    check_shape(name, check_tensor(name, value, INDEX_DTYPES, device), (batch + 1,), "[batch + 1]")


def count_requests(name: str, offsets: object, device: torch.device | None) -> int:
    """The batch size that a vector of offsets stands for."""
    entries = check_tensor(name, offsets, INDEX_DTYPES, device, ("batch + 1",)).shape[0]
    if entries == 0:
        raise ValueError(f"{name} is empty; it must have batch + 1 entries, so one even for an empty batch")
    return entries - 1


def broadcast(name: str, tensor: Tensor, shape: tuple[int, ...], meaning: str) -> Tensor:
    trailing = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in trailing):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must broadcast to {list(shape)}: {meaning}")
    return tensor.expand(shape)


def check_out(out: object, like: Tensor, shape: tuple[int, ...], inputs: Mapping[str, object]) -> Tensor:
    """The caller's output, which takes its device from `like`, and its dtype too unless that is FP8."""
    tensor = check_tensor("out", out, COMPUTE_DTYPES if like.dtype == FP8 else (like.dtype,), like.device)
    check_shape("out", tensor, shape, "the shape of the result")
    check_writable("out", tensor, inputs)
    return tensor


def refuse_gradients(arguments: Mapping[str, object]) -> None:
    if not torch.is_grad_enabled():
        return
    for name, value in arguments.items():
        if value is not None and isinstance(value, Tensor) and value.requires_grad:
            raise UnsupportedError(
                f"{name} requires grad, but this call has no backward pass; "
                "run it under torch.no_grad() or torch.inference_mode(), or detach the tensor"
            )


def refuse_learned_slopes() -> NoReturn:
    raise UnsupportedError(
        "alibi_slopes requires grad, but the slopes have no gradient; detach them, or learn a bias instead"
    )


def requires_grad(value: object) -> bool:
    return value is not None and isinstance(value, Tensor) and value.requires_grad


def records_gradient(differentiable: Iterable[object], out: object, workspace: object) -> bool:
    """Whether autograd will record the call, in which case the caller may lend it no memory."""
    if not torch.is_grad_enabled() or not any(requires_grad(value) for value in differentiable):
        return False
    for name, value in (("out", out), ("workspace", workspace)):
        if value is not None:
            raise UnsupportedError(
                f"{name} was given, but an input requires grad, and a call that records a gradient allocates its own "
                f"memory; leave {name} out, or run the call under torch.no_grad()"
            )
    return True
