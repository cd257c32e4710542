"""Assigns whole query tiles to buckets, so that the buckets finish together and neighbours share keys in L2.

The classic greedy rule gives each tile in turn to the lightest bucket, which takes one serial step a tile. The parallel
policy instead lists the work from heavy to light, then assigns it many layers at a time.

**Listing** (`listing.py`). Sorting tiles by cost would scatter each (request, head) over the whole run time. So most
of a request goes in one *run* of items that cost about the same, and can therefore stay in head order:

- where a request's tiles cost nearly the same (not causal, decode, a chunk after a long context), each is an item;
- otherwise an item is a pair: the heaviest tile with the lightest, the second heaviest with the second lightest...

The heavier a pair is beside a bucket's mean load, the more of the request's first tiles are left as *singles*, to fill
the gaps that pairs leave. Runs and singles are ordered by cost. Their costs are arithmetic sequences, so each finds its
place by counting what is ahead of it in every request. That needs no sort, but its work grows with the square of the
batch size.

**Bucketing** (`bucketing.py`). The cap starts 2% over the mean load, or at a heavier item, and rises when the next item
fits no bucket. A round seats the buckets that have at least half the largest room under the cap, and assigns to them
back and forth, one layer of consecutive items at a time, until a layer would break the cap. Back and forth over a
sorted list is nearly even, so even lengths take one or two rounds, and long-tailed ones four or five. Where the last
two layers hold items large enough to matter, each round assigns one layer only, the heaviest item to the lightest
bucket.

Both kernels take about as long as one warp needs to run through them, so they keep to int32 and to few reductions.

A few tiles on fewer buckets balance mostly by luck, and are quick to assign one by one, so they go to the greedy rule.

`host.py` is the same algorithm in plain Python, and the easiest place to read it. Both give identical results.
"""
