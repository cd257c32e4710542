"""`rapt.attention`: layouts, lengths and the edges of tiles."""

import math

import calls
import pytest
import torch
from checks import assert_right, assert_rows_are, assert_same_bits, check, run

import rapt


def test_layouts(backend):
    # Equal axes would hide a mix-up of two of them.
    sequences = calls.random_sequences([(48, 80)] * 3, backend.device)
    for layout in ("bshd", "bhsd", "sbhd"):
        check(backend, calls.dense(sequences, layout), causal=True)


def test_lengths_mark_right_padding(backend):
    sequences = calls.ragged(backend)
    for layout, pad in (("bshd", 0), ("bhsd", 3), ("sbhd", 5)):
        check(backend, calls.dense(sequences, layout, pad=pad), causal=True)


@pytest.mark.parametrize("given", ["q_lens", "kv_lens"])
def test_lengths_of_one_side_only(general_backend, given):
    lengths = [(n, 40) if given == "q_lens" else (40, n) for n in (40, 0, 17)]
    call = calls.dense(calls.random_sequences(lengths, general_backend.device), pad=0)
    check(general_backend, call.replace(**{"kv_lens" if given == "q_lens" else "q_lens": None}), causal=True)


@pytest.mark.parametrize("causal", [False, True])
def test_tile_edges(backend, causal):
    if backend.interpreted:
        lengths = [(63, 63), (64, 64), (65, 65), (1, 127), (31, 128), (33, 129), (129, 31)]
    else:
        edges = [1, 63, 64, 65, 127, 128, 129, 255, 256, 257]
        lengths = [(queries, keys) for queries in edges for keys in edges]
    for pair in lengths:
        check(backend, calls.dense(calls.random_sequences([pair] * 2, backend.device)), causal=causal)


def test_plain_call_makes_its_own_output_and_workspace(backend):
    call = calls.dense(calls.random_sequences([(48, 80)] * 2, backend.device), "bhsd")
    before = {name: call.arguments[name].clone() for name in "qkv"}
    out = rapt.attention(**call.arguments, pipeline=backend.name)
    assert_right(call, out, None)
    for name, tensor in before.items():
        assert_same_bits(call.arguments[name], tensor, f"{name} before and after")


def test_default_layout_and_pipeline():
    call = calls.dense(calls.random_sequences([(5, 9)] * 2, "cpu"))
    assert_right(call, *rapt.attention(*(call.arguments[name] for name in "qkv"), return_lse=True))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 7), (2, 0, 7), (2, 5, 0), (0, 0, 0)])
def test_empty_tensors(general_backend, batch, queries, keys):
    q, k, v = (
        torch.ones(batch, rows, heads, 64, dtype=torch.float16, device=general_backend.device)
        for rows, heads in ((queries, 4), (keys, 2), (keys, 2))
    )
    out, lse = run(general_backend, calls.Call(rapt.attention, {"q": q, "k": k, "v": v}, [], []), causal=True)
    assert (out.shape, lse.shape) == (q.shape, q.shape[:-1])
    assert_rows_are(out, 0)
    assert_rows_are(lse, -math.inf)


def test_a_batch_mate_of_nans_changes_nothing(backend):
    sequences = calls.random_sequences([(21, 21)] * 3, backend.device)
    for tensor in sequences[1]:
        tensor.fill_(math.nan)
    call = calls.dense(sequences)
    assert_right(call, *run(backend, call), only=[0, 2])
