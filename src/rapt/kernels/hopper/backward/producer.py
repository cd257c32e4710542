"""The backward kernel's producer warps, which load tiles and row statistics, and the warps that add up dQ."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from rapt.kernels.common.arguments import MaybeNone, Opaque, Pointer, reveal
from rapt.kernels.common.block_lists import BlockLists
from rapt.kernels.common.softmax import LOG2_E
from rapt.kernels.common.stats import Stats, locate_stats
from rapt.kernels.gluon.pipeline import (
    Pipeline,
    buffer,
    consumer_release,
    consumer_wait,
    producer_acquire,
    producer_commit,
    producer_expect_tx,
)
from rapt.kernels.gluon.ptx import instruction, keep_loop_rolled
from rapt.kernels.gluon.smem_views import statistic
from rapt.kernels.gluon.tma import bounded_box, copy_box
from rapt.kernels.hopper.backward.postprocess import top_row
from rapt.kernels.hopper.backward.tile_scheduler import BLOCK_M, Block, step_at, turn_at
from rapt.runtime.gluon_compat import thread_barrier, tma_add


class BwdPipelines(NamedTuple):
    """The kernel's pipelines. The tuples are as from `widened`."""

    k: tuple[Pipeline, ...]
    v: Pipeline
    q: tuple[Pipeline, ...]
    d_out: tuple[Pipeline, ...]  # and beside it any bias, [tokens, keys]
    stats: Pipeline  # a tile's base-2 LSEs and deltas, negated; with logits, natural LSEs, then remainders
    d_q: tuple[Pipeline, ...]


class Semaphores(NamedTuple):
    """Deterministic dQ: `counters` [heads, places] holds the key blocks added so far, and each waits for its turn."""

    started: Pointer | None  # programs
    counters: Pointer | None
    places: Opaque  # query tiles of one head
    turns: BlockLists | MaybeNone  # if blocks are skipped, those of each query tile


@gluon.jit
def _fill(parts: gl.tuple, count: gl.tensor, source: tma.tensor_descriptor, box: gl.tuple) -> None:
    copy_box(parts, count, producer_expect_tx(parts, count), source, 0, box)


@gluon.jit
def produce_tiles(
    block: Block,
    pipelines: BwdPipelines,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    bias: tma.tensor_descriptor | None,
) -> None:
    """Loads K and V, then Q and dO. It skips rows past a request's end or without keys, since 0 * NaN is NaN."""
    sequence, once = block.sequence, gl.to_tensor(0)
    box = bounded_box(k, block.request, block.kv_head, sequence.kv_start + block.key, sequence.kv_len - block.key)
    _fill(pipelines.k, once, k, box)
    _fill((pipelines.v,), once, v, box)
    for step in range(block.steps):
        keep_loop_rolled()
        tile, head = step_at(block, step)
        first, end = gl.maximum(tile * BLOCK_M, block.first_token), gl.minimum((tile + 1) * BLOCK_M, sequence.q_len)
        box = bounded_box(q, block.request, head, sequence.q_start + first, end - first)
        producer_acquire(pipelines.q[0], step)
        _fill(pipelines.q, step, q, box)
        producer_acquire(pipelines.d_out[0], step)
        barrier = producer_expect_tx(pipelines.d_out, step)
        copy_box(pipelines.d_out[:1], step, barrier, d_out, 0, box)
        if bias is not None:
            outer = gl.minimum(block.request, bias.shape[0] - 1), gl.minimum(head, bias.shape[1] - 1)
            at = outer[0], outer[1], top_row(tile * BLOCK_M, sequence.q_len, BLOCK_M)
            key = top_row(block.key, sequence.kv_len, pipelines.v.buffers.shape[1])
            copy_box(pipelines.d_out[1:], step, barrier, bias, 0, at, key)


@gluon.jit
def produce_stats(block: Block, pipeline: Pipeline, stats: Stats, REMAINDERS: gl.constexpr) -> None:
    """Loads each step's LSEs and deltas. A row that is not the tile's own gets an infinite LSE, and so a P of 0."""
    lanes = gl.arange(0, BLOCK_M, gl.BlockedLayout([1], [32], [1], [0]))
    for step in range(block.steps):
        keep_loop_rolled()
        tile, head = step_at(block, step)
        token = top_row(tile * BLOCK_M, block.sequence.q_len, BLOCK_M) + lanes
        lse_at, delta_at = locate_stats(stats, block.request, block.sequence.q_start + token, head)
        real = token >= gl.maximum(tile * BLOCK_M, block.first_token)
        lse, delta = gl.load(lse_at, real, float("inf")), gl.load(delta_at, real, 0.0)
        producer_acquire(pipeline, step)
        if pipeline.buffers.shape[1] == 2 * BLOCK_M:
            statistic(pipeline, step, 0, BLOCK_M).store(lse * -LOG2_E)
        else:
            statistic(pipeline, step, 0, BLOCK_M).store(-lse)
            plane = reveal(stats.heads) * gl.cast(reveal(stats.tokens), gl.int64)
            remainder = gl.load(delta_at + plane, real, 0.0) if REMAINDERS else gl.where(real, 0.0, 0.0)
            statistic(pipeline, step, 2, BLOCK_M).store(remainder * -LOG2_E)
        statistic(pipeline, step, 1, BLOCK_M).store(-delta)
        thread_barrier()
        producer_commit(pipeline, step)


@gluon.jit
def reduce_add_d_q(
    block: Block, parts: gl.tuple, sums: gl.tuple, semaphores: Semaphores, STAGE: gl.constexpr, BLOCK_N: gl.constexpr
) -> None:
    """Adds one stage's tiles to the fp32 sums in L2. Each stage has a warp, since a fixed order means long waits."""
    d_q = parts[0]
    STAGES: gl.constexpr = d_q.buffers.shape[0]
    for step in range(STAGE, block.steps if STAGE < STAGES else 0, STAGES):
        keep_loop_rolled()
        tile, head = step_at(block, step)
        place = head * reveal(semaphores.places) + block.first_place + tile
        if semaphores.counters is not None:
            rank, must_wait = turn_at(block, semaphores.turns, tile, BLOCK_N)
            if must_wait:
                _wait_for_count(semaphores.counters + place, rank)
        consumer_wait(d_q, step)
        fence_async_shared()  # here, since it would stall the writers
        for part in gl.static_range(len(parts)):
            tma_add(sums[part], [place * sums[part].block_shape[0], 0, 0], buffer(parts[part], step))
        tma.store_wait(0)
        consumer_release(d_q, step)
        if semaphores.counters is not None:
            instruction("cp.async.bulk.wait_group 0; fence.proxy.async;")
            thread_barrier()
            gl.atomic_max(semaphores.counters + place, rank + 1, sem="release", scope="gpu")


@gluon.jit
def _wait_for_count(counter: gl.tensor, count: gl.tensor) -> None:
    """Spins on a semaphore. The program that this waits for has a lower number, so it has started: no deadlock."""
    SPIN: gl.constexpr = (
        "{ .reg .pred p; poll: ld.acquire.gpu.global.s32 $0, [$1]; setp.lt.s32 p, $0, $2; @p bra poll; } "
        "fence.proxy.async;"
    )
    gl.inline_asm_elementwise(SPIN, "=&r,l,r", [counter, count], gl.int32, False, 1)
    thread_barrier()
