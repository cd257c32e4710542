"""The fixed key segments of an invariant call, in blocks. `tiling.segment_count` is the host's side.

Such a call splits KV only between segments. Each is computed from a fresh state, and they are combined in order: by the
attention kernel if one worker has the tile, and by the combine kernel if not. Both give the same bits.
"""

import triton
import triton.language as tl

from rapt.kernels.common import tiling

_SEGMENT_KEYS = tl.constexpr(tiling.SEGMENT_KEYS)
_OCTAVE_BITS = tl.constexpr(tiling.OCTAVE_BITS)


@triton.jit
def segment_at(block: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """The number, first block and end block of the segment that holds a block."""
    SHORTEST: tl.constexpr = _SEGMENT_KEYS // G.BLOCK_N
    position = block // SHORTEST
    log2 = (position.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    octave = tl.maximum(log2 - _OCTAVE_BITS, 0)
    step = position >> octave
    return step + (octave << _OCTAVE_BITS), (step << octave) * SHORTEST, ((step + 1) << octave) * SHORTEST
