"""Masks and score functions of the benchmark, as FlexAttention's functions. Each scales to any dense shape."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

import rapt
from rapt.problem.arithmetic import ceil_div

if TYPE_CHECKING:
    from rapt.bench.cases import Shape

# Shares of the length. No document ends on a block's edge.
SIX_DOCUMENTS = (0.31, 0.07, 0.19, 0.23, 0.05, 0.15)
FOUR_DOCUMENTS = (0.37, 0.13, 0.29, 0.21)
COUNTED_ROWS = 1024  # at a time


class Pattern(NamedTuple):
    mask_mod: Callable[..., Tensor] | None = None
    score_mod: Callable[..., Tensor] | None = None
    tensors: tuple[Tensor, ...] = ()  # for those who take the pattern in another form


def _seeded(*size: int) -> Tensor:
    return torch.rand(size, generator=torch.Generator().manual_seed(0))


def _blocks(shape: "Shape", device: torch.device, size: int) -> Pattern:
    """Each block of queries sees a random quarter of the blocks of keys."""
    q_len, kv_len = shape.q_lens[0], shape.kv_lens[0]
    ranks = _seeded(ceil_div(q_len, size), ceil_div(kv_len, size))
    picks = ranks.topk(ceil_div(ranks.shape[1], 4)).indices
    seen = torch.zeros_like(ranks, dtype=torch.bool).scatter_(1, picks, True).to(device)
    return Pattern(lambda b, h, i, j: seen[(i + q_len - kv_len) // size, j // size], tensors=(picks.to(device),))


def _documents(shape: "Shape", device: torch.device, shares: tuple[float, ...], prefix_share: float) -> Pattern:
    """Causal documents, each of which may begin with a prefix that all its tokens see."""
    length = shape.kv_lens[0]
    edges = (torch.tensor((0, *shares)).cumsum(0) * length).round()
    positions = torch.arange(length)
    document = torch.bucketize(positions, edges[1:-1], right=True)
    prefix_ends = edges[:-1] + (edges.diff() * prefix_share).floor()
    first, last = edges[document], positions.maximum(prefix_ends[document] - 1)
    first, last = first.to(device, torch.int32), last.to(device, torch.int32)
    return Pattern(lambda b, h, i, j: (first[i] <= j) & (j <= last[i]), tensors=(first, last))


def _padding(shape: "Shape", device: torch.device) -> Pattern:
    """Requests have from all the keys down to three fifths of them."""
    lengths = (torch.linspace(1, 0.6, shape.batch) * shape.kv_lens[0]).to(device, torch.int32)
    return Pattern(lambda b, h, i, j: j < lengths[b])


def _random(shape: "Shape", device: torch.device) -> Pattern:
    """Half of all pairs, so that no block is hidden or whole."""
    seen = (_seeded(shape.kv_lens[0], shape.kv_lens[0]) < 0.5).fill_diagonal_(True).to(device)
    return Pattern(lambda b, h, i, j: seen[i, j])


def _alibi(shape: "Shape", device: torch.device) -> Pattern:
    slopes = rapt.alibi_slopes(shape.heads, device=device)
    return Pattern(score_mod=lambda score, b, h, i, j: score - slopes[h] * (i - j).abs(), tensors=(slopes,))


BLOCK_SIZES = {"blocks of 128": 128, "blocks of 64": 64}
PATTERNS: dict[str, Callable[["Shape", torch.device], Pattern]] = {
    **{name: partial(_blocks, size=size) for name, size in BLOCK_SIZES.items()},
    "prefix-LM documents": partial(_documents, shares=SIX_DOCUMENTS, prefix_share=0.25),
    "causal documents": partial(_documents, shares=FOUR_DOCUMENTS, prefix_share=0),
    "padding": _padding,
    "random pairs": _random,
    "ALiBi": _alibi,
}


def make_pattern(shape: "Shape", device: torch.device) -> Pattern:
    return Pattern() if shape.pattern is None else PATTERNS[shape.pattern](shape, device)


def pattern_options(shape: "Shape", pattern: Pattern, device: torch.device) -> dict[str, Any]:
    """The pattern as the option `shape.given_as` takes it."""
    if shape.given_as is None:
        return {}
    value: Any = pattern.score_mod or pattern.mask_mod
    lengths: dict[str, Any] = {"q_len": shape.q_lens[0], "kv_len": shape.kv_lens[0]}
    if shape.pattern in BLOCK_SIZES:
        size = BLOCK_SIZES[shape.pattern]
        value = rapt.BlockMask.from_indices(pattern.tensors[0][None, None], **lengths, block_size=size)
    elif shape.given_as == "block_mask":
        value = rapt.BlockMask.from_function(value, **lengths, batch=shape.batch, device=device)
    elif shape.given_as == "mask":
        value = value(*_indices(shape, device))
    elif shape.given_as == "alibi_slopes":
        (value,) = pattern.tensors
    return {shape.given_as: value}


def visible_share(shape: "Shape") -> float:
    """The share of all pairs that the pattern shows."""
    cpu = torch.device("cpu")
    if (mask_mod := make_pattern(shape, cpu).mask_mod) is None:
        return 1.0
    batch, head, rows, keys = _indices(shape, cpu)
    parts = ((mask_mod(batch, head, part, keys), part.numel()) for part in rows.split(COUNTED_ROWS, 2))
    return sum(int(seen.count_nonzero()) / seen.numel() * count for seen, count in parts) / rows.numel()


def _indices(shape: "Shape", device: torch.device) -> tuple[Tensor, ...]:
    """Batch, head, q_index and kv_index, each along its own axis. No mask differs between heads."""
    q_len, kv_len = shape.q_lens[0], shape.kv_lens[0]
    ranges = (0, shape.batch), (0, 1), (kv_len - q_len, kv_len), (0, kv_len)
    return tuple(
        torch.arange(*ends, device=device).view([-1 if other == axis else 1 for other in range(4)])
        for axis, ends in enumerate(ranges)
    )
