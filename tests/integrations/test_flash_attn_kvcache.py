"""`flash_attn_with_kvcache` of both versions, against a model that keeps each sequence's keys by themselves."""

import math

import offline
import pytest
import torch
from calls import ints
from checks import assert_same_bits
from dropins import HOLDERS, on_meta, pipelines_of, use_fp8_products
from flash_steps import CASES, DIM, HEADS, INTERPRETED, KV_HEADS, PADS, RAGGED, SLOTS, Case, Step, in_version_2, placed
from torch._subclasses.fake_tensor import FakeTensorMode

import rapt
from rapt.integrations import flash_attn as fa2
from rapt.integrations import flash_attn_3 as fa3


@pytest.mark.parametrize(
    ("name", "where"),
    placed(CASES) + placed(INTERPRETED, pytest.mark.interpreter) + placed(CASES, pytest.mark.gpu, device="cuda"),
)
def test_version_3(name, where, monkeypatch):
    monkeypatch.setenv("RAPT_CHECK", "1")  # the tables that the drop-in makes are ones that a user could have made
    use_fp8_products(monkeypatch, False)
    step = Step(CASES[name], where)
    out, lse, *partials = fa3.flash_attn_with_kvcache(**step.arguments)
    step.assert_right(out, lse)
    assert [partial.numel() for partial in partials] == [0, 0]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.in_version_2])
def test_version_2(name):
    step = Step(CASES[name], "cpu")
    out, lse = fa2.flash_attn_with_kvcache(**in_version_2(step.arguments))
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
    from rapt.kernels.portable.cache.rotary import rotate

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


@pytest.mark.parametrize("module", [fa2, fa3])
@pytest.mark.parametrize("name", ["decode", "paged decode", "one length"])
def test_a_rotary_table_must_cover_the_cache(module, name):
    step = Step(CASES[name], "cpu")
    arguments = step.arguments | {name: step.arguments[name][:-1] for name in ("rotary_cos", "rotary_sin")}
    before = arguments["k_cache"].clone()
    with pytest.raises(ValueError, match=r"rotary_cos has 47 positions; .* the 48 keys"):
        module.flash_attn_with_kvcache(**(in_version_2(arguments) if module is fa2 else arguments))
    assert_same_bits(arguments["k_cache"], before)


@pytest.mark.parametrize("held", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("module", [fa2, fa3])
def test_numbers_may_be_tensors_or_numpy_values(module, held):
    step = Step(CASES["one length"]._replace(window=(6, 1), interleaved=False), "cpu")
    options = {"softmax_scale": DIM**-0.5, "softcap": 0.0, "num_splits": 1}
    options |= {
        key: step.arguments[key] for key in ("causal", "window_size", "rotary_interleaved", "return_softmax_lse")
    }
    options = {key: held(value) for key, value in options.items()} | {"cache_seqlens": held(43).squeeze()}
    step.assert_right(*module.flash_attn_with_kvcache(**step.arguments | options)[:2])


def test_one_length_in_a_tensor_is_not_read_on_the_host():
    attend = torch.compile(fa3.flash_attn_with_kvcache, fullgraph=True, backend="eager")
    for length in (43, 20):
        step = Step(CASES["one length"]._replace(cached=length), "cpu")
        step.assert_right(*attend(**step.arguments | {"cache_seqlens": torch.tensor(length)})[:2])


@pytest.mark.parametrize("options", [{"num_splits": 1}, {"cache_batch_idx": ints([0, 1, 2], "cpu")}])
def test_keys_and_values_may_be_stored_in_different_orders(options):
    step = Step(CASES["decode"], "cpu")
    step.arguments["v_cache"] = step.arguments["v_cache"].transpose(1, 2).contiguous().transpose(1, 2)
    step.assert_right(*fa3.flash_attn_with_kvcache(**step.arguments, **options)[:2])


@pytest.mark.parametrize(
    ("module", "name", "leaf"),
    [
        *[(fa2, "prefill", leaf) for leaf in ("q", "k", "v", "k_cache", "rotary_cos")],
        *[(fa3, name, "q") for name in ("read only", "paged decode", "chunks")],
        (fa3, "fp8", "k_descale"),
    ],
)
def test_inputs_may_require_grad_until_a_backward_pass_reaches_the_call(module, name, leaf):
    step = Step(CASES[name], "cpu")
    step.arguments[leaf] = step.arguments[leaf].detach().requires_grad_()
    out, lse, *_ = module.flash_attn_with_kvcache(**step.arguments)
    with torch.no_grad():
        step.assert_right(out, lse.masked_fill(lse == math.inf, -math.inf))
    assert step.arguments["k_cache"].grad_fn is None
    for result in (out, lse):
        with pytest.raises(rapt.UnsupportedError, match="a backward pass reached"):
            result.sum().backward()


def test_a_q_that_requires_grad_compiles():
    step = Step(CASES["paged prefill"], "cpu")
    step.arguments["q"].requires_grad_()
    out, lse, *_ = torch.compile(fa3.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")(**step.arguments)
    with torch.no_grad():
        step.assert_right(out, lse)
    with pytest.raises(rapt.UnsupportedError, match="a backward pass reached"):
        out.sum().backward()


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
    (ValueError, "rotary_cos has 9", {"cache_seqlens": 9, "rotary_cos": zeros(9, 8), "rotary_sin": zeros(9, 8)}),
    (ValueError, "rotary_cos was given without k", {"k": None, "v": None}),
    (ValueError, "rotary_cos has shape", {"rotary_cos": zeros(48, 33), "rotary_sin": zeros(48, 33)}),
    (TypeError, "rotary_sin is None", {"rotary_sin": None}),
    (TypeError, "v is None", {"v": None}),
    (ValueError, "k has shape", {"k": zeros(2, 1, KV_HEADS, DIM)}),
    (ValueError, "q has 3 heads", {"q": zeros(3, 1, 3, DIM)}),
    (ValueError, "cache_leftpad", {"cache_leftpad": ints([0], "cpu")}),
    (ValueError, "page_table holds 2", {"page_table": ints([[0], [1]], "cpu")}),
    (ValueError, "softcap", {"softcap": 1e30}),
    (ValueError, "rotary_seqlens", {"rotary_seqlens": ints([0] * 2, "cpu")}),
    (TypeError, "num_splits", {"num_splits": 1.5}),
    (rapt.UnsupportedError, "would copy the cache", {"qv": zeros(3, 1, HEADS, DIM)}),
    (
        rapt.UnsupportedError,
        "same proportion",
        {"v_cache": zeros(3, KV_HEADS, 48, DIM).transpose(1, 2), "cache_leftpad": ints([0, 0, 2], "cpu")},
    ),
]


@pytest.mark.parametrize(("error", "words", "changes"), REFUSALS, ids=[words for _, words, _ in REFUSALS])
def test_a_refused_call_leaves_the_cache_alone(error, words, changes):
    arguments = Step(CASES["decode"], "cpu").arguments | changes
    before = arguments["k_cache"].clone()
    with pytest.raises(error, match=words):
        fa3.flash_attn_with_kvcache(**arguments)
    assert_same_bits(arguments["k_cache"], before)
