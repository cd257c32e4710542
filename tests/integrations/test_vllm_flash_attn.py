"""The drop-in for vLLM's FlashAttention, and the sinks that its fork adds to version 3, against the oracle."""

import math

import calls
import pytest
import torch
from calls import FP8, Geometry, Sequence, ints
from checks import assert_right, assert_same_bits
from dropins import recorded_calls, signature

import rapt
from rapt.integrations import flash_attn_3 as fa3
from rapt.integrations import vllm_flash_attn as dropin

MIXED = [(1, 1), (21, 21), (0, 5), (3, 70), (2, 0)]
THEIRS = {"softmax_scale": 0.1, "causal": True, "window_size": [25, 0], "softcap": 9.0}
OURS = {"scale": 0.1, "causal": True, "window": (25, 0), "softcap": 9.0}
both_stores = pytest.mark.parametrize("store", [calls.varlen, calls.paged])


def attend(call, **options):
    given = call.arguments
    if "page_table" in given:
        keys = {"k": given["k_cache"], "v": given["v_cache"], "seqused_k": given["kv_lens"]}
        keys["block_table"] = given["page_table"]
    else:
        keys = {"k": given["k"], "v": given["v"], "cu_seqlens_k": given["kv_offsets"]}
    arguments = {"q": given["q"], "cu_seqlens_q": given["q_offsets"], "max_seqlen_q": 21, "max_seqlen_k": 70}
    return dropin.flash_attn_varlen_func(**arguments | keys | {"fa_version": 3, "return_softmax_lse": True} | options)


def test_signatures_are_the_peers():
    assert signature(dropin.flash_attn_varlen_func) == (
        "q,k,v,max_seqlen_q,cu_seqlens_q,max_seqlen_k,cu_seqlens_k=None,seqused_k=None,q_v=None,dropout_p=0.0,"
        "softmax_scale=None,causal=False,window_size=None,softcap=0.0,alibi_slopes=None,deterministic=False,"
        "return_attn_probs=False,block_table=None,return_softmax_lse=False,out=None,scheduler_metadata=None,"
        "q_descale=None,k_descale=None,v_descale=None,num_splits=0,output_scale=None,fa_version=2,s_aux=None,"
        "cp_world_size=1,cp_rank=0,cp_tot_seqused_k=None,mask_mod=None,block_sparse_tensors=None,aux_tensors=None,"
        "aux_tensor_leading_dims=None,dynamic_causal=None,gather_kv_indices=None,gather_kv_valid_length=None"
    )
    upstream = signature(fa3.get_scheduler_metadata)
    assert signature(dropin.get_scheduler_metadata) == upstream.replace("attention_chunk=0,", "")
    assert [dropin.is_fa_version_supported(version) for version in (2, 3, 4)] == [True, True, False]


@both_stores
@pytest.mark.parametrize("sharpness", [2.0, 30.0])
def test_a_step_as_vllm_calls_it(device, store, sharpness):
    call = store(calls.random_sequences(MIXED, device, sharpness=sharpness))
    out, sinks = torch.full_like(call.arguments["q"], math.nan), torch.randn(4, device=device).half()
    schedule = dropin.get_scheduler_metadata(5, 21, 70, 4, 2, 64, ints([1, 21, 5, 70, 0], device))
    unused = dict.fromkeys(("q_descale", "k_descale", "v_descale"), torch.full((5, 2), 3.0, device=device))
    found, lse = attend(call, out=out, s_aux=sinks, scheduler_metadata=schedule, **unused, **THEIRS)
    assert found is out
    assert_right(call, out, lse.T, sinks=sinks, **OURS)


@both_stores
def test_it_takes_a_hopper_kernel(store):
    call = store(calls.random_sequences(MIXED, "cpu"))
    with recorded_calls() as explanations:
        attend(call, out=torch.empty_like(call.arguments["q"]), s_aux=torch.zeros(4), **THEIRS)
    assert [each.pipeline.split(".")[0] for each in explanations] == ["hopper"]


@both_stores
def test_version_2_has_alibi_and_its_own_lse_for_empty_rows(store):
    call, slopes = store(calls.random_sequences(MIXED, "cpu")), torch.rand(4)
    out, lse = attend(call, fa_version=2, alibi_slopes=slopes)
    assert (lse[:, -2:] == math.inf).all()
    assert_right(call, out, lse.T.masked_fill(lse.T == math.inf, -math.inf), alibi_slopes=slopes)
    assert_same_bits(attend(call, fa_version=2, alibi_slopes=slopes, return_softmax_lse=False), out)


