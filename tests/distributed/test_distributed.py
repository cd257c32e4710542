"""`rapt.distributed`, in processes that talk over loopback. A CPU world starts once and runs all of the checks."""

import itertools
import multiprocessing
import sys
import time
from contextlib import contextmanager
from multiprocessing.connection import wait
from unittest import mock

import context_parallel_checks
import distributed_checks
import pytest
import torch
import torch.distributed as dist

import rapt
from rapt.distributed.blocks import blocks
from rapt.distributed.ranks import Ranks, exchange_device, sending_device
from rapt.distributed.stripes import striped_blocks
from rapt.problem.spec import Window

CHECKS = list(distributed_checks.CHECKS.items())
WORLDS = [
    pytest.param((2, "gloo", "cpu"), CHECKS, id="2-gloo", marks=pytest.mark.xdist_group("two ranks")),
    pytest.param((4, "gloo", "cpu"), CHECKS, id="4-gloo", marks=pytest.mark.xdist_group("four ranks")),
    # On a GPU most checks compile kernels of their own, which would take one world minutes.
    *(
        pytest.param((2, backend, "cuda"), CHECKS[share::6], id=f"2-{backend}-cuda-{share}", marks=pytest.mark.gpu)
        for backend in ("gloo", "nccl")
        for share in range(6)
    ),
]


@pytest.mark.training
@pytest.mark.parametrize(("world", "checks"), WORLDS)
def test_every_rank_passes_every_check(world, checks, tmp_path, monkeypatch):
    run_world(world, dict(checks), tmp_path, monkeypatch)


