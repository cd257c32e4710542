"""Vision-language models on packed batches with images, against each document alone under eager attention."""

import copy

import pytest
import torch
from tiny_models import DECODER, error, record, with_gradients

import rapt

transformers = pytest.importorskip("transformers")

IMAGE, START = 1, 2
TEXT = DECODER | {"num_hidden_layers": 1, "head_dim": 8}
TEXT["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
VISION = {"depth": 2, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "initializer_range": 0.2}
WIDE = VISION | {"intermediate_size": 32, "out_hidden_size": 32}
QWEN = {
    "qwen2_vl": VISION | {"embed_dim": 32},
    "qwen2_5_vl": WIDE | {"window_size": 8, "fullatt_block_indexes": [1]},
    "qwen3_vl": WIDE | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
}
DOCUMENTS = [([5, START, *[IMAGE] * 4, 6], [[1, 4, 4]]), ([7, 8], []), ([START, *[IMAGE] * 6, 9, 10], [[1, 4, 6]])]


def build(kind, implementation, **config):
    rapt.integrations.transformers.register()
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(config))
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=implementation).train()


def qwen_inputs(tokens, grids):
    ids = torch.tensor([tokens])
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).int()}
    if grids:
        pixels = torch.randn(4 * tokens.count(IMAGE), 24, generator=torch.Generator().manual_seed(len(tokens)))
        inputs |= {"pixel_values": pixels, "image_grid_thw": torch.tensor(grids)}
    return inputs


@pytest.mark.parametrize("packing", ["three axes", "four axes", "offsets", "four axes, offsets"])
@pytest.mark.parametrize("kind", QWEN)
def test_qwen_trains_on_packed_documents_with_images(kind, packing, monkeypatch):
    config = {"text_config": TEXT, "vision_config": QWEN[kind], "image_token_id": IMAGE, "vision_start_token_id": START}
    ours, eager = (build(kind, name, **config) for name in ("rapt", "eager"))
    alone = [qwen_inputs(*document) for document in DOCUMENTS]
    expected = with_gradients(eager, torch.cat([eager(**inputs, use_cache=False).logits for inputs in alone], 1))

    batch = {name: torch.cat([x[name] for x in alone if name in x], int("ids" in name)) for name in alone[0]}
    if "axes" in packing:
        rows = [eager.model.get_rope_index(**{n: x for n, x in own.items() if n != "pixel_values"})[0] for own in alone]
        if "four" in packing:  # the first counts the text
            rows = [torch.cat([torch.arange(row.shape[2])[None, None], row]) for row in rows]
        batch["position_ids"] = torch.cat(rows, 2)
    if "offsets" in packing:
        batch |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 7, 9, 18], dtype=torch.int32))
        batch |= {"max_length_q": 9, "max_length_k": 9}
    calls = record(monkeypatch)
    found = with_gradients(ours, ours(**batch, use_cache=False).logits)
    assert all(error(found[name], expected[name]) < 5e-5 for name in expected)
    assert calls[-1].fn.__name__ == "varlen_attention" and len(calls) > 4


def test_another_encoder_refuses_offsets_that_may_not_be_its_own():
    rapt.integrations.transformers.register()
    config = transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=16)
    layer = next(x for x in transformers.ViTModel(config).modules() if type(x).__name__.endswith("Attention"))
    offsets = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 2, 5]))
    with pytest.raises(rapt.UnsupportedError, match=r"cu_seq_lens_q reached ViT\w*Attention"):
        transformers.AttentionInterface()["rapt"](layer, *torch.randn(3, 1, 1, 5, 8), None, **offsets)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_gemma_s_image_tokens_see_each_other_with_no_mask_tensor(cache, monkeypatch):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"vision_config": vision | {"image_size": 8, "patch_size": 2, "vision_use_head": False}}
    config["text_config"] = DECODER | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
    ids = torch.randint(3, 48, (2, 70))
    ids[0, 62:66] = ids[1, 9:13] = IMAGE
    inputs = {"input_ids": ids, "token_type_ids": (ids == IMAGE).long(), "pixel_values": torch.randn(2, 3, 8, 8)}
    inputs["attention_mask"] = real = torch.arange(70) >= torch.tensor([[0], [3]])

    def run(implementation):
        model = build("gemma3", implementation, **config, image_token_index=IMAGE, mm_tokens_per_image=4)
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
        options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
        steps = model.eval().generate(**inputs, **options, cache_implementation=cache, disable_compile=True).logits
        return with_gradients(model, model(**inputs).logits[real]) | {"steps": torch.stack(steps)}

    expected = run("eager")
    monkeypatch.setattr(transformers.masking_utils, "sdpa_mask", lambda **_: pytest.fail("a quadratic mask was built"))
    found = run("rapt")
    assert all(error(found[name], expected[name]) < 5e-5 for name in expected)
