"""A sequence that reaches past its cache, its table or its rotary tables is NaN, and affects no other."""

import calls
import pytest
import torch
from calls import ints
from checks import assert_right
from flash_steps import CASES, RAGGED, Case, Step, each, in_version_2, placed

from rapt.integrations import flash_attn as fa2
from rapt.integrations import flash_attn_3 as fa3
from rapt.integrations.pytorch import flash_ops

WITH_LENGTHS = [name for name, case in CASES.items() if isinstance(case.cached, tuple)]
ON_KERNELS = ("decode", "prefill", "leftpad", "paged prefill", "chunks", "paged chunks", "paged odd chunks")


def check(case, name, value, sequence, where="cpu", module=fa3, **options):
    step = Step(case, where, unwritten=sequence if case.new else None)
    step.arguments[name][sequence] = value
    arguments = in_version_2(step.arguments) if module is fa2 else step.arguments
    out, lse, *_ = module.flash_attn_with_kvcache(**arguments, **options)
    step.assert_right(out, lse.masked_fill(lse == torch.inf, -torch.inf), overrun=sequence)


def first_too_long(case, sequence):
    return case.capacity - each(case.new or 0)[sequence] + 1


@pytest.mark.parametrize("sequence", [0, 2])
@pytest.mark.parametrize(
    ("name", "where"),
    placed(WITH_LENGTHS)
    + placed(["leftpad"], pytest.mark.interpreter)
    + placed(ON_KERNELS, pytest.mark.gpu, device="cuda"),
)
def test_one_key_too_many(name, where, sequence):
    check(CASES[name], "cache_seqlens", first_too_long(CASES[name], sequence), sequence, where)


@pytest.mark.parametrize("name", WITH_LENGTHS)
def test_a_length_that_would_wrap_round(name):
    check(CASES[name], "cache_seqlens", 2**31 - 1, 0)


@pytest.mark.parametrize("num_splits", [0, 1])
@pytest.mark.parametrize("name", ["decode", "leftpad", "paged prefill"])
def test_version_2(name, num_splits):
    check(CASES[name], "cache_seqlens", first_too_long(CASES[name], 0), 0, module=fa2, num_splits=num_splits)


@pytest.mark.parametrize("slot", [-1, 4])
@pytest.mark.parametrize("name", ["stacked", "shared slots", "odd slots", "leftpad slots", "paged leftpad slots"])
def test_a_slot_that_the_cache_lacks(name, slot):
    check(CASES[name], "cache_batch_idx", slot, 2)


def test_a_padding_sequence_needs_no_slot():
    step = Step(Case([], slots=(3, 0, 1)), "cpu")
    step.arguments["cache_batch_idx"][1] = -1
    step.assert_right(*fa3.flash_attn_with_kvcache(**step.arguments)[:2])


@pytest.mark.parametrize("name", ["leftpad", "leftpad slots", "chunks", "paged odd chunks"])
def test_keys_before_the_slot(name):
    check(CASES[name], "cache_leftpad", -1, 2)


@pytest.mark.parametrize(
    ("case", "name", "last_good"),
    [
        (Case([], new=2, queries=5, pairs=8, rotary_seqlens=(1, 9, 4)), "rotary_seqlens", 46),
        (
            Case([], "paged", new=2, queries=RAGGED, pairs=8, rotary_seqlens=(1, 9, 4), causal=True),
            "rotary_seqlens",
            41,
        ),
        (Case([], new=RAGGED, queries=3, pairs=8, rotary_seqlens=(1, 9, 4), causal=True), "rotary_seqlens", 41),
        (Case([], new=2, queries=5, pairs=8, causal=True), "cache_seqlens", 43),
    ],
)
def test_a_position_outside_the_rotary_tables(case, name, last_good):
    field = "cached" if name == "cache_seqlens" else name
    step = Step(case._replace(**{field: (last_good, *getattr(case, field)[1:])}), "cpu")
    step.assert_right(*fa3.flash_attn_with_kvcache(**step.arguments)[:2])
    check(case, name, last_good + 1, 0)
    check(case, name, -1, 0)


def assert_only_the_first_is_nan(call, out, lse, **options):
    lse = lse.mT
    assert call.split(out)[0].isnan().all() and call.split(lse)[0].isnan().all()
    assert_right(call, out, lse, only=[1], **options)


def test_varlen_with_a_narrow_block_table(device):
    call = calls.paged(calls.random_sequences([(3, 33), (5, 32)], device))
    q, k, v, table, _, q_offsets = call.arguments.values()
    offsets = q_offsets, ints([0, 33, 65], device)
    returned = fa2.flash_attn_varlen_func(q, k, v, *offsets, 5, 33, return_attn_probs=True, block_table=table[:, :2])
    assert_only_the_first_is_nan(call, *returned[:2])


@pytest.mark.parametrize("chunk", [0, 64])
@pytest.mark.parametrize("store", [calls.dense, calls.varlen])
@pytest.mark.parametrize(("name", "used"), [("seqused_q", [4, 3]), ("seqused_k", [21, 20])])
def test_seqused_past_the_stored_tokens(name, used, store, chunk):
    call = store(calls.random_sequences([(3, 20), (3, 20)], "cpu"))
    q, k, v, *offsets = map(call.arguments.get, ("q", "k", "v", "q_offsets", "kv_offsets"))
    options = {name: ints(used, "cpu"), "attention_chunk": chunk, "return_attn_probs": True}
    assert_only_the_first_is_nan(call, *fa3.flash_attn_varlen_func(q, k, v, *offsets, 3, 20, **options))


@pytest.mark.parametrize("num_splits", [None, 1])
def test_seqused_k_past_the_stored_keys_in_pytorchs_operator(num_splits):
    call = calls.varlen(calls.random_sequences([(3, 9), (3, 20)], "cpu"))
    options = {"seqused_k": ints([10, 20], "cpu"), "num_splits": num_splits}
    out, lse, *_ = flash_ops.flash_forward(*call.arguments.values(), 3, 20, 0.0, False, False, **options)
    assert_only_the_first_is_nan(call, out, lse)
