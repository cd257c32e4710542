"""Which tokens of a row belong together, by its `position_ids`. Tensors are [batch, tokens] unless noted."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.utils.import_utils import is_cuda_stream_capturing, is_tracing

from rapt.integrations.transformers.functions import Labels

_RECORD = "_rapt_documents"


class Documents(NamedTuple):
    """The documents among one step's tokens."""

    starts: Tensor  # True where a token begins another document
    cached: Tensor | None = None  # [batch, 1]: how many cached tokens the document in progress has; None is all

    def labels(self, keys: int, shift: int | Tensor) -> Labels:
        """Key `shift` is the first query."""
        labels = self.starts.cumsum(1)
        places = torch.arange(keys, device=labels.device) - shift
        key_labels = torch.where(places < 0, 0, labels.index_select(1, places.clamp(0, labels.shape[1] - 1)))
        if self.cached is not None:
            key_labels = key_labels.masked_fill(places < -self.cached, -1)
        return Labels(labels, key_labels)


class Record(NamedTuple):
    """What a cache remembers of its tokens' positions. It is kept as a plain tuple, so a pickle needs no Rapt."""

    span: Tensor | None  # [batch, 2]: the lowest and the highest; None if the model counted from 0 by itself
    bar: Tensor | None  # [batch, 1]: one more token with a position above this leaves the record as it is
    begin: Tensor | None  # [batch, 1]: the cache's column at which the last document begins; None if it is the only one


def positions_of(position_ids: object, batch: int, tokens: int) -> Tensor | None:
    """One position for each token, or None if `position_ids` has another form."""
    if not isinstance(position_ids, Tensor) or position_ids.ndim > 3 or position_ids.shape[-1:] != (tokens,):
        return None
    # Multimodal positions are [axes, batch, tokens]. An image repeats some axes, but a new document resets all.
    positions = position_ids.amax(0) if position_ids.ndim == 3 else position_ids
    fits = positions.ndim == 1 or positions.shape[0] == batch or positions.shape[0] == 1
    return positions.expand(batch, tokens) if fits else None


def previous(x: Tensor) -> Tensor:
    """Each token's predecessor; the first is its own. A shorter slice would bound an exported axis."""
    return x.index_select(1, (torch.arange(x.shape[1], device=x.device) - 1).clamp(min=0))


def find_starts(positions: Tensor, real: Tensor | None) -> Tensor:
    """In a row that counts up and starts again, each real token whose position is no higher than any before it.

    Elsewhere such a token only repeats a position. Padding has positions of any value, and is passed over.
    """
    real = torch.ones_like(positions, dtype=torch.bool) if real is None else real
    rank = real.cumsum(1)
    lowest = _hiding(positions, real, 1).cummin(1).values
    before = previous(lowest)
    follows = real & (rank > 1)
    low = follows & (positions <= before)
    has_risen = (follows & ~low).cumsum(1) > 0
    # A row may also open with the last token of a document that began in another.
    after_tail = (rank == 2) & (positions < before) & (positions == lowest[:, -1:])
    return low & (low & (has_risen | after_tail)).any(1, keepdim=True)


def without_cache(positions: Tensor, real: Tensor | None) -> Documents | None:
    """None if each row is one document. A graph cannot tell, and elsewhere this waits for the GPU."""
    starts = find_starts(positions, real)
    return Documents(starts) if is_tracing(starts) or starts.any() else None


def with_cache(
    cache: Any, positions: Tensor | None, real: Tensor | None, inputs: Tensor
) -> tuple[Documents | None, Record | None]:
    """The step's documents, and the cache's new record if that changes. `cache` is None if there is none yet."""
    (batch, tokens), traced = inputs.shape[:2], is_tracing(inputs)
    record = Record(*getattr(cache, _RECORD)) if has_record(cache) else None
    if record is None or record.begin is None:
        if positions is None:
            return None, None if traced else Record(None, None, None)
        if record is not None and record.bar is not None and record.bar.shape[0] != batch:
            record = None  # rows were selected or repeated
        if not traced and tokens == 1 and record is not None and record.bar is not None:
            if (positions > record.bar).all():
                return None, None

    past = 0 if cache is None else cache.get_seq_length()
    if traced and getattr(cache, "is_compileable", False):
        return _in_static_graph(record, past, positions, real, inputs), None
    past = past if traced else int(past)
    record = record if past > 0 else None
    begin = _last_begin(record, past, batch)
    cached = None if begin is None else past - begin
    if positions is None:
        return (None, Record(None, None, None)) if begin is None else (_continuing(inputs, cached), None)

    positions, real = _after(record, positions, real)
    starts = find_starts(positions, real)[:, -tokens:]
    lowest, highest = _hiding(positions, real, 1).amin(1, True), _hiding(positions, real, -1).amax(1, True)
    span, bar = torch.cat([lowest, highest], 1), _hiding(lowest, highest > lowest, 1)
    if begin is None and not traced and not starts.any():
        return None, Record(span, bar, None)
    last = (starts * (torch.arange(tokens, device=starts.device) + past)).amax(1, keepdim=True)
    return Documents(starts, cached), Record(span, bar, last if begin is None else torch.maximum(begin, last))


