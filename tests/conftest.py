"""The suite's lanes, and the fixtures that run one test in several of them.

    pytest -m "not (interpreter or offline or gpu)"    the torch back end, and all that needs no kernel
    TRITON_INTERPRET=1 pytest -m interpreter           portable kernels on CPU tensors
    pytest -m offline                                  compilation for GPUs that are not there
    pytest -m gpu -n 14 --dist loadgroup               every back end on a GPU; "gpu and training" for gradients alone

Triton settles whether a kernel is interpreted when its module is imported, so the lanes cannot share a process.
"""

import gc
import os
import re
import zlib
from contextlib import nullcontext
from importlib.util import find_spec
from typing import NamedTuple

import interpreter
import pytest
import torch
from replays import forget_replays

from rapt.kernels.hopper.whole_k import config as hopper_whole_k

pytest.register_assert_rewrite("calls", "checks", "gradients", "offline", "oracle")

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
IN_WORKER = "PYTEST_XDIST_WORKER" in os.environ
MOST_COMPILING = ("test_geometry", "test_invariance")
# The engines are not in the development environment: `make test-engines` adds one release at a time.
collect_ignore_glob = [f"engines/test_{engine}*.py" for engine in ("vllm", "sglang") if find_spec(engine) is None]


class Backend(NamedTuple):
    name: str
    device: torch.device

    @property
    def on_gpu(self):
        return self.device.type == "cuda"

    @property
    def interpreted(self):
        return self.name != "torch" and not self.on_gpu


def _backend(name, device, *marks):
    return pytest.param(Backend(name, torch.device(device)), marks=marks, id=f"{name}-{device}")


TORCH = _backend("torch", "cpu")
TORCH_GPU = _backend("torch", "cuda", pytest.mark.gpu)
INTERPRETER = _backend("portable", "cpu", pytest.mark.interpreter)
PORTABLE = _backend("portable", "cuda", pytest.mark.gpu)
HOPPER = _backend("hopper", "cuda", pytest.mark.gpu, pytest.mark.hopper)
# By name, since the back end gives small calls to whole-K.
HOPPER_FORWARD = _backend("hopper.forward", "cuda", *HOPPER.marks)
EMULATED = _backend("hopper", "cpu", pytest.mark.interpreter)
EMULATED_FORWARD = _backend("hopper.forward", "cpu", pytest.mark.interpreter)


def emulating(backend):
    """The context that a back end needs: the emulator for Hopper's on a CPU, and else none."""
    if backend.on_gpu or not backend.name.startswith("hopper"):
        return nullcontext()
    from emulator import emulated_h100

    return emulated_h100()


@pytest.fixture(params=[TORCH, INTERPRETER, PORTABLE, HOPPER])
def backend(request):
    """Every back end. Asking for this fixture declares that `hopper` must take the test's calls."""
    return request.param


@pytest.fixture(params=[TORCH, INTERPRETER, PORTABLE, HOPPER, HOPPER_FORWARD])
def unpaged_backend(request):
    """Every back end, and both of the Hopper kernels that take a call without pages."""
    return request.param


@pytest.fixture(params=[TORCH, INTERPRETER, PORTABLE])
def general_backend(request):
    """The back ends that have every feature, for calls that `hopper` does not take."""
    return request.param


@pytest.fixture(params=[INTERPRETER, PORTABLE, HOPPER])
def kernel_backend(request):
    return request.param


@pytest.fixture(params=[PORTABLE, HOPPER])
def gpu_backend(request):
    return request.param


@pytest.fixture(params=[EMULATED_FORWARD, HOPPER_FORWARD])
def hopper(request):
    """The general Hopper kernel: emulated in the interpreter lane, and real in the GPU lane."""
    with emulating(request.param):
        yield request.param


@pytest.fixture(params=[False, True], ids=["roomy", "crowded"])
def crowding(request, monkeypatch):
    """`hopper.whole_k` with and without room on the SMs, whatever the size of the call."""
    monkeypatch.setattr(hopper_whole_k, "_is_crowded", lambda *_: request.param)


@pytest.fixture(params=[TORCH, INTERPRETER])
def cpu_backend(request):
    """For variations that would each cost a GPU another compilation, and that other tests cover there in kind."""
    return request.param


@pytest.fixture(params=[TORCH, PORTABLE, HOPPER])
def native_backend(request):
    """Leaves out the interpreter, which takes seconds for the smallest backward pass."""
    return request.param


@pytest.fixture(params=[TORCH, TORCH_GPU])
def torch_backend(request):
    return request.param


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def kernel_device(request):
    """Where Triton kernels run: the CPU in the interpreter lane, the GPU in the GPU lane."""
    return torch.device(request.param)


@pytest.fixture(params=[TORCH, INTERPRETER, PORTABLE])
def device(request):
    """For calls that take their back end from the device, as `merge` and `append_kv` do."""
    return request.param.device


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    monkeypatch.delenv("RAPT_CHECK", raising=False)
    torch.manual_seed(0)
    # A replay from an earlier test would bypass what this one counts or patches.
    forget_replays()


@pytest.fixture(autouse=True)
def _leave_gpu_memory_to_other_workers():
    """The fp64 oracle's scores take gigabytes, which each worker's allocator would keep to itself."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


def pytest_configure():
    gc.set_threshold(50_000)  # at Python's 700, collecting takes a large part of imports and of tracing
    if IN_WORKER:
        torch.set_num_threads(1)
    if INTERPRETING:
        interpreter.hasten()


def pytest_collection_finish():
    gc.freeze()  # modules and test items live to the end


def _why_not_here(item):
    marks = {mark.name for mark in item.iter_markers()}
    if "interpreter" in marks:
        return None if INTERPRETING else "the interpreter lane needs TRITON_INTERPRET=1"
    if INTERPRETING:
        return "only the interpreter lane runs with TRITON_INTERPRET=1"
    if "offline" in marks and "offline" not in item.config.option.markexpr:
        return "the offline lane runs by itself, with -m offline"
    if re.search(r"jit.trace", item.name) and not hasattr(torch.jit, "trace"):
        return "this torch has no torch.jit.trace"
    if "gpu" in marks and not torch.cuda.is_available():
        return "needs a GPU"
    if "hopper" in marks and (torch.version.hip or torch.cuda.get_device_capability() != (9, 0)):
        return "needs an H100 or H200"
    return None


def pytest_collection_modifyitems(config, items):
    if IN_WORKER and config.option.markexpr.startswith("gpu"):
        # Neighbouring tests share kernels, which workers would all compile at once. Scattered, they find them cached.
        items.sort(key=lambda item: (item.path.stem not in MOST_COMPILING, zlib.crc32(item.nodeid.encode())))
    for item in items:
        if reason := _why_not_here(item):
            item.add_marker(pytest.mark.skip(reason=reason))
