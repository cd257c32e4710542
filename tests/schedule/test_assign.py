"""`rapt.schedule.assign_tiles` on the host and in kernels: coverage, the greedy rule, bad input and graphs."""

import heapq
import subprocess
import sys
from itertools import accumulate, pairwise

import bounds
import pytest
import torch
from hypothesis import strategies as st
from properties import case_count, for_all, numbers

import rapt
from rapt.problem.hardware import TARGETS, standing_in
from rapt.schedule import TileAssignment, assign_tiles
from rapt.schedule.assign.host import assign_on_host

INT32_MAX = 2**31 - 1
policies = pytest.mark.parametrize("policy", ["parallel", "greedy"])


@pytest.fixture(
    params=[
        pytest.param("cpu", id="host"),
        pytest.param("cpu", id="interpreter", marks=pytest.mark.interpreter),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request):
    return torch.device(request.param)


def offsets(lengths, device="cpu", dtype=torch.int64):
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype, device=device)


def plan(q, kv, device, heads, buckets, *, tile=128, causal=True, policy="parallel", max_tokens=None):
    # Every choice of these arguments compiles anew, so most tests share one.
    return assign_tiles(
        None,
        None,
        q_lens=torch.tensor(q, dtype=torch.int64, device=device),
        kv_lens=torch.tensor(kv, dtype=torch.int64, device=device),
        max_tokens=sum(q) + 200 if max_tokens is None else max_tokens,
        num_heads=heads,
        tile_size=tile,
        num_buckets=buckets,
        causal=causal,
        policy=policy,
    )


def bucket_lists(result):
    """Each bucket's (request, head, tile) entries, once the result's form is checked."""
    assert isinstance(result, TileAssignment) and all(tensor.dtype == torch.int32 for tensor in result)
    indptr = result.work_indptr.tolist()
    entries = list(zip(result.batches.tolist(), result.heads.tolist(), result.tiles.tolist(), strict=True))
    assert indptr[0] == 0 and indptr == sorted(indptr) and indptr[-1] <= len(entries)
    assert set(entries[indptr[-1] :]) <= {(-1, -1, -1)}
    return [entries[start:end] for start, end in pairwise(indptr)]


