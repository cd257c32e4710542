"""Hooks, wrappers and parametrizations within a DeepSeek-V4 layer act as in transformers, or are refused by name."""

import copy
import functools
import re

import pytest
import torch
from dsv4_models import (
    TINY,
    Server,
    assert_near,
    assert_unchanged,
    dirty_cache,
    models,
    own_layer,
    pair,
    prompts,
    snapshot,
    stock_output,
)
from torch import nn
from torch.nn.utils import parametrize, prune

import rapt
from rapt import dsv4

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

HIDDEN = TINY["hidden_size"]
NORMS = ("q_a_norm", "kv_norm")
COMPRESSOR_NORMS = ("compressor.kv_norm", "compressor.indexer.kv_norm")
HOLDERS = ("compressor", "compressor.indexer", "compressor.indexer.scorer")


def tilt(x):
    """Not a mere scale, which a norm after it would undo."""
    return x * torch.linspace(-1, 2, x.shape[-1], device=x.device, dtype=x.dtype)


class Tilt(nn.Module):
    def forward(self, x):
        return tilt(x)


def subclass(root, name):
    module = root.get_submodule(name)
    stock = type(module)
    module.__class__ = type("Tilted", (stock,), {"forward": lambda self, x: tilt(stock.forward(self, x))})


def patch(root, name):
    module = root.get_submodule(name)
    module.forward = lambda x, forward=module.forward: tilt(forward(x))


def on_module(change):
    return lambda root, name: change(root.get_submodule(name))


FORWARD = {
    "forward hook": on_module(lambda module: module.register_forward_hook(lambda _, args, out: tilt(out))),
    "pre-hook": on_module(lambda module: module.register_forward_pre_hook(lambda _, args: tilt(args[0]))),
    "wrapper": lambda root, name: root.set_submodule(name, nn.Sequential(root.get_submodule(name), Tilt())),
    "subclass": subclass,
    "patched forward": patch,
}
BACKWARD = {
    "backward hook": on_module(lambda module: module.register_full_backward_hook(lambda _, of, __: (tilt(of[0]),))),
    "backward pre-hook": on_module(lambda module: module.register_full_backward_pre_hook(lambda _, of: (tilt(of[0]),))),
}
OF_NORMS = FORWARD | {
    "pruning": on_module(lambda module: prune.l1_unstructured(module, "weight", 0.5)),
    "another eps": on_module(lambda module: vars(module).update(eps=1.0, variance_epsilon=1.0)),
    "no weight": lambda root, name: root.set_submodule(
        name, nn.RMSNorm(len(root.get_submodule(name).weight), 1e-6, elementwise_affine=False)
    ),
}


def served(layer, text, pipeline=None):
    """A prefill, and then a padded step."""
    server = Server(layer, dirty_cache(layer, max_sequences=1, max_length=len(text)), pipeline=pipeline)
    sequence = server.add(text)
    server.step({sequence: len(text) - 2})
    server.into = server.cache.reserve_step(1, 3)
    server.step({sequence: 2})
    return server.output(sequence)


@pytest.mark.training
@pytest.mark.parametrize("change", OF_NORMS | BACKWARD)
@pytest.mark.parametrize("name", NORMS + COMPRESSOR_NORMS)
def test_a_changed_norm_acts_in_training(name, change):
    stock, layer = pair("csa")
    x, incoming = torch.randn(2, 2, 48, HIDDEN)
    results = []
    for module, run in ((layer, layer), (stock, functools.partial(stock_output, stock))):
        (OF_NORMS | BACKWARD)[change](module, name)
        out = run(x.requires_grad_())
        results.append((out, *torch.autograd.grad(out, x, incoming)))
    for got, expected in zip(*results, strict=True):
        assert_near(got, expected, 1e-4)


@pytest.mark.parametrize("change", OF_NORMS)
@pytest.mark.parametrize("name", NORMS)
@torch.no_grad()
def test_a_changed_norm_acts_in_serving(name, change):
    stock, layer = pair("csa")
    for module in (stock, layer):
        OF_NORMS[change](module, name)
    x = torch.randn(48, HIDDEN)
    assert_near(served(layer, x), stock_output(stock, x[None])[0])


