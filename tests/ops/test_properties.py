"""Any call matches fp64, in its results and its gradients. `properties.py` says how to run more cases."""

from contextlib import nullcontext
from functools import partial

import bounds
import calls
import checks
import forks
import gradients
import oracle
import pytest
import sparse_calls
import torch
from conftest import EMULATED, HOPPER, PORTABLE, emulating
from drawn_calls import FORMS, FP8_CACHES, PAGED, STORAGES, any_form, build, cases, dirty_output, restrided
from hypothesis import strategies as st
from properties import case_count, for_all, numbers

import rapt

DROPOUT_SEED = 7
OF_THE_LAYER = ("q", "k_cache", "v_cache", "k_scale", "v_scale", "sinks", "q_rope")
NOT_ON_WHOLE_K = ("alibi", "bias", "mask", "block_mask", "score_mod", "mask_mod", "invariant", "max-logits")
BY_NAME = {
    f"{own}.{name}": backend
    for own, backend in (("portable", PORTABLE), ("hopper", HOPPER))
    for name in ("forward", "whole_k")
}
ON_A_GPU = [
    pytest.param(*backend.values, form, marks=backend.marks, id=f"{backend.id}-{form}")
    for form in FORMS
    for backend in ((PORTABLE, HOPPER) if form.suits_hopper else (PORTABLE,))
]
# By name, since a back end chooses among its pipelines by the size of a call.
ON_A_GPU += [
    pytest.param(backend.values[0]._replace(name=name), form, marks=backend.marks, id=f"{name}-{form}")
    for form in FORMS
    if form.suits_hopper and form.storage not in ("paged", "decode")
    for name, backend in BY_NAME.items()
    if form.storage in ("dense", "gaps") or name == "hopper.forward"
    if name.endswith("forward") or not form.has(*NOT_ON_WHOLE_K)
    if name != "portable.whole_k" or form.geometry.v_dim is None
]


def dropout_gains(case, device):
    """Each sequence's [heads, queries, keys], seen through one-hot values on the torch back end."""
    heads, p = case.form.geometry.heads, case.scalars["dropout_p"]
    rows, keys = (max(*side, 1) for side in zip(*case.lengths, strict=True))
    q, k = (torch.zeros(len(case.lengths), *sizes, 1, device=device) for sizes in ((rows, heads), (keys, 1)))
    slices = []
    for columns in torch.eye(keys, device=device).split(512, dim=1):
        torch.manual_seed(DROPOUT_SEED)
        v = columns[:, None].expand(len(q), -1, -1, -1)
        slices.append(rapt.attention(q, k, v, dropout_p=p, pipeline="torch"))
    gains = (torch.cat(slices, -1).transpose(1, 2) != 0).double() / (1 - p)
    return [own[:, :queries, :keys] for own, (queries, keys) in zip(gains, case.lengths, strict=True)]


