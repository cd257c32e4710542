"""A bad argument raises before anything runs, and the message names it."""

import math

import calls
import numpy
import pytest
import torch
from hypothesis import strategies as st
from properties import for_all
from torch.autograd import forward_ad

import rapt
from rapt.problem.memory import check_writable


def half(*shape, **where):
    return torch.zeros(shape, **{"dtype": torch.float16} | where)


def ints(*shape, **where):
    return torch.zeros(shape, **{"dtype": torch.int32} | where)


def bools(*shape):
    return torch.ones(shape, dtype=torch.bool)


class Wrapper(torch.Tensor):
    """Like DTensor, it has no memory of its own."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return operator(*(arg.inner if isinstance(arg, cls) else arg for arg in args), **kwargs or {})


GOOD = {
    rapt.attention: {"q": half(2, 5, 4, 64), "k": half(2, 7, 2, 64), "v": half(2, 7, 2, 64)},
    rapt.varlen_attention: {
        "q": half(5, 4, 64),
        "k": half(7, 2, 64),
        "v": half(7, 2, 64),
        "q_offsets": ints(3),
        "kv_offsets": ints(3),
    },
    rapt.paged_attention: {
        "q": half(2, 4, 64),
        "k_cache": half(3, 16, 2, 64),
        "v_cache": half(3, 16, 2, 64),
        "page_table": ints(2, 3),
        "kv_lens": ints(2),
    },
}
FP8_CACHES = {name: half(3, 16, 2, 64).to(calls.FP8) for name in ("k_cache", "v_cache")}

# In each fault, the first argument is the one that the message must name.
BAD_OPTIONS = [
    {"window": 5},
    {"window": (1, 2, 3)},
    {"window": (-2, 0)},
    {"window": (1.5, 0)},
    {"align": "top_right"},
    {"scale": math.nan},
    {"scale": math.inf},
    {"scale": 1e-40},
    {"scale": 3e38},
    {"scale": "1"},
    {"scale": True},
    {"scale": torch.tensor(0.5)},
    {"window": (True, 0)},
    {"causal": 1},
    {"return_lse": None},
    {"deterministic": "yes"},
    {"dropout_p": math.nan},
    {"sinks": torch._neg_view(torch.zeros(4))},
    {"sinks": Wrapper(torch.zeros(4))},
    {"softcap": 0.0},
    {"softcap": -1.0},
    {"softcap": math.nan},
    {"sinks": torch.zeros(2)},
    {"sinks": ints(4)},
    {"sinks": [0.0] * 4},
    {"sinks": torch.zeros(4, device="meta")},
    {"alibi_slopes": torch.zeros(2)},
    {"alibi_slopes": torch.zeros(3, 4)},
    {"dropout_p": -0.1},
    {"dropout_p": 1.5},
    {"out": half(9, 4, 64)},
    {"workspace": torch.zeros(1 << 20)},
    {"workspace": torch.zeros(1 << 20, dtype=torch.uint8)[1:]},
    {"workspace": torch.zeros(1 << 20, dtype=torch.uint8)[::2]},
    {"workspace": torch.zeros(1 << 20, dtype=torch.uint8, device="meta")},
    {"pipeline": "flash"},
]
BAD_ARGUMENTS = {
    rapt.attention: [
        {"q": [[1.0]]},
        {"q": half(5, 4, 64)},
        {"q": half(2, 5, 3, 64)},
        {"k": half(2, 7, 2, 32)},
        {"k": half(3, 7, 2, 64), "v": half(3, 7, 2, 64)},
        {"k": half(2, 7, 2, 64, dtype=torch.bfloat16)},
        {"k": half(2, 7, 2, 64, device="meta")},
        {"k": half(2, 7, 0, 64), "v": half(2, 7, 0, 64)},
        {"v": half(2, 8, 2, 64)},
        {"v": half(2, 7, 1, 64)},
        {"q": ints(2, 5, 4, 64), "k": ints(2, 7, 2, 64), "v": ints(2, 7, 2, 64)},
        {"k": half(2, 7, 2, 584), "q": half(2, 5, 4, 584)},
        {"layout": "hbsd"},
        {"q_lens": ints(3)},
        {"q_lens": [5, 5]},
        {"kv_lens": torch.zeros(2)},
        {"kv_lens": ints(2, device="meta")},
        {"bias": half(2, 4, 7, 5)},
        {"bias": half(1, 2, 4, 5, 7)},
        {"bias": bools(5, 7)},
        {"mask": half(5, 7)},
        {"mask": bools(2, 2, 5, 7)},
        {"out": half(2, 5, 4, 64, dtype=torch.float32)},
        {"out": half(1, 5, 4, 64).expand(2, -1, -1, -1)},
    ],
    rapt.varlen_attention: [
        {"q": half(1, 5, 4, 64)},
        {"v": half(6, 2, 64)},
        {"q_offsets": None},
        {"q_offsets": ints(3, dtype=torch.int16)},
        {"q_offsets": ints(0), "kv_offsets": ints(0)},
        {"kv_offsets": ints(4)},
        {"kv_offsets": ints(3, 1)},
        {"kv_offsets": ints(3, device="meta")},
        {"q_lens": ints(3)},
        {"bias": half(5, 7)},
        {"mask": bools(5, 7)},
    ],
    rapt.paged_attention: [
        {"q": half(3, 4, 64)},
        {"k_cache": half(48, 2, 64)},
        {"v_cache": half(3, 8, 2, 64)},
        {"v_cache": half(4, 16, 2, 64)},
        {"v_cache": FP8_CACHES["v_cache"]},
        {name: cache.to(torch.float8_e4m3fnuz) for name, cache in FP8_CACHES.items()},
        {"page_table": ints(6)},
        {"page_table": torch.zeros(2, 3)},
        {"kv_lens": ints(3)},
        {"kv_lens": None},
        {"q_offsets": ints(2)},
        {"k_scale": 0.5},
        {"k_scale": torch.ones(4), **FP8_CACHES},
        {"v_scale": math.nan, **FP8_CACHES},
        {"tree_mask": bools(3, 4)},
        {"tree_mask": ints(2, 4)},
        {"tree_positions": ints(2)},
        {"tree_positions": ints(3), "tree_mask": bools(2, 4)},
        {"tree_positions": torch.zeros(2), "tree_mask": bools(2, 4)},
        {"causal": bools(3)},
        {"causal": torch.zeros(2)},
        {"bias": half(2, 48)},
    ],
}


def cases(faults_of):
    return [
        pytest.param(fn, fault, id=f"{fn.__name__}-{next(iter(fault))}-{index}")
        for fn in GOOD
        for index, fault in enumerate(faults_of(fn))
    ]


@pytest.mark.parametrize("fn", GOOD)
def test_the_good_arguments_are_good(fn):
    assert fn(**GOOD[fn]).shape == GOOD[fn]["q"].shape


@pytest.mark.parametrize(("fn", "fault"), cases(lambda fn: BAD_ARGUMENTS[fn] + BAD_OPTIONS))
def test_bad_argument_is_named(fn, fault):
    untouched = torch.full_like(GOOD[fn]["q"], 7)
    with pytest.raises((ValueError, TypeError), match=rf"\b{next(iter(fault))}\b"):
        fn(**GOOD[fn] | {"out": untouched} | fault)
    assert (untouched == 7).all()


def test_a_message_says_what_came_and_what_is_needed():
    with pytest.raises(ValueError) as refusal:
        rapt.attention(**GOOD[rapt.attention], layout="hbsd")
    assert all(layout in str(refusal.value) for layout in ("hbsd", "bshd", "bhsd", "sbhd"))
    with pytest.raises(ValueError) as refusal:
        rapt.attention(**GOOD[rapt.attention], sinks=torch.zeros(9))
    assert "9" in str(refusal.value) and "4" in str(refusal.value)


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (rapt.attention, {"invariant": True, "dropout_p": 0.1}),
        (rapt.paged_attention, {"dropout_p": 0.1}),
        (rapt.paged_attention, {"tree_mask": bools(2, 4), "window": (8, 0)}),
        (rapt.paged_attention, {"tree_mask": bools(2, 4), "tree_positions": ints(2), "window": (8, 2)}),
        (rapt.paged_attention, {"tree_mask": bools(2, 4), "alibi_slopes": torch.ones(4)}),
        (rapt.attention, {"pipeline": "portable"}),
        (rapt.attention, {"pipeline": "hopper"}),
    ],
)
def test_unsupported_combinations(fn, options):
    assert issubclass(rapt.UnsupportedError, ValueError)
    with pytest.raises(rapt.UnsupportedError, match=options.get("pipeline", next(iter(options)))):
        fn(**GOOD[fn], **options)


@pytest.mark.parametrize("fn", GOOD)
def test_no_gradient_is_recorded_under_no_grad(fn):
    with torch.no_grad():
        assert not fn(**GOOD[fn] | {"q": GOOD[fn]["q"].clone().requires_grad_()}).requires_grad


def test_numpy_s_numbers_are_taken_and_its_bool_is_named():
    rapt.attention(**GOOD[rapt.attention], scale=numpy.float32(0.5), window=(numpy.int64(2), 0))
    with pytest.raises(TypeError, match=r"causal is of type numpy\.bool"):
        rapt.attention(**GOOD[rapt.attention], causal=numpy.True_)


def test_subclasses_of_q_k_and_v():
    class Tagged(torch.Tensor):
        pass

    q = torch.randn(1, 4, 2, 16)
    for kind in (torch.nn.Parameter, lambda x: x.as_subclass(Tagged), Wrapper):
        assert torch.equal(rapt.attention(q, kind(q), q), rapt.attention(q, q, q))


def test_a_plan_checks_each_layer_as_the_plain_call_does():
    good = GOOD[rapt.paged_attention]
    plan, (q, k_cache, v_cache, _, _) = rapt.plan_paged(**good), good.values()
    vast = half(1, 16, 2, 64).expand(2**30, -1, -1, -1)
    with forward_ad.dual_level():
        for layer, message in (
            ((forward_ad.make_dual(q, q.clone()), k_cache, v_cache), "q is under forward-mode"),
            ((q.to_sparse(), k_cache, v_cache), "q is a sparse"),
            ((q, Wrapper(k_cache), v_cache), "k_cache is a Wrapper"),
            ((q, k_cache, torch._neg_view(v_cache)), "v_cache is a lazy"),
            ((q, vast, vast), "k_cache has 1073741824 pages"),
        ):
            for run in (plan.run, lambda *layer: rapt.paged_attention(*layer, good["page_table"], good["kv_lens"])):
                with pytest.raises((TypeError, ValueError), match=message):
                    run(*layer)


@pytest.mark.parametrize(
    ("queries", "keys", "message"),
    [
        ((1, 2**28, 4, 64), (1, 1, 1, 64), "q has 268435456 tokens and 4 heads"),
        ((1, 1, 1, 64), (1, 2**30, 1, 64), "k holds 1073741824 keys"),
        ((2**24, 1, 64, 64), (2**24, 1, 64, 64), "64 heads in a batch of 16777216"),
        ((1, 1, 1, 577), (1, 1, 1, 577), "from 1 to 576"),
    ],
)
def test_limits_are_refused_at_once(queries, keys, message):
    q, kv = half(*queries, device="meta"), half(*keys, device="meta")
    with pytest.raises(ValueError, match=message):
        rapt.attention(q, kv, kv)


@pytest.mark.parametrize("fault", [{"heads": 0}, {"heads": True}, {"heads": 2**70}, {"device": "gpu"}], ids=str)
def test_bad_arguments_of_alibi_slopes(fault):
    with pytest.raises((ValueError, TypeError), match=next(iter(fault))):
        rapt.alibi_slopes(**{"heads": 4} | fault)


def test_no_destination_that_shares_memory_is_accepted():
    storage = torch.arange(200)
    sizes, strides = st.sampled_from([2, 1, 3]), st.sampled_from([1, 2, 3, 4, 6, 8, 12, 24, 0])
    views = st.builds(
        storage.as_strided, st.tuples(*[sizes] * 3), st.tuples(*[strides] * 3), st.sampled_from(range(12))
    )
    accepted = []

    def holds(out, other):
        try:
            check_writable("out", out, {"other": other})
        except ValueError:
            return
        accepted.append(out)
        written = out.flatten().tolist()
        assert len(set(written)) == len(written) and set(written).isdisjoint(other.flatten().tolist())

    for_all(holds, views, views, count=200)
    assert len(accepted) > 10


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_strided_nested_tensors_are_refused_by_name():
    nested = torch.nested.nested_tensor([torch.zeros(8, 4, 16), torch.zeros(3, 4, 16)])
    plain = torch.zeros(2, 8, 4, 16)
    for name, tensors in (("q", (nested, nested, nested)), ("k", (plain, nested, nested))):
        with pytest.raises(TypeError, match=f"{name} is a .*nested tensor.*varlen_attention"):
            rapt.attention(*tensors)


def test_a_backward_pipeline_s_name_is_refused():
    q = torch.zeros(1, 8, 4, 16)
    with pytest.raises(ValueError, match=r"pipeline is 'torch\.backward'.*torch\.forward"):
        rapt.attention(q, q, q, pipeline="torch.backward")
    with pytest.raises(ValueError, match=r"pipeline is 'torch\.sparse_backward'"):
        rapt.sparse_attention(q[0], q[0, 0], torch.zeros(8, 1, dtype=torch.int32), pipeline="torch.sparse_backward")
