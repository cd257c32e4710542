"""The FlashInfer drop-in: against the oracle anywhere, and against FlashInfer itself on a GPU that has it."""

import math
import weakref
from functools import partial

import calls
import pytest
import torch
from calls import FP8, ints
from checks import Guarded, assert_right, assert_same_bits
from dropins import signature
from flashinfer_steps import (
    DECODE,
    MIXED,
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
from torch.utils._python_dispatch import TorchDispatchMode

import rapt
from rapt.integrations import flashinfer as dropin
from rapt.integrations._flashinfer import runner


def test_signatures_are_the_peers():
    start = "self,float_workspace_buffer,kv_layout='NHD',use_cuda_graph=False"
    run = "self,q,paged_kv_cache,*args,q_scale=None,k_scale=None,v_scale=None,out=None,lse=None,return_lse=False"
    sinks, own = "enable_pdl=None,window_left=None,sinks=None", "*,batch_invariant=False,max_pages=None"
    types, skip = "q_data_type='float16',kv_data_type=None,o_data_type=None", "skip_softmax_threshold_scale_factor=None"
    rope, split = "rope_scale=None,rope_theta=None", "fixed_split_size=None,disable_split_kv=False"
    found = [
        signature(getattr(getattr(dropin, kind), name))
        for kind in (DECODE, PREFILL)
        for name in ("__init__", "plan", "run")
    ]
    assert found == [
        f"{start},use_tensor_cores=False,paged_kv_indptr_buffer=None,paged_kv_indices_buffer=None,"
        "paged_kv_last_page_len_buffer=None,backend='auto',jit_args=None,jit_kwargs=None," + own,
        "self,indptr,indices,last_page_len,num_qo_heads,num_kv_heads,head_dim,page_size,pos_encoding_mode='NONE',"
        f"window_left=-1,logits_soft_cap=None,{types},data_type=None,sm_scale=None,{rope},non_blocking=True,"
        f"block_tables=None,seq_lens=None,{split},q_len_per_req=1,*,window_right=0,is_causal=None,"
        "use_token_head_sf=False,v_sf_swizzled=False,has_sinks=None",
        f"{run},{sinks},q_len_per_req=None,{skip},kv_cache_sf=None",
        f"{start},qo_indptr_buf=None,paged_kv_indptr_buf=None,paged_kv_indices_buf=None,"
        "paged_kv_last_page_len_buf=None,custom_mask_buf=None,mask_indptr_buf=None,backend='auto',jit_args=None,"
        f"jit_kwargs=None,variant_owns_mask=False,max_total_num_rows=None,{own}",
        "self,qo_indptr,paged_kv_indptr,paged_kv_indices,paged_kv_last_page_len,num_qo_heads,num_kv_heads,head_dim_qk,"
        "page_size,head_dim_vo=None,custom_mask=None,packed_custom_mask=None,causal=False,pos_encoding_mode='NONE',"
        f"use_fp16_qk_reduction=False,sm_scale=None,window_left=-1,logits_soft_cap=None,{rope},{types},"
        "non_blocking=True,prefix_len_ptr=None,token_pos_in_items_ptr=None,token_pos_in_items_len=0,"
        "max_item_len_ptr=None,seq_lens=None,seq_lens_q=None,block_tables=None,max_token_per_sequence=None,"
        f"max_sequence_kv=None,{split},uniform_q_len=None,use_token_head_sf=False,*,v_sf_swizzled=False,has_sinks=None",
        f"{run},lse_base='log2',lse_layout='NH',{sinks},kv_cache_sf=None,{skip},use_fp16_softmax=None,"
        "uses_spcompress=None",
    ]


@pytest.fixture
def plans(monkeypatch):
    """Gathers, for each Rapt plan that is made, its arguments."""
    made, plan_paged = [], rapt.plan_paged
    monkeypatch.setattr(rapt, "plan_paged", lambda **arguments: made.append(arguments) or plan_paged(**arguments))
    return made


@pytest.mark.parametrize(("kind", "layout", "joined"), [(DECODE, "HND", False), (PREFILL, "NHD", True)])
def test_a_step_with_every_option(device, kind, layout, joined):
    call, sinks = paged(kind, device), torch.randn(4, device=device)
    causal = {"causal": True} if kind == PREFILL else {}
    wrapper = planned(kind, call, layout, **THEIRS, **causal)
    results = wrapper.run(*layer(call, layout, joined), sinks=sinks, return_lse=True)
    assert_right_in_base_2(call, results, **OURS, **causal, sinks=sinks)


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize(("kind", "pipeline"), [(DECODE, "portable.forward"), (PREFILL, "hopper.forward")])
def test_layers_share_a_plan_that_reads_the_cache_in_place(kind, pipeline, layout, joined, plans, monkeypatch):
    runs, run = [], rapt.PagedPlan.run
    monkeypatch.setattr(rapt.PagedPlan, "run", lambda plan, *a, **k: runs.append(a) or run(plan, *a, **k))
    call = paged(kind, "cpu")
    wrapper = planned(kind, call, layout)
    for _ in range(2):
        q, cache = layer(call, layout, joined)
        assert_right(call, wrapper.run(q, cache), None)
    monkeypatch.undo()
    assert len(plans) == 1 and runs[1][1].data_ptr() == (cache if joined else cache[0]).data_ptr()
    assert rapt.explain(rapt.plan_paged, *runs[1], **plans[0], target="sm90").pipeline == pipeline


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_pages_of_one_token_need_no_axis(layout):
    call = paged(DECODE, "cpu", page_size=1)
    caches = tuple(call.arguments[name][:, 0] for name in ("k_cache", "v_cache"))
    for cache in (caches, torch.stack(caches, 1)):
        assert_right(call, planned(DECODE, call, layout).run(call.arguments["q"], cache), None)


def test_plan_copies_the_metadata_and_replaces_the_last_step():
    wrapper = wrapper_for(PREFILL, "cpu")
    for lengths in (MIXED, MIXED[::-1], [(0, 0)]):
        call = paged(PREFILL, "cpu", lengths, calls.Geometry(v_dim=32, dtype=torch.bfloat16), tail=2)
        arguments = [x.clone() if isinstance(x, torch.Tensor) else x for x in metadata(call)]
        wrapper.plan(*arguments, head_dim_vo=32, q_data_type="bfloat16")
        for tensor in arguments[:4]:
            tensor.zero_()
        assert_right(call, wrapper.run(*layer(call)), None)


class Uploads(TorchDispatchMode):
    """Gathers the source of each copy from the host, and whether the copy would wait for the device."""

    def __init__(self):
        super().__init__()
        self.copies = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.overloadpacket in (torch.ops.aten.copy_, torch.ops.aten._to_copy) and result.is_meta:
            source, *rest = args[function is torch.ops.aten.copy_.default :]
            if source.is_cpu:
                self.copies.append((source, not any(rest) and not (kwargs or {}).get("non_blocking")))
        return result


@pytest.mark.parametrize("with_table", [False, True])
@pytest.mark.parametrize("for_graphs", [False, True])
def test_plan_neither_waits_nor_uploads_from_the_callers_memory(for_graphs, with_table):
    call = paged(PREFILL, "cpu")
    q_offsets, indptr, indices, last_page_len, *sizes = metadata(call)
    given = {"seq_lens": call.arguments["kv_lens"], "block_tables": call.arguments["page_table"]} if with_table else {}
    wrapper = graphed(PREFILL, "meta", len(MIXED))[0] if for_graphs else wrapper_for(PREFILL, "meta")
    indices = indices.to("meta")
    with Uploads() as uploads:
        wrapper.plan(q_offsets, indptr, indices, last_page_len, *sizes, **given)
    callers = {x.data_ptr() for x in (q_offsets, indptr, last_page_len, *given.values())}
    assert uploads.copies and not any(waits or source.data_ptr() in callers for source, waits in uploads.copies)


@pytest.mark.gpu
def test_pinned_metadata_may_be_reused_at_once():
    steps = [calls.paged(calls.ramps([(1, keys), (2, 2)][::order], "cuda")) for keys, order in ((5, 1), (33, -1))]
    arguments, wrapper = [metadata(call) for call in steps], wrapper_for(PREFILL, "cuda")
    pinned = [x if x.is_cuda else x.pin_memory() for x in arguments[0][:4]]
    for stalled in (False, True):  # the first round compiles
        if stalled:
            torch.cuda._sleep(10**9)
        outs = []
        for call, given in zip(steps, arguments, strict=True):
            rows = [x if x.is_cuda else buffer.copy_(x) for buffer, x in zip(pinned, given, strict=False)]
            wrapper.plan(*rows, *given[4:])
            outs.append(wrapper.run(*layer(call)))
        for call, out in zip(steps, outs, strict=True):
            assert_right(call, out, None)


def test_run_takes_scales_a_window_and_buffers():
    call = paged(PREFILL, "cpu")
    q, (k, v) = layer(call)
    wrapper = planned(PREFILL, call)
    out, lse = Guarded(q.shape, q.dtype, "cpu").tensor, Guarded(q.shape[:2], torch.float32, "cpu").tensor
    assert wrapper.run(q, (k, v * 4), q_scale=0.5, k_scale=3.0, v_scale=0.25, window_left=7, out=out, lse=lse) is out
    assert_right_in_base_2(call, (out, lse), scale=1.5 / 8, window=(7, None))
    assert wrapper.run(q, (k, v), lse=lse, return_lse=True)[1] is lse
    assert_right_in_base_2(call, (wrapper.run(q, (k, v)), lse))


@pytest.mark.parametrize("kind", [DECODE, PREFILL])
@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2])
def test_fp8(kind, dtype):
    k_scale, v_scale = (0.02, 0.03) if kind == DECODE else (torch.tensor([0.02, 0.05]), torch.tensor(0.03)[None])
    call = calls.quantised(paged(kind, "cpu"), k_scale, v_scale, dtype)
    q, cache = layer(call)
    wrapper = planned(kind, call, **{"data_type" if kind == DECODE else "kv_data_type": dtype})
    with torch.autocast("cpu", torch.bfloat16):  # changes nothing
        results = wrapper.run(q, cache, k_scale=k_scale, v_scale=v_scale, return_lse=True)
    assert results[0].dtype == q.dtype
    assert_right_in_base_2(call, results)

    stored = q.to(dtype)
    expected = wrapper.run(stored.half() / 2, cache, k_scale=k_scale)
    wrapper.plan(*metadata(call), q_data_type=dtype, o_data_type="float16")
    torch.testing.assert_close(wrapper.run(stored, cache, q_scale=0.5, k_scale=k_scale), expected)


