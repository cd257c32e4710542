"""Ordinary batches reach an H100's fast kernels, with no mask tensor, no copy of the cache and no wait in a layer."""

import itertools

import oracle
import pytest
import torch
from tiny_models import CPU, Setting, build, compiled, error, padding, positions, record, tokens, with_gradients
from torch.overrides import TorchFunctionMode

import rapt
from rapt.integrations.transformers.routes import LeftPadded

BF16 = Setting("cpu", torch.bfloat16)
GPU = pytest.param(Setting("cuda", torch.float32), id="cuda", marks=pytest.mark.gpu)
OFFSETS = torch.tensor([0, 3, 9, 18], dtype=torch.int32)
ON_HOPPER = {"hopper.forward", "hopper.whole_k"}
BATCHES = {
    "plain": {},
    "unpadded": {"attention_mask": padding("xxxxxxxxx", "xxxxxxxxx")},
    "right": {"attention_mask": padding("xxxxxx...", "xxxxxxxxx")},
    "left": {"attention_mask": padding("...xxxxxx", "xxxxxxxxx")},
    "both": {"attention_mask": padding("..xxxxx..", "xxxxxxxx.")},
    "positions": {"position_ids": positions((3, 6), (9,))},
    "positions, unpadded": {"position_ids": positions((3, 6), (9,)), "attention_mask": padding(*["xxxxxxxxx"] * 2)},
    "positions, padded": {"position_ids": positions((3, 6), (9,)), "attention_mask": padding("xxxxxxx..", ".xxxxxxxx")},
    "offsets": {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS},
}


@pytest.fixture
def calls(monkeypatch):
    masking_utils = pytest.importorskip("transformers.masking_utils")
    monkeypatch.setattr(masking_utils, "sdpa_mask", lambda **_: pytest.fail("a quadratic mask was built"))
    return record(monkeypatch)


def storage(tensor):
    return tensor.untyped_storage().data_ptr()


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "bert"])
def test_training_takes_the_hopper_kernels(kind, batch, use_cache, calls):
    build(kind, BF16)(tokens(2, 9), **BATCHES[batch], use_cache=use_cache)
    reports = [call.explain() for call in calls]
    assert [(r.pipeline in ON_HOPPER, r.backward_pipeline) for r in reports] == [(True, "hopper.backward")] * 2


LONG = {"attention_mask": padding("xx..." + "x" * 145, "..." + "x" * 147)}
LONG["position_ids"] = positions((80, 70), (20, 130))
BLOCKS = torch.arange(150).expand(2, -1) // 30 % 2 - 1


@pytest.mark.parametrize(
    ("case", "compiling"),
    [("chunks", False), ("overlay", False), ("overlay", True), *[("documents with holes", x) for x in (False, True)]],
)
def test_other_masks_take_the_hopper_kernels_as_block_masks(case, compiling, monkeypatch):
    masking_utils = pytest.importorskip("transformers.masking_utils")
    kind, changes = ("llama4_text", {"attention_chunk_size": 32}) if case == "chunks" else ("llama", {})
    ids, real, apart = tokens(2, 150), LONG["attention_mask"], (LONG["position_ids"] == 0).cumsum(1)

    def logits(model, is_judge=False):
        inputs = LONG if case == "documents with holes" else {"attention_mask": real}
        overlay = {"block_sequence_ids": BLOCKS} if case == "overlay" else {}
        if is_judge and case == "documents with holes":
            overlay = {"and_mask_function": masking_utils.packed_sequence_mask_function(apart)}
        if overlay:
            mask = masking_utils.create_causal_mask(model.config, torch.empty(2, 150, 0), real, None, **overlay)
            inputs = inputs | {"attention_mask": mask}
        return model(ids, **inputs, use_cache=False).logits * real[..., None]

    ours, eager = (build(kind, CPU, name, **changes) for name in ("rapt", "eager"))
    expected = with_gradients(eager, logits(eager, is_judge=True))
    monkeypatch.setattr(masking_utils, "sdpa_mask", None)  # so no quadratic mask is built
    found = with_gradients(ours, (compiled(logits) if compiling else logits)(ours))
    assert all(error(found[name], expected[name]) < 5e-5 for name in expected)
    if not compiling:
        calls = record(monkeypatch)
        logits(ours.bfloat16())
        first, second = (call.kwargs["block_mask"].states for call in calls)
        assert first is second and 0 in first and calls[0].kwargs["mask"] is None
        assert calls[0].explain().pipeline in ON_HOPPER and calls[0].explain().backward_pipeline == "hopper.backward"


