"""Sequences, and the ways to store them for a dense, varlen or paged call. All memory they leave unused holds NaN."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

import rapt

FP8 = torch.float8_e4m3fn


class Geometry(NamedTuple):
    """Each one is another kernel to compile on a GPU, so tests keep to the default unless it is their subject."""

    heads: int = 4
    kv_heads: int = 2
    dim: int = 64
    v_dim: int | None = None
    dtype: torch.dtype = torch.float16


DEFAULT = Geometry()
PAIR = Geometry(2, 1)
SERVING = Geometry(8, 2, 128, dtype=torch.bfloat16)


class Sequence(NamedTuple):
    q: Tensor  # [queries, heads, dim]
    k: Tensor  # [keys, kv_heads, dim]
    v: Tensor


class Call(NamedTuple):
    fn: Callable
    arguments: dict
    sequences: list[Sequence]
    starts: list[int]  # each sequence's first row in `rows(out)`

    def replace(self, **arguments):
        return self._replace(arguments=self.arguments | arguments)

    def rows(self, result):
        """An output or LSE with one leading axis of tokens."""
        if "layout" not in self.arguments:
            return result
        axes = [self.arguments["layout"].index(axis) for axis in "bsh"]
        return result.movedim(axes, (0, 1, 2)).flatten(0, 1)

    def split(self, result):
        """Each sequence's rows of an output or LSE."""
        rows = self.rows(result)
        return [rows[start : start + len(q)] for start, (q, _, _) in zip(self.starts, self.sequences, strict=True)]


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def strided_int64(metadata):
    return torch.stack([torch.full_like(metadata, -7), metadata], dim=-1).long()[..., 1]


def random_sequences(lengths, device, geometry=DEFAULT, *, sharpness=2.0):
    """One sequence for each (queries, keys). Scores deviate by `sharpness`: flat ones would hide a bad rescaling."""
    heads, kv_heads, dim, v_dim, dtype = geometry

    def normal(*shape, deviation=1.0):
        return (deviation * torch.randn(shape, device=device)).to(dtype)

    return [
        Sequence(
            normal(queries, heads, dim, deviation=sharpness),
            normal(keys, kv_heads, dim),
            normal(keys, kv_heads, v_dim or dim),
        )
        for queries, keys in lengths
    ]


