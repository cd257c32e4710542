"""Copies and pickles of a DeepSeek-V4 cache. A file in `stored/` is never rewritten: it stands for users' files."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from dsv4_models import KINDS, TINY, assert_near, fixed, models, state_of

from rapt import dsv4

CONFIG = dsv4.Config(layer_kinds=KINDS, **TINY | {"head_dim": 16, "qk_rope_head_dim": 8, "index_head_dim": 16})
STORED = Path(__file__).parent / "stored"
KEPT = 133


def layers_and_text():
    layers = [dsv4.Attention(CONFIG, index) for index in range(len(KINDS))]
    for layer in layers:
        layer.load_state_dict({name: fixed(len(name), *own.shape) / 4 for name, own in layer.state_dict().items()})
    return layers, fixed(0, 260, CONFIG.hidden_size)


@torch.no_grad()
def filled_cache():
    """Sequence 0 has been released, and sequence 1 has KEPT tokens and two wrong drafts."""
    layers, text = layers_and_text()
    cache = dsv4.Cache(CONFIG, max_sequences=2, max_length=300, blocks=3, max_drafts=2)
    for tensor in state_of(cache):
        tensor.fill_(torch.nan)
    step = cache.step({cache.add(): 5, cache.add(): KEPT + 2})
    for layer in layers:
        layer(torch.cat((text[-5:], text[:KEPT], text[-2:])), step)
    cache.release(0)
    return cache


@torch.no_grad()
def assert_goes_on(cache):
    layers, text = layers_and_text()
    cache.rollback(1, 2)
    assert (cache.length(1), cache.free_blocks, cache.add()) == (KEPT, 2, 2)
    step = cache.step({2: 40, 1: len(text) - KEPT})
    for layer in layers:
        whole = layer(text[None])[0]
        assert_near(layer(torch.cat((text[:40], text[KEPT:])), step), torch.cat((whole[:40], whole[KEPT:])), 1e-4)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_copy_and_its_original_go_on_apart(duplicate):
    cache = filled_cache()
    with torch.inference_mode():
        other = duplicate(cache)
    assert_goes_on(other)
    assert_goes_on(cache)


def test_version_1_opens():
    with torch.serialization.safe_globals([dsv4.Cache]):
        assert_goes_on(torch.load(STORED / "dsv4_cache_1.pt"))


def converted_model_and_prompts():
    """The second row has five columns of padding."""
    pytest.importorskip("transformers")
    _, model = models(head_dim=16, qk_rope_head_dim=8, index_head_dim=16, compress_rate_hca=16)
    model.load_state_dict({name: fixed(len(name), *own.shape) / 4 for name, own in model.state_dict().items()})
    return model, (fixed(1, 2, 70) * 45 + 48).long(), (torch.arange(70) >= torch.tensor([[0], [5]])).long()


@pytest.mark.filterwarnings("ignore:each row of this padded batch", "ignore:`past_key_values` is deprecated")
@torch.no_grad()
def test_a_converted_models_version_1_opens():
    """It was stored under transformers 5.17, after 45 columns."""
    model, ids, mask = converted_model_and_prompts()
    past = torch.load(STORED / "dsv4_past_1.pt", weights_only=False)
    assert past.get_seq_length() == 45
    got = model(ids[:, 45:], attention_mask=mask, past_key_values=past).logits
    assert_near(got, model(ids, attention_mask=mask, use_cache=False).logits[:, 45:], 1e-4)


def test_a_later_version_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("rapt.dsv4.stored.VERSION", 99)
        stored = pickle.dumps(filled_cache())
    with pytest.raises(ValueError, match="format version 99"):
        pickle.loads(stored)


@torch.no_grad()
def test_a_copy_made_within_a_step_knows_which_layers_lack_it():
    (first, second, _), text = layers_and_text()
    cache = filled_cache()
    step = cache.step({1: 1})
    first(text[:1], step)
    with pytest.raises(TypeError, match="a Step cannot be copied"):
        copy.deepcopy(step)
    later = copy.deepcopy(cache).step({1: 1})
    first(text[:1], later)
    with pytest.raises(ValueError, match="layer 1 did not run an earlier step"):
        second(text[:1], later)
