"""The indexer's scores against fp64, and `select_entries` against those scores."""

import math

import bounds
import pytest
import torch
from checks import Guarded, dirty_allocations
from offline import absent_gpu

from rapt.kernels.portable.indexer import selection
from rapt.ops.indexer import indexer_scores, select_entries, top_k
from rapt.problem.hardware import TARGETS

BF16 = torch.bfloat16


def make_call(batch_ids, visible, *, heads=3, dim=20, capacity=5, dtype=torch.float32, device="cpu"):
    """Every key that no token sees is NaN, and the table's unused entries point far outside the pool."""
    entries = [0] * (max(batch_ids) + 1)
    for request, count in zip(batch_ids, visible, strict=True):
        if request >= 0:
            entries[request] = max(entries[request], count)
    sizes = [-(-count // capacity) for count in entries]
    pool = torch.full((sum(sizes) + 1, capacity, dim), math.nan, dtype=dtype, device=device)
    tables = torch.full((len(sizes), max(sizes) + 1), 2**30, dtype=torch.int32, device=device)
    for request, blocks in enumerate(torch.randperm(len(pool), device=device)[1:].split(sizes)):
        tables[request, : len(blocks)] = blocks
        keys = torch.randn(len(blocks) * capacity, dim, dtype=dtype, device=device)
        keys[entries[request] :] = math.nan
        pool[blocks] = keys.view(-1, capacity, dim)
    return {
        "q": torch.randn(len(visible), heads, dim, dtype=dtype, device=device),
        "weights": torch.randn(len(visible), heads, device=device),
        "key_pool": pool,
        "block_tables": tables,
        "batch_ids": torch.tensor(batch_ids, dtype=torch.int32, device=device),
        "visible": torch.tensor(visible, dtype=torch.int32, device=device),
        "max_entries": max(visible) + 3,
    }


def exact_scores(call, token):
    pool, tables, request = call["key_pool"], call["block_tables"], int(call["batch_ids"][token])
    if not 0 <= request < len(tables):
        return pool.new_zeros(0, dtype=torch.float64)
    length = min(int(call["visible"][token]), call["max_entries"], tables.shape[1] * pool.shape[1])
    entry = torch.arange(max(length, 0), device=pool.device)
    block = tables[request, entry // pool.shape[1]]
    keys = pool[block.clamp(0, len(pool) - 1), entry % pool.shape[1]].double()
    keys[(block < 0) | (block >= len(pool))] = 0
    return (keys @ call["q"][token].double().T).relu() @ call["weights"][token].double()


def check_scores(call, tokens=None):
    count, heads, dim = call["q"].shape
    out = Guarded((count, call["max_entries"]), torch.float32, call["q"].device)
    assert indexer_scores(**call, out=out.tensor) is out.tensor
    assert out.is_intact()
    for token in tokens or range(count):
        exact = exact_scores(call, token)
        # Products of 16-bit values are exact in fp32, so every dtype meets fp32's tolerance.
        tolerance = 1e-5 * math.sqrt(heads * dim)
        torch.testing.assert_close(out.tensor[token, : len(exact)].double(), exact, rtol=0, atol=tolerance)
    return out.tensor


def check_selection(call, picks):
    tokens = range(len(picks))
    lengths = torch.tensor([len(exact_scores(call, token)) for token in tokens], device=picks.device)
    assert picks.equal(top_k(check_scores(call), lengths, picks.shape[1], pipeline="torch"))


DECODE = ([0, -1, 2, 1], [200, 9, 0, 64])
# A tile of neighbours holds several requests, one of them twice, and padding.
MIXED = ([0] * 6 + [1, 0, -1, 2, 2, 1, 2], [60, 61, 64, 65, 66, 130, 3, 131, 50, 0, 1, 70, 2])


@pytest.mark.parametrize(
    "batch, form",
    [
        (DECODE, {}),
        (MIXED, {"dtype": torch.float16}),
        (DECODE, {"heads": 64, "dim": 128, "capacity": 64, "dtype": BF16}),
        (MIXED, {"heads": 64, "dim": 128, "capacity": 64, "dtype": BF16}),
        (MIXED, {"heads": 17, "capacity": 64}),
    ],
    ids=["decode, odd", "mixed, odd", "decode", "mixed", "mixed, fp32"],
)
def test_scores(device, batch, form):
    check_scores(make_call(*batch, **form, device=device))


def test_more_tokens_than_are_shared_out_at_once(device):
    visible = [0] * 300
    visible[3], visible[255], visible[256], visible[299] = 40, 7, 90, 33
    check_scores(make_call([0] * 300, visible, device=device), tokens=[3, 255, 256, 299])


def test_any_strides_and_int64_metadata(device):
    call = make_call(*DECODE, device=device)
    for name, tensor in list(call.items())[:-1]:
        wide = tensor if tensor.is_floating_point() else tensor.long()
        call[name] = torch.stack([wide.transpose(0, -1)] * 2, -1)[..., 1].transpose(0, -1)
    call["weights"] = call["weights"].to(BF16)
    check_scores(call)


@pytest.mark.parametrize("capacity", [5, 32])
def test_bad_metadata_stays_inside_the_tensors(device, capacity):
    call = make_call([0, 1, 1, 1, 1], [2 * capacity] * 5, capacity=capacity, device=device)
    call["key_pool"] = Guarded.copy_of(call["key_pool"].nan_to_num()).tensor
    call["block_tables"] = call["block_tables"].long()
    call["block_tables"][0] = torch.tensor([-1, len(call["key_pool"]), 2**32])
    call["batch_ids"] = torch.tensor([0, 2, 2**32, 1, 1], device=device)
    call["visible"] = torch.tensor([2**32 + 1, 9, 9, -5, 10**6], device=device)
    for call["max_entries"] in (7, 500):
        with bounds.enforced():
            picks = select_entries(**call, k=4)
        check_selection(call, picks)


def test_selection_in_chunks(device, monkeypatch):
    call = make_call(*MIXED, heads=16, device=device)
    monkeypatch.setattr(selection, "SCORE_BYTES_AT_ONCE", 8 * 144 * 4)
    with dirty_allocations():
        picks = select_entries(**call, k=62)
    check_selection(call, picks)
    assert picks[8].eq(-1).all(), "padding picks nothing"


@pytest.mark.parametrize("emptied", ["tokens", "entries", "requests", "table"])
def test_nothing_to_select(device, emptied):
    call = make_call(*DECODE, device=device)
    call |= {
        "tokens": {name: call[name][:0] for name in ("q", "weights", "batch_ids", "visible")},
        "entries": {"max_entries": 0},
        "requests": {"block_tables": call["block_tables"][:0]},
        "table": {"block_tables": call["block_tables"][:, :0]},
    }[emptied]
    assert select_entries(**call, k=3).tolist() == [[-1] * 3] * len(call["q"])


@pytest.mark.parametrize(
    "name, change, error",
    [
        ("q", lambda q: q[0], ValueError),
        ("weights", lambda weights: weights[:, :2], ValueError),
        ("key_pool", lambda pool: pool.half(), TypeError),
        ("key_pool", lambda pool: pool[..., :8], ValueError),
        ("key_pool", lambda pool: pool[:, :0], ValueError),
        ("block_tables", lambda tables: tables.float(), TypeError),
        ("batch_ids", lambda ids: ids[1:], ValueError),
        ("visible", lambda visible: visible.tolist(), TypeError),
        ("max_entries", lambda _: -1, ValueError),
        ("out", lambda _: torch.zeros(4, 5), ValueError),
    ],
)
def test_bad_arguments(name, change, error):
    call = make_call(*DECODE)
    with pytest.raises(error, match=f"^{name} "):
        indexer_scores(**call | {name: change(call.get(name))})


@pytest.mark.offline
@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_compiles_and_fits(target):
    real = {"heads": 64, "dim": 128, "capacity": 64, "dtype": BF16}
    calls = [make_call([0], [64_000], **real), make_call(list(range(16)), [1] * 16, **real)]
    calls += [make_call(*MIXED, **real), make_call(*MIXED)]
    with absent_gpu(target) as launches:
        for call in calls:
            indexer_scores(**call)
    assert launches[0].kernel is launches[1].kernel, "sizes must not cause compilation"
    assert launches[0].grid[0] >= TARGETS[target].processors, "one long request must fill the GPU"
    assert all(launch.shared_bytes <= TARGETS[target].shared_bytes for launch in launches)
    if target == "sm90":
        assert launches[0].spilled_bytes == 0
        assert 3 * launches[0].shared_bytes < 225 * 1024 and 2 * launches[2].shared_bytes < 225 * 1024
        assert "wgmma.mma_async.sync.aligned.m64n256k16" in launches[2].kernel.asm["ptx"]


@pytest.mark.offline
def test_every_chunk_takes_the_same_kernels(monkeypatch):
    call = make_call([0] * 50, [9] * 50)
    monkeypatch.setattr(selection, "SCORE_BYTES_AT_ONCE", 21 * 16 * 4)
    with absent_gpu("sm90", wanted=lambda launch: False) as launches:
        select_entries(**call, k=4)
    assert len(launches) > 4 and len({launch.key for launch in launches}) == 2


REAL_ON_A_GPU = {"heads": 64, "dim": 128, "capacity": 64, "dtype": BF16, "device": "cuda"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "batch",
    [([0], [262144]), (list(range(33)), [262144] + [1000] * 32), ([0] * 300, [(70000 + t) // 4 for t in range(300)])],
    ids=["one long", "skewed", "prefill"],
)
def test_real_sizes(batch):
    call = make_call(*batch, **REAL_ON_A_GPU) | {"max_entries": 262144}
    check_selection(call, select_entries(**call, k=1024))


@pytest.mark.gpu
def test_a_graph_follows_the_lengths():
    call = make_call([0, 1], [262144, 30000], **REAL_ON_A_GPU)
    select_entries(**call, k=512)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        picks = select_entries(**call, k=512)
    for visible in ([1000, 17], [262144, 0], [16385, 30000]):
        call["visible"].copy_(torch.tensor(visible))
        graph.replay()
        check_selection(call, picks)


@pytest.mark.gpu
def test_keys_past_two_billion_elements():
    call = make_call([0], [128], **REAL_ON_A_GPU)
    near = call["key_pool"]
    call["key_pool"] = near.new_empty((2**18 + len(near), 64, 128))
    call["key_pool"][2**18 :] = near
    call["block_tables"][0, :2] += 2**18
    check_scores(call)
