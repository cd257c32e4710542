"""Decode context parallelism without MLA: the ranks that share a KV head each cache a part of its keys.

Each rank attends to its part of the older keys with the queries of all. Every rank has the step's new keys, so it
attends to those with its own queries alone, and merges the two results.
"""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backend import AttentionType

from rapt.integrations.vllm.releases import dcp_reduction
from rapt.problem.errors import UnsupportedError


class Shard:
    """This rank's part of a group of layers' keys. The ranks take turns, with `interleave` positions each."""

    def __init__(self, config: Any, layers: list[Any], device: torch.device) -> None:
        for layer in layers:
            _check(layer, config)
        self._group, self._reduce = get_dcp_group(), dcp_reduction(config.parallel_config.dcp_comm_backend)
        self.ranks, self._rank = self._group.world_size, self._group.rank_in_group
        self._interleave = config.parallel_config.cp_kv_cache_interleave_size
        # Graphs read it, so it never moves.
        self._lens = torch.zeros(config.scheduler_config.max_num_seqs, dtype=torch.int32, device=device)

    def older_keys(self, q_offsets: Tensor, kv_lens: Tensor) -> Tensor:
        """How many of each request's keys from earlier steps are here. vLLM 0.26's own formula waits for the device."""
        older, turn = (kv_lens - q_offsets.diff()).clamp_(min=0), self.ranks * self._interleave
        begun = (older % turn - self._rank * self._interleave).clamp_(0, self._interleave)
        return torch.add(begun, older // turn, alpha=self._interleave, out=self._lens[: len(kv_lens)])

    def gather(self, q: Tensor) -> Tensor:
        return self._group.all_gather(q.contiguous(), dim=1)

    def reduce(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """From all ranks' heads over this rank's keys, to this rank's heads over all keys."""
        out, lse = self._reduce(out, lse, self._group, return_lse=True)
        # vLLM may leave a slice, whose strides and alignment would each get a merge kernel of their own.
        return out, lse.clone(memory_format=torch.contiguous_format)


def _check(layer: Any, config: Any) -> None:
    impl = layer.impl
    obstacles = {
        "a sliding window": impl.sliding_window != (-1, -1),
        "ALiBi": impl.alibi_slopes is not None,
        "cross-attention": impl.attn_type != AttentionType.DECODER,
        "another layer's cache": impl.kv_sharing_target_layer_name is not None,
        "more than one KV head on a rank": impl.num_kv_heads > 1,
        "image ranges": layer.use_mm_prefix and config.model_config.is_mm_prefix_lm,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
    for name, is_there in obstacles.items():
        if is_there:
            raise UnsupportedError(f"Rapt's back end cannot combine decode context parallelism with {name}")
