"""Calls of `flash_attn_with_kvcache`, and a model of them that keeps each sequence's keys by themselves."""

import math
from itertools import accumulate
from typing import NamedTuple

import calls
import oracle
import pytest
import torch
from calls import FP8, ints

HEADS, KV_HEADS, DIM = 4, 2, 64
HOPPER, WHOLE_K, DECODE, APPEND = "hopper.forward", "hopper.whole_k", "portable.forward", "portable.append"


class Case(NamedTuple):
    pipelines: list[str]  # on an H100
    storage: str = "contiguous"
    capacity: int = 48
    cached: tuple[int, ...] | int | None = (21, 0, 35)
    queries: tuple[int, ...] | int = 1  # a tuple is packed
    new: tuple[int, ...] | int | None = None
    slots: tuple[int, ...] | None = None
    leftpad: tuple[int, ...] | None = None
    pairs: int = 0  # of columns that are rotated
    interleaved: bool = True
    rotary_seqlens: tuple[int, ...] | None = None
    causal: bool = False
    window: tuple[int, int] = (-1, -1)
    chunk: int = 0
    fp8: bool = False

    @property
    def in_version_2(self):
        packed = isinstance(self.queries, tuple) or isinstance(self.new, tuple)
        return not (packed or self.rotary_seqlens or self.chunk or self.fp8)


PADS, SLOTS, RAGGED = (3, 0, 34), (3, 0, 1), (7, 0, 12)
CASES = {
    "decode": Case([APPEND, DECODE], new=1, pairs=32, causal=True),
    "prefill": Case([APPEND, WHOLE_K], capacity=45, queries=9, new=9, pairs=8, interleaved=False, causal=True),
    "unordered rotary": Case([APPEND, WHOLE_K], queries=4, new=6, pairs=16),
    "windowed rotary": Case([APPEND, WHOLE_K], queries=4, new=4, pairs=32, interleaved=False, window=(6, 1)),
    "read only": Case([WHOLE_K], queries=5, causal=True),
    "one length": Case([APPEND, WHOLE_K], cached=43, queries=5, new=5, pairs=8, causal=True),
    "whole cache": Case([DECODE], cached=None),
    "heads first": Case(["torch.append", WHOLE_K], "bhsd", queries=3, new=3, causal=True),
    "stacked": Case([APPEND, HOPPER], "stacked", queries=3, new=3, slots=SLOTS, causal=True),
    "shared slots": Case([HOPPER], "sliced", cached=(21, 30, 21), queries=3, slots=(3, 3, 0)),
    "odd slots": Case(["torch.append", DECODE], "bhsd", capacity=45, new=1, slots=SLOTS),
    "leftpad": Case([APPEND, WHOLE_K], capacity=45, queries=5, new=5, leftpad=PADS, pairs=8, causal=True),
    "leftpad slots": Case([APPEND, DECODE], new=1, slots=SLOTS, leftpad=PADS),
    "leftpad heads first": Case([HOPPER], "bhsd", queries=2, leftpad=PADS),
    "paged decode": Case([APPEND, DECODE], "paged", new=1, pairs=32),
    "paged prefill": Case([APPEND, HOPPER], "paged", queries=13, new=13, causal=True),
    "paged leftpad slots": Case([APPEND, HOPPER], "paged", queries=2, new=2, slots=SLOTS, leftpad=PADS),
    "packed": Case([APPEND, WHOLE_K], queries=RAGGED, new=RAGGED, pairs=16, causal=True),
    "packed unordered": Case([APPEND, HOPPER], "paged", queries=RAGGED, new=2, pairs=8, rotary_seqlens=(1, 9, 4)),
    "packed keys": Case([APPEND, WHOLE_K], queries=3, new=RAGGED, leftpad=PADS),
    "chunks": Case([APPEND, WHOLE_K], queries=9, new=9, leftpad=PADS, pairs=8, chunk=5),
    "paged chunks": Case([HOPPER], "paged", cached=(21, 3, 35), queries=(7, 5, 30), chunk=16, causal=True),
    "paged odd chunks": Case([HOPPER], "paged", queries=8, leftpad=PADS, chunk=6, window=(3, 2)),
    "chunked decode": Case([DECODE], "paged", chunk=32),
    "fp8": Case([APPEND, HOPPER], queries=3, new=3, causal=True, fp8=True),
    "fp8 rotary": Case([APPEND, HOPPER], queries=3, new=3, pairs=16, causal=True, fp8=True),
    "unused rotary_seqlens": Case([DECODE], rotary_seqlens=(1, 99, 4)),
    "paged fp8": Case([HOPPER], "paged", queries=RAGGED, fp8=True),
}
# Each kind of view and of rotation once: a launch takes the interpreter about a second.
INTERPRETED = ("prefill", "odd slots", "packed", "paged odd chunks")


