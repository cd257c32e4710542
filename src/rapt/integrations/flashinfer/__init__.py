"""FlashInfer's batch wrappers, with the signatures of 0.7.8, run by Rapt.

An LSE is [tokens, heads], in base 2, by default. `float_workspace_buffer` only names the device. Arguments that only
tune FlashInfer's kernels, such as `backend` and `enable_pdl`, are hints that Rapt has no use for.
"""

from rapt.integrations.flashinfer.decode import (
    BatchDecodeWithPagedKVCacheWrapper,
    CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
)
from rapt.integrations.flashinfer.prefill import (
    BatchPrefillWithPagedKVCacheWrapper,
    BatchPrefillWithRaggedKVCacheWrapper,
)

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
]
