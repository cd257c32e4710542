"""Each kind of DeepSeek-V4 layer gives what transformers' gives, however its tokens are cut into steps."""

import copy
import functools
import itertools
import random

import pytest
import torch
from checks import dirty_allocations
from dsv4_models import KINDS, TINY, Server, assert_near, dirty_cache, own_layer, pair, stock_config, stock_output
from torch._subclasses import FakeTensorMode

from rapt import dsv4
from rapt.dsv4 import serving

pytest.importorskip("transformers")
each_kind = pytest.mark.parametrize("kind", KINDS)
ON_A_GPU = pytest.param("cuda", marks=pytest.mark.gpu)
LARGE = (pytest.mark.gpu, pytest.mark.xdist_group("large"))  # the oracle's scores take about 10 GB


@pytest.fixture(params=["cpu", ON_A_GPU])
def place(request):
    return request.param


def texts(stock, *lengths):
    return [torch.randn(length, stock.config.hidden_size).to(stock.sinks.device) for length in lengths]


@torch.no_grad()
def assert_all_right(stock, server):
    for sequence, text in server.texts.items():
        assert_near(server.output(sequence), stock_output(stock, text[None])[0])


@each_kind
def test_uneven_prefill_decode_and_rollback(place, kind):
    """Sequences come and go through three slots and a pool with no block to spare."""
    stock, layer = pair(kind, device=place)
    server = Server(layer, dirty_cache(layer, max_sequences=3, max_length=540, blocks=7, max_drafts=8))
    waiting, running, chance = texts(stock, 310, 3, 530, 131, 300, 1), [], random.Random(0)
    with dirty_allocations():
        while waiting or running:
            while waiting and len(running) < 3:
                running.append(server.add(waiting.pop()))
            batch = chance.sample(running, chance.randint(1, len(running)))
            accepted = {
                each: min(server.left(each), chance.choice([0, 1, 1, 1, 2, 3, 5, 9, 17, 150])) for each in batch
            }
            server.step(accepted, {each: chance.choice([0, 0, *range(1, 9)]) for each in batch})
            for sequence in [each for each in running if not server.left(each)]:
                running.remove(sequence)
                server.cache.release(sequence)
    assert server.cache.free_blocks == 7
    assert_all_right(stock, server)


@each_kind
@pytest.mark.parametrize("drafts", range(1, 9))
def test_every_number_of_accepted_drafts_around_a_boundary(kind, drafts):
    """The cache is sized for just these drafts. The steps after them complete entries from what its rings kept."""
    stock, layer = pair(kind)
    cases, (text,) = list(itertools.product(range(125, 131), range(drafts + 1))), texts(stock, 257)
    server = Server(layer, dirty_cache(layer, max_sequences=len(cases), max_length=257, max_drafts=drafts))
    sequences = {server.add(text): case for case in cases}
    server.step({each: prefix for each, (prefix, _) in sequences.items()})
    kept = {each: 1 + accepted for each, (_, accepted) in sequences.items()}
    server.step(kept, {each: 1 + drafts - count for each, count in kept.items()})
    for _ in range(4):
        server.step(dict.fromkeys(sequences, 1))
    if kind == "hca":
        server.step({each: server.left(each) for each in sequences})
    with torch.no_grad():
        expected = stock_output(stock, text[None])[0]
    for sequence in sequences:
        assert_near(server.output(sequence), expected[: server.cache.length(sequence)])


@each_kind
def test_the_kernels_serve_a_mixed_batch(kernel_device, kind):
    """Short enough for the interpreter, with a chunk longer than every ring and then padded steps."""
    config = stock_config(compress_rate_hca=8, sliding_window=5, index_topk=3)
    stock, layer = pair(kind, config, kernel_device)
    server = Server(layer, dirty_cache(layer, max_sequences=3, max_length=30, max_drafts=2))
    first, second = map(server.add, texts(stock, 25, 8))
    with dirty_allocations():
        server.step({first: 3})
        server.step({second: 6, first: 19}, {first: 2})
        server.into = server.cache.reserve_step(2, 3)
        server.step({first: 1, second: 1}, {first: 2})
        server.step({first: 2, second: 1})
    assert_all_right(stock, server)


@pytest.mark.interpreter
def test_the_hopper_kernel_serves_a_padded_step():
    """On the emulator. Its rows come from the ring, the pool and the step, and padding's queries are NaN."""
    from emulator import emulated_h100

    config = stock_config(head_dim=512, num_attention_heads=2, compress_rate_hca=4, sliding_window=3)
    stock, layer = pair("hca", config, dtype=torch.float16)
    server = Server(layer, dirty_cache(layer, max_sequences=2, max_length=20, max_drafts=1), pipeline="torch")
    (text,) = texts(stock, 12)
    sequence = server.add(text.half())
    server.step({sequence: 10})
    server.into, server.run = server.cache.reserve_step(1, 4), functools.partial(layer, pipeline="hopper")
    with emulated_h100(), dirty_allocations():
        server.step({sequence: 2}, {sequence: 1})
    assert_near(server.output(sequence), stock_output(stock, text[None])[0].detach(), 0.003)


@each_kind
def test_sizes_that_are_not_powers_of_two(kind):
    sizes = {"head_dim": 40, "qk_rope_head_dim": 10, "index_head_dim": 14, "num_attention_heads": 3, "index_topk": 5}
    config = stock_config(
        TINY | sizes, compress_rate_csa=3, compress_rate_hca=20, rope_parameters=None, sliding_window=7
    )
    stock, layer = pair(kind, config)
    server = Server(layer, dirty_cache(layer, max_sequences=1, max_length=90))
    sequence = server.add(*texts(stock, 90))
    for count in (1, 30, 58, 1):
        server.step({sequence: count})
    assert_all_right(stock, server)


