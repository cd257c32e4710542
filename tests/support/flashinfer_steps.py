"""Paged calls in the terms of FlashInfer's wrappers."""

import math

import calls
import torch
from checks import assert_right

from rapt.integrations import flashinfer as dropin

MIXED = [(1, 1), (21, 21), (0, 5), (3, 70), (2, 0)]
DECODES = [(1, 1), (1, 32), (1, 0), (1, 70)]
DECODE, PREFILL = "BatchDecodeWithPagedKVCacheWrapper", "BatchPrefillWithPagedKVCacheWrapper"
THEIRS = {"window_left": 30, "logits_soft_cap": 9.0, "sm_scale": 0.1}
OURS = {"window": (30, None), "softcap": 9.0, "scale": 0.1}


def paged(kind, device, lengths=None, geometry=calls.DEFAULT, page_size=16, **options):
    lengths = lengths or (DECODES if kind == DECODE else MIXED)
    return calls.paged(calls.random_sequences(lengths, device, geometry), page_size, decode=kind == DECODE, **options)


def metadata(call):
    """The leading arguments of `plan`. As in an engine, only the page numbers are on the device."""
    table, kv_lens, page_size = (
        call.arguments["page_table"],
        call.arguments["kv_lens"].cpu(),
        call.arguments["k_cache"].shape[1],
    )
    counts = (kv_lens + page_size - 1) // page_size
    indptr = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    indices = torch.cat([row[:count] for row, count in zip(table, counts.tolist(), strict=True)])
    offsets = [call.arguments["q_offsets"].cpu()] if "q_offsets" in call.arguments else []
    sizes = call.arguments["q"].shape[1], *call.arguments["k_cache"].shape[2:], page_size
    return *offsets, indptr, indices, (kv_lens - 1) % page_size + 1, *sizes


def layer(call, layout="NHD", joined=False):
    caches = [call.arguments[name] for name in ("k_cache", "v_cache")]
    caches = [cache.transpose(1, 2).contiguous() if layout == "HND" else cache for cache in caches]
    return call.arguments["q"], torch.stack(caches, 1) if joined else tuple(caches)


def wrapper_for(kind, device, *args, **kwargs):
    return getattr(dropin, kind)(torch.empty(0, dtype=torch.uint8, device=device), *args, **kwargs)


def planned(kind, call, layout="NHD", **options):
    wrapper = wrapper_for(kind, call.arguments["q"].device, layout)
    wrapper.plan(*metadata(call), **options)
    return wrapper


def graphed(kind, device, batch, **options):
    sizes = [batch + 1] * (1 if kind == DECODE else 2) + [40, batch]
    buffers = [torch.zeros(size, dtype=torch.int32, device=device) for size in sizes]
    return wrapper_for(kind, device, "NHD", True, *[False] * (kind == DECODE), *buffers, **options), buffers


def assert_right_in_base_2(call, results, **options):
    assert_right(call, results[0], results[1] * math.log(2), **options)