def run_planned(backend, case, call, options):
    arguments = call.arguments | options
    layer = {name: arguments.pop(name) for name in OF_THE_LAYER if name in arguments}
    if case.route == "plan from metadata":
        plan = rapt.plan_paged(**arguments, pipeline=backend.name)
    else:
        kv_lens = arguments["kv_lens"].clone()
        arguments["kv_lens"].copy_(kv_lens.flip(0) // 2)
        planned = {name: layer[name] for name in ("q", "k_cache", "v_cache", "q_rope") if name in layer}
        if case.route == "plan for more rows" and "q_offsets" in arguments and "tree_mask" not in arguments:
            for name in planned.keys() & {"q", "q_rope"}:
                planned[name] = restrided(
                    layer[name].new_empty(len(layer[name]) + 70, *layer[name].shape[1:]), case.form
                )
        plan = rapt.plan_paged(**planned, **arguments, pipeline=backend.name)
        arguments["kv_lens"].copy_(kv_lens)
        plan.refresh()
    return plan.run(**layer, out=dirty_output(case, call), return_lse=True)


def for_the_call(options):
    return {name: value for name, value in options.items() if name != "dense_block_mask"}


def run_case(backend, case, call, options):
    """Returns the output, the LSE and, unless the call is paged, both passes."""
    options = for_the_call(options)
    if case.form.storage not in PAGED:
        torch.manual_seed(DROPOUT_SEED)
        strides = {
            "through_lse": case.through_lse,
            "restride": lambda x: x if x.dtype == torch.float32 else restrided(x, case.form),
        }
        done = gradients.run(backend, call, **strides, **options)
        return done.out, done.lse, done
    with forks.eagerly() if case.form.has("forked") else nullcontext():
        if case.route == "call":
            return *checks.run(backend, call, out=dirty_output(case, call), **options), None
        with checks.dirty_allocations():
            return *run_planned(backend, case, call, options), None


def assert_cases_are_right(backend, forms, longest, count):
    def is_right(case):
        call, options = build(case, backend.device)
        with bounds.enforced():
            out, lse, done = run_case(backend, case, call, options)
        if case.form.has("max-logits"):
            _, largest = call.fn(
                **call.arguments, **for_the_call(options), return_max_logits=True, pipeline=backend.name
            )
            checks.assert_largest_scores(call, largest, **options)
        if case.form.has("dropout"):
            options["gains"] = dropout_gains(case, backend.device)
        checks.assert_right(call, out, lse, fewest_rows=32, peaked=case.is_peaked, **options)
        if case.sink_nats and not case.form.has(*FP8_CACHES):  # whose values the output's dtype lacks
            checks.assert_saturated_rows_are_exact(call, out, **options)
        if done is not None:
            gradients.assert_right(call, done, by_rows=True, peaked=case.is_peaked, **options)

    for_all(is_right, cases(forms, longest=longest), count=count)


@pytest.mark.parametrize(("backend", "form"), ON_A_GPU)
def test_each_compiled_form(backend, form):
    longest = (300, 4000) if form.storage in PAGED else (400, 700)
    assert_cases_are_right(backend, st.just(form), longest, case_count(8, share=1 / len(ON_A_GPU)))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("crowding", [True], ids=["crowded"], indirect=True)
@pytest.mark.parametrize(
    "form",
    [form for form in FORMS if form.suits_hopper and form.storage not in PAGED and not form.has(*NOT_ON_WHOLE_K)],
    ids=str,
)
def test_each_compiled_form_of_whole_k(crowding, form):
    backend = HOPPER.values[0]._replace(name="hopper.whole_k")
    assert_cases_are_right(backend, st.just(form), (400, 700), case_count(8, share=1 / len(ON_A_GPU)))


@pytest.mark.parametrize("storages", [PAGED, ("padded", "dense"), ("gaps", "varlen")], ids="-".join)
def test_any_form(cpu_backend, storages):
    if cpu_backend.interpreted:
        forms, longest, usual = any_form(storages, most_heads=3), (66, 1100 if storages is PAGED else 130), 5
    else:
        forms, longest, usual = any_form(storages), (140, 600), 40
    assert_cases_are_right(cpu_backend, forms, longest, case_count(usual, share=1 / 3))


@pytest.mark.parametrize("backend", [EMULATED])
@pytest.mark.parametrize("storages", [PAGED, ("padded", "dense", "gaps", "varlen")], ids=["paged", "unpaged"])
def test_any_form_on_the_emulator(backend, storages):
    forms = any_form(storages, most_heads=2, emulated=True)
    with emulating(backend):
        assert_cases_are_right(backend, forms, (130, 600 if storages is PAGED else 260), case_count(2, share=1 / 20))


def in_eight_bits(form, mode):
    """The nearest form that the mode takes."""
    refused = ("dropout", "invariant", "max-logits", "deterministic", "latent", "q_rope", *FP8_CACHES)
    kept = " ".join(feature for feature in form.features.split() if feature not in refused)
    return form._replace(geometry=form.geometry._replace(dtype=torch.float16), features=f"{kept} {mode}")


def assert_eight_bit_case_is_right(backend, case):
    """It errs at most twice as much as rounding the inputs to FP8 does, and what the FP8 weights add."""
    call, options = build(case, backend.device)
    rounded = [calls.Sequence(*(x.to(calls.FP8).double() for x in sequence)) for sequence in call.sequences]
    if case.form.has("fp8-inputs"):
        stored = {name: x.to(calls.FP8) for name, x in call.arguments.items() if name in ("k", "v", *OF_THE_LAYER[:3])}
        call = call.replace(**stored)._replace(sequences=rounded)
    else:
        call = call.replace(quantize="qk" if case.form.has("qk") else "qkv")
    with bounds.enforced(), checks.dirty_allocations():
        out = call.fn(**call.arguments, **for_the_call(options), pipeline=backend.name)
    own = torch.cat(call.split(out)).double()
    exact, plain = (
        torch.cat([oracle.attend(*each, **checks.options_of(call, i, options))[0] for i, each in enumerate(sequences)])
        for sequences in (call.sequences, rounded)
    )
    assert (own - exact).norm() <= 2 * (plain - exact).norm() + 0.04 * exact.norm()
    assert not own[~exact.any(-1)].any() and out.count_nonzero() == own.count_nonzero()


def assert_eight_bit_cases_are_right(backend, mode, count, **limits):
    storages = STORAGES if mode == "fp8-inputs" else [storage for storage in STORAGES if storage not in PAGED]
    forms = any_form(storages, most_heads=3, **limits).map(lambda form: in_eight_bits(form, mode))
    for_all(partial(assert_eight_bit_case_is_right, backend), cases(forms, longest=(66, 300)), count=count)


@pytest.mark.parametrize("mode", ["qk", "qkv", "fp8-inputs"])
def test_any_form_in_eight_bits(general_backend, mode):
    count = case_count(20 if general_backend.name == "torch" else 2, share=1 / 100)
    assert_eight_bit_cases_are_right(general_backend, mode, count)


@pytest.mark.parametrize("mode", ["qk", "qkv", "fp8-inputs"])
def test_any_form_in_eight_bits_on_hopper(hopper, mode):
    assert_eight_bit_cases_are_right(hopper, mode, case_count(2, share=1 / 100), emulated=True)


@pytest.mark.parametrize(("dim", "ragged"), [(512, True), (576, False)])
def test_sparse_lists(backend, dim, ragged):
    small = not backend.on_gpu
    sizes = {"dim": dim // 8 if small else dim, "ragged": ragged, "extra_rows": 8 if ragged else None}
    lengths = st.lists(numbers(64, 0, 1, 65, 500 if small else 3000), min_size=1, max_size=4 if small else 150)

    def is_right(lengths, heads):
        call = sparse_calls.random_call([max(lengths[0], 1), *lengths[1:]], backend.device, heads=heads, **sizes)
        call = call.replace(v_dim=64 if small else 512, sinks=torch.randn(heads, device=backend.device))
        with bounds.enforced():
            sparse_calls.check(backend, call)
        if not backend.interpreted and len(lengths) <= 8:
            sparse_calls.check_gradients(backend, call)

    heads = numbers(4, 3, 20) if small else numbers(64, 3, 128)
    for_all(is_right, lengths, heads, count=case_count(2 if backend.interpreted else 8, share=0.02))
