"""A bad argument raises before anything runs, and the message names it."""

import math

import calls
import pytest
import torch

import rapt


def half(*shape, **where):
    return torch.zeros(shape, **{"dtype": torch.float16} | where)


def ints(*shape, **where):
    return torch.zeros(shape, **{"dtype": torch.int32} | where)


def bools(*shape):
    return torch.ones(shape, dtype=torch.bool)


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
        {name: cache.to(torch.float8_e5m2) for name, cache in FP8_CACHES.items()},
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
        (rapt.attention, {"invariant": True}),
        (rapt.varlen_attention, {"invariant": True}),
        (rapt.paged_attention, {"dropout_p": 0.1}),
        (rapt.paged_attention, {"tree_mask": bools(2, 4), "window": (8, 0)}),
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
