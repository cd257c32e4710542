"""The methods and checks that the wrappers have alike."""

from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from rapt.integrations._flashinfer.ragged_runner import RaggedRunner
from rapt.integrations._flashinfer.runner import Runner
from rapt.integrations._flashinfer.settings import PagedCache
from rapt.integrations._refusals import refuse
from rapt.problem.errors import UnsupportedError

NO_JIT = "Rapt compiles no variants of FlashInfer's kernels"
NO_MASK = "only a wrapper without use_cuda_graph takes a mask (for a tree, see tree_mask in rapt.plan_paged)"
_NO_SCALE_FACTORS = "Rapt has neither an NVFP4 cache nor scales for each token"

AnyRunner = TypeVar("AnyRunner", Runner, RaggedRunner)


class Wrapper(Generic[AnyRunner]):
    _runner: AnyRunner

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


class PagedWrapper(Wrapper[Runner]):
    def workspace_size(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """The bytes that `plan` needs of the caller's float and integer workspaces: none, whatever its arguments."""
        return 0, 0

    def prewarm_paged_kv_stride_variant(self, variant: str = "independent") -> None:
        """Needs no effect: the `run` that must come before a capture compiles for the caches' strides."""


def refuse_extras(args: tuple[Any, ...], kv_cache_sf: PagedCache | None) -> None:
    if args:
        raise UnsupportedError(
            f"run got {len(args)} more positional arguments, which are for FlashInfer's own kernels; "
            "give FP8 scales as q_scale, k_scale and v_scale"
        )
    refuse(_NO_SCALE_FACTORS, kv_cache_sf=kv_cache_sf)


def refuse_scale_factors(use_token_head_sf: bool, v_sf_swizzled: bool = False) -> None:
    refuse(_NO_SCALE_FACTORS, use_token_head_sf=use_token_head_sf or None, v_sf_swizzled=v_sf_swizzled or None)


def refuse_multi_item_scoring(prefixes: object, positions: object, length: int, longest_items: object) -> None:
    refuse(
        "Rapt has no multi-item scoring",
        prefix_len_ptr=prefixes,
        token_pos_in_items_ptr=positions,
        token_pos_in_items_len=length or None,
        max_item_len_ptr=longest_items,
    )
