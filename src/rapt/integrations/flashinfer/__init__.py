"""FlashInfer's paged wrappers, with the signatures of 0.6.13, run by Rapt.

An LSE is [tokens, heads], in base 2. `float_workspace_buffer` only names the device. `backend`, `use_tensor_cores`,
`use_fp16_qk_reduction`, `non_blocking`, `enable_pdl`, `skip_softmax_threshold_scale_factor`, `max_token_per_sequence`
and `max_sequence_kv` are hints that Rapt has no use for.
"""

from rapt.integrations.flashinfer.decode import (
    BatchDecodeWithPagedKVCacheWrapper,
    CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
)
from rapt.integrations.flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
]
