"""Offsets, lengths and page tables: any integer type and stride, and contents that cannot be trusted."""

import bounds
import calls
import interpreter
import pytest
import torch
from checks import assert_right, check, run

import rapt

HUGE = 2**31 - 1


def with_metadata(call, convert):
    integers = {name: x for name, x in call.arguments.items() if isinstance(x, torch.Tensor) and x.dtype == torch.int32}
    return call.replace(**{name: convert(x) for name, x in integers.items()})


def three_calls(sequences, **placement):
    return {
        "dense": calls.dense(sequences, pad=1, **placement),
        "varlen": calls.varlen(sequences, gap=1, **placement),
        "paged": calls.paged(sequences, **placement),
    }


def test_strided_int64_page_tables(backend):
    check(backend, with_metadata(calls.paged(calls.ragged(backend)), calls.strided_int64), causal=True)


@pytest.mark.parametrize("kind", ["dense", "varlen"])
def test_strided_int64_offsets_and_lengths(general_backend, kind):
    call = three_calls(calls.ragged(general_backend))[kind]
    check(general_backend, with_metadata(call, calls.strided_int64), causal=True)


def test_int32_metadata_sliced_from_larger_buffers(general_backend):
    def sliced(tensor):
        return torch.cat([tensor[..., :1], tensor], dim=-1)[..., 1:]

    check(general_backend, with_metadata(calls.paged(calls.ragged(general_backend)), sliced), causal=True)


def between(tensor, value):
    """The same values, with as much memory again on each side that holds `value`."""
    return torch.stack([torch.full_like(tensor, value), tensor, torch.full_like(tensor, value)])[1]


BAD_LENGTHS = [[20, -1, 9], [20, 500, 9], [20, HUGE, 9], [20, -HUGE - 1, 9]]
BAD_OFFSETS = [[0, 30, 10, 40], [-20, 5, 25, 40], [0, 20, 45, 90], [0, HUGE, -HUGE - 1, HUGE], [0, 40, 0, 40]]
FAULTS = {
    "dense": {"q_lens": BAD_LENGTHS, "kv_lens": BAD_LENGTHS},
    "varlen": {"q_lens": BAD_LENGTHS, "kv_lens": BAD_LENGTHS, "q_offsets": BAD_OFFSETS, "kv_offsets": BAD_OFFSETS},
    "paged": {
        "kv_lens": BAD_LENGTHS,
        "q_offsets": BAD_OFFSETS,
        "page_table": [[[1, 2, 0], [page, page, 0], [3, 0, 0]] for page in (-1, -3, 8, 11, HUGE)],
    },
}
LENGTHS = [(20, 20), (17, 17), (9, 9)]  # in a cache of 8 pages


@pytest.mark.parametrize("kind", FAULTS)
def test_bad_metadata_stays_inside_the_tensors(backend, kind):
    """V is 1 inside its tensor and 1,000 around it, so a stray read shows; `run` has guards for stray writes."""
    sequences = calls.random_sequences(LENGTHS, backend.device, calls.lean(backend), sharpness=0)
    for _, _, v in sequences:
        v[:] = 1
    call = three_calls(sequences, fill=0)[kind]
    k, v = ("k_cache", "v_cache") if kind == "paged" else ("k", "v")
    call = call.replace(**{k: between(call.arguments[k], 0), v: between(call.arguments[v], 1000)})
    for name, faults in FAULTS[kind].items():
        for values in faults:
            with bounds.enforced(), interpreter.two_workers(backend):
                out, _ = run(backend, call.replace(**{name: calls.ints(values, backend.device)}), causal=True)
            assert not (out.abs() > 1.01).any(), f"{name} = {values} read outside V"


def test_one_bad_request_leaves_the_others_right(backend):
    call = calls.paged(calls.random_sequences(LENGTHS, backend.device))
    table = call.arguments["page_table"].clone()
    table[1] = HUGE
    for fault in ({"page_table": table}, {"kv_lens": calls.ints([20, HUGE, 9], backend.device)}):
        assert_right(call, *run(backend, call.replace(**fault), causal=True), only=[0, 2], causal=True)


@pytest.mark.parametrize("kind", FAULTS)
def test_rapt_check_names_the_bad_tensor(torch_backend, kind, monkeypatch):
    monkeypatch.setenv("RAPT_CHECK", "1")
    call = three_calls(calls.random_sequences(LENGTHS, torch_backend.device))[kind]
    check(torch_backend, call, causal=True)
    for name, faults in FAULTS[kind].items():
        for values in faults:
            with pytest.raises(ValueError, match=name):
                call.fn(**call.arguments | {name: calls.ints(values, torch_backend.device)})


def test_rapt_check_names_the_bad_entry(monkeypatch):
    monkeypatch.setenv("RAPT_CHECK", "1")
    call = calls.paged(calls.random_sequences(LENGTHS, "cpu"))
    table = call.arguments["page_table"]
    table[2, 1] = -1  # past the request's length, and so no fault
    plan = rapt.plan_paged(**call.arguments)
    table[1, 0] = 77
    entry = r"page_table\[1, ?0\].*77"
    with pytest.raises(ValueError, match=entry):
        rapt.paged_attention(**call.arguments)
    with pytest.raises(ValueError, match=entry):
        plan.refresh()
    new = torch.zeros(46, 2, 64, dtype=torch.float16)
    with pytest.raises(ValueError, match=entry):
        rapt.append_kv(new, new, **{name: value for name, value in call.arguments.items() if name != "q"})


def test_rapt_check_finds_more_new_tokens_than_the_tree_has_columns(monkeypatch):
    monkeypatch.setenv("RAPT_CHECK", "1")
    call = calls.paged(calls.random_sequences([(2, 9), (5, 9)], "cpu"))
    with pytest.raises(ValueError, match="tree_mask"):
        rapt.paged_attention(**call.arguments, tree_mask=torch.ones(7, 4, dtype=torch.bool))


def test_a_pool_of_no_pages_is_never_read(general_backend):
    call = calls.paged(calls.random_sequences([(2, 5), (70, 200)], general_backend.device))
    empty = {
        name: call.arguments[name].new_empty(0, *call.arguments[name].shape[1:]) for name in ("k_cache", "v_cache")
    }
    out, _ = run(general_backend, call.replace(**empty))
    assert (out == 0).all()


def test_no_request_reads_no_slope(general_backend):
    q, none = torch.ones(1, 2, 64, device=general_backend.device).half(), calls.ints([0], general_backend.device)
    slopes = rapt.alibi_slopes(2, device=q.device)
    out = rapt.varlen_attention(q, q, q, none, none, alibi_slopes=slopes, pipeline=general_backend.name)
    assert (out == 0).all()