def assert_covers(result, q, heads, tile=128):
    wanted = [(r, h, t) for r, rows in enumerate(q) for h in range(heads) for t in range(-(-rows // tile))]
    assert sorted(entry for entries in bucket_lists(result) for entry in entries) == wanted


def heap_plan(q, kv, heads, buckets, tile=128, causal=True):
    heap, lists = [(0, bucket) for bucket in range(buckets)], [[] for _ in range(buckets)]
    for head in range(heads):
        for request, (rows, keys) in enumerate(zip(q, kv, strict=True)):
            for from_last, start in enumerate(reversed(range(0, rows, tile))):
                load, bucket = heapq.heappop(heap)
                lists[bucket].append((request, head, start // tile))
                heapq.heappush(heap, (load + (max(keys - from_last * tile, 0) if causal else keys), bucket))
    return lists


def test_greedy_gives_the_classic_example(device):
    result = plan([600, 100], [600, 900], device, 1, 2, tile=256, policy="greedy")
    assert bucket_lists(result) == [[(0, 0, 2)], [(0, 0, 1), (0, 0, 0), (1, 0, 0)]]


@pytest.mark.parametrize(
    ("q", "kv", "heads", "buckets", "causal"),
    [
        pytest.param([300, 0, 129, 1], [300, 50, 1000, 77], 3, 5, True, id="ragged"),
        pytest.param([300, 0, 129, 1], [300, 50, 1000, 0], 3, 5, False, id="not_causal"),
        pytest.param([1024, 300], [100, 300], 2, 4, True, id="fewer_keys_than_rows"),
        pytest.param([1] * 3, [INT32_MAX, INT32_MAX - 1, 1], 7, 3, True, id="huge_costs"),
        pytest.param([200, 5], [200, 9], 2, 1, True, id="one_bucket"),
        pytest.param([200, 5], [200, 9], 2, 304, True, id="empty_buckets"),
    ],
)
def test_greedy_matches_a_heap(device, q, kv, heads, buckets, causal):
    result = plan(q, kv, device, heads, buckets, causal=causal, policy="greedy")
    assert bucket_lists(result) == heap_plan(q, kv, heads, buckets, causal=causal)


def test_the_parallel_policy_is_greedy_for_few_tiles(device):
    q, kv = [700, 130, 1], [700, 400, 90]
    assert bucket_lists(plan(q, kv, device, 2, 3)) == heap_plan(q, kv, 2, 3)


# name: q, kv, heads, buckets, causal
PARALLEL_CASES = {
    "pairs_and_singles": ([4000, 1025, 0, 384, 1], [4000, 1100, 7, 384, 3000], 8, 20, True),
    "many_singles": ([9000], [9000], 3, 132, True),
    "many_layers": ([600, 1], [600, 5], 70, 2, True),
    "giant": ([1, 1, 2000, 300], [131072, 40, 9000, 300], 33, 132, True),
    "fewer_keys_than_rows": ([3000, 900, 500], [1000, 0, 130], 6, 7, True),
    "matched_layers": ([1] * 6, [900, 100, 450, 300, 800, 20], 50, 132, True),
    "stub_layer": ([2100], [9000], 16, 132, True),
    "not_causal": ([1000, 0, 257, 128], [1000, 9, 0, 5000], 32, 304, False),
    "huge_costs": ([1000, 1, 300], [INT32_MAX, INT32_MAX, 2**30], 20, 9, True),
    "halved_costs": ([3000, 1, 700], [3000, 2**28, 40], 20, 9, True),
    "one_bucket": ([2000, 129], [2000, 129], 9, 1, True),
    "fewer_tiles_than_buckets": ([500, 1], [500, 80], 4, 132, True),
    "over_1024_buckets": ([3000, 700], [3000, 1500], 37, 1100, True),
}


def on_host(monkeypatch, *args, **kwargs):
    with monkeypatch.context() as patch:
        patch.setattr("rapt.schedule.assign.launch.launch", lambda job, card, scratch, out: assign_on_host(job, out))
        return plan(*args, **kwargs)


@pytest.mark.parametrize("name", PARALLEL_CASES)
def test_the_host_assigns_every_tile_once(name):
    q, kv, heads, buckets, causal = PARALLEL_CASES[name]
    assert_covers(plan(q, kv, "cpu", heads, buckets, causal=causal), q, heads)


@pytest.mark.parametrize("name", PARALLEL_CASES)
def test_the_kernels_match_the_host(kernel_device, monkeypatch, name):
    q, kv, heads, buckets, causal = PARALLEL_CASES[name]
    result = plan(q, kv, kernel_device, heads, buckets, causal=causal)
    assert bucket_lists(result) == bucket_lists(on_host(monkeypatch, q, kv, "cpu", heads, buckets, causal=causal))


def test_any_lengths_give_the_host_s_lists(kernel_device, monkeypatch):
    def holds(requests, heads, buckets, policy):
        q, kv = map(list, zip(*requests, strict=True))
        options = {"policy": policy, "max_tokens": 6000}
        with bounds.enforced():
            result = plan(q, kv, kernel_device, heads, buckets, **options)
        assert bucket_lists(result) == bucket_lists(on_host(monkeypatch, q, kv, "cpu", heads, buckets, **options))

    rows, keys = numbers(1500, 0, 1, 128, 129, -3), numbers(2000, 0, 1, -3) | st.sampled_from([2**40, INT32_MAX])
    choices = numbers(9, 1), numbers(20, 1, 32), st.sampled_from(["parallel", "parallel", "greedy"])
    count = case_count(50 if kernel_device.type == "cuda" else 3, share=0.05)
    for_all(holds, st.lists(st.tuples(rows, keys), min_size=1, max_size=6), *choices, count=count)


@policies
def test_more_requests_than_one_block(kernel_device, monkeypatch, policy):
    q = [0] * 250 + [0, 700, 0, 0, 1, 130, 1, 0, 900]
    kv = [rows + 3 * index for index, rows in enumerate(q)]
    result = plan(q, kv, kernel_device, 2, 132, policy=policy)
    assert bucket_lists(result) == bucket_lists(on_host(monkeypatch, q, kv, "cpu", 2, 132, policy=policy))


@policies
@pytest.mark.parametrize(("q", "max_tokens"), [([], 100), ([0, 0], 0), ([0, 0], 100)])
def test_an_empty_batch_leaves_every_bucket_empty(device, policy, q, max_tokens):
    assert bucket_lists(plan(q, q, device, 2, 3, policy=policy, max_tokens=max_tokens)) == [[], [], []]


def test_a_padded_buffer_adds_no_tiles(device):
    assert_covers(plan([6, 6], [6, 6], device, 2, 4, max_tokens=2048), [6, 6], 2)


def test_the_capacity_is_exact_when_every_request_has_a_one_row_tile(device):
    q = [1, 129, 257]
    result = plan(q, q, device, 2, 4, max_tokens=sum(q))
    assert_covers(result, q, 2)
    assert len(result.tiles) == 12


def test_offsets_may_be_strided_and_lengths_win_over_them(device):
    q, kv = [400, 0, 130], [500, 3, 130]
    options = {"max_tokens": 2000, "num_heads": 2, "tile_size": 100, "num_buckets": 20, "causal": True}
    strided = (torch.stack([offsets(q), offsets(kv)], 1) + 17).to(device, torch.int32)
    from_offsets = assign_tiles(strided[:, 0], strided[:, 1], **options)
    assert_covers(from_offsets, q, 2, tile=100)

    slots, lens = offsets([600] * 3, device), torch.tensor([q, kv], device=device)
    from_lengths = assign_tiles(slots, slots, q_lens=lens[0], kv_lens=lens[1], **options)
    assert bucket_lists(from_lengths) == bucket_lists(from_offsets)


@policies
def test_negative_lengths_count_as_zero_and_huge_key_counts_saturate(device, policy):
    bad = plan([300, -5, 200, 1], [-(2**40), 7, 2**50, 9], device, 2, 20, policy=policy, max_tokens=600)
    clamped = plan([300, 0, 200, 1], [0, 7, INT32_MAX, 9], device, 2, 20, policy=policy, max_tokens=600)
    assert bucket_lists(bad) == bucket_lists(clamped)


def test_int32_offsets_may_differ_by_more_than_int32_holds(device):
    options = {"max_tokens": 2000, "num_heads": 2, "tile_size": 100, "num_buckets": 20, "causal": True}
    q, kv = offsets([900] * 2, device, torch.int32), torch.tensor([-INT32_MAX, INT32_MAX, -9], dtype=torch.int32)
    wanted = heap_plan([900] * 2, [INT32_MAX, 0], 2, 20, tile=100)
    assert bucket_lists(assign_tiles(q, kv.to(device), **options)) == wanted


@policies
@pytest.mark.parametrize("q", [[300, 301], [INT32_MAX, INT32_MAX, 2], [2**32 + 5, 1]])
def test_more_rows_than_max_tokens_leave_every_bucket_empty(device, policy, q):
    assert bucket_lists(plan(q, q, device, 2, 3, policy=policy, max_tokens=600)) == [[], [], []]


@pytest.mark.parametrize(
    ("q_offsets", "kv_lens", "message"),
    [
        ([0, 9, 4], [5, 5], r"q_offsets\[1:3\] gives request 1 a length of -5"),
        ([0, 4, 9], [5, -1], r"kv_lens\[1\] gives request 1 a length of -1"),
        ([0, 4, 11], [5, 5], "q_offsets holds 11 query rows.*max_tokens=10"),
    ],
)
def test_rapt_check_names_bad_metadata(monkeypatch, q_offsets, kv_lens, message):
    monkeypatch.setenv("RAPT_CHECK", "1")
    options = {"max_tokens": 10, "num_heads": 1, "tile_size": 4, "num_buckets": 2}
    with pytest.raises(ValueError, match=message):
        assign_tiles(torch.tensor(q_offsets), None, kv_lens=torch.tensor(kv_lens), **options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q_offsets": None}, TypeError, "q_offsets is None"),
        ({"kv_offsets": None}, TypeError, "kv_offsets is None.*unless kv_lens"),
        ({"q_offsets": [0, 4, 9]}, TypeError, "q_offsets is of type list"),
        ({"q_offsets": torch.zeros(3)}, TypeError, "q_offsets has dtype"),
        ({"q_offsets": offsets([4])[:0]}, ValueError, "q_offsets is empty"),
        ({"q_offsets": offsets([4, 5])[None]}, ValueError, "q_offsets has shape"),
        ({"kv_offsets": offsets([4])}, ValueError, "kv_offsets has shape"),
        ({"kv_offsets": offsets([4, 5], "meta")}, ValueError, "kv_offsets is on device meta"),
        ({"q_lens": offsets([4, 5])}, ValueError, "q_lens has shape"),
        ({"max_tokens": -1}, ValueError, "max_tokens is -1"),
        ({"max_tokens": 2**31}, ValueError, "max_tokens is 2147483648"),
        ({"max_tokens": 2**30, "num_heads": 64}, ValueError, r"allow \d+ tiles"),
        ({"num_heads": 0}, ValueError, "num_heads is 0"),
        ({"tile_size": 4.0}, TypeError, "tile_size is 4.0"),
        ({"num_buckets": 0}, ValueError, "num_buckets is 0"),
        ({"causal": 1}, TypeError, "causal is 1"),
        ({"policy": "best"}, ValueError, "policy is 'best'"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"q_offsets": offsets([4, 5]), "kv_offsets": offsets([4, 5])}
    with pytest.raises(error, match=message):
        assign_tiles(**arguments | {"max_tokens": 9, "num_heads": 1, "tile_size": 4, "num_buckets": 2} | change)


def test_kernels_refuse_more_buckets_than_a_program_can_hold(kernel_device):
    with pytest.raises(rapt.UnsupportedError, match="num_buckets is 16385"):
        plan([4], [4], kernel_device, 1, 16385)


def test_a_gpu_without_triton_is_refused():
    card = TARGETS["sm90"]._replace(has_triton=False)
    with standing_in(card), pytest.raises(rapt.UnsupportedError, match="needs Triton"):
        plan([4], [4], "cpu", 1, 2)


def test_lengths_without_offsets_can_be_traced():
    def run(lens):
        sizes = {"max_tokens": 40, "num_heads": 2, "tile_size": 2, "num_buckets": 3}
        return assign_tiles(None, None, q_lens=lens, kv_lens=lens, **sizes)

    lens = torch.tensor([9, 0, 4])
    for traced in (torch.fx.symbolic_trace(run), torch.compile(run, fullgraph=True, backend="aot_eager", dynamic=True)):
        assert bucket_lists(traced(lens)) == bucket_lists(run(lens))


def test_meta_tensors_give_the_sizes():
    assert [len(tensor) for tensor in plan([129, 1], [129, 1], "meta", 2, 4, max_tokens=130)] == [5, 6, 6, 6]


def test_the_host_needs_no_triton():
    program = """
import sys
import torch

sys.modules["triton"] = None
from rapt.schedule import assign_tiles

offsets = torch.tensor([0, 9])
result = assign_tiles(offsets, offsets, max_tokens=9, num_heads=1, tile_size=4, num_buckets=3)
assert result.work_indptr.tolist() == [0, 1, 2, 3]
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


def serving_step(requests, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.empty(2, requests).log_normal_(6, 1.2, generator=generator).clamp(max=20000).long()
    q = torch.where(torch.rand(requests, generator=generator) < 0.5, 1, lengths[0])
    return q.tolist(), (q + lengths[1] * (q % 2)).tolist()


@pytest.mark.gpu
@policies
@pytest.mark.parametrize(("requests", "heads", "buckets"), [(256, 32, 132), (256, 2, 304), (40, 8, 132), (3000, 2, 20)])
def test_large_plans_match_the_host_on_every_run(policy, requests, heads, buckets):
    q, kv = serving_step(requests, seed=0)
    wanted = torch.cat(plan(q, kv, "cpu", heads, buckets, policy=policy)).cuda()
    for _ in range(100 if policy == "parallel" else 3):
        assert torch.cat(plan(q, kv, "cuda", heads, buckets, policy=policy)).equal(wanted)


@pytest.mark.gpu
@policies
def test_a_graph_follows_lengths_changed_in_place(policy):
    lens = torch.ones(2, 128, dtype=torch.int64, device="cuda")
    options = {"max_tokens": 200_000, "num_heads": 4, "tile_size": 128, "num_buckets": 132, "causal": True}

    def run(lens):
        return assign_tiles(None, None, q_lens=lens[0], kv_lens=lens[1], policy=policy, **options)

    run(lens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(lens)
    for requests in (128, 3, 0, 100):
        lens.zero_()[:, :requests] = torch.tensor(serving_step(requests, seed=requests))
        graph.replay()
        assert bucket_lists(result) == bucket_lists(run(lens.cpu()))


@pytest.mark.offline
@policies
@pytest.mark.parametrize(("target", "buckets"), [("sm80", 108), ("sm90", 132), ("gfx942", 304), ("gfx950", 256)])
def test_two_kernels_serve_every_batch(target, buckets, policy):
    from offline import absent_gpu

    options = {"tile_size": 128, "num_buckets": buckets, "causal": True, "policy": policy}
    with absent_gpu(target) as launches:
        for batch, stride, heads in ((1, 1, 1), (16, 16, 16), (17, 3, 5)):
            metadata = torch.zeros(400, dtype=torch.int32)[batch::stride][: batch + 1]
            assign_tiles(metadata, metadata, max_tokens=batch, num_heads=heads, **options)
    assert len(launches) == 6 and len({launch.kernel.hash for launch in launches}) == 2
    for launch in launches[:2]:
        assert launch.shared_bytes <= TARGETS[target].shared_bytes
        assert TARGETS[target].is_amd or launch.spilled_bytes == 0
