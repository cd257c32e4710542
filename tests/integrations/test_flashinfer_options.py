"""The paged wrappers' options for the LSE, decode's mask, invariance, sinks and a graph's size."""

import math

import pytest
import torch
from checks import assert_right
from flashinfer_steps import DECODE, PREFILL, graphed, layer, metadata, paged, planned, wrapper_for

import rapt

both_kinds = pytest.mark.parametrize("kind", [DECODE, PREFILL])


@pytest.mark.parametrize("with_buffer", [False, True])
@pytest.mark.parametrize("layout", ["NH", "HN"])
@pytest.mark.parametrize(("base", "to_natural"), [("log2", math.log(2)), ("ln", 1.0)])
def test_the_lse_has_the_base_and_layout_asked_for(base, to_natural, layout, with_buffer):
    call = paged(PREFILL, "cpu")
    q, cache = layer(call)
    buffer = torch.empty(q.shape[:2] if layout == "NH" else q.shape[1::-1]) if with_buffer else None
    out, lse = planned(PREFILL, call).run_return_lse(q, cache, lse=buffer, lse_base=base, lse_layout=layout)
    assert lse.is_contiguous() and (lse is buffer) == with_buffer
    assert_right(call, out, (lse if layout == "NH" else lse.T) * to_natural)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"is_causal": True}, {"causal": True}),
        ({"is_causal": False}, {}),
        ({"window_right": 1}, {"window": (None, 1)}),
        ({"window_right": -1, "is_causal": True}, {}),
    ],
)
def test_the_mask_of_a_decode_of_several_tokens(theirs, ours):
    call, wrapper = paged(PREFILL, "cpu", [(4, 4), (4, 40)]), wrapper_for(DECODE, "cpu")
    wrapper.plan(*metadata(call)[1:], q_len_per_req=4, **theirs)
    assert_right(call, wrapper.run(*layer(call)), None, **ours)
    assert_right(call, wrapper.forward(*layer(call), sm_scale=0.5), None, scale=0.5, **ours)


@both_kinds
@pytest.mark.parametrize("asked", [False, True])
def test_batch_invariant_reaches_the_plan_and_outlasts_forward(kind, asked, monkeypatch):
    made, plan_paged = [], rapt.plan_paged
    monkeypatch.setattr(rapt, "plan_paged", lambda **given: made.append(given["invariant"]) or plan_paged(**given))
    call, wrapper = paged(kind, "cpu"), wrapper_for(kind, "cpu", batch_invariant=asked)
    wrapper.plan(*metadata(call))
    assert_right(call, wrapper.run(*layer(call)), None)
    assert_right(call, wrapper.forward(*layer(call), sm_scale=0.5), None, scale=0.5)
    assert made == [asked, asked]


@both_kinds
@pytest.mark.parametrize("has_sinks", [False, True])
def test_runs_keep_to_has_sinks(kind, has_sinks):
    call = paged(kind, "cpu")
    wrapper = planned(kind, call, has_sinks=has_sinks)
    declared, other = (torch.randn(4), None)[:: 1 if has_sinks else -1]
    assert_right(call, wrapper.run(*layer(call), sinks=declared), None, sinks=declared)
    with pytest.raises(ValueError, match=f"has_sinks={has_sinks}"):
        wrapper.run(*layer(call), sinks=other)


def test_max_total_num_rows_leaves_room_beyond_the_first_plan():
    wrapper = graphed(PREFILL, "cpu", 2, max_total_num_rows=9)[0]
    for lengths in ([(1, 5), (1, 20)], [(4, 5), (5, 20)]):
        call = paged(PREFILL, "cpu", lengths)
        wrapper.plan(*metadata(call))
        assert_right(call, wrapper.run(*layer(call)), None)
    with pytest.raises(ValueError, match="max_total_num_rows"):
        wrapper.plan(*metadata(paged(PREFILL, "cpu", [(5, 5), (5, 20)])))


def test_hints_and_queries_about_flashinfers_own_kernels():
    call = paged(PREFILL, "cpu")
    wrapper = planned(PREFILL, call, uniform_q_len=3)
    assert wrapper.workspace_size(*metadata(call), causal=True) == (0, 0)
    wrapper.prewarm_paged_kv_stride_variant()
    assert_right(call, wrapper.run(*layer(call), use_fp16_softmax=True, uses_spcompress=False), None)
    assert wrapper_for(DECODE, "cpu").resolved_backend == "rapt"


@pytest.mark.parametrize(
    ("kind", "method", "name", "value"),
    [
        (DECODE, "init", "jit_kwargs", {"a": 1}),
        (PREFILL, "init", "variant_owns_mask", True),
        (PREFILL, "init", "max_total_num_rows", 8),
        *((kind, "plan", name, True) for kind in (DECODE, PREFILL) for name in ("use_token_head_sf", "v_sf_swizzled")),
        (DECODE, "plan", "window_right", -2),
        (PREFILL, "run", "lse_base", "log10"),
        (PREFILL, "run", "lse_layout", "TH"),
    ],
)
def test_refusals_name_the_argument(kind, method, name, value):
    call, given = paged(kind, "cpu"), {"init": {}, "plan": {}, "run": {}} | {method: {name: value}}
    with pytest.raises(ValueError, match=name):
        wrapper = wrapper_for(kind, "cpu", **given["init"])
        wrapper.plan(*metadata(call), **given["plan"])
        wrapper.run(*layer(call), **given["run"])
