"""FlashInfer's ragged prefill wrapper, against the oracle."""

import calls
import pytest
import torch
from calls import FP8, Geometry, Sequence, ints
from checks import assert_right, assert_same_bits
from dropins import pipelines_of, recorded_calls, signature
from flashinfer_steps import MIXED, OURS, THEIRS, assert_right_in_base_2, wrapper_for

import rapt
from rapt.integrations.flashinfer.prefill import BatchPrefillWithRaggedKVCacheWrapper as Ragged

RAGGED = Ragged.__name__


def ragged(device="cpu", lengths=MIXED, geometry=calls.DEFAULT, sharpness=2.0, **options):
    return calls.varlen(calls.random_sequences(lengths, device, geometry, sharpness=sharpness), **options)


def metadata(call):
    q, k, v = layer(call)
    return call.arguments["q_offsets"], call.arguments["kv_offsets"], q.shape[1], *k.shape[1:], v.shape[2]


def layer(call, layout="NHD"):
    q, k, v = (call.arguments[name] for name in "qkv")
    return q, *(x.transpose(0, 1).contiguous() if layout == "HND" else x for x in (k, v))


def planned(call, layout="NHD", **options):
    wrapper = wrapper_for(RAGGED, call.arguments["q"].device, layout)
    wrapper.plan(*metadata(call), **options)
    return wrapper


def graphed(device, batch, **options):
    buffers = [torch.zeros(batch + 1, dtype=torch.int32, device=device) for _ in range(2)]
    return wrapper_for(RAGGED, device, "NHD", True, *buffers, **options), buffers


def test_signatures_are_the_peers():
    scores = "causal=False,pos_encoding_mode='NONE',use_fp16_qk_reduction=False,window_left=-1,logits_soft_cap=None,"
    scores += "sm_scale=None,rope_scale=None,rope_theta=None"
    assert signature(Ragged) == (
        "float_workspace_buffer,kv_layout='NHD',use_cuda_graph=False,qo_indptr_buf=None,kv_indptr_buf=None,"
        "custom_mask_buf=None,mask_indptr_buf=None,backend='auto',jit_args=None,jit_kwargs=None,"
        "variant_owns_mask=False,*,batch_invariant=False"
    )
    assert signature(Ragged.plan) == (
        "self,qo_indptr,kv_indptr,num_qo_heads,num_kv_heads,head_dim_qk,head_dim_vo=None,custom_mask=None,"
        f"packed_custom_mask=None,{scores},q_data_type='float16',kv_data_type=None,o_data_type=None,non_blocking=True,"
        "prefix_len_ptr=None,token_pos_in_items_ptr=None,token_pos_in_items_len=0,max_item_len_ptr=None,"
        "fixed_split_size=None,disable_split_kv=False,seq_lens=None,seq_lens_q=None,max_token_per_sequence=None,"
        "max_sequence_kv=None,v_indptr=None,o_indptr=None,qo_indptr_cpu=None,kv_indptr_cpu=None,uniform_q_len=None,"
        "use_token_head_sf=False,*,has_sinks=None"
    )
    assert signature(Ragged.run) == (
        "self,q,k,v,*args,q_scale=None,k_scale=None,v_scale=None,o_scale=None,out=None,lse=None,return_lse=False,"
        "lse_base='log2',lse_layout='NH',enable_pdl=None,kv_cache_sf=None"
    )
    assert signature(Ragged.forward) == signature(Ragged.forward_return_lse) == f"self,q,k,v,{scores}"


@pytest.mark.parametrize(("layout", "sharpness"), [("NHD", 2.0), ("HND", 30.0)])
def test_a_step_with_every_option(device, layout, sharpness):
    call = ragged(device, sharpness=sharpness, head=1, tail=2)
    wrapper = planned(call, layout, causal=True, has_sinks=True, **THEIRS)
    wrapper._sinks = sinks = torch.randn(4, device=device)
    assert_right_in_base_2(call, wrapper.run_return_lse(*layer(call, layout)), causal=True, sinks=sinks, **OURS)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_latent_prefill_takes_a_hopper_kernel(layout):
    call = ragged(geometry=Geometry(4, 4, 192, 128, torch.bfloat16))
    wrapper, out = planned(call, layout, q_data_type=torch.bfloat16), torch.empty(27, 4, 128, dtype=torch.bfloat16)
    with recorded_calls() as explanations:
        found, lse = wrapper.run_return_lse(*layer(call, layout), out=out, lse_base="ln", lse_layout="HN")
    assert found is out and [each.pipeline.split(".")[0] for each in explanations] == ["hopper"]
    assert_right(call, out, lse.T)


def test_fp8_inputs_and_their_scales():
    stored = [Sequence(*(x.to(FP8) for x in each)) for each in calls.random_sequences(MIXED, "cpu")]
    call = calls.varlen([Sequence(q.half() * 2, k.half() / 4, v.half() * 2) for q, k, v in stored])
    wrapper = planned(call, q_data_type=FP8, o_data_type=torch.float16)
    tensors = (torch.cat(parts) for parts in zip(*stored, strict=True))
    assert_right_in_base_2(call, wrapper.run_return_lse(*tensors, q_scale=2, k_scale=0.25, v_scale=0.5, o_scale=0.25))


