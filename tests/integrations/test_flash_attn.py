"""The FlashAttention 2 and 3 drop-ins that take no cache."""

import math
from unittest import mock

import calls
import gradients
import oracle
import pytest
import torch
from calls import FP8, Geometry, Sequence
from checks import assert_right, assert_same_bits
from dropins import HOLDERS, recorded_calls, signature, use_fp8_products

import rapt
from rapt.integrations import flash_attn as fa2
from rapt.integrations import flash_attn_3 as fa3

RAGGED = [(1, 1), (37, 37), (0, 5), (3, 70), (20, 9), (2, 0)]
THEIRS = {"softmax_scale": 0.1, "causal": True, "window_size": (25, -1), "softcap": 9.0}
OURS = {"scale": 0.1, "causal": True, "window": (25, -1), "softcap": 9.0}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def native(request):
    """The drop-ins take their back end from the device. Backward passes are too slow in the interpreter."""
    return torch.device(request.param)


def test_signatures_are_the_peers():
    t = "dropout_p=0.0,softmax_scale=None,causal=False,window_size=(-1,-1),softcap=0.0,alibi_slopes=None,"
    t += "deterministic=False,return_attn_probs=False"
    c = "cu_seqlens_q,cu_seqlens_k,max_seqlen_q,max_seqlen_k"
    assert {name: signature(getattr(fa2, name)) for name in fa2.__all__} == {
        "flash_attn_func": f"q,k,v,{t}",
        "flash_attn_qkvpacked_func": f"qkv,{t}",
        "flash_attn_kvpacked_func": f"q,kv,{t}",
        "flash_attn_varlen_func": f"q,k,v,{c},{t},block_table=None",
        "flash_attn_varlen_qkvpacked_func": f"qkv,cu_seqlens,max_seqlen,{t}",
        "flash_attn_varlen_kvpacked_func": f"q,kv,{c},{t}",
        "flash_attn_with_kvcache": "q,k_cache,v_cache,k=None,v=None,rotary_cos=None,rotary_sin=None,cache_seqlens=None,"
        "cache_batch_idx=None,cache_leftpad=None,block_table=None,softmax_scale=None,causal=False,window_size=(-1,-1),"
        "softcap=0.0,rotary_interleaved=True,alibi_slopes=None,num_splits=0,return_softmax_lse=False",
    }
    s, d = "softmax_scale=None,causal=False", "q_descale=None,k_descale=None,v_descale=None"
    w = "window_size=(-1,-1),attention_chunk=0,softcap=0.0"
    u = f"{s},qv=None,{d},{w},num_splits=1,pack_gqa=None,deterministic=False,sm_margin=0,return_attn_probs=False"
    assert {name: signature(getattr(fa3, name)) for name in fa3.__all__} == {
        "flash_attn_func": f"q,k,v,{u},*,s_aux=None",
        "flash_attn_varlen_func": f"q,k,v,{c},seqused_q=None,seqused_k=None,{u},*,s_aux=None",
        "flash_attn_qkvpacked_func": f"qkv,{s},{d},{w},deterministic=False,num_heads_q=None,sm_margin=0,"
        "return_attn_probs=False",
        "flash_attn_with_kvcache": "q,k_cache,v_cache,k=None,v=None,qv=None,rotary_cos=None,rotary_sin=None,"
        "cache_seqlens=None,cache_batch_idx=None,cache_leftpad=None,page_table=None,cu_seqlens_q=None,"
        f"cu_seqlens_k_new=None,max_seqlen_q=None,rotary_seqlens=None,{d},{s},{w},rotary_interleaved=True,"
        "scheduler_metadata=None,num_splits=0,pack_gqa=None,sm_margin=0,return_softmax_lse=False,*,s_aux=None",
        "flash_attn_combine": "out_partial,lse_partial,out=None,out_dtype=None",
        "get_scheduler_metadata": "batch_size,max_seqlen_q,max_seqlen_k,num_heads_q,num_heads_kv,headdim,cache_seqlens,"
        "qkv_dtype=torch.bfloat16,headdim_v=None,cu_seqlens_q=None,cu_seqlens_k_new=None,cache_leftpad=None,"
        "page_size=None,max_seqlen_k_new=0,causal=False,window_size=(-1,-1),attention_chunk=0,has_softcap=False,"
        "num_splits=0,pack_gqa=None,sm_margin=0",
    }


