"""`top_k` gives the one right answer, whatever the scores and however many levels a row takes."""

import math

import bounds
import pytest
import torch
from checks import Guarded, dirty_allocations
from offline import absent_gpu

import rapt
from rapt.ops.indexer import top_k
from rapt.problem.hardware import TARGETS

INF, NAN = math.inf, math.nan


def expected_picks(scores, lengths, k):
    """From the k-th value by `torch.topk`, which shares nothing with the reference's sort."""
    picks = torch.full((len(scores), k), -1, dtype=torch.int32)
    for row, (values, length) in enumerate(zip(scores.cpu().double(), lengths.tolist(), strict=True)):
        values = values[: max(length, 0)].nan_to_num(nan=2e300, posinf=1e300, neginf=-1e300)
        count = min(k, len(values))
        if count:
            least = values.topk(count).values[-1]
            better, ties = (values > least).nonzero()[:, 0], (values == least).nonzero()[:, 0]
            picks[row, :count] = torch.cat([better, ties[: count - len(better)]]).sort().values
    return picks


def check(scores, lengths, k, device, **options):
    lengths = torch.as_tensor(lengths)
    scores = scores.clone()
    for row, length in enumerate(lengths.tolist()):
        scores[row, max(length, 0) :] = NAN if row % 2 else INF  # either would win, if it counted
    out = Guarded((len(scores), k), torch.int32, device)
    out.tensor.fill_(-7)
    with dirty_allocations(), bounds.enforced():
        assert top_k(scores.to(device), lengths.to(device), k, out=out.tensor, **options) is out.tensor
    assert out.is_intact()
    wrong = (out.tensor.cpu() != expected_picks(scores, lengths, k)).any(1)
    assert not wrong.any(), f"rows {wrong.nonzero()[:, 0].tolist()} are wrong"


def awkward_rows(columns, k):
    def normal():
        return torch.randn(columns)

    def planted(values, *specials, count):
        places = torch.randperm(columns)
        for index, special in enumerate(specials):
            values[places[index * count : (index + 1) * count]] = special
        return values

    negative_nan = torch.tensor(-1, dtype=torch.int32).view(torch.float32)
    return torch.stack(
        [
            normal(),
            -normal().abs() - 1,
            normal().sort().values,
            normal().sort(descending=True).values,
            torch.full((columns,), 2.5),
            torch.full((columns,), -INF),
            planted(-normal().abs(), 1.0, 0.0, -0.0, count=k // 2),
            planted(normal(), INF, NAN, negative_nan, -INF, count=k // 4),
            planted(normal(), INF, NAN, negative_nan, count=k // 2 - 1),
            planted(normal(), INF, NAN, negative_nan, count=k),
            normal().mul(4).round() * 1e-45,  # subnormal, and few values
            torch.randint(-(2**31), 2**31, (columns,)).int().view(torch.float32),
        ]
    )


@pytest.mark.parametrize("columns, k", [(301, 24), (16500, 200)], ids=["one level", "two levels"])
def test_awkward_scores(device, columns, k):
    scores = awkward_rows(columns, k)
    check(scores, [columns] * len(scores), k, device)


def test_lengths_on_each_side_of_every_switch(device):
    lengths = [-3, 0, 1, 6, 7, 8, 2048, 2049, 16384, 16385, 16400, 2**40]
    check(torch.randn(len(lengths), 16400), lengths, 7, device)


def test_a_large_k_takes_many_levels(device):
    scores = torch.randn(3, 70001)
    scores[1] = scores[1].round()
    check(scores, torch.tensor([70001, 66000, 20000], dtype=torch.int32), 4097, device)


@pytest.mark.parametrize("rows, columns, k", [(2, 5, 1), (2, 5, 3000), (2, 0, 3), (0, 5, 3)])
def test_extreme_sizes(device, rows, columns, k):
    check(torch.randn(rows, columns), torch.full((rows,), columns), k, device)


def test_any_strides(device):
    scores = torch.randn(40, 3, device=device).T
    lengths = torch.tensor([40, 0, 3, 0, 25, 0], device=device)[::2]
    out = torch.zeros(5, 3, dtype=torch.int32, device=device).T
    assert top_k(scores, lengths, 5, out=out).cpu().equal(expected_picks(scores, lengths, 5))


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"scores": torch.zeros(2, 8).half()}, TypeError, "scores has dtype torch.float16"),
        ({"scores": torch.zeros(8)}, ValueError, "scores has shape"),
        ({"lengths": torch.tensor([8])}, ValueError, r"lengths has shape \[1\]; it must be \[2\]"),
        ({"k": 0}, ValueError, "k is 0"),
        ({"k": 2.0}, TypeError, "k is 2.0"),
        ({"out": torch.zeros(2, 3)}, TypeError, "out has dtype"),
        ({"out": torch.zeros(3, dtype=torch.int32).expand(2, 3)}, ValueError, "its elements overlap"),
        ({"pipeline": "hopper"}, rapt.UnsupportedError, "pipeline is 'hopper'"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        top_k(**{"scores": torch.zeros(2, 8), "lengths": torch.tensor([8, 8]), "k": 3} | change)


def test_the_kernel_refuses_a_k_that_no_tile_holds(kernel_device):
    with pytest.raises(rapt.UnsupportedError, match=r"k is 8193; .* at most 8192"):
        check(torch.randn(1, 20000), [20000], 8193, kernel_device)


@pytest.mark.offline
@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_compiles_and_fits(target):
    with absent_gpu(target) as launches:
        top_k(torch.empty(2, 262144), torch.empty(2, dtype=torch.int32), 1024)
        top_k(torch.empty(5, 65536), torch.empty(5, dtype=torch.int32), 1000)
    assert [launch.kernel.name for launch in launches] == ["maxima_kernel", "pick_kernel"] * 2
    assert len({launch.kernel.hash for launch in launches}) == 2, "sizes must not cause compilation"
    for launch in launches[:2]:
        assert launch.shared_bytes <= TARGETS[target].shared_bytes
        if target == "sm90":
            assert launch.spilled_bytes == 0
            assert "ld.global.v4" in launch.kernel.asm["ptx"]


@pytest.mark.gpu
@pytest.mark.parametrize("columns, k", [(16384, 1024), (262144, 1024), (262144, 512), (262144, 2048)])
def test_real_sizes(columns, k):
    scores = torch.cat([awkward_rows(columns, k), torch.randn(52, columns)])
    lengths = torch.cat([torch.full((32,), columns), torch.randint(columns, (32,))]).int()
    check(scores, lengths, k, "cuda")


@pytest.mark.gpu
def test_the_reference_agrees_on_a_gpu():
    scores = awkward_rows(5000, 64)
    check(scores, [5000] * len(scores), 64, "cuda", pipeline="torch")
