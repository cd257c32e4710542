"""Recognises the mask functions that transformers composes, so that they need not be evaluated for every pair."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

MaskFunction = Callable[..., Any]


class Pattern(NamedTuple):
    """A token sees from `left` before it to `right` after it; None is unbounded."""

    left: int | None = None
    right: int | None = None
    segmented: bool = False  # and only within its own run of tokens: a packed sequence or a chunk


# All closures of one factory share a code object.
_AND = masking_utils.and_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_SAME_LABEL = masking_utils.packed_sequence_mask_function(torch.empty(0)).__code__
_CHUNKS = masking_utils.chunked_overlay(1, torch.empty(0)).__code__


def recognise(function: MaskFunction, hints: Mapping[str, Any], may_be_packed: bool) -> Pattern | None:
    """None for any other function."""
    if function is masking_utils.causal_mask_function:
        return Pattern(right=0)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    if torch.compiler.is_compiling():
        return _from_hints(function, hints, may_be_packed)
    code = getattr(function, "__code__", None)
    if code is _AND:
        parts = [recognise(part, hints, may_be_packed) for part in _captured(function)]
        known = [part for part in parts if part is not None]
        return _intersection(known) if len(known) == len(parts) else None
    if code is _WINDOW and _captured(function) > 0:
        return Pattern(left=_captured(function) - 1)
    if code is _TWO_SIDED_WINDOW and _captured(function) >= 0:
        return Pattern(_captured(function), _captured(function))
    # The labels that transformers gives packed sequences only rise. A model's own, as of ESM C's chains, may recur.
    if code is _CHUNKS or (code is _SAME_LABEL and (not hints.get("use_vmap") or _in_runs(_captured(function)))):
        return Pattern(segmented=True)
    return None


def _in_runs(labels: Tensor) -> bool:
    """Whether each label of a row marks one run of tokens. This waits for the GPU."""
    if is_tracing(labels):
        return False
    return bool(labels.diff().count_nonzero() == labels.sort().values.diff().count_nonzero())


def _captured(function: Any) -> Any:
    (cell,) = function.__closure__
    return cell.cell_contents


def _intersection(parts: list[Pattern]) -> Pattern:
    return Pattern(
        min((part.left for part in parts if part.left is not None), default=None),
        min((part.right for part in parts if part.right is not None), default=None),
        any(part.segmented for part in parts),
    )


def _from_hints(function: MaskFunction, hints: Mapping[str, Any], may_be_packed: bool) -> Pattern | None:
    """The compiler cannot look into a closure, but transformers says `use_vmap=False` only of those that it made."""
    if hints.get("use_vmap", True) or function.__name__ != "and_mask":
        return None
    size = hints.get("local_size")
    if "allow_is_bidirectional_skip" in hints:
        return None if size is None else Pattern(size, size)
    if size is not None and size == getattr(hints.get("config"), "attention_chunk_size", None):
        return None
    return Pattern(None if size is None else size - 1, 0, may_be_packed and not hints.get("allow_is_causal_skip"))
