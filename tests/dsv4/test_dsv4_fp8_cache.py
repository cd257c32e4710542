"""A cache with FP8 pools, against whole sequences whose rows and keys are rounded by the tests' own code."""

import copy
import pickle
from pathlib import Path

import fp8_pools
import pytest
import torch
from dsv4_models import TINY, Server, assert_mostly_near, dirty_cache, fixed, own_layer, state_of
from offline import absent_gpu

import rapt
from rapt import dsv4
from rapt.dsv4 import serving, training

SIZES = TINY | {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 64, "index_n_heads": 16, "hca_ratio": 16}


@pytest.fixture
def rounded_training(monkeypatch):
    attend, select = training.sparse_attention, training.select_entries

    def round_keys(keys):
        scales = (keys.double().abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2().float()
        return (keys / scales).to(fp8_pools.FP8).float() * scales

    def round_rows(rows):
        return fp8_pools.dequantise(*fp8_pools.quantise(rows, "dsv4"))

    monkeypatch.setattr(training, "sparse_attention", lambda q, kv, *a, **k: attend(q, round_rows(kv), *a, **k))
    monkeypatch.setattr(training, "select_entries", lambda q, w, keys, *a, **k: select(q, w, round_keys(keys), *a, **k))


@pytest.mark.parametrize("kind", ["csa", "hca"])
@torch.no_grad()
def test_chunks_drafts_and_growth(general_backend, kind, rounded_training):
    layer = own_layer(kind, general_backend.device, sizes=SIZES, index_topk=3, sliding_window=5)
    texts = [torch.randn(length, SIZES["hidden_size"], device=general_backend.device) for length in (22, 3)]
    server = Server(
        layer, dirty_cache(layer, max_sequences=2, max_length=300, blocks=2, max_drafts=1, kv_format="dsv4")
    )
    first, second = map(server.add, texts)
    server.step({first: 17, second: 2}, {first: 1})
    server.cache._grow(3)
    server.into = server.cache.reserve_step(2, 5)
    server.step({second: 1, first: 5})
    whole = [layer(text[None], pipeline="torch")[0] for text in texts]
    assert_mostly_near(torch.cat([server.output(first), server.output(second)]), torch.cat(whole))


def test_the_pools_take_under_three_fifths_of_bf16():
    def size(kv_format):
        sizes = {"max_sequences": 1, "max_length": 1 << 20, "dtype": torch.bfloat16, "device": "meta"}
        return sum(tensor.nbytes for tensor in state_of(dsv4.Cache(dsv4.Config(), **sizes, kv_format=kv_format)))

    assert size("dsv4") < 0.6 * size(None)


def stored_layer_and_text():
    config = dsv4.Config(layer_kinds=["csa"], **SIZES | {"sliding_window": 4, "index_topk": 3})
    layer = dsv4.Attention(config, 0, dtype=torch.bfloat16)
    layer.load_state_dict({name: fixed(len(name), *own.shape) / 4 for name, own in layer.state_dict().items()})
    return layer, fixed(0, 30, config.hidden_size).bfloat16()


@torch.no_grad()
def filled_cache():
    layer, text = stored_layer_and_text()
    cache = dirty_cache(layer, max_sequences=1, max_length=30, kv_format="dsv4")
    layer(text[:22], cache.step({cache.add(): 22}))
    return cache


@torch.no_grad()
def test_a_copy_and_version_2_go_on_as_the_original_does():
    """The file is never rewritten: it stands for users' files."""
    (layer, text), cache = stored_layer_and_text(), filled_cache()
    with torch.serialization.safe_globals([dsv4.Cache]):
        caches = torch.load(Path(__file__).parent / "stored" / "dsv4_cache_2.pt"), copy.deepcopy(cache), cache
    opened, copied, original = (layer(text[22:], each.step({0: 8})) for each in caches)
    assert copied.equal(original)
    assert_mostly_near(opened, original, 1e-2)


@torch.no_grad()
def test_a_pickle_goes_on_after_a_rollback_as_the_original_does():
    layer, text = stored_layer_and_text()
    cache = dirty_cache(layer, max_sequences=1, max_length=30, max_drafts=3, kv_format="dsv4")
    layer(torch.cat((text[:22], text[:3])), cache.step({cache.add(): 25}))
    opened = pickle.loads(pickle.dumps(cache))
    opened.rollback(0, 3)
    assert layer(text[22:], opened.step({0: 8})).equal(layer(text[22:], filled_cache().step({0: 8})))


def test_refusals():
    sizes = {"max_sequences": 1, "max_length": 8}
    with pytest.raises(ValueError, match="kv_format is 'dsv32'; it must be one of 'dsv4'"):
        dsv4.Cache(dsv4.Config(), **sizes, kv_format="dsv32")
    with pytest.raises(ValueError, match=r"are \(64, 16\); with kv_format='dsv4' they must be \(512, 64\)"):
        dsv4.Cache(dsv4.Config(**TINY), **sizes, kv_format="dsv4")
    layer, text = stored_layer_and_text()
    cache = dsv4.Cache(layer.config, **sizes, kv_format="dsv4")
    with torch.no_grad(), pytest.raises(TypeError, match=r"it must be the cache's dtype, torch\.float32"):
        layer(text[:1], cache.step({cache.add(): 1}))


@pytest.mark.offline
@pytest.mark.parametrize("target", ["sm90", "gfx942"])
@torch.no_grad()
def test_a_step_compiles_and_its_pools_are_aligned(target, monkeypatch):
    def attend(q, *tensors, **options):
        report = rapt.explain(rapt.sparse_attention, q, *tensors, **options, target="sm90")
        assert "aligned" not in report.rejected.get("hopper.sparse", "")
        return torch.empty_like(q)

    monkeypatch.setattr(serving, "sparse_attention", attend)
    layer = own_layer("csa", dtype=torch.bfloat16, sizes=SIZES, index_head_dim=128, index_topk=512)
    cache = dirty_cache(layer, max_sequences=3, max_length=4096, max_drafts=1, kv_format="dsv4")
    with absent_gpu(target, lambda launch: launch.function in ("compress_kernel", "window_kernel")) as launches:
        layer(torch.zeros(3, SIZES["hidden_size"], dtype=torch.bfloat16), cache.reserve_step(3))
    assert {"fp8_rows_kernel", "compress_kernel", "window_kernel"} <= {launch.function for launch in launches}
