"""The Hopper kernel for small calls and short sequences: emulated, and on a GPU."""

import calls
import checks
import pytest
import torch
from calls import Geometry
from conftest import Backend
from offline import absent_gpu

import rapt
from rapt.kernels.hopper.whole_k import config as hopper_whole_k
from rapt.kernels.hopper.whole_k import heuristics
from rapt.problem.hardware import TARGETS


@pytest.fixture
def whole_k(hopper, crowding):
    return hopper._replace(name="hopper.whole_k")


def sequences(backend, lengths, dim):
    return calls.random_sequences(lengths, backend.device, Geometry(3, 1, dim))


@pytest.mark.parametrize("lengths", [(77, 330), (30, 9), (2, 130)], ids=str)
def test_causal(whole_k, lengths):
    checks.check(whole_k, calls.dense(sequences(whole_k, [lengths], 128)), causal=True)


@pytest.mark.parametrize(("dim", "lookahead"), [(256, 2), (80, 1), (64, 0)])
def test_options_at_each_lookahead(whole_k, dim, lookahead, monkeypatch):
    monkeypatch.setattr(hopper_whole_k, "_TILES", [hopper_whole_k.Tile(lookahead)])
    call = calls.dense(sequences(whole_k, [(25, 460)] * 2, dim), "bhsd")
    for name in "kv":
        call.arguments[name][:, :, :135] = torch.nan  # left of every row's window
    checks.check(whole_k, call, window=(300, 7), softcap=5.0, sinks=torch.randn(3, device=whole_k.device))


RAGGED = [(1, 1), (37, 37), (0, 5), (3, 150), (43, 9), (2, 0), (22, 130)]
STORAGES = {
    "packed": calls.varlen,
    "gaps": lambda sequences: calls.varlen(sequences, gap=23, head=30, tail=50),
    "padded": lambda sequences: calls.dense(sequences, pad=5),
}


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(("dim", "options"), [(128, {"causal": True}), (80, {"window": (20, 7)})])
def test_lengths_on_the_device(whole_k, storage, dim, options):
    checks.check(whole_k, STORAGES[storage](sequences(whole_k, RAGGED, dim)), **options)


@pytest.mark.parametrize("crowding", [True], ids=["crowded"], indirect=True)
@pytest.mark.parametrize("storage", STORAGES)
def test_causal_heads_with_their_own_keys(whole_k, storage):
    """These take longer blocks, with one buffer of keys."""
    lengths = [(1, 1), (150, 290), (0, 5), (70, 333), (66, 64)]
    call = STORAGES[storage](calls.random_sequences(lengths, whole_k.device, Geometry(1, 1, 128)))
    checks.check(whole_k, call, causal=True)


def test_dropout_does_not_follow_the_blocks(whole_k):
    call = calls.varlen(sequences(whole_k, [(37, 137), (70, 9)], 128))
    checks.check_dropout(whole_k.name, call)


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "pipeline"),
    [
        (4, 2048, 2048, "hopper.whole_k"),
        (300, 30_000, 30_000, "hopper.whole_k"),
        (4, 32_768, 32_768, "hopper.forward"),
        (16, 32, 32_768, "hopper.forward"),
        # One request of few queries may have nearly all the keys.
        (4, 3500, 1 << 20, "hopper.forward"),
        (4, 3500, 8192, "hopper.forward"),
    ],
)
def test_it_takes_packed_calls_of_short_sequences(batch, queries, keys, pipeline):
    q, k = (torch.empty(rows, 4, 128, dtype=torch.bfloat16, device="meta") for rows in (queries, keys))
    offsets = torch.empty(batch + 1, dtype=torch.int32, device="meta")
    assert rapt.explain(rapt.varlen_attention, q, k, k, offsets, offsets, target="sm90").pipeline == pipeline


@pytest.mark.parametrize(
    ("mean", "dim", "pipeline"),
    [
        (320, 128, "hopper.whole_k"),
        (1000, 128, "hopper.forward"),
        (1000, 64, "hopper.whole_k"),
        (3000, 64, "hopper.forward"),
    ],
)
def test_it_takes_longer_documents_if_heads_are_narrow(mean, dim, pipeline):
    q = torch.empty(200 * mean, 16, dim, dtype=torch.bfloat16, device="meta")
    offsets = torch.empty(201, dtype=torch.int32, device="meta")
    report = rapt.explain(rapt.varlen_attention, q, q, q, offsets, offsets, causal=True, target="sm90")
    assert report.pipeline == pipeline


def test_it_leaves_padded_calls_whose_one_request_could_need_splitting():
    q, lens = torch.empty(2, 8192, 1, 128, dtype=torch.bfloat16, device="meta"), calls.ints([1, 1], "meta")
    assert rapt.explain(rapt.attention, q, q, q, q_lens=lens, causal=True, target="sm90").pipeline == "hopper.forward"


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("causal", [False, True])
def test_many_waves_of_tiles(causal):
    backend = Backend("hopper.whole_k", torch.device("cuda"))
    checks.check(backend, calls.dense(sequences(backend, [(3001, 3001)] * 3, 128)), causal=causal)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_many_short_sequences(storage, dim):
    backend = Backend("hopper.whole_k", torch.device("cuda"))
    checks.check(backend, STORAGES[storage](sequences(backend, RAGGED * 60, dim)), causal=True)


