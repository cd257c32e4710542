"""Few queries over many keys, which kernels split among workers and merge again."""

import math

import calls
import torch
from checks import assert_rows_are, check, run


def long_enough(backend):
    return 2100 if backend.interpreted else 9000


def test_peaked_scores(backend):
    """One key outweighs all others, so a part merged with the wrong weight shows."""
    keys = long_enough(backend)
    places = [0, keys // 2, keys - 1]
    (sequence,) = calls.random_sequences([(1, keys)], backend.device, sharpness=1)
    for head, place in enumerate(places):
        sequence.k[place, head // 2] = 4 * sequence.q[0, head]
    check(backend, calls.paged([sequence], decode=True), causal=True)


def test_parts_of_comparable_weight(backend):
    sequences = calls.random_sequences([(3, long_enough(backend))], backend.device, sharpness=4)
    for store in (calls.dense, calls.varlen, calls.paged):
        check(backend, store(sequences), causal=True)


def test_one_long_request_among_short_ones(backend):
    lengths = [(1, 3), (40, 40), (2, long_enough(backend)), (1, 0), (1, 130)]
    check(backend, calls.paged(calls.random_sequences(lengths, backend.device)), causal=True)


def test_long_window(backend):
    keys = long_enough(backend)
    call = calls.paged(calls.random_sequences([(2, keys + 500)], backend.device))
    check(backend, calls.without_old_pages(call, keys), causal=True, window=(keys, 0))


def test_a_sink_counts_once(backend):
    for keys in (1024, long_enough(backend)):
        (sequence,) = calls.random_sequences([(1, keys)], backend.device, sharpness=0)
        sequence.v[:] = 1
        sinks = torch.full((4,), math.log(keys), device=backend.device)
        out, lse = run(backend, calls.paged([sequence]), causal=True, sinks=sinks)
        assert_rows_are(out, 0.5)
        assert_rows_are(lse, math.log(2 * keys))


def test_parts_stay_in_fp32_until_merged(backend):
    """The halves nearly cancel: rounding each part's output to fp16 would lose all that is left."""
    (sequence,) = calls.random_sequences([(1, 2048)], backend.device, sharpness=0)
    sequence.v[:1024], sequence.v[1024:] = 1024, -1024
    sequence.v[:1024:4] += 1
    out, _ = run(backend, calls.paged([sequence], decode=True), causal=True)
    torch.testing.assert_close(out, torch.full_like(out, 0.125), rtol=0, atol=0.005)
