"""The memory from which the driver reads a program's launches. Only what changed since the last call is written."""

import copy
import ctypes
import struct
from collections.abc import Sequence
from ctypes import addressof, byref, c_uint64, c_void_p
from operator import itemgetter
from typing import Any

from rapt.runtime.compiling import Pointer
from rapt.runtime.driver import (
    TENSOR_MAP_ALIGNMENT,
    TENSOR_MAP_BYTES,
    LaunchConfig,
    driver,
    ensure_context,
    launch_config,
    recover,
)
from rapt.runtime.releases import triton_is_before
from rapt.runtime.replay.parameters import Address, KernelCall, Number, Parameter, TensorMap

_WORD = 8
_pack_grid = struct.Struct("3I").pack_into


class _Map:
    """A TMA descriptor. Triton encodes it, with its mends for the driver's faults, and the driver moves it."""

    def __init__(self, parameter: TensorMap, device: int) -> None:
        from triton.backends.nvidia.driver import make_tensordesc_arg

        self.slot, self.address, self._device = parameter.base, 0, device
        self._descriptor = copy.copy(parameter.descriptor)
        self._descriptor.base = Pointer(parameter.descriptor.base.dtype, 0)
        self._rank, self._extents = len(parameter.shape), ()
        self._extents_in = itemgetter(*parameter.shape, *parameter.strides)
        self._encode = make_tensordesc_arg
        self._encoded = self._descriptor, parameter.encoding, *(() if triton_is_before(3, 8) else (None,))
        self._memory = ctypes.create_string_buffer(TENSOR_MAP_BYTES + TENSOR_MAP_ALIGNMENT)
        skipped = -addressof(self._memory) % TENSOR_MAP_ALIGNMENT
        self.pointer = addressof(self._memory) + skipped
        self._base = c_void_p()
        self._replace, self._replaced = driver().cuTensorMapReplaceAddress, (byref(self._memory, skipped), self._base)

    def resize(self, numbers: tuple[int, ...], address: int) -> None:
        if (extents := self._extents_in(numbers)) != self._extents:
            descriptor, rank = self._descriptor, self._rank
            descriptor.base.address, descriptor.shape, descriptor.strides = address, extents[:rank], extents[rank:]
            holder = self._encode(*self._encoded)[0]
            # The map is the last field of a C object that has no accessor.
            ctypes.memmove(self.pointer, id(holder) + type(holder).__basicsize__ - TENSOR_MAP_BYTES, TENSOR_MAP_BYTES)
            self._extents, self.address = extents, address

    def move(self, address: int) -> None:
        self._base.value = address
        if error := self._replace(*self._replaced):
            recover(error, self._device, self._replace, self._replaced)
        self.address = address


class Frame:
    """For one thread at a time. The driver copies the parameters, so it is free again on return."""

    def __init__(self, calls: Sequence[KernelCall], formats: Sequence[str], address_count: int, device: int) -> None:
        self._device, self._launch = device, driver().cuLaunchKernelEx
        self._numbers, self._addresses = (c_uint64 * len(formats))(), (c_uint64 * address_count)()
        self._pack_numbers = struct.Struct("<" + "".join(formats)).pack_into
        self._pack_addresses = struct.Struct(f"{address_count}Q").pack_into
        self._packed: tuple[int, ...] = ()
        self._stream = 0
        self._maps: list[_Map] = []
        self._configs: list[tuple[LaunchConfig, Any]] = []
        self._launches = [self._lay_out(call) for call in calls]

    def send(self, numbers: tuple[int, ...], addresses: tuple[int, ...], stream: int) -> None:
        if numbers is not self._packed:
            self._resize(numbers, addresses)
        self._pack_addresses(self._addresses, 0, *addresses)
        for tensor_map in self._maps:
            if tensor_map.address != addresses[tensor_map.slot]:
                tensor_map.move(addresses[tensor_map.slot])
        if stream != self._stream:
            self._stream = stream
            for config, _ in self._configs:
                config.stream = stream
        for arguments in self._launches:
            if error := self._launch(*arguments):
                recover(error, self._device, self._launch, arguments)

    def _resize(self, numbers: tuple[int, ...], addresses: tuple[int, ...]) -> None:
        self._pack_numbers(self._numbers, 0, *numbers)
        for config, grid_in in self._configs:
            _pack_grid(config, 0, *grid_in(numbers))
        if self._maps:
            ensure_context(self._device)
        for tensor_map in self._maps:
            tensor_map.resize(numbers, addresses[tensor_map.slot])
        self._packed = numbers

    def _lay_out(self, call: KernelCall) -> tuple[Any, ...]:
        metadata = call.kernel.metadata
        config = launch_config(32 * metadata.num_warps, metadata.shared, metadata.launch_pdl, metadata.num_ctas)
        self._configs.append((config, itemgetter(*call.grid)))
        pointers = (c_void_p * len(call.parameters))(*map(self._pointer, call.parameters))
        return byref(config), c_void_p(call.kernel.function), byref(pointers), None

    def _pointer(self, parameter: Parameter) -> int:
        """Where the driver finds the parameter's value. A narrow number is the low end of its slot."""
        if isinstance(parameter, Number | Address):
            return (
                addressof(self._numbers if isinstance(parameter, Number) else self._addresses) + _WORD * parameter.slot
            )
        self._maps.append(tensor_map := _Map(parameter, self._device))
        return tensor_map.pointer