def our_results(returned):
    """Checks what is the peer's own in its results. FlashAttention-2 returns three."""
    out, lse, *mask = returned
    assert lse.is_contiguous()
    if mask:
        assert mask[0].numel() == 0 and not (lse == -math.inf).any()
        lse = lse.masked_fill(lse == math.inf, -math.inf)
    return out, lse.transpose(-1, -2)


def check_both_passes(call, attend, **options):
    leaves = gradients.leaves_of(call.arguments)
    out, lse = our_results(attend(**leaves))
    assert_right(call, out.detach(), lse.detach(), **options)
    gradients.assert_right(call, gradients.backpropagate(call, out, lse, leaves), **options)


def stacked(*tensors):
    return torch.stack(tensors, -3)


# For each function: whether q, k and v must have one shape, and how it takes them.
PADDED = {
    fa2.flash_attn_func: (False, lambda q, k, v: (q, k, v)),
    fa2.flash_attn_kvpacked_func: (False, lambda q, k, v: (q, stacked(k, v))),
    fa2.flash_attn_qkvpacked_func: (True, lambda q, k, v: (stacked(q, k, v),)),
    fa3.flash_attn_func: (False, lambda q, k, v: (q, k, v)),
    fa3.flash_attn_qkvpacked_func: (True, lambda q, k, v: (stacked(q, k, v),)),
}
PACKED = {
    fa2.flash_attn_varlen_func: (False, lambda q, k, v, a, b: (q, k, v, a, b, 37, 70)),
    fa2.flash_attn_varlen_kvpacked_func: (False, lambda q, k, v, a, b: (q, stacked(k, v), a, b, 37, 70)),
    fa2.flash_attn_varlen_qkvpacked_func: (True, lambda q, k, v, a, b: (stacked(q, k, v), a, 37)),
    fa3.flash_attn_varlen_func: (False, lambda q, k, v, a, b: (q, k, v, a, b, 37, 70)),
}


@pytest.mark.training
@pytest.mark.parametrize("fn", [*PADDED, *PACKED], ids=lambda fn: f"{fn.__module__.split('.')[-1]}.{fn.__name__}")
def test_both_passes_are_right_and_take_the_hopper_kernels(native, fn):
    alike, arrange = (PADDED | PACKED)[fn]
    lengths = [(40, 33)] * 2 if fn in PADDED else RAGGED
    lengths, geometry = ([(n, n) for n, _ in lengths], Geometry(2, 2)) if alike else (lengths, Geometry())
    call = (calls.dense if fn in PADDED else calls.varlen)(calls.random_sequences(lengths, native, geometry))
    offsets = [call.arguments[name] for name in ("q_offsets", "kv_offsets") if fn in PACKED]

    with recorded_calls() as seen:
        check_both_passes(
            call, lambda q, k, v: fn(*arrange(q, k, v, *offsets), **THEIRS, return_attn_probs=True), **OURS
        )
    assert [(each.pipeline, each.backward_pipeline) for each in seen] == [("hopper.whole_k", "hopper.backward")]
    assert_right(call, fn(*arrange(*(call.arguments[name] for name in "qkv"), *offsets)), None)


@pytest.mark.parametrize("fn", [*PADDED, *PACKED])
def test_autocast_changes_nothing(fn):
    v = torch.full((1, 2, 1, 8), 2.0**20, dtype=torch.bfloat16)  # too large for fp16
    v, offsets = (v, []) if fn in PADDED else (v[0], [calls.ints([0, 2], "cpu")] * 2)
    arguments = (PADDED | PACKED)[fn][1](v * 0, v * 0, v, *offsets)
    with torch.autocast("cpu", torch.float16):
        assert_same_bits(fn(*arguments), v)


