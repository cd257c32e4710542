"""Writes to the window rings and the compressors' rings. A program takes one row.

Strides and ring sizes are fixed by the model, so they are compiled in: the remainder by a size then needs no division.
With `constants=False` the same kernels take them at run time, which is only for measuring the difference.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.problem.arithmetic import ceil_div, next_power_of_2
from rapt.problem.dsv4.records import Gates, StateUpdate, WindowWrite
from rapt.runtime.launch import launch_kernel

MOST_COLUMNS = 1024


class View(NamedTuple):
    """A strided matrix, or a matrix for each slot."""

    data: Tensor
    slot_stride: int | tl.constexpr
    row_stride: int | tl.constexpr
    column_stride: int | tl.constexpr


class GatesView(NamedTuple):
    kv: View
    score: View
    bias: View
    kv_state: View
    score_state: View
    ratio: int | tl.constexpr
    size: int | tl.constexpr
    width: int | tl.constexpr


@triton.jit
def at(view: tl.tuple, slot: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    start = view.data + tl.cast(slot, tl.int64) * view.slot_stride + row.to(tl.int64) * view.row_stride
    return start + column.to(tl.int64) * view.column_stride


@triton.jit
def read_plan(plan: tl.tensor, slots: tl.tensor, tokens: tl.tensor, batch: tl.tensor, stored: tl.tensor) -> tl.tuple:
    """This program's token, slot and position, and whether they are wanted and all in range."""
    row = plan + tl.program_id(0).to(tl.int64) * 4
    token, owner, position = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    named = (position >= 0) & (token >= 0) & (token < tokens) & (owner >= 0) & (owner < batch)
    slot = tl.load(slots + owner, named, -1)
    return token, slot, position, (slot >= 0) & (slot < stored)


@triton.jit(
    do_not_specialize=["tokens", "stored", "most"], do_not_specialize_on_alignment=["positions", "offsets", "slots"]
)
def window_kernel(
    kv: tl.tuple,
    ring: tl.tuple,
    shape: tl.tuple,  # of one ring
    positions: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    stored: tl.tensor,
    most: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    owner, back = tl.program_id(0) // most, tl.program_id(0) % most
    start = tl.maximum(tl.load(offsets + owner), 0)
    token = tl.minimum(tl.maximum(tl.load(offsets + owner + 1), 0), tokens) - 1 - back
    slot = tl.load(slots + owner)
    if (token >= start) & (slot >= 0) & (slot < stored):
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        position = tl.load(positions + token)
        values = tl.load(at(kv, 0, token, column), column < shape[1])
        tl.store(at(ring, slot, position % shape[0], column), values, (column < shape[1]) & (position >= 0))


@triton.jit
def _update(gates: tl.tuple, token: tl.tensor, slot: tl.tensor, position: tl.tensor, column: tl.tensor) -> None:
    inside = column < gates.width
    values = tl.load(at(gates.kv, 0, token, column), inside).to(tl.float32)
    scores = tl.load(at(gates.score, 0, token, column), inside).to(tl.float32)
    scores += tl.load(at(gates.bias, 0, position % gates.ratio, column), inside).to(tl.float32)
    tl.store(at(gates.kv_state, slot, position % gates.size, column), values, inside)
    tl.store(at(gates.score_state, slot, position % gates.size, column), scores, inside)


@triton.jit(do_not_specialize=["tokens", "batch", "stored"], do_not_specialize_on_alignment=["plan", "slots"])
def states_kernel(
    gates: tl.tuple,
    plan: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    batch: tl.tensor,
    stored: tl.tensor,
    COMPRESSORS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, slot, position, wanted = read_plan(plan, slots, tokens, batch, stored)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    for index in tl.static_range(COMPRESSORS):
        if wanted & (tl.program_id(2) == index):
            _update(gates[index], token, slot, position, column)


def write_window(call: WindowWrite, constants: bool = True) -> None:
    """Writes the last tokens to the window rings. `call` is not empty."""
    stored, size, dim = call.ring.shape
    columns = min(next_power_of_2(dim), MOST_COLUMNS)
    launch_kernel(
        window_kernel,
        (call.slots.shape[0] * call.most, ceil_div(dim, columns)),
        _view(call.kv, constants),
        _view(call.ring, constants),
        _numbers((size, dim), constants),
        call.positions,
        call.offsets,
        call.slots,
        call.kv.shape[0],
        stored,
        call.most,
        COLUMNS=columns,
        num_warps=ceil_div(columns, 256),
        enable_fp_fusion=False,
    )


def update_states(call: StateUpdate, constants: bool = True) -> None:
    """Writes the planned tokens to the compressors' rings. `call` is not empty."""
    width = max(gates.kv.shape[1] for gates in call.gates)
    columns = min(next_power_of_2(width), MOST_COLUMNS)
    launch_kernel(
        states_kernel,
        (call.plan.shape[0], ceil_div(width, columns), len(call.gates)),
        tuple(gates_view(gates, constants) for gates in call.gates),
        call.plan,
        call.slots,
        call.gates[0].kv.shape[0],
        call.slots.shape[0],
        call.gates[0].kv_state.shape[0],
        COMPRESSORS=len(call.gates),
        COLUMNS=columns,
        num_warps=ceil_div(columns, 256),
        enable_fp_fusion=False,
    )


def gates_view(gates: Gates, constants: bool = True) -> GatesView:
    views = (_view(tensor, constants) for tensor in gates)
    return GatesView._make((*views, *_numbers((gates.bias.shape[0], *gates.kv_state.shape[1:]), constants)))


def _view(tensor: Tensor, constants: bool) -> View:
    return View(tensor, *_numbers((0, *tensor.stride())[-3:], constants))


def _numbers(values: tuple[int, ...], constants: bool) -> tuple[int | tl.constexpr, ...]:
    return tuple(map(tl.constexpr, values)) if constants else values
