"""The parallel policy against the greedy one: how heavy the busiest bucket is, and how many tiles share keys."""

import numpy as np
import pytest
import torch

from rapt.schedule import assign_tiles

REALISTIC_OVERHEAD = 128  # not the planner's own figure, which a real kernel would not match either


def long_tail(rng, mean, sigma, batch):
    return np.clip(rng.lognormal(mean, sigma, batch), 1, 131072).astype(int)


def draw_lengths(family, rng, batch):
    size, ones = int(2 ** rng.uniform(7, 14)), np.ones(batch, int)
    match family:
        case "uniform":
            q = kv = ones * size
        case "ragged":
            q = kv = rng.integers(0, size, batch)
        case "narrow":
            q = kv = rng.integers(size // 2, size, batch)
        case "long_tail":
            q = kv = long_tail(rng, 6, 1.2, batch)
        case "giant":
            kv, giant = rng.integers(1, 600, batch), rng.integers(batch)
            q = kv.copy() if rng.integers(2) else ones
            kv[giant] = 2 ** rng.uniform(12, 17)
            q[giant] = rng.choice([1, 512, min(kv[giant], 16384)])
        case "decode":
            q, kv = ones, long_tail(rng, 7, 1.1, batch)
        case "even_decode":
            q, kv = ones, rng.integers(size // 4, size, batch)
        case "mixed":
            q = np.where(rng.random(batch) < 0.1, long_tail(rng, 6.5, 1, batch), 1)
            kv = q + long_tail(rng, 7, 1.1, batch) * ((q == 1) | (rng.random(batch) < 0.5))
        case "chunks":
            q = rng.integers(1, 2048, batch)
            kv = q + long_tail(rng, 8, 1, batch)
        case "fewer_keys":
            q = rng.integers(1, size, batch)
            kv = (q * rng.random(batch)).astype(int)
    return q, kv


FAMILIES = "uniform ragged narrow long_tail giant decode even_decode mixed chunks fewer_keys".split()


class Batch:
    def __init__(self, q, kv, heads, buckets=132, tile=128, causal=True):
        self.q, self.kv = np.asarray(q), np.asarray(kv)
        self.heads, self.buckets, self.tile, self.causal = heads, buckets, tile, causal
        self.tiles = -(-self.q // tile)

    def __repr__(self):
        return f"Batch({vars(self)})"

    def schedule(self, policy):
        """Each tile's bucket, its (request, head), its classic cost and its realistic cost."""
        plan = assign_tiles(
            None,
            None,
            q_lens=torch.tensor(self.q),
            kv_lens=torch.tensor(self.kv),
            max_tokens=int(self.q.sum()),
            num_heads=self.heads,
            tile_size=self.tile,
            num_buckets=self.buckets,
            causal=self.causal,
            policy=policy,
        )
        bucket = np.repeat(np.arange(self.buckets), plan.work_indptr.diff().numpy())
        assert len(bucket) == self.heads * self.tiles.sum()
        tile, head, request = (column.numpy()[: len(bucket)].astype(int) for column in plan[1:])
        classic = self.kv[request] - (self.tiles[request] - 1 - tile) * self.tile * self.causal
        visible = self.kv[request] - (self.q[request] - (tile + 1) * self.tile).clip(0) * self.causal
        return bucket, request * self.heads + head, classic.clip(0), visible.clip(0) + REALISTIC_OVERHEAD

    def busiest(self, policy):
        bucket, _, *costs = self.schedule(policy)
        return np.array([max(np.bincount(bucket, cost, 1).max(), 1) for cost in costs])

    def against_greedy(self):
        return self.busiest("parallel") / self.busiest("greedy")

    def share_with_company(self, policy):
        """Of the tiles running at an instant, the share whose (request, head) another bucket is running too."""
        bucket, keys, _, cost = self.schedule(policy)
        before = np.cumsum(cost) - cost
        start = before - before[np.searchsorted(bucket, bucket)]
        instants = (np.arange(40) + 0.5) / 40 * (start + cost).max()
        running = [keys[(start <= instant) & (instant < start + cost)] for instant in instants]
        sharers = np.concatenate([np.unique(tiles, return_counts=True)[1] for tiles in running])
        return sharers[sharers > 1].sum() / sharers.sum()


def draw_batches(family, seed, count):
    rng = np.random.default_rng([seed, FAMILIES.index(family)])
    while count:
        batch = Batch(
            *draw_lengths(family, rng, rng.choice([1, 2, 3, 5, 8, 16, 32, 64, 128, 256])),
            heads=int(rng.choice([1, 2, 4, 8, 16, 32, 64])),
            buckets=int(rng.choice([2, 3, 8, 16, 64, 108, 132, 132, 132, 256, 304])),
            tile=int(rng.choice([64, 128, 128, 256])),
            causal=bool(rng.integers(3)),
        )
        if batch.heads * batch.tiles.sum() <= min(40_000, 600 * batch.buckets):
            count -= 1
            yield batch


@pytest.mark.parametrize("family", FAMILIES)
def test_the_busiest_bucket_is_within_5_percent_of_greedy(family):
    ratios = {batch: batch.against_greedy() for batch in draw_batches(family, seed=0, count=30)}
    assert {batch: ratio for batch, ratio in ratios.items() if ratio.max() > 1.05} == {}
    assert np.mean(list(ratios.values())) < 1.005


def test_a_few_tiles_over_two_layers_go_with_the_lightest():
    # Longest-first would add the 8 lightest tiles to pairs of average weight, and lose to greedy by 9%.
    assert Batch([1080], [2642], heads=8, buckets=64, tile=64).against_greedy().max() < 1.03


def test_a_giant_request_keeps_its_buckets_to_itself():
    batch = Batch([1] * 201, [500] * 100 + [131072] + [700] * 100, heads=8)
    assert batch.busiest("parallel")[0] == 131072


def test_work_beyond_int32_is_still_balanced():
    lengths = [131072, 70000, *long_tail(np.random.default_rng(0), 6, 1.2, 30)]
    assert Batch(lengths, lengths, heads=32).against_greedy().max() < 1.03


def prefill_batches():
    rng = np.random.default_rng(0)
    tail, ragged, chunks = long_tail(rng, 6.5, 1.1, 256), rng.integers(1, 4096, 64), rng.integers(256, 2048, 16)
    return {
        "one_long": Batch([16384], [16384], heads=32),
        "few": Batch([2048] * 8, [2048] * 8, heads=16),
        "short": Batch([512] * 32, [512] * 32, heads=32),
        "many": Batch([1024] * 256, [1024] * 256, heads=8),
        "long_tail": Batch(tail, tail, heads=8),
        "ragged": Batch(ragged, ragged, heads=8),
        "ragged_not_causal": Batch(ragged, ragged, heads=8, causal=False),
        "chunks": Batch(chunks, chunks + long_tail(rng, 8.5, 1, 16), heads=16),
    }


@pytest.mark.parametrize("name", prefill_batches())
def test_tiles_that_run_together_mostly_share_a_request_and_head(name):
    assert prefill_batches()[name].share_with_company("parallel") > (0.7 if name in ("few", "short") else 0.9)
