"""`rapt.paged_attention`: page sizes, cache layouts, mixes of prefill and decode, and unused cache memory."""

import math

import calls
import interpreter
import pytest
import torch
from checks import assert_right, assert_rows_are, check, run

import rapt


def test_mixed_prefill_and_decode(backend):
    check(backend, calls.paged(calls.ragged(backend), tail=3), causal=True)


def test_prefill_without_a_mask(backend):
    check(backend, calls.paged(calls.ragged(backend)))


def test_decode(backend):
    check(backend, calls.paged(calls.decodes(backend), decode=True), causal=True)


@pytest.mark.parametrize("page_size", [48, 256])
def test_pages_of_whole_multiples_of_16(backend, page_size):
    edges = calls.random_sequences([(2, page_size + step) for step in (-1, 0, 1)], backend.device)
    check(backend, calls.paged(calls.ragged(backend) + edges, page_size), causal=True)


@pytest.mark.parametrize("page_size", [1, 7])
def test_other_page_sizes(backend, page_size):
    check(backend, calls.paged(calls.ragged(backend), page_size), causal=True)


def test_other_engines_cache_layouts_are_views(backend):
    call = calls.paged(calls.random_sequences([(1, 50), (20, 70)], backend.device))
    k, v = call.arguments["k_cache"], call.arguments["v_cache"]

    def heads_first(cache):
        return cache.transpose(-2, -3).contiguous().transpose(-2, -3)

    for k_cache, v_cache in (
        (heads_first(k), heads_first(v)),
        (heads_first(k), v),
        torch.stack([k, v], dim=1).unbind(1),
        heads_first(torch.stack([k, v], dim=1)).unbind(1),
        torch.stack([k, v], dim=3).unbind(3),
    ):
        with interpreter.two_workers(backend):
            check(backend, call.replace(k_cache=k_cache, v_cache=v_cache), causal=True)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_page_tails_never_leak_in(backend, poison):
    keys = [1, 13, 17, 65]
    call = calls.paged(calls.ramps([(1, n) for n in keys], backend.device), decode=True, fill=poison)
    out, lse = run(backend, call, causal=True)
    assert_rows_are(out, [0, 6, 8, 32])
    assert_rows_are(lse, [math.log(n) for n in keys])


@pytest.mark.parametrize("width", [3, 512])  # a wide table invites splits that have no keys
def test_padded_request_of_length_0(backend, width):
    call = calls.paged(calls.ramps([(1, 5), (1, 17), (1, 33), (1, 0)], backend.device), decode=True, width=width)
    out, lse = run(backend, call, causal=True)
    assert_rows_are(out, [2, 8, 16, 0])
    assert_rows_are(lse, [math.log(5), math.log(17), math.log(33), -math.inf])


def test_spare_table_entries_may_hold_anything(backend):
    call = calls.paged(calls.random_sequences([(1, 16), (5, 33), (1, 0)], backend.device), width=12)
    table = call.arguments["page_table"]
    for spare in (-1, 2**31 - 1):
        check(backend, call.replace(page_table=table.where(table != 0, spare)), causal=True)


def test_table_with_no_spare_entry(backend):
    check(backend, calls.paged(calls.random_sequences([(9, 48), (1, 48)], backend.device), width=3), causal=True)


def test_requests_share_a_prefix(backend):
    first, second = calls.random_sequences([(5, 70), (3, 40)], backend.device)
    second.k[:32], second.v[:32] = first.k[:32], first.v[:32]
    call = calls.paged([first, second])
    call.arguments["page_table"][1, :2] = call.arguments["page_table"][0, :2]
    check(backend, call, causal=True)


def test_few_tokens_in_a_large_padded_buffer(backend):
    tail = 244 if backend.interpreted else 2036
    check(backend, calls.paged(calls.random_sequences([(6, 40), (6, 6)], backend.device), tail=tail), causal=True)


def test_as_many_tokens_as_requests_is_not_decode(backend):
    lengths = [(0, 4), (3, 9), (0, 2), (1, 20)]
    check(backend, calls.paged(calls.random_sequences(lengths, backend.device)), causal=True)


@pytest.mark.parametrize("batch", [300, 600])
def test_more_requests_than_one_planner_block(backend, batch):
    # Most have no query in the interpreter, which spends milliseconds on each tile.
    spacing = 23 if backend.interpreted else 1
    keys = torch.randint(3, 70, (batch,)).tolist()
    lengths = [(0 if index % spacing else 1 + index % 3, n) for index, n in enumerate(keys)]
    lengths[-2:] = [(70, 90), (1, 1500)]
    check(backend, calls.paged(calls.random_sequences(lengths, backend.device)), causal=True)


def test_batch_of_no_requests(general_backend):
    call = calls.paged(calls.random_sequences([(1, 3)], general_backend.device), decode=True)
    empty = call.replace(**{name: call.arguments[name][:0] for name in ("q", "page_table", "kv_lens")})
    out, lse = run(general_backend, empty, causal=True)
    assert (out.shape, lse.shape) == ((0, 4, 64), (0, 4))


def test_table_of_no_pages(general_backend):
    call = calls.paged(calls.random_sequences([(1, 0)] * 2, general_backend.device), decode=True)
    check(general_backend, call.replace(page_table=call.arguments["page_table"][:, :0]), causal=True)


def test_a_query_in_two_parts(general_backend):
    call = calls.paged(calls.random_sequences([(1, 70), (20, 33)], general_backend.device, sharpness=4), tail=1)
    q = call.arguments["q"]
    split = call.replace(q=q[..., :40].clone(), q_rope=q[..., 40:].transpose(0, 1).contiguous().transpose(0, 1))
    assert_right(call, *run(general_backend, split, causal=True), causal=True)


@pytest.mark.parametrize(
    ("q_rope", "words"),
    [
        ((3, 4, 8), "together have"),
        ((2, 4, 24), "q_rope has shape"),
        ((3, 4, 0), "q_rope has shape"),
        ((3, 24), "q_rope"),
    ],
)
def test_a_second_part_that_does_not_fit(q_rope, words):
    call = calls.paged(calls.random_sequences([(3, 20)], "cpu"))
    with pytest.raises(ValueError, match=words):
        rapt.paged_attention(
            **call.replace(q=call.arguments["q"][..., :40], q_rope=torch.zeros(q_rope).half()).arguments
        )


def test_plain_call():
    call = calls.paged(calls.random_sequences([(1, 8), (1, 40)], "cpu"), decode=True)
    assert_right(call, rapt.paged_attention(*call.arguments.values()), None)


def test_pages_past_a_top_left_band_are_never_read(backend):
    call = calls.paged(calls.random_sequences([(20, 300), (1, 40)], backend.device))
    table = call.arguments["page_table"].clone()
    table[0, 2:] = table[1, 1:] = 0  # the page of NaN
    check(backend, call.replace(page_table=table), causal=True, align="top_left")
