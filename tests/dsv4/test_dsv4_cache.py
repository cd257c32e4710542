"""The DeepSeek-V4 cache: its books, its refusals, and steps of a fixed size. None of this needs transformers."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checks import assert_same_bits
from dsv4_models import KINDS, TINY, Server, assert_near, assert_unchanged, dirty_cache, own_layer, snapshot

import rapt
from rapt import dsv4
from rapt.ops import registries

HIDDEN = TINY["hidden_size"]


def captured(layer, step):
    """Runs the step from a graph. It is all padding as yet, so the warm-up changes nothing."""
    x = layer.kv_proj.weight.new_zeros((step.tokens, layer.config.hidden_size))
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(x, step)
        with torch.cuda.graph(graph):
            out = layer(x, step)

    def replay(rows, _):
        x.copy_(rows)
        graph.replay()
        return out

    return replay


@pytest.mark.parametrize(
    ("place", "dtype", "sizes"),
    [
        pytest.param("cpu", torch.float32, TINY, id="tiny"),
        pytest.param("cuda", torch.float32, TINY, marks=pytest.mark.gpu, id="tiny-graph"),
        pytest.param("cuda", torch.bfloat16, {}, marks=pytest.mark.gpu, id="flash-graph"),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_reserved_step_serves_any_batch_that_fits(place, dtype, sizes, kind):
    """Decode passes a block's end, and the length at which the indexer starts to choose. One sequence starts empty."""
    layer = own_layer(kind, place, dtype, sizes)
    prefixes = (245, 4 * layer.config.index_topk - 10, 0)
    texts = [torch.randn(prefix + 30, layer.config.hidden_size, device=place, dtype=dtype) for prefix in prefixes]
    servers = []
    for in_a_graph in {False, place == "cuda"}:
        server = Server(layer, dirty_cache(layer, max_sequences=4, max_length=3000, max_drafts=3))
        sequences = list(map(server.add, texts))
        server.step(dict(zip(sequences, prefixes, strict=True)))
        server.into, before = server.cache.reserve_step(4, 4), snapshot(server.cache)
        if in_a_graph:
            server.run = captured(layer, server.into)
        with torch.no_grad():
            assert (server.run(torch.full_like(texts[0][:16], torch.nan), server.into) == 0).all()
        assert_unchanged(server.cache, before)
        for number in range(20):
            batch = sequences[number % 3 :] + sequences[: number % 2]
            server.step(dict.fromkeys(batch, 1 + number % 2), dict.fromkeys(batch, 3 - number % 4))
        servers.append(server)
    for sequence, text in zip(sequences, texts, strict=True):
        # In bf16 another batch shape rounds differently and picks other entries, so the same steps are the measure.
        expected = layer(text[None, : server.cache.length(sequence)])[0] if sizes else servers[0].output(sequence)
        assert_near(servers[-1].output(sequence), expected.detach(), 2e-5 if sizes else 0.01)


