"""Sends recorded launches straight to the driver, from memory in which only the addresses are written anew."""

import ctypes
import struct
from ctypes import addressof, byref, c_uint64, c_void_p
from typing import Any

from rapt.ops.driver import (
    PROGRAMMATIC_STREAM_SERIALIZATION,
    TENSOR_MAP_ALIGNMENT,
    TENSOR_MAP_BYTES,
    LaunchAttribute,
    LaunchConfig,
    driver,
    recover,
)
from rapt.ops.parameters import KernelCall, Parameter, Place, TensorMap

_WORD = 8


class _Interior:
    """The pointers to places inside one buffer."""

    def __init__(self, follows: int, offsets: list[int]) -> None:
        self.follows, self.address, self._offsets = follows, -1, offsets
        self._words = (c_uint64 * len(offsets))()

    def pointer(self, offset: int) -> int:
        return addressof(self._words) + _WORD * self._offsets.index(offset)

    def move(self, address: int) -> None:
        self._words[:] = [address + offset for offset in self._offsets]
        self.address = address


class _Map:
    """A TMA descriptor."""

    def __init__(self, recorded: TensorMap, context: int | None) -> None:
        (self.follows, self._offset), self.address, self._context = recorded.base, -1, context
        self._memory = ctypes.create_string_buffer(TENSOR_MAP_BYTES + TENSOR_MAP_ALIGNMENT)
        skipped = -addressof(self._memory) % TENSOR_MAP_ALIGNMENT
        self.pointer = addressof(self._memory) + skipped
        ctypes.memmove(self.pointer, recorded.encoded, TENSOR_MAP_BYTES)
        self._base = c_void_p()
        self._replace, self._arguments = driver().cuTensorMapReplaceAddress, (byref(self._memory, skipped), self._base)

    def move(self, address: int) -> None:
        self._base.value = address + self._offset
        if error := self._replace(*self._arguments):
            recover(error, self._context, self._replace, self._arguments)
        self.address = address


class Relaunch:
    """A call's launches, for one thread at a time. The driver copies the parameters, so it is free again on return."""

    def __init__(self, calls: list[KernelCall], address_count: int, context: int | None) -> None:
        self._context, self._launch = context, driver().cuLaunchKernelEx
        self._stream = 0
        self._addresses = (c_uint64 * address_count)()
        self._pack_into = struct.Struct(f"{address_count}Q").pack_into
        places = {item for call in calls for item in call.parameters if isinstance(item, Place) and item.offset}
        self._interiors = {
            buffer: _Interior(buffer, [place.offset for place in places if place.address == buffer])
            for buffer in {place.address for place in places}
        }
        self._followers: list[_Interior | _Map] = list(self._interiors.values())
        self._constants: dict[bytes, c_uint64] = {}
        self._launches = [self._lay_out(call) for call in calls if all(call.grid)]

    def send(self, addresses: list[int], stream: int) -> None:
        self._pack_into(self._addresses, 0, *addresses)
        for follower in self._followers:
            if follower.address != addresses[follower.follows]:
                follower.move(addresses[follower.follows])
        if stream != self._stream:
            self._stream = stream
            for config, _ in self._launches:
                config.stream = stream
        for _, arguments in self._launches:
            if error := self._launch(*arguments):
                recover(error, self._context, self._launch, arguments)

    def _lay_out(self, call: KernelCall) -> tuple[LaunchConfig, tuple[Any, ...]]:
        metadata = call.kernel.metadata
        config = LaunchConfig(call.grid, (32 * metadata.num_warps, 1, 1), metadata.shared)
        if metadata.launch_pdl:
            config.attributes = ctypes.pointer(LaunchAttribute(PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))
            config.attribute_count = 1
        pointers = (c_void_p * len(call.parameters))(*map(self._pointer, call.parameters))
        return config, (byref(config), c_void_p(call.kernel.function), byref(pointers), None)

    def _pointer(self, parameter: Parameter) -> int:
        """Where the driver finds the parameter's value."""
        if isinstance(parameter, bytes):
            if parameter not in self._constants:
                self._constants[parameter] = c_uint64.from_buffer_copy(parameter.ljust(_WORD, b"\0"))
            return addressof(self._constants[parameter])
        if isinstance(parameter, TensorMap):
            self._followers.append(tensor_map := _Map(parameter, self._context))
            return tensor_map.pointer
        if parameter.offset:
            return self._interiors[parameter.address].pointer(parameter.offset)
        return addressof(self._addresses) + _WORD * parameter.address