def test_decode_of_several_tokens_is_causal():
    call = paged(PREFILL, "cpu", [(3, 3), (3, 40)])
    wrapper = wrapper_for(DECODE, "cpu")
    three = {"q_len_per_req": 3}
    for in_plan, in_run in ((three, {}), ({}, three), ({}, {}), ({"q_len_per_req": 2}, {})):
        wrapper.plan(*metadata(call)[1:], **in_plan)
        assert_right(call, wrapper.run(*layer(call), **in_run), None, causal=True)
    q, cache = layer(call)
    assert_right(call, torch.compile(wrapper.run, backend="eager")(q, cache), None, causal=True)
    for tokens, in_run, words in ((5, {}, "the same number"), (0, {}, "at least 1"), (4, three, "q_len_per_req=3")):
        with pytest.raises(ValueError, match=f"q has {tokens} tokens.*{words}"):
            wrapper.run(q[:tokens], cache, **in_run)


@pytest.mark.parametrize("with_table", [False, True])
def test_seq_lens_and_block_tables_replace_the_rows(with_table):
    call = paged(PREFILL, "cpu")
    q_offsets, indptr, indices, last_page_len, *sizes = metadata(call)
    given = {"seq_lens": call.arguments["kv_lens"].view(torch.uint32), "seq_lens_q": q_offsets.diff()}
    if with_table:
        given["block_tables"], indices = call.arguments["page_table"], indices * 0
    wrapper = wrapper_for(PREFILL, "cpu")
    wrapper.plan(q_offsets, indptr, indices, torch.full_like(last_page_len, 16), *sizes, **given)
    assert_right(call, wrapper.run(*layer(call)), None)