@both_stores
def test_fp8_with_descales_writes_out(store):
    sequences = calls.random_sequences(MIXED, "cpu", Geometry(dtype=torch.bfloat16))
    sequences = [Sequence(*(x.to(FP8).bfloat16() for x in each)) for each in sequences]
    call = store(sequences)
    call = call.replace(**{name: x.to(FP8) for name, x in call.arguments.items() if x.is_floating_point()})
    out = torch.empty(27, 4, 64, dtype=torch.bfloat16)
    descales = {f"{name}_descale": torch.full((5, 2), x) for name, x in zip("qkv", (0.25, 2.0, 4.0), strict=True)}
    found, lse = attend(call, out=out, **descales)
    assert found is out
    assert_right(call._replace(sequences=[Sequence(q / 4, k * 2, v * 4) for q, k, v in sequences]), out, lse.T)


def test_latent_decode_is_scaled_by_the_head_dim_of_q_alone():
    call = calls.latent(calls.random_sequences(MIXED, "cpu", Geometry(4, 1, 576)), 16)
    q, cache = call.arguments["q"], call.arguments["k_cache"]
    out, lse = attend(call, q=q[..., 512:], q_v=q[..., :512], k=cache[..., 512:], causal=True)
    assert_right(call, out, lse.T, causal=True, scale=64**-0.5)


@both_stores
@pytest.mark.parametrize("causal", [False, True])
def test_the_ranks_of_decode_context_parallelism_merge_to_the_whole(store, causal):
    sequences = calls.random_sequences([(1, 1), (4, 21), (5, 5), (3, 70), (2, 2)], "cpu", Geometry(dtype=torch.float32))
    totals, parts = ints([len(k) for _, k, _ in sequences], "cpu"), []
    for rank in range(3):
        share = store([Sequence(q, k[rank::3], v[rank::3]) for q, k, v in sequences])
        parts.append(attend(share, causal=causal, cp_world_size=3, cp_rank=rank, cp_tot_seqused_k=totals))
    merged = rapt.merge([out for out, _ in parts], [lse.T for _, lse in parts])
    assert_right(store(sequences), *merged, causal=causal)


@both_stores
def test_one_split_asks_for_invariance(store, monkeypatch):
    call = store(calls.random_sequences(MIXED, "cpu"))
    asked, own = [], call.fn
    monkeypatch.setattr(rapt, own.__name__, lambda *a, **k: asked.append(k) or own(*a, **k))
    out, lse = attend(call, num_splits=1, **THEIRS)
    assert [each["invariant"] for each in asked] == [True]
    assert_right(call, out, lse.T, **OURS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fa_version": 4}, "versions 2 and 3"),
        *(
            ({name: torch.ones(1)}, name)
            for name in ("output_scale", "mask_mod", "block_sparse_tensors", "dynamic_causal", "gather_kv_indices")
        ),
        ({"cp_world_size": 2, "window_size": [3, 0]}, "window_size"),
        ({"cp_world_size": 2, "cp_rank": 2}, "cp_rank"),
        ({"cp_world_size": 2, "causal": True}, "cp_tot_seqused_k"),
        ({"seqused_k": None}, "seqused_k"),
        ({"dropout_p": 0.5}, "dropout"),
        ({"out": torch.empty(3)}, "out"),
    ],
)
def test_refusals_name_their_cause(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attend(calls.paged(calls.random_sequences(MIXED, "cpu")), **options)


@pytest.mark.parametrize("chunk", [0, 64])
def test_version_3_takes_sinks(chunk):
    sequences, sinks = calls.random_sequences([(5, 9)] * 2, "cpu"), torch.randn(4)
    dense, packed = calls.dense(sequences), calls.varlen(sequences)
    options = {"s_aux": sinks, "attention_chunk": chunk}
    q, k, v = (dense.arguments[name] for name in "qkv")
    assert_right(dense, fa3.flash_attn_func(q, k, v, **options), None, sinks=sinks)
    assert_right(dense, fa3.flash_attn_with_kvcache(q, k, v, **options), None, sinks=sinks)
    assert_right(packed, fa3.flash_attn_varlen_func(*packed.arguments.values(), 5, 9, **options), None, sinks=sinks)


def test_bad_sinks_leave_the_cache_unwritten():
    q, cache = torch.randn(1, 1, 4, 8), torch.zeros(1, 16, 4, 8)
    with pytest.raises(ValueError, match="sinks"):
        fa3.flash_attn_with_kvcache(q, cache, cache.clone(), q, q, cache_seqlens=0, s_aux=torch.zeros(3))
    assert not cache.any()
