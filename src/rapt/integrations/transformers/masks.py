"""The mask function. It runs once a step for each kind of layer, and chooses the route that those layers take."""

from typing import Any, cast

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from rapt.integrations.transformers import documents, functions
from rapt.integrations.transformers.calls import current
from rapt.integrations.transformers.documents import previous
from rapt.integrations.transformers.functions import MaskFunction
from rapt.integrations.transformers.keywords import V4_PACKING
from rapt.integrations.transformers.packing import offsets_at
from rapt.integrations.transformers.patterns import Pattern, recognise
from rapt.integrations.transformers.routes import UNBOUNDED, Dense, LeftPadded, Packed, Route
from rapt.integrations.transformers.step_mask import Origin, Step, StepMask
from rapt.problem.functions.code import Function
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
    is_2d = attention_mask is not None and attention_mask.ndim == 2 and attention_mask.shape[0] == batch_size
    keys = None
    if is_2d:
        whole: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        keys = whole[:, kv_offset : kv_offset + kv_length].bool()

    function, pattern = None, None
    if attention_mask is None or is_2d:
        function, pattern = read_mask_function(mask_function, step.device, has_overlay)
    route: Route | None = None
    visible, padded, real, by_positions = None, None, None, False
    if pattern is not None and not (pattern.labels or pattern.positions):
        banded = _banded_route(pattern, step)
        padded = None if banded is None or keys is None else banded.masked(keys[:, None, None])
        route = banded if padded is None else _padded_route(padded, step)
    elif pattern is not None and keys is None and step.has_no_other_keys and kv_offset == 0:
        route = _packed_route(pattern, step, has_overlay)
        by_positions = route is not None and not has_overlay

    def evaluate() -> Any:
        return masking_utils.sdpa_mask(**pairs, allow_is_causal_skip=False) if visible is None else visible

    if route is None and pattern is not None and function is None:
        function = functions.lowered(mask_function, step.device, has_overlay)
    if route is None and function is not None:
        function = functions.placed(function, q_offset, kv_offset, step.device)
        route = Dense(mask=None if keys is None else keys[:, None, None]).narrowed(function, *step.extent)
    elif route is None:
        visible = evaluate()  # now, since the function may read tensors that the caller goes on to change
        route = Dense(mask=visible)
    if is_2d:
        real = documents.real_queries(attention_mask, q_offset, q_length).bool()
        real = real if real.shape[1] == q_length else None

    causal = "allow_is_bidirectional_skip" not in hints
    mask = StepMask(route, evaluate, step, dtype, Origin(causal, padded, real, by_positions))
    return mask.within(call) if call is not None and own else mask


def read_mask_function(
    function: MaskFunction, device: torch.device, has_overlay: bool
) -> tuple[Function | None, Pattern | None]:
    """The two commonest are known without lowering them."""
    if function is masking_utils.causal_mask_function:
        return None, Pattern(right=0)
    if function is masking_utils.bidirectional_mask_function:
        return None, Pattern()
    lowered = functions.lowered(function, device, has_overlay)
    return lowered, None if lowered is None else recognise(lowered)


def _packed_route(pattern: Pattern, step: Step, has_overlay: bool) -> Packed | None:
    """None unless each label marks one run of tokens, in which positions count on by 1. This waits for the GPU.

    A model's own labels, as of ESM C's chains, may recur. A graph takes only those of transformers, and asserts it.
    """
    if not pattern.labels or any(x.shape != (step.batch, step.queries) for x in pattern.labels + pattern.positions):
        return None
    if has_overlay and is_tracing(pattern.labels[0]):
        return None
    changes = [labels != previous(labels) for labels in pattern.labels]
    apart = torch.stack(changes).any(0) | (torch.arange(step.queries, device=step.device) == 0)
    faults = [(x != previous(x) + 1) & ~apart for x in pattern.positions]
    if pattern.right != 0:
        faults += [x < 0 for x in pattern.positions]  # a bidirectional mask hides their rows
    if is_tracing(apart):
        faults += [labels < previous(labels) for labels in pattern.labels]
        documents.refuse(torch.stack(faults), "in a graph, a packing mask's labels must rise and its positions count")
    else:
        for labels, changed in zip(pattern.labels, changes, strict=True):
            faults.append((changed.sum(1) != labels.sort().values.diff().count_nonzero(1))[:, None])
        if torch.cat(faults, 1).any():
            return None
    offsets = offsets_at(apart)
    return Packed((pattern.left, pattern.right), offsets, offsets)


def _banded_route(pattern: Pattern, step: Step) -> Dense | None:
    """None if Rapt's window cannot be aligned with the pattern's."""
    window = pattern.left, pattern.right
    # Rapt aligns the last query with the last key, so a static cache's unused keys are left out.
    filled = _filled(window, step)
    if not isinstance(filled, Tensor) and filled == step.keys:
        return Dense(window)
    if pattern.right != 0 or (not isinstance(filled, Tensor) and filled > step.keys):
        return None
    return Dense(window, kv_lens=torch.zeros(step.batch, dtype=torch.int32, device=step.device) + filled)


def _filled(window: WindowBounds, step: Step) -> int | Tensor:
    return step.keys if window == UNBOUNDED else step.shift + step.queries


def _padded_route(padded: Dense, step: Step) -> Route:
    """The same without its boolean for each key, if the padding has no holes."""
    real = cast(Tensor, padded.mask)[:, 0, 0]
    if is_tracing(real) or not real.numel():
        return padded
    end = int(_filled(padded.window, step))
    spans = _spans(real[:, :end])
    if spans == [(0, end)] * step.batch:
        return Dense(padded.window, kv_lens=padded.kv_lens)
    route = None if spans is None else _over_spans(padded.window, spans, step)
    return padded if route is None else route


def _spans(real: Tensor) -> list[tuple[int, int]] | None:
    """Where each sequence's keys start and end, or None if one has a hole. This waits for the GPU."""
    so_far = real.cumsum(1, dtype=torch.int32)
    counts = so_far[:, -1:]
    figures = torch.stack([(so_far == 0).sum(1), (so_far < counts).sum(1) + 1, counts[:, 0]], 1).tolist()
    if any(count and end - start != count for start, end, count in figures):
        return None
    return [(start, start + count) for start, _, count in figures]


def _over_spans(window: WindowBounds, spans: list[tuple[int, int]], step: Step) -> Route | None:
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