def test_a_refused_request_leaves_the_cache_as_it_was():
    layer = own_layer("csa")
    server = Server(layer, dirty_cache(layer, max_sequences=3, max_length=600, blocks=4, max_drafts=2))
    cache, gone = server.cache, server.cache.add()
    cache.release(gone)
    a, b, c = (server.add(torch.randn(length, HIDDEN)) for length in (300, 256, 1))
    server.step({a: 290, b: 256}, {a: 1})
    reserved, eager = cache.reserve_step(2, 3, max_length=291), cache.step({})
    foreign = dirty_cache(layer, max_sequences=1, max_length=9).reserve_step(1)
    before = snapshot(cache)
    refused = {
        "the pool is full: new_tokens needs 2 more blocks": lambda: cache.step({a: 1, b: 1, c: 1}),
        "block table holds max_length=600": lambda: cache.step({c: 1, a: 311}),
        "drafts is 3; it must be at most the cache's max_drafts=2": lambda: cache.step({a: 4}, drafts=3),
        "tokens is 2; it must be at most 1": lambda: cache.rollback(a, 2),
        "tokens is 3; it must be at most 2": lambda: cache.rollback(b, 3),
        "tokens is 1; it must be at most 0": lambda: cache.rollback(c, 1),
        "tokens is -1": lambda: cache.rollback(a, -1),
        "max_sequences=3": cache.add,
        "a key of new_tokens is 0": lambda: cache.step({a: 1, gone: 1}),
        "sequence is 0": lambda: cache.release(gone),
        r"new_tokens\[1\] is -1": lambda: cache.step({a: -1}),
        r"new_tokens\[1\] is 1.0": lambda: cache.step({a: 1.0}),
        "new_tokens is of type list": lambda: cache.step([a]),
        "3 sequences; into was reserved for at most 2": lambda: cache.step({a: 1, b: 0, c: 1}, into=reserved),
        "4 new tokens of one sequence": lambda: cache.step({c: 4}, into=reserved),
        "292 tokens in one sequence": lambda: cache.step({a: 2}, into=reserved),
        "not a reserved one": lambda: cache.step({}, into=eager),
        "another cache's step": lambda: cache.step({a: 1}, into=foreign),
        "max_length is 601": lambda: cache.reserve_step(1, max_length=601),
        "take fewer tokens at a time": lambda: cache.reserve_step(1, 1 << 27),
    }
    for message, call in refused.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
        assert_unchanged(cache, before)
    server.step({a: 10, c: 1})
    for sequence, text in server.texts.items():
        assert_near(server.output(sequence), layer(text[None])[0].detach())


def test_a_layer_refuses_a_step_that_it_cannot_run():
    layer = own_layer("hca")
    cache = dirty_cache(layer, max_sequences=2, max_length=99, max_drafts=1)
    a, b, x = cache.add(), cache.add(), torch.randn(5, HIDDEN)
    old, other = cache.step({a: 5}), cache.step({b: 5})
    with torch.no_grad():
        assert_same_bits(layer(x, old), layer(x, old))
    step, before = cache.step({a: 5}), snapshot(cache)
    with pytest.raises(rapt.UnsupportedError, match="sinks requires grad"):
        layer(x, step)
    refused = {
        "step is out of date": lambda: layer(x, old),
        r"hidden_states has shape \[4, 48\]": lambda: layer(x[:4], step),
        r"hidden_states has shape \[5, 48\]; it must be 3-D": lambda: layer(x),
        "hidden_states has dtype torch.float16; it must be torch.float32$": lambda: layer(x.half(), step),
        "hidden_states has dtype torch.bfloat16; it must be torch.float32$": lambda: layer(x[None].bfloat16()),
        "step is of type Cache": lambda: layer(x, cache),
        "another index_topk": lambda: own_layer("hca", index_topk=9)(x, step),
        "it must be the cache's dtype": lambda: own_layer("hca", dtype=torch.bfloat16)(x.bfloat16(), step),
        "sinks is on device meta": lambda: own_layer("hca", "meta")(x, step),
        "pipeline is 'fast'": lambda: layer(x, step, pipeline="fast"),
    }
    with torch.no_grad():
        for message, call in refused.items():
            with pytest.raises((ValueError, TypeError), match=message):
                call()
            assert_unchanged(cache, before)
        layer(x, step)
        with pytest.raises(ValueError, match="layer 0 has run this step"):
            layer(x, step)
        layer(x, other)
        assert layer(x[:0], cache.step({a: 0})).shape == (0, HIDDEN)


@torch.no_grad()
def test_a_layer_never_reads_tokens_that_it_missed():
    """As when a server goes on after running out of memory in mid-model. The rows would be another sequence's."""
    config = dsv4.Config(layer_kinds=["sliding", "csa"], **TINY)
    first, second = (dsv4.Attention(config, index) for index in range(2))
    cache, x = dsv4.Cache(config, max_sequences=2, max_length=20, max_drafts=2), torch.randn(10, HIDDEN)
    spoilt, sound = cache.add(), cache.add()
    first(x[:5], cache.step({spoilt: 5}))
    second(x[:5], cache.step({sound: 5}))
    for into in (None, cache.reserve_step(2)):
        step = cache.step({spoilt: 1, sound: 1}, into=into)
        with pytest.raises(ValueError, match="layer 1 did not run an earlier step"):
            second(x[:2], step)
        cache.rollback(spoilt, 1)
        cache.rollback(sound, 1)
    # Forgetting the missed tokens mends a sequence.
    assert_near(second(x[5:], cache.step({sound: 5})), second(x[None])[0, 5:])
    assert_near(first(x[5:], cache.step({spoilt: 5})), first(x[None])[0, 5:])


