"""`rapt.varlen_attention`: packed sequences, and the rows between and around them."""

import math
from types import SimpleNamespace

import calls
import pytest
import torch
from checks import assert_right, assert_rows_are, check, run

import rapt


@pytest.fixture
def backend(unpaged_backend):
    return unpaged_backend


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences(backend, causal):
    check(backend, calls.varlen(calls.ragged(backend)), causal=causal)


def test_rows_outside_the_offsets_are_padding(backend):
    sequences = calls.random_sequences([(3, 3), (5, 5)], backend.device)
    for head, tail in ((0, 2), (7, 0), (130, 300)):
        check(backend, calls.varlen(sequences, head=head, tail=tail), causal=True)


def test_lengths_leave_gaps(backend):
    check(backend, calls.varlen(calls.ragged(backend), gap=3, tail=2), causal=True)
    wide_gaps = calls.varlen(calls.random_sequences([(5, 70), (0, 0), (9, 3)], backend.device), gap=200, head=1)
    check(backend, wide_gaps, causal=True)


def test_empty_sequences(backend):
    for lengths in (
        [(0, 7), (5, 5), (3, 0), (0, 0)],
        [(0, 4), (1, 9), (0, 2), (1, 20)],  # at most one query each is not one query each
        [(0, 3), (0, 0)],
    ):
        check(backend, calls.varlen(calls.random_sequences(lengths, backend.device), tail=2), causal=True)


def test_empty_tensors(general_backend):
    for lengths in ([(0, 4), (0, 1)], [(3, 0), (2, 0)]):
        check(general_backend, calls.varlen(calls.random_sequences(lengths, general_backend.device)), causal=True)


def assert_no_sequences_give_zeros(backend, **options):
    call, nothing = calls.varlen(calls.random_sequences([(3, 3)], backend.device)), calls.ints([0], backend.device)
    out, lse = run(backend, call.replace(q_offsets=nothing, kv_offsets=nothing, **options), causal=True)
    assert_rows_are(out, [0] * 3)
    assert_rows_are(lse, [-math.inf] * 3)


@pytest.mark.parametrize("quantize", [None, "qkv"])
def test_batch_of_no_sequences(general_backend, quantize):
    assert_no_sequences_give_zeros(general_backend, quantize=quantize)


@pytest.mark.parametrize("quantize", [None, "qkv"])
def test_batch_of_no_sequences_on_an_h100(hopper, quantize):
    """By the default pipeline. Hopper's whole-K kernel would have no program to clear the padding."""
    x, nothing = torch.ones(3, 4, 64, dtype=torch.float16, device=hopper.device), calls.ints([0], hopper.device)
    options = {"out": x.clone(), "quantize": quantize, "return_lse": True}
    out, lse = rapt.varlen_attention(x, x, x, nothing, nothing, **options)
    assert not out.any() and lse.isneginf().all()


def test_batch_of_no_sequences_with_whole_k(kernel_device):
    backend = SimpleNamespace(name="portable.whole_k", device=kernel_device)
    assert_no_sequences_give_zeros(backend)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_neighbouring_sequences_never_leak_in(backend, poison):
    sequences = calls.random_sequences([(4, 4), (21, 21), (30, 150), (3, 70), (9, 9)], backend.device)
    for index in (0, 2, 4):
        for tensor in sequences[index]:
            tensor.fill_(poison)
    call = calls.varlen(sequences)
    assert_right(call, *run(backend, call), only=[1, 3])


@pytest.mark.parametrize("batch", [300, 600])
def test_more_sequences_than_one_planner_block(backend, batch):
    # Most are empty in the interpreter, which spends milliseconds on each tile.
    spacing = 23 if backend.interpreted else 1
    lengths = torch.randint(0, 40, (batch, 2)).tolist()
    lengths = [pair if index % spacing == 0 else (0, 1) for index, pair in enumerate(lengths)]
    lengths[-1] = (70, 90)
    check(backend, calls.varlen(calls.random_sequences(lengths, backend.device), tail=1), causal=True)


def test_plain_call():
    call = calls.varlen(calls.random_sequences([(3, 8), (6, 6)], "cpu"), tail=2)
    assert_right(call, rapt.varlen_attention(*call.arguments.values()), None)
