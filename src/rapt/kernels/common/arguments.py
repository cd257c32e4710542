"""The records that attention kernels take, and how the host fills them."""

from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.tiling import Tiling, reach
from rapt.problem.spec import Problem

# A record's field holds one thing on the host, and a scalar `tl.tensor` on the device.
Pointer: TypeAlias = tl.tensor  # from a torch.Tensor
Scalar: TypeAlias = float | tl.tensor
Opaque: TypeAlias = int | tl.tensor  # from `opaque`, and read through `reveal`
# None, as in typeshed: a kernel reads such a field under compile-time conditions that mypy cannot follow.
MaybeNone: TypeAlias = Any


def opaque(value: int) -> Opaque:
    """Hides a length or stride from Triton, which would compile anew for 1 and for multiples of 16.

    `do_not_specialize` does not reach inside tuples. The code is odd and negative, and fits int32 below 2**30.
    """
    return ~(2 * value)


@triton.jit
def reveal(code: tl.tensor) -> tl.tensor:
    return ~code >> 1


class View(NamedTuple):
    """A tensor of up to four axes. Triton specialises on these strides, which lets it vectorise loads."""

    data: Pointer
    strides: tuple[int, ...]


class Table(NamedTuple):
    """A small tensor whose strides follow the batch's shape, and so are opaque."""

    data: Pointer
    strides: tl.tuple  # of `Opaque`


def view(tensor: Tensor | None) -> View | MaybeNone:
    if tensor is None:
        return None
    # Zero suits any index into an axis of one entry, so packed tokens need no batch case in a kernel.
    return View(tensor, tuple(0 if size == 1 else s for size, s in zip(tensor.shape, tensor.stride(), strict=True)))


def table(tensor: Tensor | None) -> Table | MaybeNone:
    strided = view(tensor)
    return None if strided is None else Table(tensor, tuple(map(opaque, strided.strides)))


@triton.jit
def locate(tensor: View, outer: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Pointers to the rows of a [batch or page, token, head, dim] view."""
    strides = tensor.strides
    offset = tl.cast(outer, tl.int64) * strides[0] + tl.cast(token, tl.int64) * strides[1]
    return tensor.data + (offset + tl.cast(head, tl.int64) * strides[2])


@triton.jit
def entry(tensor: Table, index: tl.tuple) -> tl.tensor:
    """Pointers to a table's entries; `index` has one item an axis."""
    pointer = tensor.data
    for axis in tl.static_range(len(index)):
        pointer = pointer + tl.cast(index[axis], tl.int64) * reveal(tensor.strides[axis])
    return pointer


class Reach(NamedTuple):
    """A window's bounds. `anchor` is 1 where the window is aligned bottom right, and 0 for top left."""

    left: Opaque
    right: Opaque
    anchor: Opaque


class TreeReach(NamedTuple):
    """`Reach`, for a window whose left edge stays at that of each request's first token."""

    left: Opaque
    right: Opaque
    anchor: Opaque
    first_token: Opaque


def window_reach(problem: Problem) -> Any:
    window = problem.window
    bounds = Reach(opaque(reach(window.left)), opaque(reach(window.right)), opaque(0 if window.top_left else 1))
    return TreeReach(*bounds, opaque(0)) if window.of_tree else bounds


class Geometry(NamedTuple):
    """The tile's compile-time constants: BLOCK_M query rows by BLOCK_N keys. GQA packs GROUP heads into the rows."""

    BLOCK_M: tl.constexpr
    BLOCK_N: tl.constexpr
    GROUP: tl.constexpr
    WINDOWED: tl.constexpr  # the window has a left edge
    INVARIANT: tl.constexpr
    PDL: tl.constexpr
    JOINS_CELLS: tl.constexpr = tl.constexpr(True)  # otherwise the entries of a block list are whole blocks


def constants(record: type, *values: object) -> Any:
    """A record of compile-time constants. Triton needs each field wrapped."""
    return record(*map(tl.constexpr, values))


def geometry(problem: Problem, tiling: Tiling) -> Geometry:
    windowed = problem.window.left is not None
    return constants(Geometry, tiling.rows, tiling.keys, problem.group, windowed, problem.invariant, tiling.pdl)
