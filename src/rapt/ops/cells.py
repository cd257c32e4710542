"""The two ways to the cells of a block mask: evaluating a function, and cutting up larger blocks."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from rapt.ops import registries
from rapt.ops.functions import folded
from rapt.ops.operation import Operation
from rapt.ops.runner import Call, Results
from rapt.problem.arithmetic import ceil_div
from rapt.problem.functions.code import CELL, HIDDEN, WHOLE, Cells, Function
from rapt.problem.functions.describe import check_integers
from rapt.problem.functions.expression import INPUT_NODES, Node, compare, literal, load_broadcast, to_function, to_nodes
from rapt.problem.functions.operators import OPERATORS, bitwise
from rapt.problem.options import Options


class _Inputs(NamedTuple):
    like: Tensor  # on the device, which a function may have no tensor to name
    exact: Function
    batch: int
    heads: int
    q_len: int
    kv_len: int


def _describe(inputs: _Inputs, options: Options) -> Call:
    check_integers(inputs.exact)
    return Call(inputs, {"like": inputs.like}, lambda states: states if states.numel() else None)


def _allocate(inputs: _Inputs, options: Options) -> Results:
    shape = inputs.batch, inputs.heads, ceil_div(inputs.q_len, CELL), ceil_div(inputs.kv_len, CELL)
    return (inputs.like.new_empty(shape, dtype=torch.uint8),)


CLASSIFY = Operation("classify_cells", _Inputs, _describe, registries.CLASSIFY, _allocate, results=1, options=())


def cells_of_function(exact: Function, shape: tuple[int, int, int, int], device: torch.device) -> Cells:
    (states,) = CLASSIFY((torch.empty(1, device=device), exact, *shape), {})
    return Cells(states, exact, *shape[2:])


def cells_of_states(
    states: Tensor, block: tuple[int, int], q_len: int, kv_len: int, partial: Function | None = None
) -> Cells:
    """`states` are those of blocks of any size, and `partial` is the mask within those that are not whole."""
    block = operator.index(block[0]), operator.index(block[1])  # constants, even where Dynamo made them dynamic
    if block[0] % CELL or block[1] % CELL:
        shape = states.shape[0], states.shape[1], q_len, kv_len
        # The mask may differ between requests and heads that share their blocks, so no cell is whole.
        cells = cells_of_function(folded(_listed, states, block), shape, states.device).states.clamp(max=1)
    else:
        lines, columns = (
            torch.arange(0, length, CELL, device=states.device) // size
            for length, size in zip((q_len, kv_len), block, strict=True)
        )
        cells = states[:, :, lines[:, None], columns]
    return Cells(cells, folded(_seen, states, block, partial), q_len, kv_len)


def _state(states: Tensor, block: tuple[int, int]) -> Node:
    _, batch, head, row, key, *_ = INPUT_NODES
    places = (OPERATORS["floordiv"](index, size) for index, size in zip((row, key), block, strict=True))
    return load_broadcast(states, batch, head, *places)


def _listed(states: Tensor, block: tuple[int, int]) -> Function:
    return to_function(compare("ne", _state(states, block), literal(HIDDEN, "i32")))


def _seen(states: Tensor, block: tuple[int, int], partial: Function | None) -> Function:
    state = _state(states, block)
    seen = compare("eq", state, literal(WHOLE, "i32"))
    if partial is not None:
        seen = bitwise("or", seen, bitwise("and", compare("ne", state, literal(HIDDEN, "i32")), to_nodes(partial)[-1]))
    return to_function(seen)
