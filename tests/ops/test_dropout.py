"""Dropout: its rate and independence, its seeding, and both passes against the mask that it is seen to apply."""

import itertools
import math

import calls
import gradients
import pytest
import torch
from checks import assert_right, assert_rows_are, assert_same_bits

import rapt

pytestmark = pytest.mark.training

SEED = 7
# A fair generator strays this many standard deviations once in 500 million draws.
DEVIATIONS = 6


def kept_weights(pipeline, device, lengths, p, *, store=calls.varlen, seed=SEED):
    """Each sequence's bool [heads, queries, keys]. With q = 0 and one-hot values, the output is a slice of the mask."""
    sequences = calls.random_sequences(lengths, device, sharpness=0)
    dim, slices = sequences[0].v.shape[-1], []
    for first in range(0, max(keys for _, keys in lengths), dim):
        for _, _, v in sequences:
            v[:] = (torch.arange(len(v), device=device)[:, None] == torch.arange(dim, device=device) + first)[:, None]
        call = store(sequences)
        torch.manual_seed(seed)
        slices.append(call.split(call.fn(**call.arguments, dropout_p=p, pipeline=pipeline, return_lse=True)[0]))
    parts = zip(zip(*slices, strict=True), lengths, strict=True)
    return [torch.cat(own, -1)[..., :keys].transpose(0, 1) != 0 for own, (_, keys) in parts]


def assert_rate(events, p, what, dim=None):
    rates = events.double().mean(dim)
    deviation = math.sqrt(p * (1 - p) * rates.numel() / events.numel())
    assert (rates - p).abs().max() <= DEVIATIONS * deviation, what


def check_against_the_mask(backend, lengths, p, store=calls.varlen, **options):
    masks = kept_weights(backend.name, backend.device, lengths, p, store=store)
    gains = [mask.double() / (1 - p) for mask in masks]
    call = store(calls.random_sequences(lengths, backend.device))
    torch.manual_seed(SEED)
    done = gradients.run(backend, call, dropout_p=p, through_lse=True, **options)
    assert_right(call, done.out, done.lse, gains=gains, **options)
    gradients.assert_right(call, done, gains=gains, **options)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_rate_and_independence(native_backend, p):
    dropped = ~torch.stack(kept_weights(native_backend.name, native_backend.device, [(256, 256)] * 3, p))
    assert_rate(dropped, p, "the whole")
    for axis, name in enumerate(("request", "head", "row", "key")):
        assert_rate(dropped, p, f"each {name}", [other for other in range(4) if other != axis])
        for distance in (d for d in (1, 2, 8, 64, 128) if d < dropped.shape[axis]):
            # Pairs that share no element, so that they are independent of each other too.
            starts = [start for start in range(dropped.shape[axis] - distance) if start // distance % 2 == 0]
            pairs = dropped.movedim(axis, 0)
            assert_rate(
                pairs[starts] & pairs[[start + distance for start in starts]], p * p, f"{name}s {distance} apart"
            )
    upper = torch.ones(256, 256, dtype=torch.bool, device=native_backend.device).triu(1)
    assert_rate((dropped & dropped.mT)[..., upper], p * p, "mirror images")
    # The four corners of a rectangle share their rows' and columns' codes.
    corners = dropped.unflatten(2, (-1, 2)).unflatten(4, (-1, 2))
    assert_rate(corners.all(5).all(3), p**4, "whole rectangles")
    assert_rate(corners.sum((3, 5)) % 2 == 0, (1 + (1 - 2 * p) ** 4) / 2, "the parity of rectangles")


def test_kept_weights_are_scaled_up_and_the_lse_is_untouched(unpaged_backend):
    (sequence,) = calls.random_sequences([(16, 64)], unpaged_backend.device, sharpness=0)
    sequence.v[:] = torch.eye(64, device=unpaged_backend.device)[:, None]
    call = calls.varlen([sequence])
    out, lse = call.fn(**call.arguments, dropout_p=0.75, pipeline=unpaged_backend.name, return_lse=True)
    assert out.unique().tolist() == [0, 4 / 64]
    assert_rows_are(lse, math.log(64))


def test_follows_manual_seed(native_backend):
    call = calls.varlen(calls.random_sequences([(20, 40)], native_backend.device))

    def two_calls(seed):
        torch.manual_seed(seed)
        return [
            call.fn(**call.arguments, dropout_p=0.5, pipeline=native_backend.name, return_lse=True)[0] for _ in range(2)
        ]

    outs = two_calls(1)
    assert_same_bits(two_calls(1), outs)
    assert not any(torch.equal(a, b) for a, b in itertools.combinations(outs + two_calls(2), 2))


def test_no_dropout_draws_no_random_numbers():
    call, before = calls.dense(calls.random_sequences([(5, 5)], "cpu")), torch.get_rng_state()
    call.fn(**call.arguments, dropout_p=0.0)
    assert torch.equal(torch.get_rng_state(), before)


def test_back_ends_drop_the_same_elements(kernel_backend):
    lengths = [(70, 70), (3, 100)] if kernel_backend.interpreted else [(257, 257), (3, 300), (0, 4), (300, 70)]
    ours, reference = (
        kept_weights(name, kernel_backend.device, lengths, 0.3) for name in (kernel_backend.name, "torch")
    )
    assert_same_bits(ours, reference, "the masks")


def test_storage_does_not_change_what_is_dropped(cpu_backend):
    lengths = [(20, 40), (33, 7)]
    packed = kept_weights(cpu_backend.name, "cpu", lengths, 0.3)
    for store in (lambda s: calls.dense(s, "sbhd", pad=2), lambda s: calls.varlen(s, gap=5, head=3)):
        assert_same_bits(kept_weights(cpu_backend.name, "cpu", lengths, 0.3, store=store), packed, "the masks")


@pytest.mark.parametrize("causal", [False, True])
def test_both_passes_against_the_recovered_mask(unpaged_backend, causal):
    lengths = [(37, 70)] + (
        [] if unpaged_backend.interpreted else [(0, 5), (20, 9), (257, 257), (129, 400), (300, 130)]
    )
    check_against_the_mask(unpaged_backend, lengths, 0.25, causal=causal)


def test_with_other_options(cpu_backend):
    options = {"window": (20, 5), "softcap": 5.0, "sinks": torch.linspace(2, 5, 4), "bias": torch.randn(4, 35, 60)}
    check_against_the_mask(cpu_backend, [(35, 60)] * 2, 0.4, calls.dense, deterministic=True, **options)


def test_graph_replays_differ_and_each_backward_follows_its_forward(gpu_backend):
    (sequence,) = calls.random_sequences([(64, 64)], gpu_backend.device, sharpness=0)
    identity = torch.eye(64, dtype=torch.float16, device=gpu_backend.device)[:, None]
    sequence.v[:] = identity
    call, out_grad = calls.varlen([sequence]), identity.repeat(1, 4, 1)

    def step():
        leaves = gradients.leaves_of(call.arguments)
        out, _ = rapt.varlen_attention(
            **call.arguments | leaves, dropout_p=0.5, pipeline=gpu_backend.name, return_lse=True
        )
        return out.detach(), torch.autograd.grad(out, list(leaves.values()), out_grad)[2]

    step()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, dv = step()
    masks = []
    for _ in range(2):
        graph.replay()
        # The output is the weights, and dV their transpose, summed over each group.
        assert torch.equal(dv, out.unflatten(1, (2, 2)).sum(2).transpose(0, 2))
        masks.append(out != 0)
    assert_rate(masks[0] ^ masks[1], 0.5, "the difference between two replays")
