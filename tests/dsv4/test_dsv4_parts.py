"""The DeepSeek-V4 layer's private kernels, on inputs that a layer's tests do not reach."""

import math

import pytest
import torch
from checks import Guarded, assert_same_bits, dirty_allocations
from dsv4_models import KINDS, TINY

from rapt import dsv4
from rapt.dsv4.frequencies import frequencies, turns
from rapt.dsv4.launch import launch
from rapt.problem.dsv4.records import Compress, Compressor, Gates, Lists, NormRope, Vectors
from rapt.reference.dsv4.rotary import rotations_at

HUGE = 2**31 - 1


def small_cache(device, **sizes):
    config = dsv4.Config(layer_kinds=KINDS, hca_ratio=8, **TINY)
    return dsv4.Cache(config, device=device, **sizes)


def skip_ahead(cache, sequence, tokens):
    """In the books alone, and in the table."""
    advance = cache._books.check({sequence: tokens}, 0)
    for record, column, block in advance.grants:
        cache._table[record.slot, column] = block
    cache._books.enter(advance)


def test_the_frequencies_are_the_published_ones():
    plain, scaled = (frequencies(dsv4.Config(), kind) for kind in ("sliding", "csa"))
    assert plain == pytest.approx([10000 ** (-i / 32) for i in range(32)], rel=1e-14)
    ramp = [min(max((i - 15) / 10, 0), 1) for i in range(32)]
    assert scaled == pytest.approx([160000 ** (-i / 32) * (1 - g + g / 16) for i, g in enumerate(ramp)], rel=1e-14)


def test_rotations_are_exact_at_the_last_position(device):
    config = dsv4.Config(layer_kinds=["sliding", "csa"])
    cache = dsv4.Cache(config, max_sequences=1, max_length=1 << 20, dtype=torch.bfloat16, device=device)
    sequence = cache.add()
    cache._books.enter(cache._books.check({sequence: (1 << 20) - 3}, 0))
    step = cache.step({sequence: 3})
    for kind, listing in step._listings.items():
        angles = torch.outer(
            *(torch.tensor(v, dtype=torch.float64) for v in (range(2**20 - 3, 2**20), frequencies(config, kind)))
        )
        expected = torch.stack((angles.cos(), angles.sin()), 1)
        torch.testing.assert_close(listing.lists.rotations.cpu().double(), expected, rtol=0, atol=1e-6)