@pytest.mark.gpu
@pytest.mark.hopper
def test_many_documents_whose_heads_have_their_own_keys():
    lengths = [(length, length) for length in (700, 1, 130, 64, 333, 17)] * 30
    call = calls.varlen(calls.random_sequences(lengths, "cuda", Geometry(2, 2, 128)))
    checks.check(Backend("hopper.whole_k", torch.device("cuda")), call, causal=True)


@pytest.mark.parametrize(
    ("batch", "length", "pipeline"),
    [
        (1, 512, "hopper.whole_k"),
        (8, 512, "hopper.forward"),
        (4096, 49, "hopper.whole_k"),
        (4096, 150, "hopper.whole_k"),  # 128-row tiles would be mostly padding
        (4096, 256, "hopper.forward"),
    ],
)
def test_it_takes_small_dense_calls_and_short_sequences(batch, length, pipeline):
    q = torch.empty(batch, length, 8, 128, dtype=torch.bfloat16, device="meta")
    report = rapt.explain(rapt.attention, q, q, q, target="sm90")
    assert (report.pipeline, report.backward_pipeline) == (pipeline, "hopper.backward")


@pytest.mark.offline
@pytest.mark.parametrize(
    ("storage", "length", "dim", "programs"),
    [("packed", 40, 128, 4), ("packed", 130, 128, 3), ("padded", 40, 64, 4), ("gaps", 40, 256, 2)],
)
def test_an_sm_holds_several_programs_of_a_crowded_call(storage, length, dim, programs):
    call = STORAGES[storage](calls.random_sequences([(length, length)] * 300, "cpu", Geometry(1, 1, dim)))
    with absent_gpu("sm90", lambda launch: launch.function == "hopper_whole_k") as launches:
        call.fn(**call.arguments, causal=True, return_lse=True)
    (launch,) = (launch for launch in launches if launch.function == "hopper_whole_k")
    assert launch.spilled_bytes == 0 and set(launch.barriers_are_live) == {True}
    assert min(65536 // (128 * launch.registers), TARGETS["sm90"].shared_bytes // launch.shared_bytes) == programs


@pytest.mark.parametrize("crowding", [True], ids=["crowded"], indirect=True)
@pytest.mark.parametrize(
    ("storage", "geometry", "options", "go_first"),
    [
        ("packed", Geometry(1, 1, 128), {"causal": True}, True),
        ("gaps", Geometry(4, 2, 80), {"window": (100, 70), "softcap": 5.0}, False),
    ],
)
def test_long_requests_go_to_the_forward_kernel(whole_k, storage, geometry, options, go_first, monkeypatch):
    monkeypatch.setitem(heuristics._LONG_KEYS, 128, 100 if go_first else 50)
    monkeypatch.setattr(heuristics, "long_requests_go_first", lambda problem: go_first)
    lengths = [(3, 5), (0, 200), (270, 270), (9, 0), (1, 140), (20, 30)] * (100 if whole_k.on_gpu else 1)
    call = STORAGES[storage](calls.random_sequences(lengths, whole_k.device, geometry))
    checks.check(whole_k, call, **options, sinks=torch.randn(geometry.heads, device=whole_k.device))


def test_programs_find_their_requests_among_more_than_a_warp_tries_at_once(hopper):
    lengths = [(70, 9)] + [(0, 0)] * 31 + [(2, 3), (0, 4), (5, 1), (1, 7)]
    call = calls.varlen(
        calls.random_sequences(lengths * (40 if hopper.on_gpu else 1), hopper.device, Geometry(1, 1, 128))
    )
    checks.check(hopper._replace(name="hopper.whole_k"), call, causal=True)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("go_first", [False, True])
def test_one_long_sequence_among_many_tiny_ones(go_first, monkeypatch):
    monkeypatch.setattr(heuristics, "long_requests_go_first", lambda problem: go_first)
    lengths = [(8, 8)] * 700 + [(5000, 5000)] + [(3, 3)] * 50
    sequences = calls.random_sequences(lengths, "cuda", Geometry(1, 1, 128))
    sequences[700] = calls.saturate(sequences[700], 18)
    checks.check(Backend("hopper.whole_k", torch.device("cuda")), calls.varlen(sequences), causal=True)


@pytest.mark.offline
@pytest.mark.parametrize(
    ("tokens", "options", "kernels"),
    [
        (8_000, {}, ["hopper_whole_k", "hopper_forward"]),
        (20_000, {}, ["hopper_forward", "hopper_whole_k"]),
        (20_000, {"window": (256, 0)}, ["hopper_whole_k"]),
    ],
)
def test_a_crowded_packed_call_is_ready_for_long_requests(tokens, options, kernels):
    q = torch.empty(tokens, 16, 128, dtype=torch.bfloat16, device="meta")
    offsets = torch.empty(301, dtype=torch.int32, device="meta")
    with absent_gpu("sm90", lambda launch: False) as launches:
        rapt.varlen_attention(q, q, q, offsets, offsets, **options)
    assert [launch.function for launch in launches] == kernels


@pytest.mark.offline
def test_the_forward_kernel_finds_long_requests_without_spilling():
    call = STORAGES["gaps"](calls.random_sequences([(40, 40)] * 300, "cpu", Geometry(1, 1, 128)))
    with absent_gpu("sm90", lambda launch: launch.function == "hopper_forward") as launches:
        call.fn(**call.arguments, causal=True, return_lse=True)
    (launch,) = (launch for launch in launches if launch.function == "hopper_forward")
    assert launch.spilled_bytes == 0 and set(launch.barriers_are_live) == {True}
