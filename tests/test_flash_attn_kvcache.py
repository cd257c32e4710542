"""`flash_attn_with_kvcache` of both versions, against a model that keeps each sequence's keys by themselves."""

import math
from itertools import accumulate
from typing import NamedTuple

import calls
import offline
import oracle
import pytest
import torch
from calls import FP8, ints
from checks import assert_same_bits
from dropins import on_meta, pipelines_of
from torch._subclasses.fake_tensor import FakeTensorMode

import rapt
from rapt.integrations import flash_attn as fa2
from rapt.integrations import flash_attn_3 as fa3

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
    "leftpad heads first": Case([DECODE], "bhsd", queries=2, leftpad=PADS),
    "paged decode": Case([APPEND, DECODE], "paged", new=1, pairs=32),
    "paged prefill": Case([APPEND, HOPPER], "paged", queries=13, new=13, causal=True),
    "paged leftpad slots": Case([APPEND, DECODE], "paged", queries=2, new=2, slots=SLOTS, leftpad=PADS),
    "packed": Case([APPEND, WHOLE_K], queries=RAGGED, new=RAGGED, pairs=16, causal=True),
    "packed unordered": Case([APPEND, HOPPER], "paged", queries=RAGGED, new=2, pairs=8, rotary_seqlens=(1, 9, 4)),
    "packed keys": Case([APPEND, WHOLE_K], queries=3, new=RAGGED, leftpad=PADS),
    "chunks": Case([APPEND, WHOLE_K], queries=9, new=9, leftpad=PADS, pairs=8, chunk=5),
    "paged chunks": Case([HOPPER], "paged", cached=(21, 3, 35), queries=(7, 5, 30), chunk=16, causal=True),
    "paged odd chunks": Case([DECODE], "paged", queries=8, leftpad=PADS, chunk=6, window=(3, 2)),
    "chunked decode": Case([DECODE], "paged", chunk=32),
    "fp8": Case([APPEND, DECODE], queries=3, new=3, causal=True, fp8=True),
    "paged fp8": Case([DECODE], "paged", queries=RAGGED, fp8=True),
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

    def __init__(self, case, device):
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
            given |= {"rotary_cos": angles.cos().half(), "rotary_sin": angles.sin().half()}
        if case.chunk:
            given["attention_chunk"] = case.chunk
        descales = 2.0 ** torch.randint(-1, 2, (3, 3, KV_HEADS), device=device)  # exact, so the usual bound holds
        if case.fp8:
            given |= dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
        options = {"causal": case.causal, "window_size": case.window, "rotary_interleaved": case.interleaved}
        self.arguments = given | options | {"return_softmax_lse": True}

        self.sequences = []
        for index, (q, kv, slot, pad, start) in enumerate(zip(qs, news, slots, pads, cached, strict=True)):
            end = start + kv.shape[1]
            rows[:, slot, start:end] = kv
            if case.pairs:
                ordered = case.causal or case.window != (-1, -1) or case.chunk > 0
                first, steps = (case.rotary_seqlens or cached)[index], torch.arange(case.capacity, device=device)
                tables = given["rotary_cos"], given["rotary_sin"]
                q = rotated(q, *tables, first + steps[: len(q)] * ordered, case.interleaved)
                rows[0, slot, start:end] = rotated(kv[0], *tables, first + steps[: end - start], case.interleaved)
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

    def assert_right(self, out, lse):
        case, q = self.case, self.arguments["q"]
        assert out.shape == q.shape and lse.shape == (*q.shape[:-3], HEADS, q.shape[-3]) and lse.is_contiguous()
        outs, lses = out.flatten(0, -3).split(each(case.queries)), lse.mT.flatten(0, -2).split(each(case.queries))
        for (q, k, v), own_out, own_lse in zip(self.sequences, outs, lses, strict=True):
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


@pytest.mark.parametrize(
    ("name", "where"),
    placed(CASES) + placed(INTERPRETED, pytest.mark.interpreter) + placed(CASES, pytest.mark.gpu, device="cuda"),
)
def test_version_3(name, where, monkeypatch):
    monkeypatch.setenv("RAPT_CHECK", "1")  # the tables that the drop-in makes are ones that a user could have made
    step = Step(CASES[name], where)
    out, lse, *partials = fa3.flash_attn_with_kvcache(**step.arguments)
    step.assert_right(out, lse)
    assert [partial.numel() for partial in partials] == [0, 0]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.in_version_2])
def test_version_2(name):
    step = Step(CASES[name], "cpu")
    arguments = {key.replace("page_table", "block_table"): value for key, value in step.arguments.items()}
    out, lse = fa2.flash_attn_with_kvcache(**arguments)
    assert not (lse == -math.inf).any()
    step.assert_right(out, lse.masked_fill(lse == math.inf, -math.inf))


