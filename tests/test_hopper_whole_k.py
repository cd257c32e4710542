"""The Hopper kernel for small calls: emulated, and on a GPU."""

import calls
import checks
import pytest
import torch
from calls import Geometry
from conftest import Backend

import rapt
from rapt.pipelines import hopper_whole_k


@pytest.fixture
def whole_k(hopper):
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


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "pipeline"),
    [(4, 2048, 2048, "hopper.whole_k"), (4, 4096, 4096, "hopper.forward"), (16, 32, 32768, "hopper.forward")],
)
def test_it_takes_packed_calls_unless_one_request_could_need_splitting(batch, queries, keys, pipeline):
    q, k = (torch.empty(rows, 4, 128, dtype=torch.bfloat16, device="meta") for rows in (queries, keys))
    offsets = torch.empty(batch + 1, dtype=torch.int32, device="meta")
    assert rapt.explain(rapt.varlen_attention, q, k, k, offsets, offsets, target="sm90").pipeline == pipeline


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("causal", [False, True])
def test_many_waves_of_tiles(causal):
    backend = Backend("hopper.whole_k", torch.device("cuda"))
    checks.check(backend, calls.dense(sequences(backend, [(3001, 3001)] * 3, 128)), causal=causal)


@pytest.mark.parametrize(("batch", "pipeline"), [(1, "hopper.whole_k"), (8, "hopper.forward")])
def test_it_takes_the_calls_that_leave_the_gpu_underfilled(batch, pipeline):
    q = torch.empty(batch, 512, 8, 128, dtype=torch.bfloat16, device="meta")
    report = rapt.explain(rapt.attention, q, q, q, target="sm90")
    assert (report.pipeline, report.backward_pipeline) == (pipeline, "hopper.backward")