def test_a_custom_mask_replaces_causality():
    call = ragged()
    masks = [torch.rand(len(q), len(k)) < 0.6 for q, k, _ in call.sequences]
    wrapper = planned(call, custom_mask=torch.cat([mask.flatten() for mask in masks]), causal=True)
    for out in (wrapper.run(*layer(call)), wrapper.forward(*layer(call), causal=True)):
        for index, mask in enumerate(masks):
            assert_right(call, out, None, only=[index], mask_mod=lambda *_, mask=mask: mask)


def test_forward_replaces_the_planned_options():
    call = ragged()
    wrapper = planned(call, window_left=1)
    assert_right_in_base_2(call, wrapper.forward_return_lse(*layer(call), **THEIRS), **OURS)
    slopes = 4.0 ** -torch.arange(1, 5)
    assert_right(call, wrapper.forward(*layer(call), True, "ALIBI"), None, causal=True, alibi_slopes=slopes)


@pytest.mark.parametrize("for_graphs", [False, True])
@pytest.mark.parametrize("invariant", [False, True])
def test_each_plan_is_copied_and_replaces_the_last(for_graphs, invariant, monkeypatch):
    wrapper, buffers = (
        graphed("cpu", 5, batch_invariant=invariant)
        if for_graphs
        else (wrapper_for(RAGGED, "cpu", batch_invariant=invariant), [])
    )
    read, attend = [], rapt.varlen_attention
    monkeypatch.setattr(rapt, "varlen_attention", lambda *a, **k: read.append(a[3]) or attend(*a, **k))
    for lengths in (MIXED, MIXED[::-1]):
        call = ragged(lengths=lengths, tail=1)
        wrapper.plan(*metadata(call), causal=True)
        for buffer, given in zip(buffers, metadata(call), strict=False):
            assert_same_bits(buffer, given)
        for offsets in (*metadata(call)[:2], *buffers):
            offsets.zero_()
        assert_right(call, wrapper.run(*layer(call)), None, causal=True)
    assert (read[0] is read[1]) == for_graphs


def test_an_invariant_request_has_the_same_bits_in_any_batch(device):
    sequences = calls.random_sequences(MIXED, device)
    whole, alone = calls.varlen(sequences), calls.varlen(sequences[3:4])
    found = [planned(call, causal=True, disable_split_kv=True).run(*layer(call)) for call in (whole, alone)]
    assert_same_bits(whole.split(found[0])[3], found[1])


def test_mirrors_on_the_host_spare_the_read_of_the_offsets():
    call, wrapper = ragged(), wrapper_for(RAGGED, "cpu")
    q_offsets, kv_offsets, *sizes = metadata(call)
    mirrors = {"qo_indptr_cpu": q_offsets, "kv_indptr_cpu": kv_offsets}
    restated = {"v_indptr": kv_offsets.long(), "o_indptr": q_offsets, "seq_lens": kv_offsets.diff().long()}
    wrapper.plan(q_offsets.to("meta"), kv_offsets.to("meta"), *sizes, **mirrors, **restated)
    assert pipelines_of(wrapper.run, *layer(call))[0].startswith("hopper")
    assert_right(call, wrapper.run(*layer(call)), None)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("v_indptr", ints([0, 0, 9], "cpu")),
        ("o_indptr", ints([0, 1, 4], "cpu")),
        ("seq_lens", ints([4, 4], "cpu")),
        ("seq_lens_q", ints([1, 1], "cpu")),
        ("packed_custom_mask", torch.zeros(3, dtype=torch.uint8)),
        ("prefix_len_ptr", ints([1, 1], "cpu")),
        ("use_token_head_sf", True),
        ("pos_encoding_mode", "ROPE_LLAMA"),
    ],
)
def test_what_rapt_cannot_honour_is_refused(name, value):
    with pytest.raises(rapt.UnsupportedError, match=name):
        planned(ragged(lengths=[(2, 4), (2, 5)]), **{name: value})


def test_bad_calls_name_their_cause():
    call = ragged()
    (q, k, v), wrapper = layer(call), planned(call)
    for arguments, message in (
        ((q[:-1], k, v), "qo_indptr ends"),
        ((q, k[:-1], v[:-1]), "kv_indptr ends"),
        ((q, k, v[:-1]), "v has shape"),
        ((q, k.float(), v), "kv_data_type"),
        (layer(call, "HND"), "layout 'NHD'"),
    ):
        with pytest.raises(ValueError, match=message):
            wrapper.run(*arguments)
    with pytest.raises(ValueError, match=r"kv_indptr .* go backwards"):
        wrapper.plan(ints([0, 1, 2], "cpu"), ints([0, 5, 3], "cpu"), 4, 2, 64)
    with pytest.raises(ValueError, match="it must have 2"):
        graphed("cpu", 2)[0].plan(*metadata(call))
    with pytest.raises(RuntimeError, match="before plan"):
        wrapper_for(RAGGED, "cpu").run(q, k, v)


@pytest.mark.gpu
def test_a_graph_follows_later_plans():
    first, second = ragged("cuda"), ragged("cuda", MIXED[::-1])
    wrapper, tensors, graph = graphed("cuda", 5)[0], layer(first), torch.cuda.CUDAGraph()
    wrapper.plan(*metadata(first), causal=True)
    wrapper.run(*tensors)
    with torch.cuda.graph(graph):
        out = wrapper.run(*tensors)
    wrapper.plan(*metadata(second), causal=True)
    for tensor, new in zip(tensors, layer(second), strict=True):
        tensor.copy_(new)
    graph.replay()
    assert_right(second, out, None, causal=True)