@pytest.mark.parametrize("name", CASES)
def test_the_route_on_an_h100_reads_nothing_back(name):
    arguments = on_meta(Step(CASES[name], "cpu").arguments)
    with FakeTensorMode(allow_non_fake_inputs=True):  # has no values to read, and runs no kernel
        assert fa3.flash_attn_with_kvcache(**arguments)[0].shape == arguments["q"].shape
    assert pipelines_of(fa3.flash_attn_with_kvcache, **Step(CASES[name], "cpu").arguments) == CASES[name].pipelines


@pytest.mark.parametrize("name", ["decode", "stacked", "leftpad slots", "fp8"])
def test_a_caches_length_is_not_compiled_in(name, monkeypatch):
    page_sizes = []
    for call, place in (("append_kv", 2), ("paged_attention", 1)):
        fn = getattr(rapt, call)
        monkeypatch.setattr(
            rapt, call, lambda *a, fn=fn, at=place, **k: page_sizes.append(a[at].shape[1]) or fn(*a, **k)
        )
    fa3.flash_attn_with_kvcache(**Step(CASES[name], "cpu").arguments)
    assert page_sizes and set(page_sizes) <= {1, 16}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["decode", "heads first", "paged leftpad slots", "packed", "paged chunks"])
def test_a_graph_follows_its_buffers(name):
    first, later = Step(CASES[name], "cuda"), Step(CASES[name]._replace(cached=(5, 17, 34)), "cuda")
    fa3.flash_attn_with_kvcache(**first.arguments)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse, *_ = fa3.flash_attn_with_kvcache(**first.arguments)
    for key, value in later.arguments.items():
        if isinstance(value, torch.Tensor):
            later.arguments[key] = first.arguments[key].copy_(value)
    graph.replay()
    later.assert_right(out, lse)


@pytest.mark.offline
@pytest.mark.parametrize(("target", "interleaved"), [("sm90", True), ("sm80", False), ("gfx942", True)])
def test_the_rotary_kernel_compiles(target, interleaved):
    from rapt.kernels.portable.rotary import rotate

    x, table = torch.empty(2, 3, 32, 128, dtype=torch.bfloat16), torch.empty(9, 48)
    with offline.absent_gpu(target) as launches:
        for tokens in (3, 1):
            positions = torch.zeros(2, tokens, dtype=torch.int32)
            rotate(x[:, :tokens], positions, table[: 3 * tokens], table, interleaved, torch.empty_like(x))
    assert launches[0].kernel is launches[1].kernel
    assert target.startswith("gfx") or launches[0].spilled_bytes == 0


def test_it_compiles_without_a_graph_break():
    step = Step(CASES["paged leftpad slots"]._replace(pairs=8), "cpu")
    out, lse, *_ = torch.compile(fa3.flash_attn_with_kvcache, fullgraph=True, backend="eager")(**step.arguments)
    step.assert_right(out, lse)


def test_alibi_softcap_and_the_scale_are_passed_on():
    q, (k, v), slopes = torch.randn(2, 3, 4, 8), torch.randn(2, 2, 20, 2, 8), torch.rand(2, 4)
    lens, slots = ints([9, 20], "cpu"), ints([1, 0], "cpu")
    out = fa2.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=lens, cache_batch_idx=slots, softmax_scale=0.7, softcap=2.0, alibi_slopes=slopes
    )
    expected = rapt.attention(q, k[slots], v[slots], kv_lens=lens, scale=0.7, softcap=2.0, alibi_slopes=slopes)
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("values_lead", [True, False])
def test_qv_reads_a_latent_cache_in_place(values_lead, page_size):
    latent, table = torch.randn(64, 1, 40), torch.randperm(64 // page_size).view(2, -1)
    parts = latent.split([32, 8], -1) if values_lead else latent.split([8, 32], -1)[::-1]
    v_cache, k_cache = (part.view(-1, page_size, 1, part.shape[-1]) for part in parts)  # as engines do
    q, qv, k, v = torch.randn(2, 1, 4, 8), torch.randn(2, 1, 4, 32), torch.randn(2, 1, 1, 8), torch.randn(2, 1, 1, 32)
    lens = ints([19, 19], "cpu")
    hint = fa3.get_scheduler_metadata(2, 1, 32, 4, 1, 8, lens)
    out = fa3.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, qv, cache_seqlens=lens, page_table=table, scheduler_metadata=hint
    )
    keys, values = (cache[table].flatten(1, 2)[:, :20] for cache in (k_cache, v_cache))
    assert_same_bits((keys[:, 19:], values[:, 19:]), (k, v))
    torch.testing.assert_close(out, fa3.flash_attn_func(q, keys, values, qv=qv))


def test_offsets_of_new_tokens_may_come_without_any():
    step = Step(Case([], "paged", queries=RAGGED, causal=True), "cpu")
    out, lse, *_ = fa3.flash_attn_with_kvcache(**step.arguments, cu_seqlens_k_new=ints([0, 21, 21, 56], "cpu"))
    step.assert_right(out, lse)