def test_layers_share_a_step_in_any_mode():
    config = dsv4.Config(layer_kinds=["csa", "sliding", "csa", "hca"], hca_ratio=16, **TINY)
    layers, x = [dsv4.Attention(config, index) for index in range(4)], torch.randn(60, HIDDEN)
    with torch.inference_mode():
        cache = dsv4.Cache(config, max_sequences=1, max_length=60)
        sequence, reserved = cache.add(), cache.reserve_step(1)
        step = cache.step({sequence: 59})
        for layer in layers:
            layer(x[:59], step)
    with torch.no_grad():
        cache.step({sequence: 1}, into=reserved)
        for layer in layers:
            assert_near(layer(x[59:], reserved), layer(x[None])[0, 59:])
        assert_near(torch.compile(layers[0], backend="eager")(x[59:], reserved), layers[0](x[None])[0, 59:])


def test_joining_weights_keeps_them_trainable_and_shared():
    layer = own_layer("csa")
    moved, shared = copy.deepcopy(layer), copy.deepcopy(layer).share_memory()
    with torch.inference_mode():
        moved.to("cpu")
    assert not any(parameter.is_inference() for parameter in moved.parameters())
    assert all(parameter.is_shared() for parameter in shared.parameters())


@torch.no_grad()
def test_a_projections_hook_may_keep_its_output():
    layer, kept = own_layer("csa"), []
    for linear in (layer.q_a_proj, layer.kv_proj, layer.q_b_proj, layer.compressor.indexer.q_b_proj):
        linear.register_forward_hook(lambda module, inputs, out: kept.append((out, out.clone())))
    cache = dirty_cache(layer, max_sequences=1, max_length=50)
    layer(torch.randn(50, HIDDEN), cache.step({cache.add(): 50}))
    assert [torch.equal(*outputs) for outputs in kept] == [True] * 4


