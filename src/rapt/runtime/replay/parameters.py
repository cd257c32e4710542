"""What Triton's launcher would send the driver for a traced launch, as slots that a program fills."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from rapt.problem.memory import VECTOR_BYTES
from rapt.runtime.compiling import for_triton
from rapt.runtime.driver import TENSOR_MAP_BYTES, parameter_sizes
from rapt.runtime.replay.symbols import Symbol, Untraceable, pinned
from rapt.runtime.replay.tensors import TracedTensor
from rapt.runtime.replay.trace import Launch, Trace

# The bytes that a kernel reads of a slot, and how `struct` fills all eight of them.
_NUMBERS = {"i1": (1, "q"), "u1": (1, "q"), "i32": (4, "q"), "i64": (8, "q"), "fp32": (4, "f4x")}
_FITS_32_BITS = "-0x80000000 <= {0} < 0x80000000"
_POINTER_BYTES = 8
_MOST_PLAIN_SHARED_BYTES = 228 << 10  # more needs a launch attribute


class Number(NamedTuple):
    slot: int
    size: int


class Address(NamedTuple):
    slot: int
    size: int = _POINTER_BYTES


class TensorMap(NamedTuple):
    descriptor: Any  # Triton's TensorDescriptor, with no tensor in it
    encoding: dict[str, Any]
    base: int  # a slot of the addresses
    shape: tuple[int, ...]  # slots of the numbers
    strides: tuple[int, ...]
    size: int = TENSOR_MAP_BYTES


Parameter = Number | Address | TensorMap


class KernelCall(NamedTuple):
    kernel: Any  # Triton's CompiledKernel, which keeps its module loaded
    grid: tuple[int, ...]  # slots of the numbers
    parameters: list[Parameter]


class Slots:
    """The distinct numbers and addresses of a trace's launches, as source."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.numbers: dict[tuple[str, str], int] = {}  # by source and format
        self.addresses: dict[str, int] = {}

    def fill(self, launch: Launch, kernel: Any) -> KernelCall:
        """Also ties the program to all that Triton specialised the kernel for."""
        metadata = kernel.metadata
        if metadata.launch_cooperative_grid or metadata.shared > _MOST_PLAIN_SHARED_BYTES:
            raise Untraceable(f"{kernel.name} needs a launch attribute")
        needs = metadata.global_scratch_size, metadata.profile_scratch_size
        if any(needs) or getattr(metadata, "instrumentation_mode", False):
            raise Untraceable(f"{kernel.name} needs memory from Triton")
        kernel._init_handles()

        parameters: list[Parameter] = []
        encodings = iter(getattr(metadata, "tensordesc_meta", None) or ())
        arguments = zip(launch.kernel.params, kernel.src.signature.values(), launch.arguments.values(), strict=True)
        for declared, kinds, argument in arguments:
            for kind, value in _leaves(kinds, argument):
                if kind == "constexpr":
                    pinned(value)
                elif kind in _NUMBERS:
                    self._keep_class(value, is_specialised=not declared.do_not_specialize or value is not argument)
                    parameters.append(self._number(value, kind))
                elif kind.startswith("*") and isinstance(value, TracedTensor):
                    parameters.append(Address(self._address(value)))
                elif kind.startswith("tensordesc") and (encoding := next(encodings, None)):
                    parameters += self._descriptor(value, encoding)
                else:
                    raise Untraceable(f"{kernel.name} takes a {kind} that is not one of the call's")
        parameters += [Number(self._number(0).slot, _POINTER_BYTES)] * 2  # Triton's two kinds of scratch

        sizes, expected = [parameter.size for parameter in parameters], _declared_sizes(kernel, len(parameters))
        if expected is not None and sizes != expected:
            raise Untraceable(f"{kernel.name} takes parameters of {expected} bytes, not of {sizes}")
        x, y, z = launch.grid
        return KernelCall(kernel, tuple(self._number(size).slot for size in (x * metadata.num_ctas, y, z)), parameters)

    def _keep_class(self, number: Any, is_specialised: bool) -> None:
        """Triton has a kernel for 1, for multiples of 16, and for integers that pass 32 bits."""
        if isinstance(number, Symbol) and type(value := number.value) is int:
            width = _FITS_32_BITS if -(2**31) <= value < 2**31 else f"not {_FITS_32_BITS} and abs({{0}}) < 2**63"
            residue = "not {0} & 15" if value % 16 == 0 else "{0} & 15 and {0} != 1"
            self._trace.guard(f"{width} and {residue}" if is_specialised else width, True, number)

    def _number(self, value: Any, kind: str = "i64") -> Number:
        size, layout = _NUMBERS[kind]
        return Number(self.numbers.setdefault((self._trace.spell(value), layout), len(self.numbers)), size)

    def _address(self, tensor: TracedTensor) -> int:
        bool(tensor.data_ptr() % VECTOR_BYTES)  # Triton has a kernel for either answer
        source = f"{tensor.memory.address.name} + {self._trace.spell(tensor.offset)}".removesuffix(" + (0)")
        return self.addresses.setdefault(source, len(self.addresses))

    def _descriptor(self, descriptor: Any, encoding: dict[str, Any]) -> list[Parameter]:
        shape = [self._number(size, "i32") for size in descriptor.shape]
        strides = [self._number(stride) for stride in descriptor.strides]
        slots = tuple(size.slot for size in shape), tuple(stride.slot for stride in strides)
        return [TensorMap(for_triton(descriptor), encoding, self._address(descriptor.base), *slots), *shape, *strides]


def _leaves(kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(kind, tuple):
        for own, item in zip(kind, value, strict=True):
            yield from _leaves(own, item)
    else:
        yield kind, value


@lru_cache(maxsize=256)
def _declared_sizes(kernel: Any, count: int) -> list[int] | None:
    return parameter_sizes(kernel.function, count)