@torch.no_grad()
def test_the_kernels_go_on_from_called_norms(kernel_device):
    layer, x = own_layer("sliding", kernel_device), torch.randn(7, HIDDEN).to(kernel_device)
    for name in NORMS:
        FORWARD["forward hook"](layer, name)
    assert_near(served(layer, x), layer(x[None], pipeline="torch")[0])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        *((name, change) for name in HOLDERS for change in FORWARD | BACKWARD),
        *((name, change) for name in COMPRESSOR_NORMS for change in OF_NORMS | BACKWARD),
    ],
)
@torch.no_grad()
def test_a_change_that_would_be_skipped_is_refused_by_name(name, change):
    layer, x = own_layer("csa"), torch.randn(5, HIDDEN)
    cache = dirty_cache(layer, max_sequences=1, max_length=5)
    step = cache.step({cache.add(): 5})
    before = snapshot(cache)
    (OF_NORMS | BACKWARD)[change](layer, name)
    layer.to("cpu")
    for arguments in [(x, step), (x[None],)][: 2 if name in HOLDERS else 1]:
        with pytest.raises(rapt.UnsupportedError, match=f"layer 0's {re.escape(name)} (has|was)"):
            layer(*arguments)
    assert_unchanged(cache, before)


@torch.no_grad()
def test_parametrizations_act_everywhere():
    stock, layer = pair("csa")
    weights = [(name, "weight") for name in (*NORMS, *COMPRESSOR_NORMS, "q_a_proj", "compressor.gate_proj")]
    for module in (stock, layer):
        for name, tensor in (*weights, ("", "sinks"), *((name, "position_bias") for name in HOLDERS[:2])):
            parametrize.register_parametrization(module.get_submodule(name), tensor, Tilt())
    x = torch.randn(48, HIDDEN)
    for out in (served(layer, x), layer(x[None])[0]):
        assert_near(out, stock_output(stock, x[None])[0], 1e-4)


def watch(layer, skipped=()):
    """Hooks every module without children. Returns their names, and the calls: a name, a result, and a copy of that."""
    names = [name for name, module in layer.named_modules() if not [*module.children()] and "rotary" not in name]
    names, calls = [name for name in names if name not in skipped], []
    for name in names:
        layer.get_submodule(name).register_forward_hook(
            lambda module, args, out, name=name: calls.append((name, out, out.clone()))
        )
    return names, calls


def assert_each_ran_once(names, calls):
    assert sorted(name for name, *_ in calls) == sorted(names)
    assert [name for name, kept, copied in calls if not torch.equal(kept, copied)] == []


@pytest.mark.parametrize("length", [3, 48], ids=["the indexer is idle", "it chooses"])
@pytest.mark.parametrize("cached", [False, True])
@torch.no_grad()
def test_each_hook_runs_once_and_may_keep_its_output(length, cached):
    layer, x = own_layer("csa"), torch.randn(length, HIDDEN)
    layer.q_b_proj = nn.Sequential(layer.q_b_proj)
    cache = dirty_cache(layer, max_sequences=1, max_length=length)
    names, calls = watch(layer, COMPRESSOR_NORMS if cached else ())
    layer(x, cache.step({cache.add(): length})) if cached else layer(x[None])
    assert_each_ran_once(names, calls)


@torch.no_grad()
def test_global_hooks_reach_projections_and_norms():
    layer, x, seen = own_layer("csa"), torch.randn(5, HIDDEN), []
    names = {module: name for name, module in layer.named_modules() if name not in HOLDERS}
    cache = dirty_cache(layer, max_sequences=1, max_length=5)
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: seen.append(names[module])):
        whole = layer(x[None])
        assert sorted(seen) == sorted(names.values())
        seen.clear()
        assert_near(layer(x, cache.step({cache.add(): 5})), whole[0])
        assert sorted(seen) == sorted(set(names.values()) - set(COMPRESSOR_NORMS))


@torch.no_grad()
def test_a_norms_result_is_checked_before_a_kernel_reads_it():
    layer = own_layer("sliding")
    layer.kv_norm.register_forward_hook(lambda module, args, out: out[:1])
    with pytest.raises(ValueError, match=r"the result of kv_norm has shape \[1, 64\]"):
        served(layer, torch.randn(5, HIDDEN))


