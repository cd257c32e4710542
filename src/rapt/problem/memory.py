"""Where a tensor's elements lie: alignment, aliasing and overlap, all from its start and strides."""

from collections.abc import Mapping

from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

VECTOR_BYTES = 16


def is_fake(tensor: object) -> bool:
    """A tracer's stand-in. Where it lies is unknown, so such questions wait for the real call."""
    return isinstance(tensor, FakeTensor)


def holds_its_values(tensor: Tensor) -> bool:
    """False for a wrapper such as DTensor, and for PyTorch's lazy negations and zeros, which kernels would misread."""
    kind = type(tensor)
    if kind is not Tensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return isinstance(tensor, FakeTensor | FunctionalTensor)  # the real call is checked again
    return not (tensor.is_neg() or tensor._is_zerotensor())


def address(tensor: Tensor) -> int:
    """A meta tensor has no address, so its storage is taken to start at 0."""
    return int(tensor.storage_offset()) * tensor.itemsize if tensor.is_meta else tensor.data_ptr()


def is_aligned(tensor: Tensor) -> bool:
    """Whether every row along the last axis is dense and starts on a 16-byte boundary."""
    *outer_strides, inner_stride = tensor.stride()
    if inner_stride != 1 or address(tensor) % VECTOR_BYTES:
        return False
    vector = VECTOR_BYTES // tensor.itemsize
    for size, stride in zip(tensor.shape, outer_strides, strict=False):
        if stride % vector and size > 1:
            return False
    return True


def is_leading_columns(part: Tensor, whole: Tensor) -> bool:
    """Whether `part` is `whole[..., :n]`, given that they agree in dtype and in all sizes but the last."""
    if is_fake(whole):
        return False
    if address(part) != address(whole) or part.shape[-1] > whole.shape[-1] or whole.numel() == 0:
        return False
    if part.is_meta and part.untyped_storage() is not whole.untyped_storage():
        return False
    return all(size == 1 or a == b for size, a, b in zip(part.shape, part.stride(), whole.stride(), strict=True))


def check_writable(name: str, tensor: Tensor, others: Mapping[str, object]) -> None:
    """Refuses a destination that shares memory with itself or with any tensor among `others`."""
    if is_fake(tensor) or tensor.numel() == 0:
        return
    if _may_overlap_itself(tensor):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)} and strides {list(tensor.stride())}, so its elements overlap; "
            "it is written to, so each needs memory of its own"
        )
    if tensor.is_meta:
        return
    start, size = tensor.data_ptr(), extent(tensor)
    for other_name, other in others.items():
        if not isinstance(other, Tensor) or other.numel() == 0:
            continue
        # Their centres are closer than half of their sizes: one branch, so that a replay holds in either order.
        own = extent(other)
        if abs(2 * (other.data_ptr() - start) + (own - size)) < own + size and not _interleaved(tensor, other):
            raise ValueError(f"{name} overlaps {other_name} in memory; it is written to, so it needs memory of its own")


def _may_overlap_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def extent(tensor: Tensor) -> int:
    """Bytes from the start of the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (reach + 1) * tensor.itemsize


def _extent_within(tensor: Tensor, period: int) -> int:
    """Like `extent`, but without the axes that step by whole periods of this many bytes."""
    steps = (stride * tensor.itemsize for stride in tensor.stride())
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, steps, strict=True) if step % period)
    return reach + tensor.itemsize


def _interleaved(a: Tensor, b: Tensor) -> bool:
    """Whether the two keep to separate parts of some repeating period, as slices of one packed tensor do."""
    for period in {stride * tensor.itemsize for tensor in (a, b) for stride in tensor.stride() if stride}:
        gap = (b.data_ptr() - a.data_ptr()) % period
        if _extent_within(a, period) <= gap <= period - _extent_within(b, period):
            return True
    return False