@pytest.mark.parametrize("held", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("fn", [*PADDED, *PACKED])
def test_numbers_may_be_tensors_or_numpy_values(fn, held):
    q, k, v = 3 * torch.randn(3, 1, 20, 2, 8)
    tensors = (q, k, v) if fn in PADDED else (q[0], k[0], v[0], *[calls.ints([0, 20], "cpu")] * 2)
    options = {"softmax_scale": 0.25, "causal": True, "window_size": (5, -1), "softcap": 9.0, "deterministic": True}
    options |= {"dropout_p": 0.25} if fn.__module__ == fa2.flash_attn_interface.__name__ else {"attention_chunk": 8}
    options |= {"num_heads_q": 2} if fn is fa3.flash_attn_qkvpacked_func else {}
    outs = []
    for given in (options, {name: held(value) for name, value in options.items()}):
        torch.manual_seed(1)
        outs.append(fn(*(PADDED | PACKED)[fn][1](*tensors), **given))
    assert_same_bits(*outs)


def test_descales_count_only_for_fp8():
    x, descale = torch.randn(2, 4, 2, 8).half(), torch.full((2, 2), 3.0)
    out = fa3.flash_attn_func(x, x, x, q_descale=descale, k_descale=descale, v_descale=descale)
    assert_same_bits(out, fa3.flash_attn_func(x, x, x))


def test_alibi_and_dropout_are_passed_on():
    q, k, v = torch.randn(3, 2, 9, 4, 8)
    slopes = torch.rand(2, 4)
    torch.manual_seed(1)
    theirs = fa2.flash_attn_func(q, k, v, 0.3, None, 1, [-2, -1], -1.0, slopes)
    torch.manual_seed(1)
    assert_same_bits(theirs, rapt.attention(q, k, v, dropout_p=0.3, causal=True, alibi_slopes=slopes))


@pytest.mark.parametrize("module", [fa2, fa3])
def test_deterministic_reaches_the_backward_pass(module):
    x = torch.randn(1, 8, 1, 64).half()
    for flag in (True, False):
        with mock.patch.object(rapt, "attention", wraps=rapt.attention) as attention:
            module.flash_attn_func(x, x, x, deterministic=flag)
        assert bool(attention.call_args.kwargs["deterministic"]) is flag


def test_varlen_reads_pages_through_a_block_table(native):
    call = calls.paged(calls.random_sequences(RAGGED, native))
    q, k, v, table, kv_lens, q_offsets = call.arguments.values()
    kv_offsets = torch.nn.functional.pad(kv_lens.cumsum(0, dtype=torch.int32), (1, 0))
    with recorded_calls() as seen:
        returned = fa2.flash_attn_varlen_func(
            q, k, v, q_offsets, kv_offsets, 37, 70, **THEIRS, return_attn_probs=True, block_table=table
        )
    assert_right(call, *our_results(returned), **OURS)
    assert [each.pipeline for each in seen] == ["hopper.forward"]


def test_with_a_block_table_only_a_backward_pass_is_refused():
    call = calls.paged(calls.random_sequences([(3, 20), (5, 9)], "cpu"))
    q, k, v, table, _, q_offsets = call.arguments.values()
    leaves = [x.requires_grad_() for x in (q, k, v)]
    out = fa2.flash_attn_varlen_func(*leaves, q_offsets, calls.ints([0, 20, 29], "cpu"), 5, 20, block_table=table)
    assert_right(call, out.detach(), None)
    with pytest.raises(rapt.UnsupportedError, match="a backward pass reached"):
        out.sum().backward()


@pytest.mark.training
@pytest.mark.parametrize("chunk", [0, 8])
@pytest.mark.parametrize("packed", ["", "q", "k", "qk"])
def test_seqused_with_either_side_packed(native, packed, chunk):
    sequences = calls.random_sequences(RAGGED, native)
    ways = calls.dense(sequences, pad=2), calls.varlen(sequences, gap=3, head=1, tail=2)
    queries, keys = ways["q" in packed], ways["k" in packed]
    leaves = gradients.leaves_of({"q": queries.arguments["q"], "k": keys.arguments["k"], "v": keys.arguments["v"]})
    offsets = queries.arguments.get("q_offsets"), keys.arguments.get("kv_offsets")
    used = queries.arguments["q_lens"], keys.arguments["kv_lens"]

    returned = fa3.flash_attn_varlen_func(
        *leaves.values(), *offsets, 37, 70, *used, causal=True, attention_chunk=chunk, return_attn_probs=True
    )
    out, lse = our_results(returned)
    options = {"causal": True, "mask": chunk_masks(sequences, chunk)}
    assert_right(queries, out.detach(), lse.detach(), **options)
    gradients.assert_right(queries, gradients.backpropagate(queries, out, lse, leaves), keys=keys, **options)


def chunk_masks(sequences, chunk):
    if not chunk:
        return None
    rows, keys = (torch.arange(max(len(sequence[side]) for sequence in sequences)) for side in (0, 1))
    masks = [((rows + len(k) - len(q)) // chunk)[:, None] == keys // chunk for q, k, _ in sequences]
    return torch.stack(masks)[:, None].to(sequences[0].q.device)


@pytest.mark.parametrize("chunk", [1, 7, 37, 2**62])
@pytest.mark.parametrize("window", [(-1, -1), (3, 2)])
def test_attention_chunk(chunk, window):
    for store, lengths in ((calls.dense, [(20, 31)] * 2), (calls.varlen, [(0, 3), *RAGGED, (0, 9)])):
        call = store(calls.random_sequences(lengths, "cpu"))
        q, k, v, offsets, kv_offsets = map(call.arguments.get, ("q", "k", "v", "q_offsets", "kv_offsets"))
        with recorded_calls() as seen:
            returned = fa3.flash_attn_varlen_func(
                q, k, v, offsets, kv_offsets, 37, 70, window_size=window, attention_chunk=chunk, return_attn_probs=True
            )
        assert_right(call, *our_results(returned), window=window, mask=chunk_masks(call.sequences, chunk))
        assert [each.pipeline for each in seen] == ["hopper.whole_k"]


def test_qkv_may_be_joined_along_the_heads():
    call = calls.dense(calls.random_sequences([(9, 9)] * 2, "cpu"))

    def attend(q, k, v):
        qkv = torch.cat((q, k, v), 2)
        return fa3.flash_attn_qkvpacked_func(qkv, attention_chunk=4, num_heads_q=4, return_attn_probs=True)

    check_both_passes(call, attend, mask=chunk_masks(call.sequences, 4))


def test_qv_adds_its_product_with_the_values():
    q, k, v, qv = (torch.randn(1, 9, *shape, requires_grad=True) for shape in ((4, 8), (2, 8), (2, 24), (4, 24)))
    scale = 32**-0.5
    bias = scale * torch.einsum("qhd,khd->hqk", qv[0], v[0].repeat_interleave(2, 1))
    expected = oracle.attend(q[0], k[0], v[0], scale=scale, bias=bias, causal=True)[0].float()
    out = fa3.flash_attn_func(q, k, v, causal=True, qv=qv)[0]
    torch.testing.assert_close(out, expected)
    incoming = torch.randn_like(out)
    torch.testing.assert_close(*(torch.autograd.grad(x, (q, k, v, qv), incoming) for x in (out, expected)))


@pytest.mark.parametrize("store", [calls.dense, calls.varlen])
def test_fp8_inputs_have_descales_for_each_sequence_and_head(native, store, monkeypatch):
    use_fp8_products(monkeypatch, False)
    lengths = [(5, 12)] * 3 if store is calls.dense else [(5, 12), (0, 4), (9, 3)]
    stored = [
        Sequence(*(x.to(FP8).bfloat16() for x in sequence)) for sequence in calls.random_sequences(lengths, native)
    ]
    descales = 2.0 ** torch.randint(-2, 2, (3, len(stored), 2), device=native)  # exact, so the usual bound holds
    true = [
        Sequence(
            *(x * d[index].repeat_interleave(x.shape[1] // 2)[:, None].to(x) for x, d in zip(xs, descales, strict=True))
        )
        for index, xs in enumerate(stored)
    ]
    call = store(stored)._replace(sequences=true)
    returned = fa3.flash_attn_varlen_func(
        *(call.arguments[name].to(FP8) for name in "qkv"),
        *(call.arguments.get("q_offsets"), call.arguments.get("kv_offsets"), 9, 12),
        **dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True)),
        return_attn_probs=True,
    )
    assert_right(call, *our_results(returned))


def test_combine_merges_splits():
    q, k, v = torch.randn(3, 2, 10, 4, 8)
    parts = [rapt.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(4), slice(4, 10))]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    torch.testing.assert_close(fa3.flash_attn_combine(outs, lses), rapt.attention(q, k, v, return_lse=True))
    out = torch.empty_like(q, dtype=torch.float16)
    assert fa3.flash_attn_combine(outs, lses, out, torch.float16)[0] is out
    torch.testing.assert_close(out, rapt.attention(q, k, v).half())


X, OFFSETS = torch.zeros(2, 4, 2, 8), calls.ints([0, 4, 8], "cpu")
T = X.flatten(0, 1)
REFUSALS = [
    (rapt.UnsupportedError, "dropout mask", lambda: fa2.flash_attn_func(X, X, X, 0.1, return_attn_probs=True)),
    (rapt.UnsupportedError, "qv", lambda: fa3.flash_attn_func(*[X.to(FP8)] * 3, qv=X.to(FP8))),
    (
        rapt.UnsupportedError,
        "dropout_p",
        lambda: fa2.flash_attn_varlen_func(T, X, X, OFFSETS, OFFSETS, 4, 4, 0.1, block_table=OFFSETS[:2, None]),
    ),
    (
        ValueError,
        "block_table",
        lambda: fa2.flash_attn_varlen_func(T, X, X, *[OFFSETS] * 2, 4, 4, block_table=OFFSETS[None]),
    ),
    (ValueError, "cu_seqlens_k", lambda: fa2.flash_attn_varlen_func(T, T, T, OFFSETS, OFFSETS[:2], 4, 4)),
    (ValueError, "seqused_k", lambda: fa3.flash_attn_varlen_func(T, T, T, OFFSETS, OFFSETS, 4, 4, None, OFFSETS)),
    (ValueError, "2 sequences and k has 1", lambda: fa3.flash_attn_func(X, X[:1], X[:1], attention_chunk=2)),
    (ValueError, "v_descale", lambda: fa3.flash_attn_func(*[X.to(FP8)] * 3, v_descale=torch.ones(3))),
    (ValueError, "attention_chunk", lambda: fa3.flash_attn_func(X, X, X, attention_chunk=-1)),
    (ValueError, "num_heads_q", lambda: fa3.flash_attn_qkvpacked_func(X)),
    (ValueError, "window_size", lambda: fa2.flash_attn_func(X, X, X, window_size=(1,))),
    (ValueError, "window_size is tensor", lambda: fa2.flash_attn_func(X, X, X, window_size=OFFSETS)),
    (TypeError, "window_size is of type", lambda: fa2.flash_attn_func(X, X, X, window_size=torch.ones(2))),
    (TypeError, "softcap", lambda: fa3.flash_attn_func(X, X, X, softcap=torch.ones(2))),
    (
        rapt.UnsupportedError,
        "softmax_scale requires grad",
        lambda: fa2.flash_attn_func(X, X, X, softmax_scale=torch.ones((), requires_grad=True)),
    ),
    (TypeError, "softmax_scale", lambda: fa2.flash_attn_func(X, X, X, softmax_scale="1")),
    (TypeError, "causal", lambda: fa3.flash_attn_func(X, X, X, 0.0, 0.125)),  # FlashAttention-2's order
]


@pytest.mark.parametrize(("error", "words", "call"), REFUSALS, ids=[words for _, words, _ in REFUSALS])
def test_refusals_name_the_argument(error, words, call):
    with pytest.raises(error, match=words):
        call()
