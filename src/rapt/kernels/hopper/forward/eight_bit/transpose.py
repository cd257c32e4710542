"""How `gather` turns rows of a paged FP8 V into [dim, keys], in the order of `gluon.packed_quads`.

A transposing ldmatrix, which moves 16 bits at a time, gives a thread two columns of the four keys that share a word.
The block then lies in panels of 64 keys, so that each piece of 64 keys and 64 columns is contiguous.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.gluon.pipeline import Pipeline, stage_of
from rapt.runtime.gluon_compat import reinterpret

PIECE = gl.constexpr(64)
IN_PIECES = gl.constexpr(gl.NVMMASharedLayout(64, 8))
_IN_PAIRS = gl.constexpr(gl.NVMMASharedLayout(64, 16))
_LOADED = gl.constexpr(
    gl.DistributedLinearLayout(
        [[1, 0], [8, 0], [16, 0], [0, 8], [0, 16]], [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]], [[32, 0]], [], [64, 32]
    )
)


@gluon.constexpr_function
def _pairs_shape(shape: list[int]) -> list[int]:
    return [shape[0] * shape[1] * shape[2] // PIECE.value**2, PIECE.value, PIECE.value // 2]


@gluon.jit
def _piece_in_pairs(buffers: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = _pairs_shape(buffers.shape)
    return reinterpret(buffers, SHAPE, _IN_PAIRS, gl.int16).index(index)


@gluon.jit
def load_transposed(landing: gl.shared_memory_descriptor, piece: gl.tensor) -> gl.tensor:
    """[columns, keys / 2] pairs of bytes, from a piece of [keys, columns]."""
    SORT: gl.constexpr = "prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;"
    pairs = _piece_in_pairs(landing, piece).load(_LOADED)
    pairs = gl.inline_asm_elementwise(SORT, "=&r,=r,r,r", [pairs], gl.int16, True, 4)
    # Bit 3 of the key now tells the column of a pair.
    return pairs.reshape([4, 2, 8, PIECE // 2]).permute((3, 1, 0, 2)).reshape([PIECE, PIECE // 2])


@gluon.jit
def store_transposed(values: Pipeline, count: gl.tensor, piece: gl.tensor, pairs: gl.tensor) -> None:
    PIECES: gl.constexpr = values.buffers.shape[1] * values.buffers.shape[2] // (PIECE * PIECE)
    _piece_in_pairs(values.buffers, stage_of(values, count) * PIECES + piece).store(pairs)