def test_only_real_tokens_are_planned_whatever_the_buffers_held(device):
    tokens_each = 4 if device.type == "cpu" else 512
    cache = small_cache(device, max_sequences=4, max_length=600)
    sequences = [cache.add() for _ in range(4)]
    step = cache.reserve_step(4, tokens_each + 2)
    cache.step(dict.fromkeys(sequences, tokens_each + 2), into=step)
    for sequence in sequences:
        cache.release(sequence)
    cache.step({cache.add(): 6, cache.add(): 6}, into=step)
    lists = step._listings["csa"].lists
    assert lists.positions.tolist() == [*range(6)] * 2 + [-1] * (step.tokens - 12)
    assert (lists.offsets[12:] == 2 * (21 + 3)).all()
    assert lists.write_plan[:12].tolist() == [[t, t // 6, t % 6, 7 - t % 6] for t in range(12)]
    assert lists.compress_plan[:2].tolist() == [[3, 0, 3, 4], [9, 1, 3, 4]]
    assert (lists.write_plan[12:] == -1).all() and (lists.compress_plan[2:] == -1).all()


def test_lists_match_the_reference(kernel_device):
    """More sequences than the builder reads at once, and more entries than it writes at once."""
    cache = small_cache(kernel_device, max_sequences=262, max_length=3000, blocks=300, max_drafts=2)
    sequences = [cache.add() for _ in range(262)]
    counts = dict.fromkeys(sequences, 0)
    for sequence, start, count in ((0, 2500, 2), (1, 0, 13), (100, 29, 8), (257, 255, 3), (261, 14, 3)):
        skip_ahead(cache, sequence, start)
        counts[sequence] = count
    with dirty_allocations():
        step = cache.step(counts)
    for listing in step._listings.values():
        expected = Lists(*(Guarded(tensor.shape, tensor.dtype, kernel_device) for tensor in listing.lists))
        got = Lists(*(Guarded(tensor.shape, tensor.dtype, kernel_device) for tensor in listing.lists))
        for lists, pipeline in ((expected, "torch"), (got, "portable")):
            call = listing._replace(lists=Lists(*(each.tensor for each in lists)))
            launch(call, pipeline)
        for name, a, b in zip(Lists._fields, got, expected, strict=True):
            torch.testing.assert_close(a.tensor, b.tensor, rtol=0, atol=1e-6 * (name == "rotations"), msg=name)
            assert a.is_intact()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_norm_and_rope_at_sizes_that_are_not_powers_of_two(kernel_device, dtype):
    config = dsv4.Config(qk_rope_head_dim=12)
    packed, gamma = torch.randn(3, 1300, device=kernel_device).to(dtype), torch.rand(20, device=kernel_device)
    device = packed.device
    rotations = rotations_at(torch.tensor([0, 77, 999_999], device=device), turns(config, "csa", device))
    results = []
    for pipeline in ("portable", "torch"):
        results.append(Guarded.copy_of(packed))
        many, one, plain, back, _ = results[-1].tensor.split((33 * 36, 20, 20, 3 * 14, 30), 1)
        vectors = (
            Vectors(many.view(3, 33, 36), True, rotate=1),
            Vectors(one[:, None], True, gamma, rotate=1),
            Vectors(plain[:, None], True, gamma),
            Vectors(back.view(3, 3, 14), rotate=-1),
        )
        launch(NormRope(vectors, rotations, 1e-6), pipeline)
    torch.testing.assert_close(results[0].tensor, results[1].tensor)
    assert results[0].is_intact()
    assert_same_bits(results[0].tensor[:, -30:], packed[:, -30:])


@pytest.mark.parametrize(("ratio", "halves", "dim"), [(3, 2, 20), (128, 1, 300)])
def test_compress_drops_rows_with_bad_metadata(device, ratio, halves, dim):
    """The first two rows are good: one pools from the rings, the other from the step. Scores would overflow exp."""
    pooled, width, tokens = ratio * halves, dim * halves, ratio * halves + 1
    kv, score = torch.randn(2, tokens, width, device=device) * torch.tensor([1, 100], device=device)[:, None, None]
    kv_state, score_state = torch.randn(2, 3, pooled + 1, width, device=device)
    gates = Gates(kv, score, torch.randn(ratio, width, device=device), kv_state, score_state)
    last = 4 * ratio - 1
    plan = [[0, 0, last, pooled - 1], [pooled, 1, last - ratio, 0]]
    plan += [[tokens, 1, ratio - 1, 0], [0, 5, last, 0], [0, -1, last, 0], [0, 0, HUGE, 0], [0, 0, -1, 0], [-1] * 4]
    plan += [[0, owner, last, 0] for owner in (2, 3, 4)] + [[0, 0, ratio - 1, 0], [0, 1, ratio - 1, HUGE]]
    plan, slots, table = (
        torch.tensor(values, dtype=torch.int32, device=device)
        for values in (plan, [0, 1, 2, 3, -1], [[-1, 2], [HUGE, 0], [0, 3]])
    )
    pool, gamma = Guarded((3, 2, dim), torch.float32, device), torch.rand(dim, device=device)
    config = dsv4.Config(qk_rope_head_dim=12)
    call = Compress(
        (Compressor(gates, gamma, pool.tensor),),
        plan,
        slots,
        table,
        turns(config, "csa", kv.device),
        1e-6,
        pool.tensor.dtype,
    )
    launch(call)

    assert pool.is_intact()
    assert (~pool.tensor.isnan()).any(2).nonzero().tolist() == [[0, 0], [2, 1]]
    earlier = torch.arange(last - pooled + 1, last, device=device) % (pooled + 1)
    sources = {
        (2, 1, 3): (
            torch.cat((kv_state[0, earlier], kv[:1])),
            torch.cat((score_state[0, earlier], score[:1] + gates.bias[-1])),
        ),
        (0, 0, 2): (kv[1:], score[1:] + gates.bias.repeat(halves, 1)),
    }
    for (block, row, entry), both in sources.items():
        values, scores = (
            torch.cat([x.double().chunk(halves)[i].chunk(halves, 1)[i] for i in range(halves)]) for x in both
        )
        mean = (scores.softmax(0) * values).sum(0)
        expected = (mean / math.sqrt(mean.square().mean() + 1e-6) * gamma).cpu()
        angles = entry * ratio * torch.tensor(frequencies(config, "csa"), dtype=torch.float64)
        torch.view_as_complex(expected[-12:].view(6, 2)).mul_(torch.polar(torch.ones_like(angles), angles))
        torch.testing.assert_close(pool.tensor[block, row].cpu().double(), expected, rtol=0, atol=2e-5)
