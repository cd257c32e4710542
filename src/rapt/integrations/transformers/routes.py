"""The three forms of a layer's call to Rapt. q, k, v and the output are [batch, tokens, heads, dim]."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import rapt
from rapt.integrations.transformers import packing
from rapt.ops.autocast import autocast
from rapt.ops.block_mask import reading
from rapt.ops.cells import cells_of_function
from rapt.ops.folding import is_exporting
from rapt.ops.functions import folded, is_surely
from rapt.problem.functions.code import CELL, Cells, Function
from rapt.problem.functions.combined import all_of
from rapt.problem.options import WindowBounds
from rapt.problem.spec import MAX_ROWS

T = TypeVar("T")
Memo = dict[Hashable, Any]
UNBOUNDED: WindowBounds = (None, None)


def once(memo: Memo, key: Hashable, make: Callable[[], T]) -> T:
    """Shares a result among the layers of a step. The compiler does that itself, and may forbid the side effect."""
    if torch.compiler.is_compiling():
        return make()
    if key not in memo:
        memo[key] = make()
    return memo[key]


def once_for(memo: Memo, key: Hashable, sources: Sequence[object], make: Callable[[], T]) -> T:
    """Likewise for what follows from a layer's own arguments, which change if a caller keeps a mask for many steps."""
    if torch.compiler.is_compiling():
        return make()
    stamp = [(id(x), x._version if isinstance(x, Tensor) and not x.is_inference() else None) for x in sources]
    if key not in memo or memo[key][0] != stamp:
        memo[key] = stamp, make(), sources  # kept alive, so that no other object gets their ids
    return cast(T, memo[key][1])


class Dense(NamedTuple):
    """Each sequence starts at its first stored key."""

    window: WindowBounds = UNBOUNDED
    align: str = "bottom_right"
    kv_lens: Tensor | None = None
    mask: Tensor | None = None
    function: Function | None = None
    states: Tensor | None = None  # of the function's cells

    def run(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        if self.function is not None and self.states is not None:
            options = options | {"block_mask": Cells(self.states, self.function, q.shape[1], k.shape[1])}
        elif self.function is not None:
            options = options | {"mask_mod": self.function}
        out = rapt.attention(
            q, k, v, window=self.window, align=self.align, kv_lens=self.kv_lens, mask=self.mask, **options
        )
        return cast(Tensor, out)

    @property
    def is_plain(self) -> bool:
        """Whether the window says it all."""
        return self.kv_lens is None and self.mask is None and self.function is None

    def masked(self, mask: Tensor) -> "Dense":
        return self._replace(mask=mask if self.mask is None else self.mask & mask)

    def narrowed(self, function: Function, batch: int, queries: int, keys: int, device: torch.device) -> "Dense":
        """Hidden blocks are found here, or else each pass of each layer would look for them."""
        mask, padding, states = self.mask, None, None
        if mask is not None and is_surely(mask.shape[1] == 1):
            mask, padding = None, folded(reading, mask)
        function = cast(Function, folded(all_of, padding, self.function, function))
        # Decode is spared a launch, and the number of cells would bound an exported axis.
        if not (is_surely(queries <= CELL) or is_exporting()):
            states = cells_of_function(function, (batch, 1, queries, keys), device).states
        return Dense(self.window, self.align, self.kv_lens, mask, function, states)


class Packed(NamedTuple):
    """Sequences lie end to end in the flattened batch."""

    window: WindowBounds
    q_offsets: Tensor
    kv_offsets: Tensor
    kv_lens: Tensor | None = None  # if padding follows a sequence's keys

    def run(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        tensors = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        padding: dict[str, Any] = {} if self.kv_lens is None else {"kv_lens": self.kv_lens, "align": "top_left"}
        out = rapt.varlen_attention(*tensors, self.q_offsets, self.kv_offsets, window=self.window, **padding | options)
        return cast(Tensor, out).unflatten(0, q.shape[:2])


class LeftPadded(NamedTuple):
    """A varlen call whose offsets step over the padding, so that no key moves."""

    window: WindowBounds
    align: str
    q_offsets: Tensor
    q_lens: Tensor | None  # if rows of padding lie between the sequences
    kv_lens: Tensor
    # Each [batch + 1]: the batch entry and the key within it at which a sequence starts, then where the last ends.
    entries: Tensor
    starts: Tensor
    memo: Memo

    def run(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        q, k, v = autocast((q, k, v))  # first, since casting an overlapping view would copy each key many times
        pitch = _pitch(k, v)
        if pitch is None:
            pitch, k, v = k.shape[1], k.flatten(0, 1), v.flatten(0, 1)
        else:
            k, v = _one_token_axis(k, pitch), _one_token_axis(v, pitch)
        kv_offsets = once(self.memo, (pitch, q.device), lambda: self.starts + self.entries * pitch)
        keywords = {"kv_lens": self.kv_lens, "window": self.window, "align": self.align, **options}
        out = rapt.varlen_attention(q.flatten(0, 1), k, v, self.q_offsets, kv_offsets, q_lens=self.q_lens, **keywords)
        return cast(Tensor, out).unflatten(0, q.shape[:2])


Route = Dense | Packed | LeftPadded


def _pitch(k: Tensor, v: Tensor) -> int | None:
    """How many token strides apart the batch entries lie, if a view can make use of that.

    A cache is stored head by head, so an entry's other heads lie in the gap before the next entry. The view then
    overlaps itself, which is harmless to read, but its gradient would be as many times larger as there are heads.
    """
    batch, keys = k.shape[:2]
    if (torch.is_grad_enabled() and (k.requires_grad or v.requires_grad)) or k.stride(1) == 0:
        return None
    pitch = k.stride(0) // k.stride(1)
    fits = k.stride(0) == pitch * k.stride(1) and v.stride(0) == pitch * v.stride(1)
    return pitch if fits and keys < pitch and batch * pitch <= MAX_ROWS else None


def _one_token_axis(x: Tensor, pitch: int) -> Tensor:
    batch, keys, heads, dim = x.shape
    return x.as_strided(((batch - 1) * pitch + keys, heads, dim), x.stride()[1:])


def cut(route: Dense, offsets: Sequence[Tensor], batch: int, queries: int, keys: int, device: torch.device) -> Dense:
    """With the sequences of the queries' and the keys' offsets kept apart by a function."""
    function = packing.labels(offsets[0], offsets[1], batch, queries, keys).as_function()
    return route.narrowed(function, batch, queries, keys, device)


def takes_offsets(route: Route) -> bool:
    """Whether the route hides no padding, so that it can be cut into sequences as it is."""
    return route.is_plain if isinstance(route, Dense) else isinstance(route, Packed) and route.kv_lens is None


def moved(value: T, device: torch.device) -> T:
    return cast(T, tree_map_only(Tensor, lambda x: x.to(device), value))
