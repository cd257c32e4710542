"""Compiles the kernels that a call would launch on a GPU that is not there.

    with absent_gpu("sm90") as launches:
        rapt.attention(q, k, v)  # CPU tensors; nothing runs, so the result holds nothing

The library's own launchers choose the configs and pass the arguments, so no test repeats a kernel's signature.
"""

import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from typing import Any, NamedTuple

import pytest

from rapt.problem.hardware import TARGETS, device_hardware


class Launch(NamedTuple):
    module: str
    kernel: Any  # Triton's CompiledKernel
    grid: tuple[int, ...]

    @property
    def name(self):
        return f"{self.module}.{self.kernel.name}"

    @property
    def shared_bytes(self):
        return self.kernel.metadata.shared

    def cuobjdump(self, flag):
        from triton import knobs

        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.kernel.asm["cubin"])
            file.flush()
            return subprocess.check_output([knobs.nvidia.cuobjdump.path, flag, file.name], text=True)

    @property
    def spilled_bytes(self):
        """A thread's local memory on an NVIDIA GPU, which is where registers spill to."""
        usage = self.cuobjdump("-res-usage")
        return sum(int(re.search(rf"\b{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL"))

    @property
    def barriers_are_live(self):
        """For each array of mbarriers, whether the warp partitions hold it. If not, its bytes go to some buffer."""
        code = self.kernel.asm["ttgir"]
        held = re.search(r"ttg\.warp_specialize\((.*?)\)", code)[1].split(", ")
        return [name in held for name in re.findall(r"(%\S+) = ttg\.local_alloc : \(\) -> \S+<\d+x1xi64", code)]


class _Driver:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, hardware):
        self._hardware = hardware

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        if self._hardware.is_amd:
            return GPUTarget("hip", self._hardware.arch, 64)
        return GPUTarget("cuda", self._hardware.capability, 32)

    def get_current_device(self):
        # A kernel keeps its target and binaries by device, so each target needs a device of its own.
        return self._hardware.arch

    def get_current_stream(self, device=None):
        return 0


@contextmanager
def absent_gpu(target):
    """Makes CPU tensors look to Rapt as if they were on `target`. Yields a list that gathers each `Launch`."""
    from triton.runtime import JITFunction, driver

    hardware, launches, real_run = TARGETS[target], [], JITFunction.run

    def compile_only(function, *args, grid, warmup, **kwargs):
        kernel = real_run(function, *args, grid=grid, warmup=True, **kwargs)
        launches.append(Launch(function.module, kernel, tuple(grid)))
        return kernel

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "_active", _Driver(hardware))
        patch.setattr(JITFunction, "run", compile_only)
        for name, module in list(sys.modules.items()):
            imports_it = name != device_hardware.__module__ and name.startswith("rapt.")
            if imports_it and getattr(module, "device_hardware", None) is device_hardware:
                patch.setattr(module, "device_hardware", lambda device: hardware)
        yield launches
