"""The back end "rapt" of diffusers, against its native one, in tiny models with the real ones' head dims."""

import copy
import logging
import pickle
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import rapt

diffusers = pytest.importorskip("diffusers")
attention_dispatch = pytest.importorskip("diffusers.models.attention_dispatch")
dispatch = attention_dispatch.dispatch_attention_fn

SMALL = {"num_attention_heads": 2, "num_layers": 1, "in_channels": 4, "out_channels": 4}
TEXT = 8


def text_mask(text):
    return torch.arange(text) < torch.tensor([[text], [3]])


def wan(side, text):
    model = diffusers.WanTransformer3DModel(**SMALL, text_dim=8, ffn_dim=16, image_dim=8, added_kv_proj_dim=256)
    return model, {
        "hidden_states": torch.randn(2, 4, 1, 2 * side, 2 * side),
        "encoder_hidden_states": torch.randn(2, 512, 8),  # with an image, the model assumes this length
        "encoder_hidden_states_image": torch.randn(2, text + 1, 8),
    }


def flux(side, text):
    model = diffusers.FluxTransformer2DModel(
        **SMALL, num_single_layers=1, joint_attention_dim=8, pooled_projection_dim=8
    )
    return model, {
        "hidden_states": torch.randn(2, side * side, 4),
        "encoder_hidden_states": torch.randn(2, text, 8),
        "pooled_projections": torch.randn(2, 8),
        "img_ids": torch.randn(side * side, 3),
        "txt_ids": torch.zeros(text, 3),
    }


def hunyuan_video(side, text):
    sizes = {"num_single_layers": 1, "num_refiner_layers": 1, "text_embed_dim": 8, "pooled_projection_dim": 8}
    return diffusers.HunyuanVideoTransformer3DModel(**SMALL, **sizes, mlp_ratio=1, guidance_embeds=False), {
        "hidden_states": torch.randn(2, 4, 1, 2 * side, 2 * side),
        "encoder_hidden_states": torch.randn(2, text, 8),
        "encoder_attention_mask": text_mask(text),
        "pooled_projections": torch.randn(2, 8),
    }


def qwen_image(side, text):
    return diffusers.QwenImageTransformer2DModel(**SMALL, joint_attention_dim=8), {
        "hidden_states": torch.randn(2, side * side, 4),
        "encoder_hidden_states": torch.randn(2, text, 8),
        "encoder_hidden_states_mask": text_mask(text),
        "img_shapes": [(1, side, side)] * 2,
    }


def ltx(side, text):
    return diffusers.LTXVideoTransformer3DModel(**SMALL, cross_attention_dim=128, caption_channels=8), {
        "hidden_states": torch.randn(2, side * side, 4),
        "encoder_hidden_states": torch.randn(2, text, 8),
        "encoder_attention_mask": text_mask(text),
        "num_frames": 1,
        "height": side,
        "width": side,
    }


# Each with its number of calls. HunyuanVideo's text refiner makes one more, to SDPA whatever the back end.
MODELS = {wan: 3, flux: 2, hunyuan_video: 2, qwen_image: 1, ltx: 2}
every_model = pytest.mark.parametrize("make", MODELS)


@pytest.fixture(autouse=True)
def _registered(caplog):
    caplog.set_level(logging.ERROR, "diffusers")
    rapt.integrations.diffusers.register()


def prepared(make, device="cpu", dtype=torch.float32, side=3, text=TEXT):
    model, inputs = make(side, text)
    inputs["timestep"] = torch.tensor([1.0, 0.5])
    moved = {
        name: x.to(device, dtype if x.is_floating_point() else None) if torch.is_tensor(x) else x
        for name, x in inputs.items()
    }
    return torch.nn.Module.to(model, device, dtype), moved


def output_and_gradients(model, inputs):
    model.zero_grad()
    out = model(**inputs).sample
    out.float().square().mean().backward()
    return {"out": out} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


@pytest.mark.training
@every_model
@pytest.mark.parametrize("gain", [1, 4], ids=["flat", "peaked"])
def test_models_match_their_native_attention(make, gain):
    model, inputs = prepared(make)
    norms = [x for name, x in model.named_parameters() if ".norm_q." in name or ".norm_k." in name]
    assert norms
    for weight in norms:
        weight.data *= gain
    expected = output_and_gradients(model, inputs)
    model.set_attention_backend("rapt")
    with mock.patch.object(rapt, "attention", wraps=rapt.attention) as ours:
        got = output_and_gradients(model, inputs)
    assert ours.call_count == MODELS[make]
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=2e-6 * gain**2)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.training
@every_model
def test_models_match_on_the_hopper_kernels(make):
    model, inputs = prepared(make, "cuda", torch.bfloat16, side=20, text=77)
    with sdpa_kernel(SDPBackend.MATH):  # torch 2.11's default gives Flux gradients a hundred times too large
        expected = output_and_gradients(model, inputs)
    model.set_attention_backend("rapt")
    with mock.patch.object(rapt, "attention", partial(rapt.attention, pipeline="hopper")):
        got = output_and_gradients(model, inputs)
    got, expected = ([x.pop("out"), torch.cat([g.flatten() for g in x.values()])] for x in (got, expected))
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours - theirs).float().norm() < 0.05 * theirs.float().norm()


