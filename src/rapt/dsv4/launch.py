"""Runs one of the layer's kernels on a device."""

from typing import Any

import torch

from rapt.dispatch.auxiliary import choose
from rapt.kernels.portable.dsv4.config import KernelPipeline, Pipelines
from rapt.ops.launch import on_device
from rapt.problem.hardware import device_hardware


def pipeline_for(pipelines: Pipelines, device: torch.device, forced: str | None) -> KernelPipeline:
    return choose(pipelines, device_hardware(device), forced)[0]


def launch(pipelines: Pipelines, call: Any, device: torch.device, forced: str | None = None) -> None:
    with on_device(device):
        pipeline_for(pipelines, device, forced).launch(call)


def beside_attention(backend: str | None) -> str | None:
    """The back end of the other kernels, given attention's. Only attention has Hopper kernels."""
    return "portable" if backend == "hopper" else backend
