"""The methods and checks that the decode and prefill wrappers have alike."""

from typing import Any

import torch
from torch import Tensor

from rapt.integrations._flashinfer.runner import Runner
from rapt.integrations._flashinfer.settings import PagedCache, refuse
from rapt.problem.errors import UnsupportedError

NO_JIT = "Rapt compiles no variants of FlashInfer's kernels"


class Wrapper:
    _runner: Runner

    @property
    def device(self) -> torch.device:
        return self._runner.device

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._runner.buffers is not None

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """Needs no effect, since Rapt's plans allocate their own scratch."""

    def end_forward(self) -> None:
        """Has no effect, as in FlashInfer."""


def refuse_extras(args: tuple[Any, ...], kv_cache_sf: PagedCache | None) -> None:
    if args:
        raise UnsupportedError(
            f"run got {len(args)} more positional arguments, which are for FlashInfer's own kernels; "
            "give FP8 scales as q_scale, k_scale and v_scale"
        )
    refuse("Rapt has no NVFP4 cache", kv_cache_sf=kv_cache_sf)