@pytest.mark.training
@each_kind
@pytest.mark.parametrize("length", [3, 30, 259])
def test_gradients_without_a_cache(place, kind, length):
    stock, layer = pair(kind, device=place)
    x, weights = torch.randn(2, 2, length, TINY["hidden_size"]).to(place)
    got, expected = layer(x.requires_grad_()), stock_output(stock, x)
    assert_near(got, expected)
    gradients = [
        torch.autograd.grad(out, (x, *module.parameters()), weights, materialize_grads=True)
        for out, module in ((got, layer), (expected, stock))
    ]
    assert list(layer.state_dict()) == list(stock.state_dict())
    for name, a, b in zip(("x", *layer.state_dict()), *gradients, strict=True):
        assert (a - b).norm() <= 1e-4 * b.norm(), name


@pytest.mark.parametrize(
    ("place", "pipeline", "sizes"),
    [
        pytest.param("cpu", None, TINY, id="tiny"),
        pytest.param("cuda", "portable", {}, marks=LARGE, id="flash-portable"),
        pytest.param("cuda", "hopper", {}, marks=(*LARGE, pytest.mark.hopper), id="flash-hopper"),
    ],
)
@each_kind
@torch.no_grad()
def test_bf16(place, pipeline, sizes, kind, monkeypatch):
    """Rounding reorders close scores. So the picks must be near the best, and the oracle then attends to the same."""
    stock, layer = pair(kind, stock_config(sizes), place, torch.bfloat16)
    topk, picks, select_entries = layer.config.index_topk, [], serving.select_entries
    steps = [(4 * topk + 37, 0), (150, 3), *[(1, 0)] * 3, *((1 + 3 * n % 8, 8 - 3 * n % 8) for n in range(30))]
    (text,) = texts(stock, sum(accepted for accepted, _ in steps))
    monkeypatch.setattr(serving, "select_entries", lambda *a, **k: picks.append(select_entries(*a, **k)) or picks[-1])
    server = Server(
        layer, dirty_cache(layer, max_sequences=2, max_length=len(text) + 8, max_drafts=8), pipeline=pipeline
    )
    server.add(text[:0])
    sequence = server.add(text.bfloat16())
    for accepted, rejected in steps:
        server.step({sequence: accepted}, {sequence: rejected})

    if kind == "csa":
        chosen = torch.cat([each[:accepted] for each, (accepted, _) in zip(picks, steps, strict=True)]).long()
        indexer, scores = stock.compressor.indexer, []
        indexer.scorer.register_forward_hook(lambda module, inputs, out: scores.append(out[0]))
        indexer.register_forward_hook(lambda module, inputs, out: chosen[None])
    assert_near(server.output(sequence), stock_output(stock, text.bfloat16().float()[None])[0], 0.02)
    if kind == "csa":
        assert_near_the_best(chosen, scores[0])


def assert_near_the_best(chosen, scores):
    tokens, entries = scores.shape
    visible = torch.arange(1, tokens + 1, device=scores.device)[:, None] // 4
    taken = torch.zeros(tokens, entries + 1, dtype=torch.bool, device=scores.device).scatter_(1, chosen + 1, True)[
        :, 1:
    ]
    seen = torch.arange(entries, device=scores.device) < visible
    assert torch.equal((taken & seen).sum(1), visible[:, 0].clamp(max=chosen.shape[1])) and not (taken & ~seen).any()
    regret = scores.masked_fill(taken | ~seen, -torch.inf).amax(1) - scores.masked_fill(~taken, torch.inf).amin(1)
    assert regret.max() <= 0.1 * scores.std()


def test_joined_weights_are_not_taken_for_tied_ones(place, tmp_path):
    from safetensors.torch import load_model, save_model

    saved, loaded = (torch.nn.Sequential(pair("csa", device=place)[1]) for _ in range(2))
    save_model(saved, tmp_path / "layer")
    load_model(loaded, tmp_path / "layer")
    for a, b, stored in zip(saved.parameters(), loaded.parameters(), saved.state_dict().values(), strict=True):
        assert torch.equal(a, b)
        assert (stored.data_ptr(), stored.untyped_storage().nbytes()) == (a.data_ptr(), a.nbytes)


def test_projections_that_cannot_be_joined_give_the_same():
    stock, joined = pair("csa")
    apart, hooked, adapted = (copy.deepcopy(joined) for _ in range(3))
    hooked.float().kv_proj.register_forward_hook(lambda module, inputs, out: out.flip(1))
    hooked.kv_proj.weight.data.copy_(joined.kv_proj.weight.flip(0))
    adapted.q_b_proj = torch.nn.Sequential(adapted.q_b_proj)
    for layer, products in ((joined, 3), (copy.deepcopy(joined).float(), 3), (apart, 10), (hooked, 9), (adapted, 10)):
        server = Server(layer, dirty_cache(layer, max_sequences=1, max_length=50))
        calls, linear = [], torch.nn.functional.linear
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.nn.functional, "linear", lambda *a, calls=calls, f=linear: calls.append(a) or f(*a))
            server.step({server.add(*texts(stock, 50)): 50})
        assert len(calls) == products
        assert_all_right(stock, server)


@pytest.mark.parametrize("real_first", [False, True])
def test_a_trace_with_fake_tensors_leaves_nothing_behind(real_first):
    layer, x = own_layer("sliding", rope_theta=1234.0 + real_first), torch.randn(1, 20, TINY["hidden_size"])
    if real_first:
        layer(x)
    with FakeTensorMode():
        assert dsv4.Attention(layer.config, 0)(torch.empty(x.shape)).shape == x.shape
    out = layer(x)
    assert type(out) is torch.Tensor and out.isfinite().all()