def each(count, batch=3):
    return count if isinstance(count, tuple) else (count,) * batch


def rotated(x, cos, sin, positions, interleaved):
    pairs = cos.shape[1]
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned = x.double()
    z = torch.complex(turned[..., real], turned[..., imaginary])
    z = z * torch.complex(cos.double(), sin.double())[positions, None]
    turned[..., real], turned[..., imaginary] = z.real, z.imag
    return turned.float().to(x.dtype)


def stored(case, rows, order):
    """Both caches from [2, slots, keys, kv_heads, dim]. `order` scatters pages."""
    dtype = FP8 if case.fp8 else rows.dtype
    if case.storage == "paged":
        return rows.view(2, -1, 16, KV_HEADS, DIM)[:, order].to(dtype).unbind()
    if case.storage == "sliced":
        return torch.cat([rows, torch.full_like(rows[:, :, :5], math.nan)], 2)[:, :, :-5].unbind()
    axes = {"contiguous": (0, 1, 2, 3, 4), "bhsd": (0, 1, 3, 2, 4), "stacked": (1, 2, 0, 3, 4)}[case.storage]
    return torch.empty_permuted(rows.shape, axes, dtype=dtype, device=rows.device).copy_(rows).unbind()


class Step:
    """A case's arguments in FlashAttention-3's names, and what should come of them. Unused memory holds NaN."""

    def __init__(self, case, device, unwritten=None):
        """The new tokens of sequence `unwritten` are not expected in the cache."""
        self.case = case

        def normal(*shape):
            x = torch.randn(shape, device=device)
            return x.to(FP8).bfloat16() if case.fp8 else x.half()

        slots, pads = case.slots or range(3), case.leftpad or each(0)
        cached, new = each(case.capacity if case.cached is None else case.cached), each(case.new or 0)
        rows = normal(2, 4 if case.slots else 3, case.capacity, KV_HEADS, DIM).fill_(math.nan)
        for slot, pad, end in zip(slots, pads, cached, strict=True):
            rows[:, slot, pad:end] = normal(2, end - pad, KV_HEADS, DIM)
        order = torch.randperm(rows.shape[1] * case.capacity // 16, device=device)
        qs, news = [normal(n, HEADS, DIM) for n in each(case.queries)], [normal(2, n, KV_HEADS, DIM) for n in new]

        given = dict(zip(("k_cache", "v_cache"), stored(case, rows, order), strict=True))
        self._add(given, "q", qs, case.queries, "cu_seqlens_q")
        if case.new is not None:
            for index, name in enumerate("kv"):
                self._add(given, name, [kv[index] for kv in news], case.new, "cu_seqlens_k_new")
        vectors = {"cache_seqlens": case.cached, "cache_batch_idx": case.slots, "cache_leftpad": case.leftpad}
        for name, value in (vectors | {"rotary_seqlens": case.rotary_seqlens}).items():
            if value is not None:
                given[name] = ints(value, device) if isinstance(value, tuple) else value
        if case.storage == "paged":
            given["page_table"] = order.argsort().int().view(rows.shape[1], -1)
        if case.pairs:
            angles = 7 * torch.rand(case.capacity, case.pairs, device=device)
            dtype = FP8 if case.fp8 else torch.float16
            given |= {"rotary_cos": angles.cos().to(dtype), "rotary_sin": angles.sin().to(dtype)}
        if case.chunk:
            given["attention_chunk"] = case.chunk
        descales = 2.0 ** torch.randint(-1, 2, (3, 3, KV_HEADS), device=device)  # exact, so the usual bound holds
        if case.fp8:
            given |= dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
        options = {"causal": case.causal, "window_size": case.window, "rotary_interleaved": case.interleaved}
        self.arguments = given | options | {"return_softmax_lse": True}

        self.sequences = []
        for index, (q, kv, slot, pad, start) in enumerate(zip(qs, news, slots, pads, cached, strict=True)):
            if index == unwritten:
                self.sequences.append(calls.Sequence(q, *kv))
                continue
            end = start + kv.shape[1]
            rows[:, slot, start:end] = kv
            if case.pairs:
                ordered = case.causal or case.window != (-1, -1) or case.chunk > 0
                first, steps = (case.rotary_seqlens or cached)[index], torch.arange(case.capacity, device=device)
                tables = given["rotary_cos"], given["rotary_sin"]
                q = rotated(q, *tables, first + steps[: len(q)] * ordered, case.interleaved)
                rows[0, slot, start:end] = rotated(kv[0], *tables, first + steps[: end - start], case.interleaved)
                if case.fp8:
                    rows[0, slot, start:end] = rows[0, slot, start:end].to(FP8).to(rows)
            sequence = [q, *rows[:, slot, pad:end]]
            for side, x in enumerate(sequence if case.fp8 else ()):
                sequence[side] = x * descales[side, index].repeat_interleave(x.shape[1] // KV_HEADS)[:, None].to(x)
            self.sequences.append(calls.Sequence(*sequence))
        self.caches = stored(case, rows, order)

    def _add(self, given, name, parts, counts, offsets_name):
        tokens = torch.cat(parts) if isinstance(counts, tuple) else torch.stack(parts)
        given[name] = tokens.to(FP8) if self.case.fp8 else tokens
        if isinstance(counts, tuple):
            given[offsets_name] = ints(list(accumulate(counts, initial=0)), tokens.device)

    def split(self, out, lse):
        """Each sequence's output and LSE."""
        counts = each(self.case.queries)
        return list(zip(out.flatten(0, -3).split(counts), lse.mT.flatten(0, -2).split(counts), strict=True))

    def assert_right(self, out, lse, overrun=None):
        """The rows of sequence `overrun` must be NaN."""
        case, q = self.case, self.arguments["q"]
        assert out.shape == q.shape and lse.shape == (*q.shape[:-3], HEADS, q.shape[-3]) and lse.is_contiguous()
        for index, ((q, k, v), (own_out, own_lse)) in enumerate(zip(self.sequences, self.split(out, lse), strict=True)):
            if index == overrun:
                assert len(q) and own_out.isnan().all() and own_lse.isnan().all()
                continue
            mask = None
            if case.chunk:
                rows, keys = (torch.arange(first, len(k), device=q.device) for first in (len(k) - len(q), 0))
                mask = rows[:, None] // case.chunk == keys // case.chunk
            oracle.assert_matches(own_out, own_lse, q, k, v, causal=case.causal, window=case.window, mask=mask)
        for name, expected in zip(("k_cache", "v_cache"), self.caches, strict=True):
            torch.testing.assert_close(self.arguments[name].float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def placed(names, *marks, device="cpu"):
    return [
        pytest.param(name, device, marks=marks, id=f"{name}-{marks[0].name if marks else device}") for name in names
    ]


def in_version_2(arguments):
    return {key.replace("page_table", "block_table"): value for key, value in arguments.items()}
