"""`num_splits=1` in a cache call gives a sequence the same bits in any batch."""

import calls
import oracle
import pytest
import torch
from calls import ints
from checks import assert_same_bits
from dropins import recorded_calls
from flash_steps import CASES, Step, in_version_2

import rapt
from rapt.integrations import flash_attn as fa2
from rapt.integrations import flash_attn_3 as fa3


@pytest.fixture
def paged_calls(monkeypatch):
    """Gathers each paged call's q and `invariant`."""
    seen, attend = [], rapt.paged_attention
    monkeypatch.setattr(
        rapt, "paged_attention", lambda q, *a, **k: seen.append((q, k["invariant"])) or attend(q, *a, **k)
    )
    return seen


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_cache_is_read_by_an_invariant_call(name, paged_calls, monkeypatch):
    monkeypatch.setenv("RAPT_CHECK", "1")
    step = Step(CASES[name], "cpu")
    step.assert_right(*fa3.flash_attn_with_kvcache(**step.arguments, num_splits=1)[:2])
    assert [invariant for _, invariant in paged_calls] == [True]


@pytest.mark.parametrize("num_splits", [0, 1, 4])
def test_only_one_split_asks_for_it(num_splits, paged_calls):
    arguments = Step(CASES["paged decode"], "cpu").arguments
    fa2.flash_attn_with_kvcache(**in_version_2(arguments), num_splits=num_splits)
    fa3.flash_attn_with_kvcache(**arguments, num_splits=num_splits)
    assert [invariant for _, invariant in paged_calls] == [num_splits == 1] * 2


def test_a_misaligned_q_takes_the_same_kernel():
    step = Step(CASES["read only"], "cpu")
    with recorded_calls() as seen:
        for q in (step.arguments["q"], calls.embedded(step.arguments["q"], offset=1)):
            step.assert_right(*fa3.flash_attn_with_kvcache(**step.arguments | {"q": q}, num_splits=1)[:2])
    assert [each.pipeline for each in seen] == ["hopper.forward"] * 2


@pytest.mark.parametrize("storage", ["contiguous", "heads first", "paged"])
@pytest.mark.parametrize("module", [fa2, fa3])
@pytest.mark.parametrize(
    ("where", "batch", "keys"), [("cpu", 3, 640), pytest.param("cuda", 32, 8192, marks=pytest.mark.gpu)]
)
def test_a_row_has_the_same_bits_alone_in_a_batch_and_in_prefill(where, batch, keys, module, storage):
    dtype = torch.float32 if where == "cpu" else torch.bfloat16  # rounding would hide the CPU's differences
    q = 4 * torch.randn(batch, 5, 8, 128, device=where, dtype=dtype)
    k, v = torch.randn(2, batch, keys, 2, 128, device=where, dtype=dtype)
    lens = ints([keys - 100 - 7 * index for index in range(batch)], where)
    if storage == "heads first":
        k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))

    def first_sequence(sequences, tokens):
        caches, table = (k[:sequences], v[:sequences]), {}
        if storage == "paged":
            caches = k.view(-1, 16, 2, 128), v.view(-1, 16, 2, 128)
            table = {"page_table": ints(range(sequences * keys // 16), where).view(sequences, -1)}
        options = {"cache_seqlens": lens[:sequences], "causal": True, "num_splits": 1, "return_softmax_lse": True}
        options |= in_version_2(table) if module is fa2 else table
        out, lse, *_ = module.flash_attn_with_kvcache(q[:sequences, -tokens:], *caches, **options)
        return out[0, -1:], lse[0].T[-1:].contiguous()

    alone = first_sequence(1, 1)
    oracle.assert_matches(*alone, q[0, -1:], k[0, : keys - 100], v[0, : keys - 100])
    assert_same_bits(first_sequence(batch, 1), alone)
    assert_same_bits(first_sequence(batch, 5), alone)
