"""Puts a mock of the CUDA driver under Triton's real launchers, to see every byte that a GPU would be sent.

A process can never get the real driver back, so tests that use this run in one of their own.
"""

import ctypes
import os
import re
import struct
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode

from rapt.problem import hardware

_SIZE_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_uint64, ctypes.c_size_t)
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p))
# Of CUlaunchConfig: the grid, the block, shared bytes, the stream, the attributes and their number.
_CONFIG = struct.Struct("7I Q Q I")
_ATTRIBUTE = struct.Struct("I 4x I 60x")  # its id, and the first word of its value
_ALLOCATING = (torch.empty, torch.empty_strided, torch.empty_like, torch.randint)
_ALLOCATING += (torch.Tensor.new_empty, torch.Tensor.to, torch.Tensor.contiguous)


@cache
def _parameter_sizes(kernel):
    declared = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.DOTALL)[1].split(",")
    return [128 if "[128]" in line else int(re.search(r"\.[usfb](\d+)", line)[1]) // 8 for line in declared]


def _config(address):
    *fields, attributes, count = _CONFIG.unpack(ctypes.string_at(address, _CONFIG.size))
    return *fields, list(_ATTRIBUTE.iter_unpack(ctypes.string_at(attributes, count * _ATTRIBUTE.size)))


class Allocations(TorchFunctionMode):
    def __init__(self):
        self.tensors = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in _ALLOCATING and type(result) is torch.Tensor and not any(result is given for given in args):
            self.tensors.append(result)
        return result

    def name(self, word):
        for tensor in self.tensors:
            if 0 <= word - tensor.data_ptr() < tensor.nbytes:
                return tensor.dtype, tensor.shape, word - tensor.data_ptr()
        return word


class MockH100:
    """CPU tensors look as if they were on its device 0."""

    def __init__(self, folder):
        assert not torch.cuda.is_available()
        path = Path(folder) / "libcuda.so.1"
        source = Path(__file__).with_name("libcuda.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, source], check=True)
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        self._hook = ctypes.c_void_p.in_dll(library, "on_launch")
        self._size = _SIZE_CALLBACK(lambda function, index: [*_parameter_sizes(self._kernels[function]), 0][index])
        ctypes.c_void_p.in_dll(library, "parameter_size").value = ctypes.c_void_p.from_buffer_copy(self._size).value
        os.environ["TRITON_LIBCUDA_PATH"] = str(folder)

        from triton.backends.compiler import GPUTarget
        from triton.backends.nvidia.driver import CudaDriver
        from triton.compiler import CompiledKernel
        from triton.runtime import driver

        self.device, self.stream, self._kernels = 0, 0x7500000000, {}
        mock = CudaDriver()
        mock.get_current_device, mock.get_current_stream = lambda: self.device, lambda device: self.stream
        torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream = mock.get_current_device, mock.get_current_stream
        mock.get_current_target = lambda: GPUTarget("cuda", 90, 32)
        driver.set_active(mock)
        load = CompiledKernel._init_handles

        def load_and_note(kernel):
            load(kernel)
            self._kernels[kernel.function] = kernel

        CompiledKernel._init_handles = load_and_note
        hardware.stand_ins.append(hardware.TARGETS["sm90"]._replace(index=0))
        hardware.device_hardware.cache_clear()

    @contextmanager
    def watch(self, before=lambda: 0):
        """Yields a list of (kernel, config, parameters). An address in fresh memory is given relative to that.

        `before` runs in each launch before the parameters are read, and gives its error code.
        """
        launches, allocations = [], Allocations()

        def note(config, function, parameters):
            error, kernel, words = before(), self._kernels[function], []
            for index, size in enumerate(_parameter_sizes(kernel)):
                data = ctypes.string_at(parameters[index], size)
                words += [allocations.name(int.from_bytes(data[at : at + 8], "little")) for at in range(0, size, 8)]
            launches.append((kernel.hash, _config(config), words))
            return error

        callback = _CALLBACK(note)
        self._hook.value = ctypes.cast(callback, ctypes.c_void_p).value
        try:
            with allocations:
                yield launches
        finally:
            self._hook.value = None
