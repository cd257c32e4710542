"""Mask tensors and mask functions, as one bit a score: a whole block of their values would spill.

In [rows, 8] words, bit n of word c is set where column 8 n + c is hidden. A kernel finds those while it waits for the
scores.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import MaybeNone, Opaque, Table, entry, opaque, reveal, table
from rapt.kernels.common.block_lists import CELL
from rapt.kernels.common.functions import Indices, Lowered, at_indices, lowered
from rapt.kernels.gluon.ptx import from_here, keep_loop_rolled, pinned, pinned_table
from rapt.kernels.hopper.common.int8 import hidden_score
from rapt.problem.functions.columns import early_first
from rapt.problem.functions.expression import INPUT_NODES
from rapt.problem.spec import Operands, Problem

# Enough for their loads to overlap.
_OCTETS_AT_A_TIME = gl.constexpr(4)


class PackedMask(NamedTuple):
    """See `passes.masks.packing`. The sizes are those of the axes before any was left out for repeating."""

    bits: Table
    rows: Opaque
    columns: Opaque


class Masks(NamedTuple):
    ANY: gl.constexpr  # Triton cannot compare a record with None if it holds one
    packed: PackedMask | MaybeNone
    function: Lowered | MaybeNone


def masks_record(problem: Problem, operands: Operands) -> Masks:
    bits: Tensor | None = operands.mask_bits
    sizes = (problem.q_rows, problem.kv_rows) if operands.gradients is None else (problem.kv_rows, problem.q_rows)
    packed = None if bits is None else PackedMask(table(bits), *map(opaque, sizes))
    function, columns = operands.mask_functions, INPUT_NODES.key if operands.gradients is None else INPUT_NODES.row
    return Masks(gl.constexpr(problem.has_masks), packed, function and lowered(*early_first(function, columns)))


@gluon.jit
def no_bits(ROWS: gl.constexpr, COLUMNS: gl.constexpr, SCORES: gl.constexpr) -> gl.tensor:
    octets = gl.zeros([ROWS, COLUMNS], gl.int32, SCORES).reshape([ROWS, COLUMNS // 8, 8])
    return gl.zeros([ROWS, 8], gl.int32, gl.SliceLayout(1, octets.type.layout))


@gluon.jit
def hide_bits(scores: gl.tensor, hidden: gl.tensor) -> gl.tensor:
    hidden = from_here(hidden)  # or LLVM would test the bits where they are found, and carry a predicate a score
    octets = scores.reshape([scores.shape[0], scores.shape[1] // 8, 8])
    bit = 1 << gl.arange(0, scores.shape[1] // 8, gl.SliceLayout(0, gl.SliceLayout(2, octets.type.layout)))
    octets = gl.where((hidden[:, None, :] & bit[None, :][:, :, None]) == 0, octets, hidden_score(scores.dtype))
    return gl.convert_layout(octets.reshape(scores.shape), scores.type.layout, assert_trivial=True)


@gluon.constexpr_function
def _set_unless(bit: int) -> str:
    """One instruction, where LLVM would select once for each term of the condition."""
    return f"@!$2 or.b32 $0, $0, {bit};"


@gluon.jit
def key_origin(keys: gl.tuple, column: gl.tensor) -> gl.tensor:
    """What a column is added to, to give its key. `keys` are the block's first, or that of each of two joined cells."""
    return keys[0] if len(keys) == 1 else gl.where(column & CELL == 0, keys[0], keys[1] - CELL)


@gluon.jit
def within_octet(bits: gl.tensor) -> gl.tensor:
    return gl.arange(0, 8, gl.SliceLayout(0, bits.type.layout))[None, :]


@gluon.jit
def add_function(
    hidden: gl.tensor,
    function: Lowered,
    of_rows: gl.tuple,
    at: Indices,
    origins: gl.tuple,
    first: gl.tensor,
    end: gl.tensor,
    KEY_AXIS: gl.constexpr,
) -> gl.tensor:
    """Adds the bits of the columns from `first` to `end`, given the function's `early_steps`."""
    for start in range(pinned(first), end, 8 * _OCTETS_AT_A_TIME):
        keep_loop_rolled()
        bits, columns = hidden * 0, key_origin(origins, start) + start + within_octet(hidden)
        for octet in gl.static_range(_OCTETS_AT_A_TIME):
            token, key = (at.row, columns + 8 * octet) if KEY_AXIS == 1 else (columns + 8 * octet, at.key)
            seen = at_indices(function, Indices(at.batch, at.head, token, key, at.shift), of_rows)
            bits = gl.inline_asm_elementwise(_set_unless(1 << octet), "=r,0,b", [bits, seen], gl.int32, True, 1)
        hidden |= bits << (start >> 3)
    return hidden


@gluon.jit
def load_bytes(packed: PackedMask, at: Indices, row: gl.tensor, cell: gl.tensor, within: gl.tensor) -> gl.tensor:
    stored = (row >= 0) & (row < reveal(packed.rows)) & (cell * CELL < reveal(packed.columns))
    pointers = entry(pinned_table(packed.bits), (at.batch, at.head, cell, row)) + within
    # Triton's own load is followed by an instruction that widens it, and that would wait.
    LOAD: gl.constexpr = "mov.u32 $0, 0; @$2 ld.global.u8 $0, [$1];"
    return gl.inline_asm_elementwise(LOAD, "=&r,l,b", [pointers, stored], gl.int32, False, 1)