@pytest.mark.parametrize("kind", KINDS)
def test_autocast_and_empty_batches(kind):
    layer, x = own_layer(kind, hca_ratio=8), torch.randn(1, 20, HIDDEN)
    cache, expected = dsv4.Cache(layer.config, max_sequences=1, max_length=20, dtype=torch.bfloat16), layer(x).detach()
    with torch.autocast("cpu", torch.bfloat16):
        whole = layer(x)
        with torch.no_grad():
            served = layer(x[0], cache.step({cache.add(): 20}))
    for out in (whole[0].detach(), served):
        assert out.dtype == torch.bfloat16
        assert_near(out, expected[0], 0.03)
    for shape in ((0, 50, HIDDEN), (2, 0, HIDDEN)):
        assert layer(torch.zeros(shape)).shape == shape


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda config: dsv4.Config(layer_kinds=["dense"]), r"layer_kinds\[0\] is 'dense'"),
        (lambda config: dsv4.Config(head_dim=1024), "head_dim is 1024"),
        (lambda config: dsv4.Config(index_head_dim=32), "index_head_dim is 32"),
        (lambda config: dsv4.Config(o_groups=7), "o_groups is 7"),
        (lambda config: dsv4.Config(sliding_window=0), "sliding_window is 0"),
        (lambda config: dsv4.Config.from_transformers(config), "config is of type Config"),
        (lambda config: dsv4.Attention({}, 0), "config is of type dict"),
        (lambda config: dsv4.Attention(config, 43), "layer_idx is 43"),
        (lambda config: dsv4.Cache(config, max_sequences=1, max_length=2**20 + 1), "max_length is 1048577"),
        (lambda config: dsv4.Cache(config, max_sequences=1, max_length=1, layers=[-1]), "layers is -1"),
        (lambda config: dsv4.Cache(config, max_sequences=1, max_length=1, dtype=torch.int8), "dtype is torch.int8"),
        (lambda config: dsv4.Cache(config, max_sequences=1, max_length=1, blocks=2**25), "blocks=33554432"),
    ],
)
def test_bad_sizes(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(dsv4.Config())


def test_the_layer_needs_neither_transformers_nor_triton():
    program = f"""
import sys
sys.modules["transformers"] = sys.modules["triton"] = None
import torch
from rapt import dsv4

config = dsv4.Config(layer_kinds=["csa"], **{TINY})
layer, cache = dsv4.Attention(config, 0).requires_grad_(False), dsv4.Cache(config, max_sequences=1, max_length=50)
x = torch.randn(50, config.hidden_size)
torch.testing.assert_close(layer(x, cache.step({{cache.add(): 50}})), layer(x[None])[0])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


def test_every_public_name_is_documented():
    text = (Path(__file__).parents[2] / "docs" / "deepseek-v4.md").read_text(encoding="utf-8")
    members = [name for kind in (dsv4.Cache, dsv4.Step, dsv4.Config) for name in vars(kind) if name[0] != "_"]
    assert [name for name in dsv4.__all__ if f"rapt.dsv4.{name}" not in text] == []
    assert [name for name in members if not re.search(rf"\b{name}\b", text)] == []


@pytest.mark.gpu
def test_steps_queue_on_a_stalled_stream_without_waiting():
    layer = own_layer("csa", "cuda")
    cache, x = dirty_cache(layer, max_sequences=2, max_length=300), torch.randn(40, HIDDEN, device="cuda")
    step, stream = cache.reserve_step(1, 40), torch.cuda.Stream()
    with torch.no_grad():
        expected = layer(x[None])[0]
        layer(x, step)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(500_000_000)
            torch.cuda.set_sync_debug_mode("error")
            try:
                outs = {count: layer(x, cache.step({cache.add(): count}, into=step)) for count in (5, 33)}
            finally:
                torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    for count, out in outs.items():
        assert_near(out[:count], expected[:count])
        assert (out[count:] == 0).all()


@pytest.mark.gpu
def test_the_books_cannot_be_captured():
    cache = dirty_cache(own_layer("sliding", "cuda"), max_sequences=1, max_length=9)
    sequence, counter = cache.add(), torch.zeros(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        counter += 1
        with pytest.raises(ValueError, match="a graph cannot capture it"):
            cache.step({sequence: 1})
    assert cache.length(sequence) == 0


@pytest.mark.parametrize(
    ("place", "sizes", "skipped"),
    [
        pytest.param("cpu", TINY, 3, id="tiny"),
        pytest.param("cuda", {}, 66_000, marks=(pytest.mark.gpu, pytest.mark.xdist_group("large")), id="flash"),
    ],
)
@torch.no_grad()
def test_rows_far_into_the_pool(place, sizes, skipped):
    """At the Flash model's sizes they lie more than 2**31 elements in."""
    layer = own_layer("csa", place, torch.bfloat16, sizes)
    x = torch.randn(4 * layer.config.index_topk + 50, layer.config.hidden_size, device=place, dtype=torch.bfloat16)
    outs = []
    for unused in (0, skipped):
        cache = dirty_cache(layer, max_sequences=1, max_length=len(x), blocks=unused + 9)
        del cache._books.free_blocks[9:]
        sequence = cache.add()
        outs.append(torch.cat([layer(part, cache.step({sequence: len(part)})) for part in (x[:-1], x[-1:])]))
        assert cache._table.min() == unused
    assert outs[0].isfinite().all()
    assert_same_bits(*outs)


def test_idle_slots_do_not_make_a_prefill_look_like_decode(monkeypatch):
    """The indexer's tiles share keys only where requests have several tokens."""
    layer, seen = own_layer("csa"), []
    cache = dsv4.Cache(layer.config, max_sequences=64, max_length=64)
    scores = registries.indexer_scores
    monkeypatch.setattr(
        registries, "indexer_scores", lambda call, *out: (seen.append(call.mean_tokens), scores(call, *out))
    )
    with torch.no_grad():
        layer(torch.randn(64, HIDDEN), cache.step({cache.add(): 64}))
    assert seen == [64]
