"""Layout names, and the views of q, k and v in the tensors that a name describes.

A name spells the axes of each tensor, joined by "_": b batch, s tokens of one sequence, t packed tokens, h heads, d the
head dim, and 3 or 2 the axis along which (q, k, v) or (k, v) are stacked. Spelled once without a digit, it is the axis
order of q, k and v alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from rapt.problem.call import VARLEN
from rapt.problem.tensors import COMPUTE_DTYPES, check_tensor

DENSE_LAYOUTS = ("bshd", "bhsd", "sbhd")
# TransformerEngine's: its five groups, then those that mix formats.
PACKED_LAYOUTS = (
    *("sb3hd", "bs3hd", "t3hd"),
    *("sbh3d", "bsh3d", "th3d"),
    *("sbhd_sb2hd", "bshd_bs2hd", "thd_t2hd"),
    *("sbhd_sbh2d", "bshd_bsh2d", "thd_th2d"),
    *("sbhd_sbhd_sbhd", "bshd_bshd_bshd", "thd_thd_thd"),
    *("sbhd_bshd_bshd", "bshd_sbhd_sbhd", "thd_bshd_bshd", "thd_sbhd_sbhd"),
)
_AXIS_NAMES = {"b": "batch", "s": "tokens", "t": "tokens", "h": "heads", "d": "dim"}


class Layout(NamedTuple):
    name: str
    parts: tuple[str, ...]  # the axes of each tensor
    q_format: str  # the axes of q's view, and of the output
    kv_format: str


def _parse(name: str) -> Layout:
    parts = (name,) * 3 if name.isalpha() else tuple(name.split("_"))
    q_format, kv_format = ("".join(filter(str.isalpha, part)) for part in (parts[0], parts[-1]))
    return Layout(name, parts, q_format, kv_format)


LAYOUTS = {name: _parse(name) for name in (*DENSE_LAYOUTS, VARLEN, *PACKED_LAYOUTS)}


def check_count(layout: Layout, tensors: Sequence[object]) -> None:
    if len(tensors) != len(layout.parts):
        needed = ("one: qkv", "two: q and kv", "three: q, k and v")[len(layout.parts) - 1]
        raise TypeError(f"{len(tensors)} tensors were given with layout {layout.name!r}; it takes {needed}")


def unpack(layout: Layout, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """q, k and v, each in its format. Only a stacked tensor is checked here."""
    check_count(layout, tensors)
    if len(tensors) == 3:
        return tensors
    name, part = "qkv" if len(tensors) == 1 else "kv", layout.parts[-1]
    stacked = check_tensor(name, tensors[-1], COMPUTE_DTYPES, None, [_AXIS_NAMES.get(axis, axis) for axis in part])
    axis = part.index(str(len(name)))
    if stacked.shape[axis] != len(name):
        raise ValueError(
            f"{name} has shape {list(stacked.shape)}; in layout {layout.name!r} its axis {axis} must have size "
            f"{len(name)}"
        )
    return (*tensors[:-1], *stacked.unbind(axis))