@pytest.mark.training
@pytest.mark.parametrize("size", [2, 4])
def test_models_train_as_in_one_process(size, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    run_world((size, "gloo", "cpu"), context_parallel_checks.CHECKS, tmp_path, monkeypatch)


def run_world(world, checks, tmp_path, monkeypatch):
    size, backend, device_type = world
    if backend == "nccl" and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    context = multiprocessing.get_context("forkserver" if device_type == "cpu" else "spawn")
    # Imports would take the ranks longer than their checks.
    context.set_forkserver_preload(["torch._dynamo", "rapt", "transformers.models.llama.modeling_llama"])
    ranks = [
        context.Process(target=distributed_checks.run_rank, args=(r, *world, checks, tmp_path)) for r in range(size)
    ]
    deadline = time.monotonic() + (140 if device_type == "cuda" else 240)
    try:
        for rank in ranks:
            rank.start()
        while time.monotonic() < deadline and not any(rank.exitcode for rank in ranks):
            running = [rank.sentinel for rank in ranks if rank.exitcode is None]
            if not running:
                break
            wait(running, timeout=1)
    finally:
        for rank in ranks:
            if rank.is_alive():
                rank.kill()
                rank.join()

    failures = sorted(tmp_path.glob("failure.*"), key=lambda path: path.stat().st_mtime_ns)
    assert not failures, failures[0].read_text()
    expected = {f"{name}.{rank}" for name in checks for rank in range(size)}
    assert expected - {path.name for path in tmp_path.iterdir()} == set()
    assert [rank.exitcode for rank in ranks] == [0] * size


def visible(rows, keys, left, right):
    ahead = keys - rows[:, None]
    return (ahead >= -(99 if left is None else left)) & (ahead <= (99 if right is None else right))


@pytest.mark.parametrize(("size", "chunk"), [(1, 2), (2, 3), (3, 1)])
def test_blocks_cover_each_visible_pair_once(size, chunk):
    pieces = torch.arange(2 * size * chunk).view(-1, chunk)
    positions = [pieces[[rank, -1 - rank]].flatten() for rank in range(size)]
    bounds = (None, 0, 1, 2, 3, 4, 7, 50)
    for left, right, rank, source in itertools.product(bounds, bounds, range(size), range(size)):
        counts, with_sinks = torch.zeros(2 * chunk, 2 * chunk), torch.zeros(2 * chunk)
        for block in blocks(Window(left, right), 2 * chunk, rank, source, size):
            assert all(bound is None or bound >= 0 for bound in block.window)
            pairs = counts[block.rows, block.keys]
            pairs += visible(*map(torch.arange, pairs.shape), *block.window)
            with_sinks[block.rows] += block.diagonal
        assert torch.equal(counts, visible(positions[rank], positions[source], left, right).float())
        assert (with_sinks == (rank == source)).all()


def test_causal_steps_are_balanced():
    work = {
        sum(len(range(10)[block.rows]) * len(range(10)[block.keys]) for block in blocks(Window(None, 0), 10, *pair, 4))
        for pair in itertools.permutations(range(4), 2)
    }
    assert work == {50}


def documents_of(block):
    """Each one's rows and keys."""
    sides = []
    for offsets, lens in (block.documents[:2], block.documents[2:]):
        assert lens is None or ((lens >= 0) & (lens <= offsets.diff())).all()
        ends = offsets[1:] if lens is None else offsets[:-1] + lens
        sides.append(map(slice, offsets.tolist(), ends.tolist()))
    return zip(*sides, strict=True)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("offsets", [[0, 0, 1, 3, 3, 14, 19, 24], [2, 9, 10, 21]])
def test_striped_blocks_cover_each_visible_pair_once(size, offsets):
    offsets, positions, tokens = torch.tensor(offsets), torch.arange(24), 24 // size
    labels = torch.bucketize(positions, offsets, right=True)
    together = (labels[:, None] == labels) & (labels > 0) & (labels < len(offsets))
    bounds = (None, 0, 1, 2, 5, 50)
    for left, right, rank in itertools.product(bounds, bounds, range(size)):
        expected = together & visible(positions, positions, left, right)
        for step, own in enumerate(striped_blocks(Window(left, right), offsets, tokens, rank, size)):
            counts = torch.zeros(tokens, tokens)
            assert [block.diagonal for block in own] == ([False] * len(own) if step else [True])
            for block in own:
                for rows, keys in documents_of(block):
                    assert max(rows.stop, keys.stop) <= tokens
                    pairs = visible(*map(torch.arange, counts[rows, keys].shape), *block.window)
                    assert pairs.any(1).all()
                    counts[rows, keys] += pairs
            assert torch.equal(counts, expected[rank::size, (rank - step) % size :: size].float())


@pytest.mark.parametrize("offsets", [[0, 8192], [0, 4096], [0, 1001, 1004, 5555, 6000, 8190], [3000, 4003]])
def test_causal_steps_are_balanced_for_any_documents(offsets):
    """Each step of each rank is one call, on a 16th of the pairs that the mask shows."""
    offsets = torch.tensor(offsets)
    fair = (offsets.diff() * (offsets.diff() + 1) / 2).sum().item() / 16
    for rank in range(4):
        for (block,) in striped_blocks(Window(None, 0), offsets, 2048, rank, 4):
            assert block.window == (None, 0)
            lengths = [rows.stop - rows.start for rows, _ in documents_of(block)]
            assert sum(n * (n + 1) / 2 for n in lengths) == pytest.approx(fair, rel=0.01)


@pytest.mark.parametrize(
    ("backends", "own", "expected"),
    [("cuda:nccl", "cuda:1", "cuda:1"), ("cuda:nccl", "cpu", "cuda"), ("cuda:nccl,cpu:gloo", "cuda:1", "cpu")],
)
def test_ranks_compare_their_calls_where_the_group_can(backends, own, expected):
    assert exchange_device(backends, torch.device(own)) == torch.device(expected)


@pytest.mark.parametrize(("backends", "expected"), [("cpu:gloo,cuda:gloo", "cpu"), ("cpu:gloo,cuda:nccl", "cuda:1")])
def test_gloo_sends_gpu_tensors_from_the_host(backends, expected):
    assert sending_device(backends, torch.device("cuda:1")) == torch.device(expected)


class OnSecondGpu(torch.Tensor):
    """A CPU tensor that claims to be on cuda:1."""

    device = torch.device("cuda", 1)

    def to(self, device):
        return self


def test_each_exchange_runs_with_its_tensors_device_current(monkeypatch):
    """As NCCL needs. It is mocked, and so is CUDA."""
    current, seen = [0], []

    @contextmanager
    def switch(device):
        current.append(device.index)
        yield
        current.pop()

    def noting(name, result=None):
        return lambda *args, **kwargs: seen.append((name, current[-1])) or result

    monkeypatch.setattr(torch.cuda, "device", switch)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", noting("is capturing", True))
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    monkeypatch.setattr(dist, "P2POp", mock.Mock())
    monkeypatch.setattr(dist, "batch_isend_irecv", noting("send and receive", [mock.Mock(wait=noting("wait"))]))
    monkeypatch.setattr(dist, distributed_checks.ALL_GATHER, noting("gather"))
    monkeypatch.setattr(dist, "all_to_all_single", noting("all-to-all"))
    ranks, x = Ranks(None, 0, 2), torch.zeros(4).as_subclass(OnSecondGpu)
    ranks.agree(x, lambda: (None, ""))
    ranks.pass_on([x]).wait()
    ranks.gather(x)
    ranks.all_to_all(x, [2, 2], x, [2, 2])
    assert seen == [(name, 1) for name in ("is capturing", "send and receive", "wait", "gather", "all-to-all")]
    assert current == [0]


def test_a_process_group_is_needed():
    with pytest.raises(RuntimeError, match="init_process_group"):
        rapt.distributed.shard_sequence(torch.zeros(1, 2))
