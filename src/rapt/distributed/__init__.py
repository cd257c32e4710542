"""Attention over a sequence that is spread across the ranks of a `torch.distributed` group.

The names below are public. The modules that define them are private.
"""

from rapt.distributed.decode import merge_ranks, sharded_decode
from rapt.distributed.ring import ring_attention
from rapt.distributed.sharding import gather_sequence, shard_sequence
from rapt.distributed.ulysses import ulysses_attention

__all__ = ["gather_sequence", "merge_ranks", "ring_attention", "shard_sequence", "sharded_decode", "ulysses_attention"]