def saturate(sequence, nats, scale=None, key_of=lambda token: 0 * token):
    """Lifts one key of each row by about `nats`: the first, as for a sink token, unless `key_of` picks another."""
    q, k, _ = sequence
    if len(k):
        strength = nats * (1 + 0.1 * torch.randn(q.shape[:2], device=q.device)) / (scale or q.shape[2] ** -0.5)
        keys = k[key_of(torch.arange(len(q), device=q.device))].float().repeat_interleave(q.shape[1] // k.shape[1], 1)
        q += (keys * (strength / keys.square().sum(-1))[..., None]).to(q.dtype)
    return sequence


def lean(backend):
    """The default geometry, or half its heads in the interpreter, where each head of a backward pass is costly."""
    return PAIR if backend.interpreted else DEFAULT


def ragged(backend, geometry=DEFAULT):
    """A batch of every kind of sequence: square, wide, tall, of one token, without queries and without keys."""
    lengths = [(1, 1), (37, 37), (0, 5), (3, 150), (20, 9), (2, 0)]
    if not backend.interpreted:
        lengths += [(257, 257), (129, 700), (300, 130), (1, 1100)]
    return random_sequences(lengths, backend.device, geometry)


def decodes(backend, geometry=DEFAULT):
    keys = [1, 17, 0, 300] if backend.interpreted else [1, 17, 0, 300, 128, 2500, 1023]
    return random_sequences([(1, n) for n in keys], backend.device, geometry)


def ramps(lengths, device, geometry=DEFAULT):
    """q = 0 and V[j] = j: the output is the mean position of the visible keys, and the LSE the log of their count."""
    sequences = random_sequences(lengths, device, geometry, sharpness=0)
    for _, _, v in sequences:
        v[:] = torch.arange(len(v), device=device)[:, None, None]
    return sequences


def _store(parts, starts, rows, fill):
    stored = parts[0].new_full((rows, *parts[0].shape[1:]), fill)
    for part, start in zip(parts, starts, strict=True):
        stored[start : start + len(part)] = part
    return stored


def _offsets(parts, gap=0, head=0):
    return list(accumulate((len(part) + gap for part in parts), initial=head))


def _lens(parts):
    return ints([len(part) for part in parts], parts[0].device)


def dense(sequences, layout="bshd", *, pad=None, fill=math.nan):
    """With `pad`, passes lengths and stores that many rows more than the longest sequence has."""
    batch, arguments = len(sequences), {"layout": layout}
    qs, ks, vs = zip(*sequences, strict=True)
    for name, parts in (("q", qs), ("k", ks), ("v", vs)):
        rows = max(map(len, parts)) + (pad or 0)
        stored = _store(parts, [entry * rows for entry in range(batch)], batch * rows, fill).unflatten(0, (batch, rows))
        arguments[name] = stored.permute(["bshd".index(axis) for axis in layout]).contiguous()
    if pad is not None:
        arguments |= {"q_lens": _lens(qs), "kv_lens": _lens(ks)}
    q_rows = arguments["q"].shape[layout.index("s")]
    return Call(rapt.attention, arguments, sequences, [entry * q_rows for entry in range(batch)])


def varlen(sequences, *, gap=None, head=0, tail=0, fill=math.nan):
    """`head` and `tail` rows lie outside the offsets. With `gap`, passes lengths and leaves that many rows between."""
    qs, ks, vs = zip(*sequences, strict=True)
    q_offsets, kv_offsets = (_offsets(parts, gap or 0, head) for parts in (qs, ks))
    arguments = {
        name: _store(parts, offsets[:-1], offsets[-1] + tail, fill)
        for name, parts, offsets in (("q", qs, q_offsets), ("k", ks, kv_offsets), ("v", vs, kv_offsets))
    }
    arguments |= {"q_offsets": ints(q_offsets, qs[0].device), "kv_offsets": ints(kv_offsets, qs[0].device)}
    if gap is not None:
        arguments |= {"q_lens": _lens(qs), "kv_lens": _lens(ks)}
    return Call(rapt.varlen_attention, arguments, sequences, q_offsets[:-1])


def paged(sequences, page_size=16, *, decode=False, tail=0, width=None, pool=None, fill=math.nan):
    """Scatters pages at random. Page 0 is unused, and so full of `fill`; the table's spare entries point to it.

    With `decode`, every sequence has one query and no offsets are passed. `width` and `pool` fix the pages of the
    table and of the cache.
    """
    qs, ks, vs = zip(*sequences, strict=True)
    device = qs[0].device
    counts = [-(-len(k) // page_size) for k in ks]
    first_pages = list(accumulate(counts, initial=0))
    pages = first_pages.pop()
    pool = pool or pages + 3
    places = 1 + torch.randperm(pool - 1)[:pages]
    table = torch.zeros(len(counts), width or max(counts) + 1, dtype=torch.int32)
    for row, own in zip(table, places.split(counts), strict=True):
        row[: len(own)] = own

    q_offsets = _offsets(qs)
    arguments = {"q": _store(qs, q_offsets[:-1], q_offsets[-1] + tail, fill)}
    for name, parts in (("k_cache", ks), ("v_cache", vs)):
        in_order = _store(parts, [page * page_size for page in first_pages], pages * page_size, fill)
        arguments[name] = in_order.new_full((pool, page_size, *in_order.shape[1:]), fill)
        arguments[name][places.to(device)] = in_order.unflatten(0, (pages, page_size))
    arguments |= {"page_table": table.to(device), "kv_lens": _lens(ks)}
    if not decode:
        arguments["q_offsets"] = ints(q_offsets, device)
    return Call(rapt.paged_attention, arguments, sequences, q_offsets[:-1])


def latent(sequences, page_size, **options):
    """A paged call whose values are the first 512 columns of its keys."""
    call = paged([Sequence(q, k, k[..., :512]) for q, k, _ in sequences], page_size, **options)
    return call.replace(v_cache=call.arguments["k_cache"][..., :512])


def quantised(call, k_scale, v_scale, dtype=FP8):
    """A paged call with its caches in FP8, and its sequences holding the values that those caches stand for."""

    def per_head(scale):
        return scale.float()[:, None] if isinstance(scale, Tensor) else scale

    def stored(x, scale):
        return (x.float() / per_head(scale)).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)

    def rounded(x, scale):
        return stored(x, scale).double() * per_head(scale)

    sequences = [Sequence(q, rounded(k, k_scale), rounded(v, v_scale)) for q, k, v in call.sequences]
    return call._replace(sequences=sequences).replace(
        k_cache=stored(call.arguments["k_cache"], k_scale),
        v_cache=stored(call.arguments["v_cache"], v_scale),
        k_scale=k_scale,
        v_scale=v_scale,
    )


def without_old_pages(call, left):
    """A paged call whose pages left of every row's window were freed, as an engine does, and now hold NaN."""
    table, page_size = call.arguments["page_table"].clone(), call.arguments["k_cache"].shape[1]
    for row, (q, k, _) in zip(table, call.sequences, strict=True):
        row[: max(len(k) - len(q) - left, 0) // page_size] = 0
    return call.replace(page_table=table)


def embedded(tensor, *, offset=0, pad=0):
    """The same values, `offset` elements into their storage and with `pad` NaNs after each innermost row."""
    shape = (*tensor.shape[:-1], tensor.shape[-1] + pad)
    storage = tensor.new_full((offset + math.prod(shape),), math.nan)
    return storage[offset:].view(shape)[..., : tensor.shape[-1]].copy_(tensor)
