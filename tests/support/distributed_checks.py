"""What each rank of `test_distributed.py` runs. Ranks draw the same whole problem, and work on their parts of it."""

import math
import os
import sys
import traceback
import warnings
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from itertools import product
from unittest import mock

import calls
import gradients
import oracle
import pytest
import torch
import torch.distributed as dist
from calls import Geometry
from checks import assert_right, assert_same_bits
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import rapt
from rapt.distributed import (
    agreement,
    gather_sequence,
    merge_ranks,
    ring_attention,
    shard_sequence,
    sharded_decode,
    ulysses_attention,
)
from rapt.integrations.pytorch import attention_ops
from rapt.ops.unpaged import ATTENTION

CHECKS = {}
EVENTS = []
ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
REAL_GATHER = getattr(dist, ALL_GATHER)


def check(function):
    CHECKS[function.__name__] = function
    return function


def strict_batch(operations, send_and_receive=dist.batch_isend_irecv):
    """Holds gloo to NCCL's rules."""
    assert all(each.tensor.is_contiguous() for each in operations)
    assert sum(each.op is dist.isend for each in operations) * 2 == len(operations)
    EVENTS.append("start")
    requests = send_and_receive(operations)

    def wait():
        EVENTS.append("wait")
        for request in requests:
            request.wait()

    return [mock.Mock(wait=wait)]


def strict_gather(gathered, own, group, gather=REAL_GATHER):
    assert gathered.is_contiguous() and own.is_contiguous()
    gather(gathered, own, group=group)


def strict_all_to_all(received, sent, *sizes, group, all_to_all=dist.all_to_all_single):
    assert received.is_contiguous() and sent.is_contiguous()
    EVENTS.append("all-to-all")
    all_to_all(received, sent, *sizes, group=group)


ZIGZAG = "zigzag", ring_attention
STRIPED = "striped", partial(ring_attention, order="striped")
ULYSSES = "contiguous", ulysses_attention


def check_call(call, method, *, group=None, layout="bshd", through_lse=False, peaked=False, **options):
    """Holds the ranks' output, LSE and gradients to the bounds of one dense or varlen call on the whole sequences."""
    order, attend = method
    where, offsets = {"dim": layout.index("s"), "group": group, "order": order}, call.arguments.get("q_offsets")
    axes = ["bsh".index(axis) for axis in layout[:3]]

    def shard(x):
        return shard_sequence(x if offsets is None else x[None].movedim(axes, (0, 1, 2)), **where)

    def gather(x):
        whole = gather_sequence(x.detach(), **where)
        return whole if offsets is None else whole.movedim((0, 1, 2), axes)[0]

    leaves = gradients.leaves_of(options | {name: shard(call.arguments[name]) for name in "qkv"})
    results = attend(**options | leaves, group=group, offsets=offsets, layout=layout, return_lse=True)
    assert all(x.is_contiguous() for x in results)
    out, lse = map(gather, results)
    assert_right(call, out, lse, peaked=peaked, **options)

    incoming = [gradients.incoming(call, x) for x in (out, lse)[: 1 + through_lse]]
    found = torch.autograd.grad(results[: len(incoming)], [*leaves.values()], [*map(shard, incoming)])
    grads = dict(zip("qkv", map(gather, found[:3]), strict=True))
    if "sinks" in leaves:
        grads["sinks"] = found[3]
        dist.all_reduce(grads["sinks"], group=group)
    done = gradients.Pass(out, lse, incoming[0], incoming[1] if through_lse else None, grads)
    gradients.assert_right(call, done, peaked=peaked, cancelling=peaked, **options)


def check_dense(device, method=ZIGZAG, *, group=None, layout="bshd", geometry=calls.DEFAULT, keys=None, **options):
    tokens = 2 * dist.get_world_size(group) * (70 if device.type == "cuda" else 5)
    call = calls.dense(calls.random_sequences([(tokens, keys or tokens)] * 2, device, geometry), layout)
    check_call(call, method, group=group, layout=layout, **options)


