"""Lengths and shapes as people write them."""

import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import groupby

import torch

from rapt.bench.cases import Shape
from rapt.problem.spec import MAX_ROWS, Addressing

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
MULTIPLIERS = {"": 1, "k": 1 << 10, "m": 1 << 20}
MAX_REQUESTS = 1 << 20
LONGEST_LISTING = 4

_TIMES = "x*\N{MULTIPLICATION SIGN}"
_TERM = re.compile(r"(?:(?P<count>\d+)x)?(?P<number>\d+(?:\.\d+)?)(?P<suffix>[km]?)")


def parse_lengths(option: str, text: str) -> list[int]:
    """'128k, 3 x 1k 77' is [131072, 1024, 1024, 1024, 77]."""
    if grouped := re.search(r"\d+,0\d\d\b", text):
        raise ValueError(f"{option} has {grouped[0]!r}; commas separate lengths, so write the number without one")
    compact = re.sub(rf"\s*[{_TIMES}]\s*", "x", text.lower().replace("_", ""))
    lengths: list[int] = []
    for term in re.findall(r"[^\s,+\[\]]+", compact):
        match = _TERM.fullmatch(term)
        if match is None:
            raise ValueError(f"{option} has {term!r}; write lengths such as 777, 128k or 127x1k")
        length, count = Decimal(match["number"]) * MULTIPLIERS[match["suffix"]], int(match["count"] or 1)
        if length > MAX_ROWS or length % 1:
            raise ValueError(f"{option} has {term!r}; a length must be a whole number up to {MAX_ROWS:,}")
        if len(lengths) + count > MAX_REQUESTS:
            raise ValueError(f"{option} has more than {MAX_REQUESTS:,} lengths")
        lengths += [int(length)] * count
    if not lengths:
        raise ValueError(f"{option} has no lengths; write some such as 777, 128k or 127x1k")
    return lengths


def format_lengths(lengths: Sequence[int]) -> str:
    """As `parse_lengths` reads them, or only their range where that would be long."""

    def short(length: int) -> str:
        return f"{length >> 10}k" if length and length % 1024 == 0 else str(length)

    runs = [(length, len(list(run))) for length, run in groupby(lengths)]
    if len(runs) > LONGEST_LISTING:
        return f"{len(lengths)} of {short(min(lengths))} to {short(max(lengths))}"
    return " ".join(short(length) if count == 1 else f"{count}x{short(length)}" for length, count in runs)


def describe_shape(shape: Shape) -> str:
    lengths = f"lengths {format_lengths(shape.kv_lens)}"
    if shape.q_lens != shape.kv_lens:
        lengths = f"queries {format_lengths(shape.q_lens)}, keys {format_lengths(shape.kv_lens)}"
    parts = (
        shape.addressing.value,
        lengths,
        f"{shape.heads} heads" + (f" on {shape.kv_heads}" if shape.kv_heads != shape.heads else ""),
        f"dim {shape.dim}" + (f"/{shape.v_dim}" if shape.v_dim != shape.dim else ""),
        next(name for name, dtype in DTYPES.items() if dtype == shape.dtype),
        shape.fp8_cache and "FP8 cache",
        shape.v_in_k and "latent",
        shape.addressing is Addressing.PAGED and f"pages of {shape.page_size}",
        shape.causal and "causal",
        shape.window_left is not None and f"window {shape.window_left} to the left",
        shape.softcap is not None and f"softcap {shape.softcap:g}",
        shape.has_bias and "bias",
    )
    return ", ".join(part for part in parts if part)
