"""The mask function. It runs once a step for each kind of layer, and chooses the route that those layers take."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from rapt.integrations.transformers.packing import offsets_at
from rapt.integrations.transformers.patterns import MaskFunction, Pattern, recognise
from rapt.integrations.transformers.routes import UNBOUNDED, Dense, LeftPadded, Packed, Route
from rapt.integrations.transformers.step_mask import StepMask
from rapt.problem.options import Window


class _Step(NamedTuple):
    batch: int
    queries: int
    keys: int
    shift: int | Tensor  # the first query's own key; a static cache counts on the device
    device: torch.device

    @property
    def has_no_other_keys(self) -> bool:
        return not isinstance(self.shift, Tensor) and self.shift == 0 and self.queries == self.keys


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> StepMask | Tensor:
    """Never None, since a layer would then go by its `is_causal`, which some encoders leave on."""
    if isinstance(attention_mask, StepMask):  # `generate` made it ahead of a static cache's step
        return attention_mask
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # the first layer advances it in place
    pairs: dict[str, Any] = {
        **{"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length, "device": device},
        **{"q_offset": q_offset, "kv_offset": kv_offset, "attention_mask": attention_mask},
        **{"mask_function": mask_function, "use_vmap": hints.get("use_vmap", False)},
    }
    if getattr(hints.get("config"), "model_type", None) == "deepseek_v4":
        # It appends its choice of compressed keys to the mask, but only if that is a real tensor.
        return masking_utils.eager_mask(**pairs, dtype=dtype)

    step = _Step(batch_size, q_length, kv_length, q_offset - kv_offset, torch.device(device))
    may_be_packed = attention_mask is None and step.has_no_other_keys and q_length > 1
    pattern = recognise(mask_function, hints, may_be_packed)

    route: Route | None = None
    if pattern is not None and pattern.segmented:
        route = _packed_route(pattern, mask_function, step) if may_be_packed and kv_offset == 0 else None
    elif pattern is not None and attention_mask is None:
        route = _banded_route(pattern, None, step)
    elif pattern is not None and attention_mask.ndim == 2 and len(attention_mask) == batch_size:
        padded: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        route = _banded_route(pattern, padded[:, kv_offset : kv_offset + kv_length].bool(), step)

    evaluate: Any = partial(masking_utils.sdpa_mask, **pairs, allow_is_causal_skip=False)
    unseen_packing = may_be_packed and isinstance(route, Dense) and route.window[1] == 0
    if route is None:
        route = Dense(mask=evaluate())
    return StepMask(route, evaluate, (batch_size, 1, q_length, kv_length), dtype, step.device, unseen_packing)


def _packed_route(pattern: Pattern, mask_function: MaskFunction, step: _Step) -> Packed:
    """A sequence starts at each token that does not see the one before it."""
    entries = torch.arange(step.batch, device=step.device)[:, None]
    tokens = torch.arange(1, step.queries, device=step.device)
    joined = mask_function(entries, entries.new_zeros(()), tokens, tokens - 1)
    offsets = offsets_at(~joined.expand(step.batch, -1))
    return Packed((pattern.left, pattern.right), offsets, offsets)


def _banded_route(pattern: Pattern, real: Tensor | None, step: _Step) -> Route | None:
    """`real` is [batch, keys], and False for padding. None if Rapt's band cannot be aligned with the pattern's."""
    window = pattern.left, pattern.right
    # Rapt aligns the last query with the last key, so a static cache's unused keys are left out.
    filled = step.keys if window == UNBOUNDED else step.shift + step.queries
    kv_lens = None
    if isinstance(filled, Tensor) or filled != step.keys:
        if pattern.right != 0 or (not isinstance(filled, Tensor) and filled > step.keys):
            return None
        kv_lens = torch.zeros(step.batch, dtype=torch.int32, device=step.device) + filled
    if real is None:
        return Dense(window, kv_lens=kv_lens)

    route = None
    if not is_tracing(real) and real.numel():
        end = int(filled)
        spans = _spans(real[:, :end])
        if spans == [(0, end)] * step.batch:
            return Dense(window, kv_lens=kv_lens)
        route = None if spans is None else _padded_route(window, spans, step)
    return Dense(window, kv_lens=kv_lens, mask=real[:, None, None]) if route is None else route


def _spans(real: Tensor) -> list[tuple[int, int]] | None:
    """Where each sequence's keys start and end, or None if one has a hole. This waits for the GPU."""
    so_far = real.cumsum(1, dtype=torch.int32)
    counts = so_far[:, -1:]
    figures = torch.stack([(so_far == 0).sum(1), (so_far < counts).sum(1) + 1, counts[:, 0]], 1).tolist()
    if any(count and end - start != count for start, end, count in figures):
        return None
    return [(start, start + count) for start, _, count in figures]


def _padded_route(window: Window, spans: list[tuple[int, int]], step: _Step) -> Route | None:
    starts, lens = [start for start, _ in spans], [end - start for start, end in spans]
    shift, skipped = int(step.shift), [0] * step.batch
    if window == UNBOUNDED or all(end == shift + step.queries for _, end in spans):
        align = "bottom_right"
    elif shift == 0 and (window[1] == 0 or not any(starts)):
        align, skipped = "top_left", starts  # causal rows before the first key see none
    else:
        return None
    if not any(starts):
        return Dense(window, align, torch.tensor(lens, dtype=torch.int32, device=step.device))
    q_offsets = [entry * step.queries + rows for entry, rows in enumerate([*skipped, 0])]
    rows = [step.queries - unseeing for unseeing in skipped]
    lines = q_offsets, [*rows, 0], [*lens, 0], [*range(step.batch), step.batch - 1], [*starts, step.keys]
    q_starts, q_lens, kv_lens, entries, kv_starts = torch.tensor(lines, dtype=torch.int32, device=step.device)
    gapped = q_lens[:-1] if any(skipped) else None
    return LeftPadded(window, align, q_starts, gapped, kv_lens[:-1], entries, kv_starts, {})
