"""`invariant=True`: a row's bits depend on its query, its position and its visible keys, and on nothing else."""

import random

import calls
import gradients
import numpy
import pytest
import torch
from checks import assert_right, assert_same_bits, run
from conftest import Backend


@pytest.fixture(autouse=True)
def _products_that_treat_all_rows_alike(request, monkeypatch):
    """The interpreter multiplies through BLAS, which sums a row in an order that follows its place. A GPU does not."""

    def matmul(a, b, dtype):
        return numpy.einsum("...ik,...kj->...ij", a.astype(dtype), b.astype(dtype))

    if request.node.get_closest_marker("interpreter"):
        monkeypatch.setattr(numpy, "matmul", matmul)


class Conversation:
    """One long sequence, whose tokens from `first` on are computed in whatever steps a test asks for."""

    def __init__(self, backend, geometry, *, scales=None, **options):
        self.backend, self.geometry, self.scales = backend, geometry, scales
        self.options = options | {"causal": True, "invariant": True}
        self.first, self.keys = (0, 20500) if backend.on_gpu else (1010, 1060)
        (self.sequence,) = calls.random_sequences([(self.keys, self.keys)], backend.device, geometry)
        (self.whole,) = self.step([(self.first, self.keys)])

    def call(self, chunks, mates=(), **placement):
        q, k, v = self.sequence
        sequences = calls.random_sequences(mates, self.backend.device, self.geometry)
        sequences += [calls.Sequence(q[start:end], k[:end], v[:end]) for start, end in chunks]
        is_latent = self.geometry.dim == 576
        call = calls.latent(sequences, 16, **placement) if is_latent else calls.paged(sequences, **placement)
        call = calls.quantised(call, *self.scales) if self.scales else call
        return call.replace(v_cache=call.arguments["k_cache"][..., :512]) if is_latent else call

    def step(self, chunks, mates=(), **placement):
        """Runs each chunk (start, end) as a request, after its mates, over newly placed pages."""
        call = self.call(chunks, mates, **placement)
        out, lse = run(self.backend, call, **self.options)
        return list(zip(call.split(out), call.split(lse), strict=True))[len(mates) :]

    def assert_unchanged(self, chunks, mates=(), **placement):
        for (start, end), got in zip(chunks, self.step(chunks, mates, **placement), strict=True):
            expected = [result[start - self.first : end - self.first] for result in self.whole]
            assert_same_bits(got, expected, f"tokens {start} to {end} in a step of {chunks} and in one prefill")


def assert_invariant(conversation):
    keys, on_gpu = conversation.keys, conversation.backend.on_gpu
    last = conversation.call([(keys - 3, keys)])
    assert_right(last, *(result[-3:] for result in conversation.whole), **conversation.options)

    positions = [1023, 1024, keys - 1]
    chunks = [(1011, 1013), (1013, 1050)]
    mates = [(1, 5), (9, 70), (0, 0)]
    if on_gpu:
        positions += [0, 1, 127, 128, 511, 512, 2047, 2048, 4096, 8191, 8192, 16383, 16384, 20000]
        chunks += [(0, 1), (1, 130), (500, 2100), (4090, 4097), (8000, 8257), (16380, 16390), (17001, keys)]
        mates += [(700, 3000)] + [(1, 50 * n) for n in range(1, 140)]

    conversation.assert_unchanged([(keys - 1, keys)], decode=True)
    conversation.assert_unchanged([(position, position + 1) for position in positions], decode=True)
    conversation.assert_unchanged(chunks[1:2], width=4096, tail=50)
    conversation.assert_unchanged([*chunks, (keys - 1, keys)], mates)


def test_alone_in_a_batch_decoded_or_in_chunks(backend):
    assert_invariant(Conversation(backend, calls.SERVING))


def test_with_a_window_and_sinks(backend):
    sinks = torch.linspace(-1, 6, 4, device=backend.device)
    left = 3000 if backend.on_gpu else 300
    assert_invariant(Conversation(backend, calls.DEFAULT, window=(left, 0), sinks=sinks))


def test_with_an_fp8_cache(backend):
    assert_invariant(Conversation(backend, calls.DEFAULT, scales=(0.02, 0.05)))


@pytest.mark.parametrize("scales", [None, (0.02, 0.02)])
def test_with_a_latent_cache(hopper, scales):
    sinks, latent = torch.linspace(-1, 6, 2, device=hopper.device), hopper._replace(name="hopper.latent")
    conversation = Conversation(latent, calls.Geometry(2, 1, 576, 512), scales=scales, sinks=sinks)
    if hopper.on_gpu:
        assert_invariant(conversation)
    else:  # where the whole of it would take a minute
        conversation.assert_unchanged([(1023, 1024), (1050, 1051)], decode=True)


@pytest.mark.parametrize("layer", ["plain", "capped"])
def test_training_and_serving_agree(backend, layer):
    """Peaked scores, in seeded batches of up to 128K keys."""
    pick, device, options = random.Random(layer), backend.device, {"causal": True, "invariant": True}
    geometry = calls.SERVING if layer == "plain" else calls.DEFAULT
    if layer == "capped":
        options |= {
            "window": (1500 if backend.on_gpu else 30, 0),
            "softcap": 20.0,
            "sinks": torch.randn(4, device=device),
        }

    def results(call, last):
        return [call.split(result)[-1][-last:] for result in run(backend, call, **options)]

    for keys in (131072, 40_001, *(pick.randint(2, 9000) for _ in range(6))) if backend.on_gpu else (1030,):
        tokens = keys if backend.on_gpu else 9
        mates = [(length := pick.randint(0, 3000 if backend.on_gpu else 9), length) for _ in range(pick.randint(1, 3))]
        *mates, own = calls.random_sequences([*mates, (tokens, keys)], device, geometry, sharpness=4)
        chunk = pick.randint(1, min(tokens, 2000))
        trained = results(calls.varlen([*mates, own]), chunk)
        chunked, decoded = (own._replace(q=own.q[-last:]) for last in (chunk, 1))
        assert_right(calls.paged([decoded]), *(result[-1:] for result in trained), **options)
        for call in (calls.dense([own]), calls.dense([mates[0], chunked], pad=3), calls.paged([*mates, chunked], 1)):
            assert_same_bits(results(call, chunk), trained, f"{call.fn.__name__} and a packed batch, at {keys} keys")
        assert_same_bits(results(calls.paged([decoded], decode=True), 1), [result[-1:] for result in trained])


def test_strides_change_no_bit(torch_backend):
    call = calls.dense(calls.random_sequences([(3, 700)], torch_backend.device, calls.Geometry(dtype=torch.float32)))
    heads_last = {name: call.arguments[name].mT.contiguous().mT for name in "qkv"}
    assert_same_bits(*(run(torch_backend, own, invariant=True) for own in (call, call.replace(**heads_last))))


def test_gradients(native_backend):
    call = calls.varlen(calls.random_sequences([(40, 1100), (3, 3)], native_backend.device, calls.SERVING, sharpness=4))
    gradients.check(native_backend, call, causal=True, invariant=True)


@pytest.mark.interpreter
def test_training_and_serving_agree_on_the_emulated_hopper():
    from emulator import emulated_h100

    with emulated_h100():
        test_training_and_serving_agree(Backend("hopper", torch.device("cpu")), "capped")