@pytest.mark.parametrize("name", [*NORMS, "q_b_norm"])
@pytest.mark.parametrize("change", ["forward hook", "wrapper"])
def test_a_changed_norm_acts_in_a_converted_model(name, change):
    stock, _ = models()
    for layer in stock.model.layers:
        FORWARD[change](layer.self_attn, name)
    model, ids = dsv4.convert_model(copy.deepcopy(stock)), prompts(2, 50)
    for recorded in (False, True):
        with torch.set_grad_enabled(recorded):
            first = model(ids[:, :47])
        with torch.no_grad():
            rest = model(ids[:, 47:], past_key_values=first.past_key_values)
            assert_near(torch.cat((first.logits, rest.logits), 1), stock(ids).logits, 1e-3)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("recorded", [False, True])
def test_each_hook_of_a_converted_layer_runs_once(recorded, use_cache):
    _, model = models()
    names, calls = watch(model.model.layers[1].self_attn, COMPRESSOR_NORMS if use_cache else ())
    with torch.set_grad_enabled(recorded):
        model(prompts(1, 10), use_cache=use_cache)
    assert_each_ran_once(names, calls)


@torch.no_grad()
def test_a_converted_model_refuses_before_its_cache_moves_on():
    stock, model = models()
    ids, attention = prompts(1, 30), "model.layers.1.self_attn"
    past = model(ids[:, :20]).past_key_values
    refused = {f"{attention}.{name}": f"layer 1's {name}" for name in (*HOLDERS, *COMPRESSOR_NORMS)}
    refused[f"{attention}.compressor.rotary_emb"] = "layer 1's compressor.rotary_emb"
    refused["model.rotary_emb"] = "the model's rotary_emb"
    for name, words in refused.items():
        with (
            model.get_submodule(name).register_forward_hook(lambda *_: None),
            pytest.raises(rapt.UnsupportedError, match=f"{words} has a forward hook"),
        ):
            model(ids[:, 20:], past_key_values=past)
    assert_near(model(ids[:, 20:], past_key_values=past).logits, stock(ids).logits[:, 20:], 1e-3)


@torch.no_grad()
def test_hooks_on_the_stock_layer_outlive_its_conversion():
    model, _ = models()
    ids = prompts(1, 30)
    plain = model(ids).logits
    with model.model.layers[1].self_attn.register_forward_hook(lambda _, args, out: (tilt(out[0]), None)):
        hooked = model(ids).logits
        assert_near(dsv4.convert_model(model)(ids).logits, hooked, 1e-3)
    assert_near(model(ids).logits, plain, 1e-3)
    assert not torch.allclose(hooked, plain, atol=0.01)


@pytest.mark.parametrize(
    "change",
    [
        *(FORWARD[name] for name in ("wrapper", "subclass", "patched forward")),
        on_module(lambda module: parametrize.register_parametrization(module, "sinks", Tilt())),
    ],
)
def test_a_changed_stock_layer_is_not_converted(change):
    model, _ = models()
    change(model.model.layers[2], "self_attn")
    with pytest.raises(rapt.UnsupportedError, match="layer 2's self_attn"):
        dsv4.convert_model(model)
    assert type(model.model.layers[0].self_attn).__name__ == "DeepseekV4Attention"


class AlignDevicesHook:
    """Stands in for the one that accelerate puts on each module with weights, given a `device_map`."""

    def __init__(self, module, offload=False):
        self.offload, module._hf_hook = offload, self
        module.forward = functools.update_wrapper(functools.partial(module.forward), module.forward)


@torch.no_grad()
def test_a_device_maps_wrappers_are_no_reason_to_refuse():
    model, _ = models()
    ids = prompts(1, 40)
    expected = model(ids).logits
    for module in model.modules():
        AlignDevicesHook(module)
    assert_near(dsv4.convert_model(model)(ids).logits, expected, 1e-3)
    model.model.layers[1].self_attn.compressor._hf_hook.offload = True
    with pytest.raises(rapt.UnsupportedError, match="layer 1's compressor has offloaded weights"):
        model(ids)
