"""A lowered function: a straight run of elementwise steps, and the tensors and numbers that they read.

Only the code reaches a compiler. A step is written `op kind detail operand...`, an operand is the place of an earlier
step, and the last step gives the result. Operands of arithmetic already have one kind. The ops with a detail are:

    input    a place in `INPUTS`
    number   a place in `integers` or in `floats`, by kind
    literal  the value
    size     a place in `tensors`, then ":" and an axis
    load     a place in `tensors`; the operands are indices, and one out of range gives 0
    scatter  likewise, but adds its first operand to the tensor
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

# `row + shift` is the q_index. Derivatives take the result's gradient, and whether to scatter. For the last,
# see `columns.py`.
INPUTS = {
    "score": "f32",
    "batch": "i32",
    "head": "i32",
    "row": "i32",
    "key": "i32",
    "shift": "i32",
    "grad": "f32",
    "scatters": "bool",
    "offset": "i32",
}
# In the order of promotion.
KINDS = {"bool": torch.bool, "i32": torch.int32, "i64": torch.int64, "f32": torch.float32}
# Kernels take an integer with two more bits, and still in int32.
INTEGER_LIMIT = 2**29

# The side of a block mask's square *cells*, and what one may be.
CELL = 64
HIDDEN, PARTIAL, WHOLE = 0, 1, 2
# In place of a block mask's length, if it is the same all along that axis.
ANY_LENGTH = -1


class Function(NamedTuple):
    code: str
    tensors: tuple[Tensor, ...] = ()
    integers: tuple[int, ...] = ()
    floats: tuple[float, ...] = ()

    def reads(self, name: str) -> bool:
        place = str([*INPUTS].index(name))
        return any(step.op == "input" and step.detail == place for step in steps_of(self.code))


class Cells(NamedTuple):
    """A lowered block mask."""

    states: Tensor  # uint8 [batch or 1, heads or 1, query cells, key cells]
    exact: Function  # the mask itself, in every cell
    q_len: int
    kv_len: int


class Step(NamedTuple):
    op: str
    kind: str
    detail: str
    operands: tuple[int, ...]


@lru_cache(maxsize=256)
def steps_of(code: str) -> tuple[Step, ...]:
    words = (text.split() for text in code.split(";"))
    return tuple(Step(op, kind, detail, tuple(map(int, operands))) for op, kind, detail, *operands in words)


def literal_value(kind: str, detail: str) -> bool | int | float:
    return float(detail) if kind == "f32" else bool(int(detail)) if kind == "bool" else int(detail)