def remember(cache: Any, record: Record) -> None:
    setattr(cache, _RECORD, (record.span, record.bar, record.begin))


def has_record(cache: Any) -> bool:
    return hasattr(cache, _RECORD)


def _change_rows(cache: Any, change: Callable[[Tensor], Tensor]) -> None:
    remember(cache, Record(*[None if x is None else change(x) for x in getattr(cache, _RECORD)]))


def _select_rows(cache: Any, rows: Any) -> None:
    _change_rows(cache, lambda x: x[rows.to(x.device) if isinstance(rows, Tensor) else rows])


def _repeat_rows(cache: Any, repeats: int) -> None:
    _change_rows(cache, lambda x: x.repeat_interleave(repeats, 0))


# What each of these methods of a cache does to its record.
CACHE_CHANGES: dict[str, Callable[..., None]] = {
    "reorder_cache": _select_rows,
    "batch_select_indices": _select_rows,
    "batch_repeat_interleave": _repeat_rows,
    "reset": lambda cache: delattr(cache, _RECORD),
}


def refuse(starts: Tensor, message: str) -> None:
    """Raises if any is True. A graph can only fail an assertion."""
    if is_tracing(starts):
        torch._assert_async(~starts.any(), message)
    elif starts.any():
        raise ValueError(message)


def _hiding(positions: Tensor, real: Tensor, sign: int) -> Tensor:
    """With padding moved to the top of the dtype's range, or to its bottom."""
    top = math.inf if positions.is_floating_point() else torch.iinfo(positions.dtype).max
    return positions.masked_fill(~real, sign * top)


def _after(record: Record | None, positions: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """The step's positions and real tokens, behind two that stand for all those in the cache."""
    positions = positions if positions.is_floating_point() else positions.long()
    real = torch.ones_like(positions, dtype=torch.bool) if real is None else real
    if record is None:
        return positions, real
    span = torch.arange(2, device=real.device).expand(real.shape[0], 2) if record.span is None else record.span
    return torch.cat([span, positions], 1), torch.cat([(span[:, :1] <= span[:, 1:]).expand(-1, 2), real], 1)


def _last_begin(record: Record | None, past: int | Tensor, batch: int) -> Tensor | None:
    begin = None if record is None else record.begin
    if begin is None or not (is_tracing(begin) or begin.any()):  # a graph records it even if there is one document
        return None
    advice = "Give each document a row of its own, or pass a 4D attention_mask"
    if begin.shape[0] != batch:
        raise ValueError(f"the cache holds packed documents, and its number of rows has changed. {advice}")
    refuse(begin > past, f"the cache holds packed documents, and was cropped past the start of the last. {advice}")
    return begin


def _continuing(inputs: Tensor, cached: Tensor | None) -> Documents:
    return Documents(inputs.new_zeros(inputs.shape[:2], dtype=torch.bool), cached)


def _in_static_graph(
    record: Record | None, past: int | Tensor, positions: Tensor | None, real: Tensor | None, inputs: Tensor
) -> Documents | None:
    """A graph that is replayed over a static cache can go on with the last document, but cannot record a new one."""
    if not torch.compiler.is_compiling() and is_cuda_stream_capturing():
        # The next prompt frees the record's tensors, and a replay would read whatever lies there then.
        if record is not None and record.begin is not None:
            raise ValueError(
                "the cache holds packed documents, which a CUDA graph cannot follow from one prompt to the next; "
                "give each document a row of its own, or use torch.compile"
            )
        record = None
    if positions is not None:
        message = (
            "position_ids starts a document in a compiled step on a static cache; "
            "run that step uncompiled, or pass a dynamic cache or use_cache=False"
        )
        if inputs.shape[1] > 1:
            refuse(find_starts(positions, real), message)
        if record is not None and record.span is not None:
            lowest, highest = record.span[:, :1], record.span[:, 1:]
            again = (positions[:, :1] <= lowest) & (lowest < highest) & (past > 0)
            refuse(again if real is None else again & real[:, :1], message)
    begin = _last_begin(record, past, inputs.shape[0])
    return None if begin is None else _continuing(inputs, past - begin)


def real_queries(padding: Tensor, first: int | Tensor, tokens: int) -> Tensor:
    """The step's own columns of a 2D attention mask, which ends with them unless it is as long as a static cache."""
    if isinstance(first, Tensor):
        columns = torch.arange(tokens, device=padding.device) + first
        return functional.pad(padding, (0, 1)).index_select(1, columns.clamp(max=padding.shape[1]))
    return padding[:, first : first + tokens]