@pytest.mark.parametrize(("make", "mode"), [(wan, "qk"), (qwen_image, "qkv"), (ltx, "qkv")])
def test_eight_bit_back_ends(make, mode, monkeypatch):
    # A model's choice also becomes the default.
    monkeypatch.setattr(
        attention_dispatch._AttentionBackendRegistry, "_active_backend", diffusers.AttentionBackendName.NATIVE
    )
    model, inputs = prepared(make, dtype=torch.bfloat16)
    with torch.no_grad(), mock.patch.object(rapt, "attention", wraps=rapt.attention) as ours:
        expected = model(**inputs).sample
        model.set_attention_backend(f"rapt_{mode}")
        ours.reset_mock()
        got = model(**inputs).sample
    assert [call.kwargs["quantize"] for call in ours.call_args_list] == [mode] * MODELS[make]
    assert (got - expected).float().norm() < 0.03 * expected.float().norm()
    with pytest.raises(rapt.UnsupportedError, match="no backward pass"):
        model(**inputs)


@every_model
@pytest.mark.parametrize(("side", "text"), [(64, 256), (181, 77)])
def test_every_call_takes_hopper_pipelines(make, side, text):
    model, inputs = prepared(make, "meta", torch.bfloat16, side, text)
    model.set_attention_backend("rapt")
    reports, attention = [], rapt.attention

    def explained(q, *tensors, **options):
        reports.append(rapt.explain(attention, q, *tensors, **options, target="sm90"))
        return torch.empty_like(q)

    with mock.patch.object(rapt, "attention", explained):
        model(**inputs)
    assert len(reports) == MODELS[make]
    for report in reports:
        assert report.pipeline.startswith("hopper.") and report.backward_pipeline == "hopper.backward", report


@pytest.mark.training
def test_a_checkpointed_model_compiles_whole():
    model, inputs = prepared(ltx)  # its mask becomes a function
    expected = output_and_gradients(model, inputs)
    model.set_attention_backend("rapt")
    model.enable_gradient_checkpointing()
    model.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(output_and_gradients(model, inputs), expected)


CALLS = {
    "a 2-D mask of keys": lambda: {"attn_mask": torch.arange(7) < torch.tensor([[7], [2]])},
    "a 2-D mask of pairs": lambda: {"attn_mask": torch.rand(5, 7) < 0.7},
    "a 2-D bias of keys": lambda: {"attn_mask": torch.randn(2, 7)},
    "a bias of -inf": lambda: {"attn_mask": torch.tensor([0.0, 1, 0, 1, 1, 0, 1]).log().view(1, 1, 1, 7)},
    "a bias that hides all of a request": lambda: {"attn_mask": torch.tensor([[0.0], [1]]).log().expand(2, 7)},
    "a finite bias on all of a request": lambda: {"attn_mask": torch.tensor([[-1e4], [0]]).expand(2, 7), "scale": 0.0},
    "a bias of pairs": lambda: {"attn_mask": torch.randn(2, 1, 5, 7)},
    "a learned bias of keys": lambda: {"attn_mask": torch.randn(2, 4, 1, 7, requires_grad=True)},
    "causal, with a scale": lambda: {"is_causal": True, "scale": 2.0},
    "grouped heads": lambda: {"key": leaf(2, 7, 2), "value": leaf(2, 7, 2), "enable_gqa": True},
    "keys for the whole batch": lambda: {"key": leaf(1, 7, 4), "value": leaf(1, 7, 4)},
}


def leaf(*shape):
    return torch.randn(*shape, 16, requires_grad=True)


def tensors():
    return {"query": leaf(2, 5, 4), "key": leaf(2, 7, 4), "value": leaf(2, 7, 4)}


@pytest.mark.training
@pytest.mark.parametrize("name", CALLS)
def test_arguments_mean_what_they_do_natively(name):
    arguments = tensors() | CALLS[name]()
    leaves = [x for x in arguments.values() if getattr(x, "requires_grad", False)]
    results = []
    for backend in ("rapt", "native"):
        with diffusers.attention_backend(backend), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            out = dispatch(**arguments)
        results.append((out, *torch.autograd.grad(out.square().sum(), leaves)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_the_lse_has_tokens_before_heads():
    q, k, v = tensors().values()
    _, lse = dispatch(q, k, v, attention_kwargs={"return_lse": True}, backend="rapt")
    torch.testing.assert_close(lse, torch.einsum("bqhd,bkhd->bqhk", q / 4, k).logsumexp(-1))


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="attn_mask has shape"):
        dispatch(**tensors(), attn_mask=torch.ones(2, 6), backend="rapt")
    with pytest.raises(TypeError, match="attn_mask has dtype"):
        dispatch(**tensors(), attn_mask=torch.ones(2, 7, dtype=torch.int64), backend="rapt")
    with pytest.raises(rapt.UnsupportedError, match="context parallel"):
        dispatch(**tensors(), backend="rapt", parallel_config=SimpleNamespace(context_parallel_config=object()))


def test_the_name_behaves_as_one_of_the_enum():
    names = diffusers.AttentionBackendName
    member = names("rapt")
    rapt.integrations.diffusers.register()
    assert [name for name in names if name == "rapt"] == [member]
    assert names.RAPT is names["RAPT"] is copy.deepcopy(member) is pickle.loads(pickle.dumps(member)) is member


def test_a_release_that_differs_is_named(monkeypatch):
    taken = attention_dispatch._AttentionBackendRegistry._supported_arg_names
    monkeypatch.setitem(taken, "native", {*taken["native"], "sinks"})
    with pytest.raises(rapt.UnsupportedError, match=f"diffusers {diffusers.__version__} .*takes sinks"):
        rapt.integrations.diffusers.register()
    monkeypatch.delattr(attention_dispatch, "_AttentionBackendRegistry")
    with pytest.raises(rapt.UnsupportedError, match="_AttentionBackendRegistry"):
        rapt.integrations.diffusers.register()
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(ImportError, match="pip install diffusers"):
        rapt.integrations.diffusers.register()
