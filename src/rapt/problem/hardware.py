"""What a pipeline needs to know of the machine, read from a device or looked up by name."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch

KIB = 1 << 10
MIB = 1 << 20


class Hardware(NamedTuple):
    arch: str  # "sm90", "gfx942", "interpreter", or the device type where no kernel runs ("cpu", "mps")
    processors: int = 1
    shared_bytes: int = 0  # the most that one program may have
    l2_bytes: int = 0
    has_triton: bool = True
    # Of the CUDA device; None for all but a GPU of this machine.
    index: int | None = None  # type: ignore[assignment]

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm")

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def is_gpu(self) -> bool:
        return self.is_nvidia or self.is_amd

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, as 90 for 9.0; 0 on anything else."""
        return int(self.arch[2:]) if self.is_nvidia else 0


# The flagship card of each architecture.
TARGETS = {
    hardware.arch: hardware
    for hardware in (
        Hardware("cpu"),
        Hardware("sm80", 108, 163 * KIB, 40 * MIB),
        Hardware("sm86", 84, 99 * KIB, 6 * MIB),
        Hardware("sm89", 142, 99 * KIB, 96 * MIB),
        Hardware("sm90", 132, 227 * KIB, 50 * MIB),
        Hardware("sm100", 148, 227 * KIB, 126 * MIB),
        Hardware("sm120", 188, 99 * KIB, 128 * MIB),
        Hardware("gfx942", 304, 64 * KIB, 32 * MIB),
        Hardware("gfx950", 256, 160 * KIB, 32 * MIB),
        Hardware("gfx1250", 256, 320 * KIB, 32 * MIB),  # nominal processors and L2
    )
}
# Few processors keep the interpreter quick; more than one makes it split keys as a GPU does.
INTERPRETER = Hardware("interpreter", 5, 227 * KIB, MIB)


def named_hardware(target: str) -> Hardware:
    if target not in TARGETS:
        raise ValueError(f"target is {target!r}; it must be one of {', '.join(TARGETS)}")
    return TARGETS[target]


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


stand_ins: list[Hardware] = []


@contextmanager
def standing_in(hardware: Hardware) -> Iterator[None]:
    """Makes every device look like `hardware`, to all threads. For compiling ahead of time, where nothing runs."""
    stand_ins.append(hardware._replace(index=None))
    device_hardware.cache_clear()
    try:
        yield
    finally:
        stand_ins.pop()
        device_hardware.cache_clear()


@cache
def device_hardware(device: torch.device) -> Hardware:
    if stand_ins:
        return stand_ins[-1]
    has_triton = importlib.util.find_spec("triton") is not None
    interpreting = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
    if has_triton and interpreting and device.type in ("cpu", "cuda"):
        return INTERPRETER
    if device.type != "cuda":
        return Hardware(device.type, has_triton=has_triton)
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch, shared_bytes = card.gcnArchName.split(":")[0], card.shared_memory_per_block
    else:
        arch, shared_bytes = f"sm{card.major}{card.minor}", card.shared_memory_per_block_optin  # type: ignore[attr-defined]
    index = torch.cuda.current_device() if device.index is None else device.index
    return Hardware(arch, card.multi_processor_count, shared_bytes, card.L2_cache_size, has_triton, index)


def real_device(device: torch.device) -> torch.device:
    """A meta tensor stands for one on the current GPU, or else on the CPU."""
    if device.type != "meta":
        return device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
