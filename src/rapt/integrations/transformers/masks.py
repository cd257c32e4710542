"""The mask function. It runs once a step for each kind of layer, and chooses the route that those layers take."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from rapt.integrations.transformers import documents
from rapt.integrations.transformers.calls import current
from rapt.integrations.transformers.documents import previous
from rapt.integrations.transformers.keywords import V4_PACKING
from rapt.integrations.transformers.packing import offsets_at
from rapt.integrations.transformers.patterns import MaskFunction, Pattern, recognise
from rapt.integrations.transformers.routes import UNBOUNDED, Dense, LeftPadded, Packed, Route
from rapt.integrations.transformers.step_mask import Origin, Step, StepMask
from rapt.problem.options import WindowBounds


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
    if attention_mask is not None:
        attention_mask = attention_mask.clone()  # the caller may refill it before the backward pass
    call = current()
    own = call is not None and type(hints.get("config")) is type(call.config)
    pairs: dict[str, Any] = {
        **{"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length, "device": device},
        **{"q_offset": q_offset, "kv_offset": kv_offset, "attention_mask": attention_mask},
        **{"mask_function": mask_function, "use_vmap": hints.get("use_vmap", False)},
    }
    if getattr(hints.get("config"), "model_type", None) == "deepseek_v4":
        if call is not None and call.documents is not None:
            documents.refuse(call.documents.starts, V4_PACKING)
        # It appends its choice of compressed keys to the mask, but only if that is a real tensor.
        return masking_utils.eager_mask(**pairs, dtype=dtype)

    step = Step(batch_size, q_length, kv_length, q_offset - kv_offset, torch.device(device))
    has_overlay = hints.get("use_vmap", True)  # False if transformers wrote the whole function
    pattern = recognise(mask_function, has_overlay)
    is_2d = attention_mask is not None and attention_mask.ndim == 2 and attention_mask.shape[0] == batch_size

    route: Route | None = None
    visible: Tensor | None = None
    window, real, by_positions = None, None, False
    if pattern is not None and (pattern.chunked or pattern.labels or pattern.positions):
        if attention_mask is None and step.has_no_other_keys and kv_offset == 0 and _in_runs(pattern, step):
            route = _packed_route(pattern, mask_function, step)
            by_positions = len(pattern.labels) > 0 and not has_overlay
    elif pattern is not None and attention_mask is None:
        route = _banded_route(pattern, None, step)
    elif pattern is not None and is_2d:
        padded: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        route = _banded_route(pattern, padded[:, kv_offset : kv_offset + kv_length].bool(), step)
        window = pattern.left, pattern.right

    def evaluate() -> Any:
        return masking_utils.sdpa_mask(**pairs, allow_is_causal_skip=False) if visible is None else visible

    if route is None:
        visible = evaluate()  # now, since the function may read tensors that the caller goes on to change
        route = Dense(mask=visible)
    if is_2d:
        real = documents.real_queries(attention_mask, q_offset, q_length).bool()
        real = real if real.shape[1] == q_length else None

    causal = "allow_is_bidirectional_skip" not in hints
    mask = StepMask(route, evaluate, step, dtype, Origin(causal, window, real, by_positions))
    return mask.within(call) if call is not None and own else mask


def _in_runs(pattern: Pattern, step: Step) -> bool:
    """Whether each label marks one run of tokens, in which positions count on by 1. This waits for the GPU.

    A model's own labels, as of ESM C's chains, may recur. A graph sees only those of transformers, and asserts it.
    """
    tables = pattern.labels + pattern.positions
    if any(x.shape != (step.batch, step.queries) for x in tables) or (pattern.positions and not pattern.labels):
        return False
    if not tables:
        return True
    changes = [labels != previous(labels) for labels in pattern.labels]
    apart = torch.stack(changes).any(0) | (torch.arange(step.queries, device=step.device) == 0)
    faults = [(x != previous(x) + 1) & ~apart for x in pattern.positions]
    if pattern.right is None:  # a bidirectional mask hides the rows of negative positions
        faults += [x < 0 for x in pattern.positions]
    if is_tracing(apart):
        faults += [labels < previous(labels) for labels in pattern.labels]
        documents.refuse(torch.stack(faults), "in a graph, a packing mask's labels must rise and its positions count")
        return True
    for labels, changed in zip(pattern.labels, changes, strict=True):
        faults.append((changed.sum(1) != labels.sort().values.diff().count_nonzero(1))[:, None])
    return not torch.cat(faults, 1).any()


def _packed_route(pattern: Pattern, mask_function: MaskFunction, step: Step) -> Packed:
    """A sequence starts at each token that does not see the one before it."""
    entries = torch.arange(step.batch, device=step.device)[:, None]
    tokens = torch.arange(step.queries, device=step.device)
    joined = mask_function(entries, entries.new_zeros(()), tokens, (tokens - 1).clamp(min=0))
    offsets = offsets_at(~joined.expand(step.batch, -1))
    return Packed((pattern.left, pattern.right), offsets, offsets)


def _banded_route(pattern: Pattern, real: Tensor | None, step: Step) -> Route | None:
    """`real` is [batch, keys], and False for padding. None if Rapt's window cannot be aligned with the pattern's."""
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


def _padded_route(window: WindowBounds, spans: list[tuple[int, int]], step: Step) -> Route | None:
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