def check_packed(device, method, *, geometry=calls.DEFAULT, head=0, nats=0, **options):
    """Documents that are empty, shorter than the group is large, and longer than a share. Padding holds NaN."""
    lengths = [0, 7, 1, 0, 2, 37, 3, 11, 0] + [301, 170] * (device.type == "cuda")
    sequences = calls.random_sequences([(n, n) for n in lengths], device, geometry)
    if nats:
        sequences = [calls.saturate(each, nats, key_of=lambda token: token // 2) for each in sequences]
    # A chunk of the zigzag order is then no multiple of the group's size.
    total = 2 * dist.get_world_size(options.get("group"))
    total *= (head + sum(lengths)) // total + 1 | 1
    check_call(
        calls.varlen(sequences, head=head, tail=total - head - sum(lengths)), method, peaked=bool(nats), **options
    )


def every_option(device, heads=4):
    return {"scale": 0.1, "softcap": 5.0, "sinks": torch.randn(heads, device=device) + 2, "through_lse": True}


@check
def causal_ring(device):
    check_dense(device, causal=True)


@check
def causal_ring_with_every_option(device):
    check_dense(device, causal=True, layout="bhsd", **every_option(device))


@check
def fp32_ring(device):
    check_dense(device, layout="sbhd", geometry=Geometry(3, 1, 16, 8, torch.float32), keys=24)


@check
def unmasked_ring(device):
    check_dense(device, sinks=torch.randn(4, device=device) + 2)


@check
def windowed_ring(device):
    reach = 14 if device.type == "cuda" else 1
    check_dense(device, causal=True, window=(7 * reach, None), sinks=torch.randn(4, device=device) + 2)


@check
def two_sided_ring(device):
    reach = 14 if device.type == "cuda" else 1
    check_dense(device, window=(2 * reach, 11 * reach), deterministic=True)


@check
def packed_ring(device):
    check_packed(device, ZIGZAG, causal=True)
    check_packed(device, ZIGZAG, causal=True, nats=30, head=3)
    check_packed(device, STRIPED, sinks=torch.randn(4, device=device) + 2)


@check
def packed_ring_with_every_option(device):
    check_packed(device, ZIGZAG, window=(9, 2), layout="bhsd", **every_option(device))
    check_packed(device, STRIPED, causal=True, window=(1, 0), layout="sbhd", **every_option(device))


@check
def ulysses(device):
    check_dense(device, ULYSSES, causal=True, geometry=Geometry(8, 4))
    check_dense(device, ULYSSES, layout="sbhd", keys=24, geometry=Geometry(8, 4))


@check
def packed_ulysses_with_one_kv_head(device):
    check_packed(device, ULYSSES, causal=True, nats=30, head=3, geometry=Geometry(4, 1, dtype=torch.bfloat16))


@check
def packed_ulysses_with_heads_that_do_not_divide(device):
    """Spans of heads start and end inside groups."""
    geometry = Geometry(15, 5, 16, 8, torch.float32) if device.type == "cpu" else Geometry(9, 3)
    options = every_option(device, geometry.heads)
    check_packed(device, ULYSSES, window=(9, 2), layout="bhsd", geometry=geometry, **options)


@check
def subgroups(device):
    """Rings whose neighbours are not those of the world, one of them of a single rank."""
    world = dist.get_world_size()
    members = [[0, 2, 3], [1]] if world == 4 else [[0], [1]]
    for ranks, group in [(ranks, dist.new_group(ranks)) for ranks in members]:
        if dist.get_rank() in ranks:
            check_dense(device, group=group, causal=True)
            check_packed(device, ZIGZAG, group=group, causal=True)
            check_packed(device, ULYSSES, group=group, causal=True)
            check_decode(device, group=group)
        else:
            with pytest.raises(ValueError, match="does not hold this process"):
                shard_sequence(torch.zeros(1, 12), group=group)


@check
def exchanges_overlap_the_kernels(device):
    def noting(function):
        return lambda *args, **kwargs: EVENTS.append("compute") or function(*args, **kwargs)

    x, others = (
        torch.randn(1, 4, 1, 64, device=device, dtype=torch.float16, requires_grad=True),
        dist.get_world_size() - 1,
    )
    forward, backward = (mock.patch.object(own, "run", noting(own.run)) for own in (ATTENTION, ATTENTION.backward))
    with forward, backward:
        EVENTS.clear()
        out = ring_attention(x, x, x, causal=True)
        assert EVENTS == ["start", "compute", "wait"] * others + ["compute"]
        EVENTS.clear()
        out.sum().backward()
    in_flight = [
        EVENTS[:at].count("start") - EVENTS[:at].count("wait") for at, e in enumerate(EVENTS) if e == "compute"
    ]
    assert in_flight == [1] + [2] * (others - 1) + [1]  # the next keys, and the last gradients


@check
def sums_are_in_fp32(device):
    """Flat weights over ones, and one rank's rows with a gradient that would swallow the others' in bf16."""
    world, rank = dist.get_world_size(), dist.get_rank()
    q = torch.zeros(1, 2, 1, 64, dtype=torch.bfloat16, device=device)
    v = torch.ones_like(q, requires_grad=True)
    shares = [256.0, 1.0, 1.0, 0.0] if world == 4 else [256.0, 2.0]
    ring_attention(q, q, v).backward(torch.full_like(q, shares[rank] * world))
    assert (v.grad == 258).all()
    # Each rank has one head, and all read the only KV head.
    v, of_heads = torch.ones_like(q, requires_grad=True), q.expand(1, 2, world, 64)
    ulysses_attention(of_heads, q, v).backward(q.new_tensor(shares)[:, None].expand_as(of_heads))
    assert (v.grad == 258).all()


@check
def ring_under_autocast(device):
    x = torch.randn(1, 4, 2, 64, device=device) + dist.get_rank()
    results = []
    for leaf in (x.half().requires_grad_(), x.clone().requires_grad_()):
        with torch.autocast(device.type, torch.float16, enabled=leaf.dtype == torch.float32):
            out = ring_attention(leaf, leaf.detach(), leaf.detach(), causal=True, deterministic=True)
            results.append((out.detach(), torch.autograd.grad(out, leaf, out)[0].half()))
    assert_same_bits(*results)


@check
def order_of_shards(device):
    world, rank = dist.get_world_size(), dist.get_rank()
    positions = torch.arange(4 * world, device=device)
    own = shard_sequence(positions, 0)
    assert own.tolist() == [2 * rank, 2 * rank + 1, 4 * world - 2 * rank - 2, 4 * world - 2 * rank - 1]
    assert torch.equal(gather_sequence(own, -1), positions)
    assert torch.equal(gather_sequence(own[None] > 2), positions[None] > 2)
    assert gather_sequence(own[None, :0]).shape == (1, 0)
    with pytest.raises(ValueError, match=f"multiple of {2 * world}"):
        shard_sequence(positions[:-2], 0)
    positions = positions[: 3 * world]
    for order, expected in {"striped": positions[rank::world], "contiguous": positions.chunk(world)[rank]}.items():
        assert torch.equal(shard_sequence(positions, 0, order=order), expected)
        assert torch.equal(gather_sequence(expected, 0, order=order), positions)
        with pytest.raises(ValueError, match=f"multiple of {world}"):
            shard_sequence(positions[1:], 0, order=order)


@check
def disagreement_raises_on_every_rank(device):
    odd = dist.get_rank() == 1
    x = torch.zeros(1, 4, 2, 64, device=device, dtype=torch.float16)
    shorter = x[:, : 2 if odd else 4]
    for words, attempt in {
        "must agree": lambda: ring_attention(shorter, shorter, shorter),
        "window=": lambda: ring_attention(x, x, x, causal=odd),
        "a gradient": lambda: ring_attention(x.clone().requires_grad_(odd), x, x),
        "softcap is -1": lambda: ring_attention(x, x, x, softcap=-1.0 if odd else None),
        "equal and even": lambda: ring_attention(x, shorter, shorter, causal=True),
        "all ranks": lambda: gather_sequence(shorter),
        "x requires grad": lambda: gather_sequence(x.clone().requires_grad_(odd)),
        "an output": lambda: merge_ranks(shorter, shorter[..., 0].float(), group=dist.new_group()),
    }.items():
        with pytest.raises(ValueError, match=words):
            attempt()
    step = calls.paged(calls.random_sequences([(1, 3)], device), decode=True).arguments
    for words, attempt in {
        "q is None": lambda: ring_attention(None if odd else x, x, x),
        "on meta": lambda: ring_attention(*[x.to("meta") if odd else x] * 3),
        "x is 7": lambda: gather_sequence(7 if odd else x),
        "out is None": lambda: merge_ranks(None if odd else x, x[..., 0].float(), group=dist.new_group()),
        "no room": lambda: sharded_decode(**step, group=dist.new_group()),
    }.items():
        broken = mock.patch("rapt.distributed.decode.paged_attention", side_effect=MemoryError("no room"))
        with pytest.raises((TypeError, ValueError, MemoryError), match=words), broken if odd else nullcontext():
            attempt()
    merge_ranks(x, x[..., 0].float())
    with mock.patch.dict(os.environ, RAPT_CHECK="1"), pytest.raises(ValueError, match="an output"):
        merge_ranks(shorter, shorter[..., 0].float())
    with pytest.raises(TypeError, match="dropout_p"):
        ring_attention(x, x, x, dropout_p=0.1)


@check
def bad_documents_raise_on_every_rank(device):
    odd, total = dist.get_rank() == 1, 4 * dist.get_world_size()
    x = torch.zeros(1, 4, 4, 64, device=device, dtype=torch.float16)
    good, sinks = calls.ints([0, 3, total], device), torch.zeros(4, device=device, requires_grad=True)
    for attend in (ring_attention, ulysses_attention):
        attend(x, x, x, offsets=good)  # so that only the odd rank has offsets to compare
        for words, changes in {
            "offsets with checksum": {"offsets": calls.ints([0, 4, total], device)},
            "must not go backwards": {"offsets": calls.ints([0, 3, 2], device)},
            f"offsets.2. is {total + 1}; it must be from 0 to {total}": {"offsets": good + 1},
            "offsets.0. is -1": {"offsets": good - 1},
            "2 offsets": {"offsets": good[1:]},
            "no offsets": {"offsets": None},
            "offsets is empty": {"offsets": good[:0]},
            "offsets has dtype": {"offsets": good.float()},
            "offsets is on device meta": {"offsets": good.to("meta")},
            "must be 1-D": {"offsets": good[None]},
            "must be a torch.Tensor": {"offsets": good.tolist()},
            "with offsets it must be 1": dict.fromkeys("qkv", x.expand(2, -1, -1, -1)),
            "with offsets they must be equal": dict.fromkeys("kv", x[:, :2]),
            "return_lse=True": {"return_lse": True},
            "nowhere": {"pipeline": "nowhere"},
        }.items():
            with pytest.raises((TypeError, ValueError), match=words):
                attend(**{"q": x, "k": x, "v": x, "offsets": good} | (changes if odd else {}))
        with pytest.raises(ValueError, match="of the sinks alone"):
            attend(x.clone().requires_grad_(odd), x, x, offsets=good, sinks=sinks)
    for words, attempt in {
        "ulysses_attention": lambda: (ulysses_attention if odd else ring_attention)(x, x, x),
        "1 heads, fewer than": lambda: ulysses_attention(*[x[:, :, :1]] * 3),
        "equal and even": lambda: ring_attention(*[x[:, :3]] * 3, offsets=good[:2]),
        "in striped order": lambda: ring_attention(x, x, x, offsets=good, order="striped" if odd else "zigzag"),
        "pass offsets": lambda: ring_attention(x, x, x, order="striped"),
        "order is 'contiguous'": lambda: ring_attention(x, x, x, order="contiguous"),
        "in contiguous order": lambda: gather_sequence(x, order="contiguous" if odd else "zigzag"),
    }.items():
        with pytest.raises(ValueError, match=words):
            attempt()


@check
def offsets_are_read_once_and_never_stale(device):
    x = torch.randn(1, 4, 4, 64, device=device, dtype=torch.float16) + dist.get_rank()
    for attend in (ring_attention, ulysses_attention):
        offsets, changed = (calls.ints([0, middle, 4 * dist.get_world_size()], device) for middle in (3, 5))
        leaf, options = x.clone().requires_grad_(), {"causal": True, "deterministic": True}
        with mock.patch.object(agreement, "checksum", wraps=agreement.checksum) as reads:
            first, second = (attend(leaf, x, x, offsets=offsets, **options) for _ in range(2))
            assert reads.call_count == 1
            before = torch.autograd.grad(first, leaf, x)
            offsets.copy_(changed)
            assert_same_bits(torch.autograd.grad(second, leaf, x), before)
            after = attend(x, x, x, offsets=offsets, **options)
            assert reads.call_count == 2
        assert_same_bits(after, attend(x, x, x, offsets=changed, **options))
        offsets.data[1] = 3  # as a collective writes, unseen by the version counter
        assert_same_bits(attend(x, x, x, offsets=offsets, **options), first.detach())


@check
def offsets_that_each_passed_before_must_still_agree(device):
    x = torch.randn(1, 4, 4, 64, device=device, dtype=torch.float16)
    batches = [calls.ints([0, middle, 4 * dist.get_world_size()], device) for middle in (3, 5)]
    for attend in (ring_attention, ulysses_attention):
        for offsets in batches:
            attend(x, x, x, offsets=offsets)
        with pytest.raises(ValueError, match="all ranks must agree"):
            attend(x, x, x, offsets=batches[dist.get_rank() == 1])


@check
def flops_are_counted_and_selective_checkpointing_adds_none(device):
    x = (torch.randn(1, 4, 4, 64, device=device, dtype=torch.float16) + dist.get_rank()).requires_grad_()
    sinks = torch.randn(4, device=device, requires_grad=True)
    contexts, tokens = partial(create_selective_checkpoint_contexts, attention_ops()), 4 * dist.get_world_size()
    for attend, offsets in product((ring_attention, ulysses_attention), (None, calls.ints([0, tokens], device))):
        layer = partial(attend, offsets=offsets, sinks=sinks, deterministic=True)
        expected = torch.autograd.grad(layer(x, x, x), (x, sinks), x)
        for run in (layer, partial(checkpoint, layer, use_reentrant=False, context_fn=contexts)):
            with FlopCounterMode(display=False) as counter:
                assert_same_bits(torch.autograd.grad(run(x, x, x), (x, sinks), x), expected)
            counts = {str(op): count for op, count in counter.get_flop_counts()["Global"].items()}
            product_flops = 2 * x.numel() * tokens
            assert counts == {"rapt.attention": 2 * product_flops, "rapt.attention_backward": 5 * product_flops}


@check
def packed_calls_suit_hopper(device):
    """Also counts the all-to-alls: of q, k, v and the output, and of their gradients."""
    x = torch.zeros(1, 6, 4, 128, device=device, dtype=torch.bfloat16, requires_grad=True)
    offsets = calls.ints([0, 5, 11], device)
    for (_, attend), exchanges in ((ZIGZAG, 8), (STRIPED, 0), (ULYSSES, 8)):
        EVENTS.clear()
        with mock.patch.object(ATTENTION.backward, "run", wraps=ATTENTION.backward.run) as run:
            attend(x, x, x, offsets=offsets, window=(9, 2), softcap=5.0).sum().backward()
        assert EVENTS.count("all-to-all") == exchanges
        assert run.call_args_list or device.type == "cuda"  # where a replay may come first
        for ((*_, inputs), options), _ in run.call_args_list:
            lengths = inputs.lengths._asdict()
            found = rapt.explain(rapt.varlen_attention, *inputs.tensors, **lengths, **options, target="sm90")
            assert found.pipeline.startswith("hopper.") and found.backward_pipeline == "hopper.backward"


@check
def empty_documents_alone(device):
    x = torch.ones(1, 4, 4, 64, device=device, dtype=torch.float16, requires_grad=True)
    for attend in (ring_attention, ulysses_attention):
        assert attend(*[x[:, :0]] * 3, offsets=calls.ints([0, 0], device), causal=True).shape == (1, 0, 4, 64)
        for offsets in ([0], [5, 5]):
            out, lse = attend(x, x, x, offsets=calls.ints(offsets, device), causal=True, return_lse=True)
            (dx,) = torch.autograd.grad(out, x, torch.full_like(out, math.nan))
            assert (out == 0).all() and (lse == -math.inf).all() and (dx == 0).all()


@check
def empty_rings(device):
    x = torch.ones(1, 4, 2, 64, device=device, dtype=torch.float16, requires_grad=True)
    assert ring_attention(x[:, :0], x[:, :0], x[:, :0], causal=True).shape == (1, 0, 2, 64)
    out, lse = ring_attention(x, x[:, :0], x[:, :0], return_lse=True)
    out.sum().backward()
    assert (out == 0).all() and (lse == -math.inf).all() and (x.grad == 0).all()


@check
def nan_gradients_of_rows_without_keys(device):
    """With sinks the LSE of such a row is theirs, so its gradient counts."""
    x = torch.ones(1, 4, 2, 64, device=device, dtype=torch.float16, requires_grad=True)
    sinks = torch.ones(2, device=device, requires_grad=True)
    out, lse = ring_attention(x, x[:, :0], x[:, :0], return_lse=True)
    (dx,) = torch.autograd.grad((out, lse), x, [torch.full_like(each, math.nan) for each in (out, lse)])
    assert (dx == 0).all()
    out, lse = ring_attention(x, x[:, :0], x[:, :0], sinks=sinks, return_lse=True)
    dx, d_sinks = torch.autograd.grad((out, lse), (x, sinks), (torch.full_like(out, math.nan), torch.ones_like(lse)))
    assert (dx == 0).all()
    torch.testing.assert_close(d_sinks, torch.full_like(sinks, 4))


def check_decode(device, *, group=None, idle=None, fp8=False, **options):
    """Keys are dealt at random among the ranks, less the `idle` one, whose cache has no pages at all."""
    world, rank = dist.get_world_size(group), dist.get_rank(group)
    sequences = calls.random_sequences([(1, 1), (1, 90), (1, 0), (1, 17), (1, 2)], device)
    if fp8:  # values that each rank's cache holds exactly, whatever its scale
        sequences = [calls.Sequence(q, *(x.to(calls.FP8).to(x.dtype) for x in kv)) for q, *kv in sequences]
    holders = torch.tensor([holder for holder in range(world) if holder != idle])
    mine = [(holders[torch.randint(len(holders), (len(k),))] == rank).to(device) for _, k, _ in sequences]
    with torch.random.fork_rng([]):
        own = calls.paged(
            [calls.Sequence(q, k[m], v[m]) for (q, k, v), m in zip(sequences, mine, strict=True)], decode=True
        )
    if fp8:
        own = calls.quantised(own, 2.0**-rank, 0.5)
    if rank == idle:
        own = own.replace(**{name: own.arguments[name][:0] for name in ("k_cache", "v_cache")})

    out, lse = sharded_decode(**own.arguments, group=group, return_lse=True, **options)
    assert_right(own._replace(sequences=sequences), out, lse, **options)
    assert_same_bits(sharded_decode(**own.arguments, group=group, **options), out)
    for result in (out, lse):
        for theirs in gather_sequence(result.expand(2, *result.shape), 0, group=group):
            assert_same_bits(theirs, result)


@check
def decode(device):
    check_decode(device)
    check_decode(device, fp8=True)


@check
def decode_with_an_idle_rank(device):
    check_decode(device, idle=0, sinks=torch.randn(4, device=device) + 2, scale=0.1, softcap=5.0)


@check
def merging_any_parts(device):
    q, k, v = calls.random_sequences([(3, 4 * dist.get_world_size())], device, Geometry(1, 1, 16, 5))[0]
    out, lse = rapt.attention(q[None], *(shard_sequence(x[None]) for x in (k, v)), return_lse=True)
    oracle.assert_matches(*merge_ranks(out[0], lse[0]), q, k, v)
    assert merge_ranks(out[:0], lse[:0])[0].shape == (0, 3, 1, 5)
    assert (merge_ranks(out * math.nan, torch.full_like(lse, -math.inf))[0] == 0).all()


@check
def merging_empty_and_failed_parts(device):
    """By row: +inf on the first rank, +inf on all, both infinities, and NaN on the last rank, beside keys or none."""
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    inf, nan = math.inf, math.nan
    lse = [
        inf if rank == 0 else 0,
        inf,
        inf if rank % 2 else -inf,
        *(nan if rank == last else x for x in (0, -inf, inf)),
    ]
    lse = torch.tensor(lse, device=device)
    out, lse = merge_ranks(torch.where(lse == 0, 3.0, nan)[:, None].repeat(1, 8), lse)
    expected = torch.tensor([[3, 0, 0, nan, nan, nan], [math.log(last), -inf, -inf, nan, nan, nan]], device=device)
    torch.testing.assert_close((out, lse), (expected[0, :, None].expand(6, 8), expected[1]), equal_nan=True)


@check
def decode_with_a_request_longer_than_one_ranks_table(device):
    q, cache = (torch.ones(*shape, 64, device=device, dtype=torch.float16) for shape in ((2, 4), (4, 16, 1)))
    table, lens = calls.ints([0, 1, 2, 3], device).view(2, 2), calls.ints([32 + (dist.get_rank() == 1), 20], device)
    for result in sharded_decode(q, cache, cache, table, lens, return_lse=True):
        assert result[0].isnan().all() and result[1].isfinite().all()


def run_rank(rank, world, backend, device_type, checks, folder):
    """Leaves a file for each check that passed, and stops at the first that fails, as the ranks may be out of step."""
    torch.set_num_threads(1)
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", rank if backend == "nccl" else 0)
        torch.cuda.set_device(device)
    patience = timedelta(seconds=120 if device_type == "cuda" else 60)
    dist.init_process_group(backend, f"file://{folder}/rendezvous", patience, world, rank)
    dist.batch_isend_irecv, dist.all_to_all_single = strict_batch, strict_all_to_all
    setattr(dist, ALL_GATHER, strict_gather)
    # A deprecation is laid at the caller, or at the decorator that PyTorch has around its collectives.
    for kind in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings(
            "error", category=kind, module=r"rapt\.distributed|torch\.distributed|distributed_checks"
        )
    for name, function in checks.items():
        torch.manual_seed(0)
        try:
            function(device)
        except BaseException:
            (folder / f"failure.{rank}").write_text(f"rank {rank}, in {name}:\n{traceback.format_exc()}")
            sys.exit(1)
        (folder / f"{name}.{rank}").touch()
    dist.barrier()
    dist.destroy_process_group()