def test_alibi_has_the_standard_slopes():
    call = paged(DECODE, "cpu")
    wrapper = planned(DECODE, call, pos_encoding_mode="ALIBI")
    assert_right(call, wrapper.run(*layer(call)), None, alibi_slopes=4.0 ** -torch.arange(1, 5))
    with pytest.raises(rapt.UnsupportedError, match="ALIBI"):
        wrapper.run(*layer(call), return_lse=True)


@pytest.mark.parametrize("method", ["run", "forward"])
@pytest.mark.parametrize("kind", [DECODE, PREFILL])
@pytest.mark.parametrize("option", [{}, {"fixed_split_size": 4}, {"disable_split_kv": True}])
def test_fixed_splits_mean_batch_invariance(option, kind, method, plans):
    call = paged(kind, "cpu")
    getattr(planned(kind, call, **option), method)(*layer(call))
    assert plans[0]["invariant"] == bool(option)


def steps_of(kind, device):
    """Of one batch size and one shape. The later ones have longer requests and, in prefill, fewer tokens."""
    lengths = [[(9, 9), (2, 20), (1, 3)], [(1, 150), (0, 0), (5, 33)], [(3, 3), (8, 70), (1, 1)]]
    if kind == DECODE:
        return [paged(kind, device, [(1, keys) for _, keys in step], pool=20) for step in lengths]
    return [paged(kind, device, step, pool=20, tail=12 - sum(n for n, _ in step)) for step in lengths]