@pytest.mark.parametrize(("module", "name"), [(fa2, "prefill"), (fa3, "fp8")])
def test_autocast_changes_nothing(module, name):
    arguments = Step(CASES[name], "cpu").arguments
    expected = module.flash_attn_with_kvcache(**arguments)[0]
    with torch.autocast("cpu", torch.float16 if CASES[name].fp8 else torch.bfloat16):
        assert_same_bits(module.flash_attn_with_kvcache(**arguments)[0], expected)


@pytest.mark.parametrize("storage", ["contiguous", "bhsd", "paged"])
def test_bad_slots_and_lengths_write_nothing(storage):
    step = Step(Case([], storage, new=1, slots=SLOTS, leftpad=PADS, pairs=8), "cpu")
    caches = step.arguments["k_cache"], step.arguments["v_cache"]
    before = [cache.clone() for cache in caches]
    bad = {"cache_batch_idx": [4, -1, 2], "cache_seqlens": [5, 5, 48], "cache_leftpad": [-9, 2**31 - 1, 0]}
    fa3.flash_attn_with_kvcache(**step.arguments | {name: ints(values, "cpu") for name, values in bad.items()})
    huge = torch.tensor([-(2**63), 2**63 - 1, (2**64 + 2) // 3])  # three times the last wraps round to 2
    fa3.flash_attn_with_kvcache(**step.arguments | {"cache_batch_idx": huge})
    assert_same_bits(caches, before)


@pytest.mark.parametrize("storage", ["contiguous", "paged"])
@pytest.mark.parametrize(("batch", "tokens"), [(0, 1), (2, 0)])
def test_an_empty_step(storage, batch, tokens):
    q, cache, table = torch.zeros(batch, tokens, 2, 8), torch.zeros(2, 2, 16, 2, 8), torch.zeros(16, 4)
    pages = {"page_table": ints([[0], [1]], "cpu")} if storage == "paged" else {}
    out = fa3.flash_attn_with_kvcache(q, *cache, q, q, None, table, table, 3, **pages, attention_chunk=2)
    assert out.shape == q.shape


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.float16)


REFUSALS = [
    (ValueError, "cache_seqlens is None", {"cache_seqlens": None}),
    (ValueError, "cache_seqlens is 48", {"cache_seqlens": 48}),
    (ValueError, "positions of rotary_cos", {"cache_seqlens": 9, "rotary_cos": zeros(9, 8), "rotary_sin": zeros(9, 8)}),
    (ValueError, "rotary_cos was given without k", {"k": None, "v": None}),
    (ValueError, "rotary_cos has shape", {"rotary_cos": zeros(48, 33), "rotary_sin": zeros(48, 33)}),
    (TypeError, "rotary_sin is None", {"rotary_sin": None}),
    (TypeError, "v is None", {"v": None}),
    (ValueError, "k has shape", {"k": zeros(2, 1, KV_HEADS, DIM)}),
    (ValueError, "q has 3 heads", {"q": zeros(3, 1, 3, DIM)}),
    (ValueError, "cache_leftpad", {"cache_leftpad": ints([0], "cpu")}),
    (ValueError, "page_table holds 2", {"page_table": ints([[0], [1]], "cpu")}),
    (ValueError, "softcap", {"softcap": 1e30}),
    (ValueError, "rotary_seqlens", {"rotary_seqlens": ints([0] * 3, "cpu"), "rotary_cos": None, "rotary_sin": None}),
    (rapt.UnsupportedError, "q requires grad", {"q": zeros(3, 1, HEADS, DIM).requires_grad_()}),
    (rapt.UnsupportedError, "would copy the cache", {"qv": zeros(3, 1, HEADS, DIM)}),
    (rapt.UnsupportedError, "k_descale requires grad", {"k_descale": torch.ones(3, KV_HEADS, requires_grad=True)}),
    (rapt.UnsupportedError, "v_descale", {"v_descale": torch.ones(3, KV_HEADS)}),
    (
        rapt.UnsupportedError,
        "same proportion",
        {"v_cache": zeros(3, KV_HEADS, 48, DIM).transpose(1, 2), "cache_batch_idx": ints([0, 1, 2], "cpu")},
    ),
]


@pytest.mark.parametrize(("error", "words", "changes"), REFUSALS, ids=[words for _, words, _ in REFUSALS])
def test_a_refused_call_leaves_the_cache_alone(error, words, changes):
    arguments = Step(CASES["decode"], "cpu").arguments | changes
    before = arguments["k_cache"].clone()
    with pytest.raises(error, match=words):
        fa3.flash_attn_with_kvcache(**arguments)
    assert_same_bits(arguments["k_cache"], before)
