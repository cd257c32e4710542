"""The other ways in which programs call FlashInfer's wrappers: older methods, unused arguments, reused metadata."""

import pytest
import torch
from checks import assert_right, assert_same_bits
from dropins import HOLDERS, signature
from flashinfer_steps import (
    DECODE,
    OURS,
    PREFILL,
    THEIRS,
    assert_right_in_base_2,
    graphed,
    layer,
    metadata,
    paged,
    planned,
    wrapper_for,
)

import rapt
from rapt.integrations import flashinfer as dropin
from rapt.ops.plan_metadata import Watch

both_kinds = pytest.mark.parametrize("kind", [DECODE, PREFILL])


def test_signatures_are_the_peers():
    rest = "k_scale=None,v_scale=None,window_left=-1,logits_soft_cap=None,sm_scale=None,rope_scale=None,rope_theta=None"
    for wrapper, own in (
        (getattr(dropin.decode, DECODE), "pos_encoding_mode='NONE',q_scale=None"),
        (getattr(dropin.prefill, PREFILL), "causal=False,pos_encoding_mode='NONE',use_fp16_qk_reduction=False"),
    ):
        assert (
            signature(wrapper.forward) == signature(wrapper.forward_return_lse) == f"self,q,paged_kv_cache,{own},{rest}"
        )
        assert signature(wrapper.reset_workspace_buffer) == "self,float_workspace_buffer,int_workspace_buffer"
    assert signature(dropin.CUDAGraphBatchDecodeWithPagedKVCacheWrapper) == (
        "workspace_buffer,indptr_buffer,indices_buffer,last_page_len_buffer,kv_layout='NHD',use_tensor_cores=False,"
        "*,max_pages=None"
    )


@both_kinds
def test_run_return_lse(kind):
    call = paged(kind, "cpu")
    q, (k, v) = layer(call)
    assert_right_in_base_2(call, planned(kind, call, **THEIRS).run_return_lse(q, (k, v * 2), v_scale=0.5), **OURS)


@both_kinds
def test_forward_replaces_the_planned_options_until_the_next_plan(kind):
    call, wrapper = paged(kind, "cpu"), wrapper_for(kind, "cpu")
    (q, (k, v)), causal = layer(call), {"causal": True} if kind == PREFILL else {}
    wrapper.begin_forward(*metadata(call), window_left=2, sm_scale=3.0, **causal)
    assert_right(call, wrapper.forward(q, (k * 2, v * 4), k_scale=0.5, v_scale=0.25), None)
    results = wrapper.forward_return_lse(q, (k * 2, v * 4), k_scale=0.5, v_scale=0.25, **THEIRS, **causal)
    assert_right_in_base_2(call, results, **OURS, **causal)
    with pytest.raises(rapt.UnsupportedError, match="ROPE_LLAMA"):
        wrapper.forward(q, (k, v), pos_encoding_mode="ROPE_LLAMA")
    wrapper.end_forward()
    assert_right(call, wrapper.run(q, (k, v)), None, **OURS, **causal)
    wrapper.plan(*metadata(call))
    assert_right(call, wrapper.run(q, (k, v)), None)


def test_forward_takes_alibi_that_was_not_planned():
    call = paged(DECODE, "cpu")
    out = planned(DECODE, call).forward(*layer(call), "ALIBI")
    assert_right(call, out, None, alibi_slopes=4.0 ** -torch.arange(1, 5))


def test_the_graph_wrapper_of_its_own():
    call, workspace = paged(DECODE, "cpu"), torch.empty(0)
    buffers = [torch.zeros(size, dtype=torch.int32) for size in (5, 40, 4)]
    wrapper = dropin.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace, *buffers, "HND", True)
    wrapper.plan(*metadata(call))
    wrapper.reset_workspace_buffer(workspace, workspace)
    assert_right(call, wrapper.run(*layer(call, "HND")), None)
    assert_same_bits(buffers[0], metadata(call)[0])
    assert wrapper.is_cuda_graph_enabled and wrapper.use_tensor_cores and wrapper.device == workspace.device
    assert not wrapper_for(DECODE, "cpu").use_tensor_cores


def test_a_custom_mask_replaces_causality_and_is_kept_by_value(device):
    call, wrapper = paged(PREFILL, device), wrapper_for(PREFILL, device)
    for _ in range(2):
        masks = [torch.rand(len(q), len(k), device=device) < 0.6 for q, k, _ in call.sequences]
        flat = torch.cat([mask.flatten() for mask in masks])
        wrapper.plan(*metadata(call), custom_mask=flat, causal=True)
        flat.zero_()
        out = wrapper.run(*layer(call))
        for index, mask in enumerate(masks):
            assert_right(call, out, None, only=[index], mask_mod=lambda *_, mask=mask: mask)