@pytest.mark.parametrize("batch", BATCHES)
def test_training_reads_the_projections_in_place(batch, calls):
    model, made = build("llama"), []
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda module, inputs, output: made.append(output))
    model(tokens(2, 9), **BATCHES[batch], use_cache=False)
    assert storage(calls[0].args[2]) == storage(made[0])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("batch", ["unpadded", "left"])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_generation_reads_the_cache_in_place(kind, batch, cache, calls):
    options = {"max_new_tokens": 3, "cache_implementation": cache, "return_dict_in_generate": True}
    layers = build(kind, BF16).generate(tokens(2, 9), **BATCHES[batch], **options).past_key_values.layers
    assert len(calls) == 6 and all(call.kwargs.get("mask") is None and call.kwargs["bias"] is None for call in calls)
    pipelines = [call.explain().pipeline for call in calls]
    assert set(pipelines[:2]) <= ON_HOPPER
    for call, pipeline in zip(calls[2:], pipelines[2:], strict=True):
        assert pipeline in ON_HOPPER or "when each request has one token" in call.explain().rejected["hopper.forward"]
    for call, layer in zip(calls[-2:], layers, strict=True):
        assert (storage(call.args[1]), storage(call.args[2])) == (storage(layer.keys), storage(layer.values))


class Waits(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in ("item", "tolist", "nonzero", "cpu", "__bool__", "__int__", "__index__")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("batch", ["plain", "left", "positions", "positions, padded"])
def test_more_layers_wait_no_more_often(batch, use_cache, monkeypatch):
    for name in ("attention", "varlen_attention"):  # the torch back end does read its lengths on the host
        monkeypatch.setattr(rapt, name, lambda q, *_, **__: q)
    counts = []
    for layers in (1, 3):
        model = build("llama", num_hidden_layers=layers)
        with Waits() as waits:
            model(tokens(2, 9), **BATCHES[batch], use_cache=use_cache)
        counts.append(waits.count)
    assert counts[0] == counts[1] and (counts[0] > 0 or batch == "plain")


@pytest.mark.parametrize("setting", [pytest.param(CPU, id="cpu"), GPU])
@pytest.mark.parametrize(("kind", "batch"), [("llama", "positions"), ("gemma2", "positions"), ("gemma2", "left")])
def test_a_training_step_compiles_whole(kind, batch, setting):
    model, ids = build(kind, setting, num_hidden_layers=1), tokens(2, 9, setting.device)
    ours = compiled(model, setting.device, dynamic=kind == "llama")
    inputs = {name: x.to(setting.device) for name, x in BATCHES[batch].items()} | {"use_cache": False}
    got, expected = (with_gradients(model, m(ids, **inputs).logits) for m in (ours, model))
    assert all(error(got[name], expected[name]) < 5e-5 for name in expected)


@pytest.mark.parametrize("setting", [pytest.param(CPU, id="cpu"), GPU])
@pytest.mark.parametrize("batch", ["unpadded", "left"])
def test_a_static_cache_s_steps_share_one_compiled_graph(batch, setting):
    from torch._dynamo.utils import counters
    from transformers import CompileConfig

    torch.compiler.reset()
    counters.clear()
    config = CompileConfig(fullgraph=True, **({"backend": "eager", "mode": None} if setting == CPU else {}))
    config._compile_all_devices = True
    ids, real = tokens(2, 9, setting.device), BATCHES[batch]["attention_mask"].to(setting.device)
    options = {"attention_mask": real, "max_new_tokens": 6, "do_sample": False}
    ours = build("llama", setting).generate(ids, **options, cache_implementation="static", compile_config=config)
    assert torch.equal(ours, build("llama", setting, "eager").generate(ids, **options))
    assert counters["stats"]["unique_graphs"] == 1


@torch.no_grad()
def test_the_kernels_read_a_left_padded_cache_through_the_overlapping_view(kernel_device):
    """Without a model, which the interpreter's lane would take seconds to import."""
    q = torch.randn(2, 1, 4, 64, device=kernel_device, dtype=torch.float16)
    k, v = (torch.full((2, 2, 12, 64), torch.nan).to(q).transpose(1, 2) for _ in range(2))
    spans = [(3, 9), (0, 9)]
    for x, (entry, (start, end)) in itertools.product((k, v), enumerate(spans)):
        x[entry, start:end].normal_()
    q_offsets, kv_lens, entries, starts = (
        torch.tensor(x, dtype=torch.int32, device=kernel_device) for x in ([0, 1, 2], [6, 9], [0, 1, 1], [3, 0, 12])
    )
    out = LeftPadded((None, 0), "bottom_right", q_offsets, None, kv_lens, entries, starts, {}).run(q, k, v, {})
    for entry, (start, end) in enumerate(spans):
        oracle.assert_matches(out[entry], None, q[entry], k[entry, start:end], v[entry, start:end])


def test_offsets_have_a_fixed_shape_in_a_cuda_graph(monkeypatch):
    from rapt.integrations.transformers import packing

    breaks = positions((1, 2), (3,)) == 0
    assert packing.offsets_at(breaks).tolist() == [0, 1, 3, 6]
    monkeypatch.setattr(packing, "is_cuda_stream_capturing", lambda: True)
    assert packing.offsets_at(breaks).tolist() == [0, 1, 3, 6, 6, 6, 6]
