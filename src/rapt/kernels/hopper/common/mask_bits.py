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
from rapt.kernels.gluon.ptx import keep_loop_rolled, pinned, pinned_table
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
    return Masks(gl.constexpr(problem.has_masks), packed, lowered(operands.mask_functions))


@gluon.jit
def no_bits(ROWS: gl.constexpr, COLUMNS: gl.constexpr, SCORES: gl.constexpr) -> gl.tensor:
    octets = gl.zeros([ROWS, COLUMNS], gl.int32, SCORES).reshape([ROWS, COLUMNS // 8, 8])
    return gl.zeros([ROWS, 8], gl.int32, gl.SliceLayout(1, octets.type.layout))


@gluon.jit
def hide_bits(scores: gl.tensor, hidden: gl.tensor) -> gl.tensor:
    # Not pure, or LLVM would test the bits where they are found, and carry a predicate for each score.
    hidden = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [hidden], gl.int32, False, 1)
    octets = scores.reshape([scores.shape[0], scores.shape[1] // 8, 8])
    bit = 1 << gl.arange(0, scores.shape[1] // 8, gl.SliceLayout(0, gl.SliceLayout(2, octets.type.layout)))
    octets = gl.where((hidden[:, None, :] & bit[None, :][:, :, None]) == 0, octets, float("-inf"))
    return gl.convert_layout(octets.reshape(scores.shape), scores.type.layout, assert_trivial=True)


@gluon.constexpr_function
def _set_unless(bit: int) -> str:
    """One instruction, where LLVM would select once for each term of the condition."""
    return f"@!$2 or.b32 $0, $0, {bit};"


@gluon.jit
def add_bits(hidden: gl.tensor, masks: Masks, at: Indices, COLUMNS: gl.constexpr, KEY_AXIS: gl.constexpr) -> gl.tensor:
    """Adds the bits of up to a cell's columns. Of the columns' index, `at` has only the first."""
    within = gl.arange(0, 8, gl.SliceLayout(0, hidden.type.layout))[None, :]
    if masks.packed is not None:
        row, first = (at.row, at.key) if KEY_AXIS == 1 else (at.key, at.row)
        hidden |= _load_bits(masks.packed, at, row, first, within, COLUMNS)
    if masks.function is not None:
        for octet in range(0, pinned(COLUMNS // 8), _OCTETS_AT_A_TIME):
            keep_loop_rolled()
            bits = hidden * 0
            for offset in gl.static_range(_OCTETS_AT_A_TIME):
                column = (octet + offset) * 8 + within
                token, key = (at.row, at.key + column) if KEY_AXIS == 1 else (at.row + column, at.key)
                seen = at_indices(masks.function, Indices(at.batch, at.head, token, key, at.shift))
                bits = gl.inline_asm_elementwise(_set_unless(1 << offset), "=r,0,b", [bits, seen], gl.int32, True, 1)
            hidden |= bits << octet
    return hidden


@gluon.jit
def _load_bits(
    packed: PackedMask, at: Indices, row: gl.tensor, first: gl.tensor, within: gl.tensor, COLUMNS: gl.constexpr
) -> gl.tensor:
    """The columns may begin before the cell in which they end. Those that do are not the tile's own."""
    cell, column = (first + (COLUMNS - 1)) // CELL, first + within
    stored = (row >= 0) & (row < reveal(packed.rows)) & (cell * CELL < reveal(packed.columns))
    pointers = entry(pinned_table(packed.bits), (at.batch, at.head, row, cell)) + (column & 7)
    return gl.load(pointers, stored, 0).to(gl.int32) << 8 >> 8 + (column - cell * CELL >> 3) & 255