def replayer(wrapper, fixed, monkeypatch):
    """Without a GPU, a replay runs the Rapt call that was made during capture again, with the same tensors."""
    q, *cache = fixed
    if q.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = wrapper.run(q, tuple(cache), return_lse=True)
        return lambda: graph.replay() or (results[0], results[1] * math.log(2))
    captured = []
    with monkeypatch.context() as patch:
        patch.setattr(runner, "is_capturing", lambda device: True)
        for owner, name in ((rapt.PagedPlan, "run"), (rapt, "paged_attention")):
            fn = getattr(owner, name)
            patch.setattr(
                owner, name, lambda *a, fn=fn, **k: captured.append(partial(fn, *a, **k)) or (q, torch.ones(1))
            )
        wrapper.run(q, tuple(cache), return_lse=True)
    return captured[0]


@pytest.mark.parametrize(("kind", "warm"), [(DECODE, True), (PREFILL, True), (DECODE, False)])
def test_a_graph_follows_each_plan(device, kind, warm, plans, monkeypatch):
    first, *later = steps_of(kind, device)
    wrapper, buffers = graphed(kind, device, 3)
    fixed = [first.arguments[name] for name in ("q", "k_cache", "v_cache")]
    wrapper.plan(*metadata(first))
    if warm or device.type == "cuda":
        wrapper.run(*layer(first), return_lse=True)
    if not warm:  # the kernels are compiled, but this wrapper has never run
        wrapper, buffers = graphed(kind, device, 3)
    wrapper.plan(*metadata(first))
    plans.clear()
    replay = replayer(wrapper, fixed, monkeypatch)

    for call in later:
        wrapper.plan(*metadata(call))
    for buffer, name in zip(fixed, ("q", "k_cache", "v_cache"), strict=True):
        buffer.copy_(call.arguments[name])
    assert_right(call, *replay())
    assert wrapper.is_cuda_graph_enabled and not plans
    for buffer, given in zip(buffers, metadata(call), strict=False):
        assert_same_bits(buffer[: len(given)], given.to(device))


@pytest.mark.parametrize("warm", [False, True])
def test_what_a_graph_uses_outlives_the_next_plan_of_any_wrapper(warm, monkeypatch):
    call, used, run, attend = paged(DECODE, "cpu"), [], rapt.PagedPlan.run, rapt.paged_attention
    wrapper = planned(DECODE, call)
    if warm:
        wrapper.run(*layer(call))
    monkeypatch.setattr(rapt.PagedPlan, "run", lambda plan, *a, **k: used.append(weakref.ref(plan)) or run(plan, *a))
    monkeypatch.setattr(
        rapt, "paged_attention", lambda *a, **k: used.append(weakref.ref(k["page_table"])) or attend(*a, **k)
    )
    for capturing in (True, False):
        monkeypatch.setattr(runner, "is_capturing", lambda device, capturing=capturing: capturing)
        wrapper.run(*layer(call))
        wrapper.plan(*metadata(call))
    assert [memory() is not None for memory in used] == [True, False]


def test_a_graphs_limits_are_refused_and_change_nothing():
    first, longer, _ = steps_of(PREFILL, "cpu")
    wrapper, _ = graphed(PREFILL, "cpu", 3, max_pages=9)
    wrapper.plan(*metadata(first))
    for words, call in {
        "max_pages": longer,
        "must have 3": paged(PREFILL, "cpu", [(1, 1)]),
        "first plan's 12": paged(PREFILL, "cpu", [(5, 5)] * 3),
        "buffer holds 40": paged(PREFILL, "cpu", [(1, 250)] * 3),
    }.items():
        with pytest.raises(ValueError, match=words):
            wrapper.plan(*metadata(call))
    assert_right(first, wrapper.run(*layer(first)), None)


