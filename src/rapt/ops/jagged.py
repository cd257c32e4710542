"""Attention on jagged nested tensors, as a varlen call on their values."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

from rapt.ops.runner import Results
from rapt.problem.errors import UnsupportedError
from rapt.problem.layouts import LAYOUTS
from rapt.problem.scalars import wrong_type
from rapt.problem.spec import INT32_MAX
from rapt.problem.tensors import check_strided
from rapt.problem.unpaged import Inputs


class _Packed(NamedTuple):
    values: Tensor  # tokens first
    offsets: Tensor
    lens: Tensor | None


def call_on_values(operation: Any, inputs: Inputs, options: dict[str, Any]) -> Results:
    """Either the queries or the keys may be a padded batch instead."""
    layout = LAYOUTS[inputs.layout]
    if not all([part.startswith("b") for part in layout.parts]):
        raise ValueError(f"layout is {layout.name!r}; nested tensors need one that starts with the batch")
    for name in ("bias", "mask", "block_mask", "out"):
        if options.get(name) is not None:
            raise UnsupportedError(f"{name} was given with nested tensors; only padded batches take it")
    if inputs.q_offsets is not None or inputs.kv_offsets is not None:
        raise ValueError("offsets were given with nested tensors, which have their own; they must be None")
    lens = inputs.q_lens, inputs.kv_lens, inputs.kv_lens
    packed = [_pack(*each) for each in zip("qkv", inputs.tensors, layout.parts, lens, strict=False)]
    if len(packed) == 1 and inputs.kv_lens is not None:
        raise ValueError("kv_lens was given with a nested qkv, which has its own lengths; it must be None")
    batches = [each.offsets.shape[0] - 1 for each in packed]
    if any([batch != batches[0] for batch in batches]):
        raise ValueError(f"the tensors have batch sizes {batches}; they must be equal")
    q, k = packed[0], packed[min(1, len(packed) - 1)]
    kv_lens = _agreed_lens(k, packed[2]) if len(packed) == 3 else k.lens
    name = "_".join(["t" + part[1:].replace("s", "") for part in layout.parts])
    values = (*[each.values for each in packed], None, None)[:3]
    results = operation((*values, name, q.offsets, q.lens, k.offsets, kv_lens, None), options)
    return tuple([None if x is None else _like_queries(x, inputs.q, layout.q_format.index("s")) for x in results])


def _pack(name: str, tensor: Any, axes: str, lens: Tensor | None) -> _Packed:
    axis = axes.index("s")
    if not isinstance(tensor, Tensor):
        raise wrong_type(name, tensor, "a torch.Tensor")
    if tensor.layout is not torch.jagged:
        check_strided(name, tensor)
    if tensor.ndim != len(axes) or getattr(tensor, "_ragged_idx", axis) != axis:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; its axes must be {axes!r}, and only s may be jagged")
    if not tensor.is_nested:
        offsets = torch.arange(tensor.shape[0] + 1, device=tensor.device) * tensor.shape[axis]
        return _Packed(tensor.movedim(axis, 1).flatten(0, 1), offsets, lens)
    if lens is not None:
        raise ValueError(f"lengths were given for {name}, a nested tensor with its own; they must be None")
    nested = cast(Any, tensor)
    return _Packed(nested.values().movedim(axis - 1, 0), nested.offsets(), nested.lengths())


def _agreed_lens(k: _Packed, v: _Packed) -> Tensor | None:
    """A request whose values do not lie as its keys do is made too long, and so gets NaN without a host read."""
    if k.offsets is v.offsets and k.lens is v.lens:
        return k.lens
    k_lens, v_lens = [each.offsets.diff() if each.lens is None else each.lens for each in (k, v)]
    return torch.where((k.offsets[:-1] == v.offsets[:-1]) & (k_lens == v_lens), k_lens, INT32_MAX)


def _like_queries(result: Tensor, q: Any, axis: int) -> Tensor:
    """`result` has its tokens first, and `axis` is where they belong."""
    if not q.is_nested:
        return result.unflatten(0, (q.shape[0], q.shape[axis])).movedim(1, axis)
    # The public constructor refuses to be traced. With q's own offsets, the result can be added to q's relatives.
    extremes = q._maybe_min_seqlen, q._maybe_max_seqlen
    return nested_view_from_values_offsets_lengths(
        result.movedim(0, axis - 1), q.offsets(), q.lengths(), axis, *extremes
    )
