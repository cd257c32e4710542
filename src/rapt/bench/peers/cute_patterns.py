"""The benchmark's patterns in the CuTe DSL, for FlashAttention-4, which finds the parameters by their names."""

from typing import Any

import cutlass
from cutlass import cute
from flash_attn.cute.utils import scalar_to_ssa


@cute.jit
def documents(b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
    first = scalar_to_ssa(aux_tensors[0][q_idx[0]], cutlass.Int32)
    last = scalar_to_ssa(aux_tensors[1][q_idx[0]], cutlass.Int32)
    return (first <= kv_idx) & (kv_idx <= last)


@cute.jit
def causal_alibi(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
    slope = scalar_to_ssa(aux_tensors[0][h[0]], cutlass.Float32)
    return score + slope * (kv_idx - q_idx).to(cutlass.Float32)