X = torch.zeros(1, dtype=torch.int32)
UNSUPPORTED = rapt.UnsupportedError
REFUSALS = [
    ("init", UNSUPPORTED, {"jit_args": []}),
    ("init", UNSUPPORTED, {"max_pages": 4}),
    ("init", UNSUPPORTED, {"custom_mask_buf": X, "use_cuda_graph": True}),
    ("init", ValueError, {"use_cuda_graph": True}),
    ("init", ValueError, {"kv_layout": "NDH"}),
    ("plan", ValueError, {"custom_mask": X.bool()}),
    ("plan", UNSUPPORTED, {"packed_custom_mask": X}),
    ("plan", UNSUPPORTED, {"pos_encoding_mode": "ROPE_LLAMA"}),
    ("plan", UNSUPPORTED, {"pos_encoding_mode": "ALIBI"}),
    ("plan", UNSUPPORTED, {"prefix_len_ptr": X}),
    ("plan", UNSUPPORTED, {"kv_data_type": "float8_e4m3fnuz"}),
    ("plan", UNSUPPORTED, {"o_data_type": "bfloat16"}),
    ("plan", UNSUPPORTED, {"seq_lens_q": X.expand(5)}),
    ("plan", ValueError, {"seq_lens": X.expand(5) + 17}),
    ("plan", ValueError, {"window_left": -2}),
    ("plan", TypeError, {"q_data_type": "halve"}),
    ("run", UNSUPPORTED, {"kv_cache_sf": X}),
    ("run", UNSUPPORTED, {"k_scale": torch.ones(2)}),
    ("run", ValueError, {"lse": torch.zeros(4, 27)}),
    ("run", ValueError, {"q": torch.zeros(26, 4, 64).half()}),
    ("run", ValueError, {"q": torch.zeros(27, 4, 64)}),
    ("run", ValueError, {"paged_kv_cache": torch.zeros(12, 2, 2, 16, 64).half()}),
]


@pytest.mark.parametrize(
    ("stage", "error", "given"), REFUSALS, ids=[f"{stage}-{next(iter(given))}" for stage, _, given in REFUSALS]
)
def test_refusals_name_the_argument(stage, error, given):
    call = paged(PREFILL, "cpu")
    extra = {"init": {}, "plan": {}, "run": {}} | {stage: given}
    with pytest.raises(error, match=rf"\b{next(iter(given))}\b"):
        wrapper = wrapper_for(PREFILL, "cpu", **extra["init"])
        wrapper.plan(*metadata(call), **extra["plan"])
        wrapper.run(**dict(zip(("q", "paged_kv_cache"), layer(call), strict=True)) | extra["run"])


def test_bad_rows_and_a_missing_plan_are_refused():
    wrapper, q = wrapper_for(DECODE, "cpu"), torch.zeros(2, 1, 8).half()
    with pytest.raises(RuntimeError, match="before plan"):
        wrapper.run(q, (q, q))
    for words, indptr, last in ((r"indptr\[2\]", [0, 2, 1], [1, 1]), (r"last_page_len\[1\]", [0, 1, 2], [1, 17])):
        with pytest.raises(ValueError, match=words):
            wrapper.plan(*(ints(values, "cpu") for values in (indptr, [0, 1], last)), 1, 1, 8, 16)


@pytest.mark.gpu
@pytest.mark.xdist_group("flashinfer")  # it builds each kernel on first use, and these cases share two
@pytest.mark.parametrize(("layout", "joined", "options"), [("NHD", False, {}), ("HND", True, THEIRS)])
@pytest.mark.parametrize("kind", [DECODE, PREFILL])
def test_flashinfer_gives_the_same(kind, layout, joined, options):
    flashinfer = pytest.importorskip("flashinfer")
    lengths = [(1, 1), (1, 17), (1, 2500)] if kind == DECODE else [(1, 900), (37, 37), (200, 333)]
    call = paged(kind, "cuda", lengths, calls.SERVING, fill=0.0)
    how = {"backend": "fa2"} | ({"use_tensor_cores": True} if kind == DECODE else {})
    options = options | {"q_data_type": torch.bfloat16} | ({"causal": True} if kind == PREFILL else {})
    results = []
    for library in (dropin, flashinfer):
        wrapper = getattr(library, kind)(torch.zeros(256 << 20, dtype=torch.uint8, device="cuda"), layout, **how)
        wrapper.plan(*metadata(call), **options)
        results.append(wrapper.run(*layer(call, layout, joined), k_scale=0.75, v_scale=0.5, return_lse=True))
    (out, lse), (their_out, their_lse) = results
    torch.testing.assert_close(out, their_out, rtol=2**-6, atol=2**-7)
    torch.testing.assert_close(lse, their_lse, rtol=2**-8, atol=2**-6)