def test_arguments_that_flashinfer_leaves_unused():
    call, buffer = paged(PREFILL, "cpu"), torch.zeros(1, dtype=torch.int32)
    wrapper = wrapper_for(PREFILL, "cpu", qo_indptr_buf=buffer, custom_mask_buf=buffer, mask_indptr_buf=buffer)
    wrapper.plan(*metadata(call), rope_scale=2.0, rope_theta=1e4)
    assert_right(call, wrapper.run(*layer(call)), None)


@both_kinds
@pytest.mark.parametrize("held", HOLDERS.values(), ids=HOLDERS)
def test_numbers_may_be_tensors_or_numpy_values(kind, held):
    call = paged(kind, "cpu")
    q, (k, v) = layer(call)
    causal = {"causal": True} if kind == PREFILL else {}
    in_plan = {"logits_soft_cap": 9.0, "sm_scale": 0.25, "window_left": 3, "fixed_split_size": 4, **causal}
    in_run = {"q_scale": 0.25, "k_scale": 2.0, "v_scale": 0.5, "window_left": 30, "return_lse": True}
    in_plan, in_run = ({name: held(value) for name, value in given.items()} for given in (in_plan, in_run))
    wrapper = graphed(kind, "cpu", len(call.sequences), max_pages=held(5))[0]
    wrapper.plan(*metadata(call)[:-4], *map(held, metadata(call)[-4:]), **in_plan)
    results = wrapper.run(q, (k, v * 2), **in_run)
    assert_right_in_base_2(call, results, softcap=9.0, scale=0.125, window=(30, None), **causal)


@both_kinds
@pytest.mark.parametrize("with_table", [False, True])
@pytest.mark.parametrize("for_graphs", [False, True])
def test_runs_keep_to_the_planned_step_when_the_callers_metadata_changes(device, kind, for_graphs, with_table):
    call = paged(kind, device, [(1, 20), (1, 37)])
    wrapper, buffers = graphed(kind, device, 2) if for_graphs else (wrapper_for(kind, device), [])
    rows = [x.to(device, copy=True) for x in metadata(call)[:-4]]
    table = {"seq_lens": call.arguments["kv_lens"].clone(), "block_tables": call.arguments["page_table"].clone()}
    wrapper.plan(*rows, *metadata(call)[-4:], **(table if with_table else {}))
    for value in (0, 1):  # before the run that schedules, and after it
        for tensor in (*rows, *table.values(), *buffers):
            tensor.fill_(value)
        assert_right(call, wrapper.run(*layer(call)), None)


@both_kinds
@pytest.mark.parametrize("for_graphs", [False, True])
def test_a_step_in_inference_mode_is_scheduled_once(kind, for_graphs, monkeypatch):
    call, scheduled, schedule = paged(PREFILL, "cpu", [(3, 3), (3, 40)]), [], Watch.note_scheduled
    monkeypatch.setattr(Watch, "note_scheduled", lambda *a, **k: scheduled.append(a) or schedule(*a, **k))
    with torch.inference_mode():
        wrapper = graphed(kind, "cpu", 2)[0] if for_graphs else wrapper_for(kind, "cpu")
        for step in (1, 2):
            wrapper.plan(*metadata(call)[kind == DECODE :])
            for _ in range(3):
                assert_right(call, wrapper.run(*layer(call)), None, causal=kind == DECODE)
            assert len(scheduled) == step


@both_kinds
@pytest.mark.parametrize("for_graphs", [False, True])
def test_a_request_longer_than_its_pages_is_refused(kind, for_graphs):
    call = paged(kind, "cpu", [(1, 20), (1, 37)])
    wrapper = graphed(kind, "cpu", 2)[0] if for_graphs else wrapper_for(kind, "cpu")
    wrapper.plan(*metadata(call))
    for given in ({"block_tables": call.arguments["page_table"][:, :2]}, {"seq_lens": torch.tensor([33, 37])}):
        with pytest.raises(ValueError, match="what the pages hold"):
            wrapper.plan(*metadata(call), **given)
    assert_right(call, wrapper.run(*layer(call)), None)


@both_kinds
@pytest.mark.parametrize("with_buffer", [False, True])
def test_q_may_require_grad_until_a_backward_pass_reaches_the_run(kind, with_buffer):
    call = paged(kind, "cpu")
    (q, (k, v)), wrapper = layer(call), planned(kind, call)
    wrapper.run(q, (k, v))
    lse = torch.empty(q.shape[:2]) if with_buffer else None
    results = wrapper.run_return_lse(q.requires_grad_(), (k, v * 2), v_scale=0.5, lse=lse)
    assert_right_in_base_2(call, [result.detach() for result in results])
    assert (results[1] is lse) == with_buffer
    for result in results:
        with pytest.raises(rapt.UnsupportedError, match="a backward pass reached"):
            result.sum().backward(retain_graph=True)
