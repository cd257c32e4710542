"""Positions that count up and start again are documents, which never see each other. Any others follow eager."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from tiny_models import (
    CPU,
    DECODER,
    ENCODER,
    EXACT,
    SETTINGS,
    assert_like_eager,
    build,
    compiled,
    error,
    padding,
    positions,
    tokens,
    with_gradients,
)

import rapt
from rapt.integrations.transformers import mixing

PACKED = ((3, 5, 1), (1, 6, 2))
LENGTHS = [length for row in PACKED for length in row]
OFFSETS = torch.tensor([0, *LENGTHS]).cumsum(0)
IDS, ONES = tokens(2, 9), torch.ones(2, 9, dtype=torch.long)
# Of these, only Llama, OPT and BERT hand their positions to attention, and StableLM hands on no other keyword.
KINDS = ["llama", "opt", "gpt_bigcode", "llama4_text", "stablelm", "bert", "roberta", "distilbert", "modernbert"]
WAYS = {
    "no cache": {"use_cache": False},
    "a cache": {"use_cache": True},
    "ones": {"use_cache": False, "attention_mask": ONES},
    "ones and a cache": {"use_cache": True, "attention_mask": ONES},
}


def on(device, inputs):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}


def alone(model, first=0):
    pieces = IDS.to(model.device).flatten().split(LENGTHS)
    counted = [torch.arange(first, first + len(piece), device=model.device)[None] for piece in pieces]
    logits = [model(piece[None], position_ids=own).logits[0] for piece, own in zip(pieces, counted, strict=True)]
    return with_gradients(model, torch.cat(logits))


def together(model, first=0, call=None, **inputs):
    inputs = on(model.device, {"input_ids": IDS, "position_ids": positions(*PACKED) + first} | inputs)
    return with_gradients(model, (model if call is None else call)(**inputs).logits.flatten(0, 1))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_documents_are_as_if_alone(kind, way):
    first = 2 if kind == "roberta" else 0
    assert_like_eager(kind, CPU, lambda m: together(m, first, **WAYS[way]), eager_run=lambda m: alone(m, first))


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("filler", [0, 1])
@pytest.mark.parametrize(
    "rows",
    [
        ("xxxxxxxxx...", "xxxxxxxxx..."),
        ("...xxxxxxxxx", ".xxxxxxxxx.."),
        ("xxx..xxxxx.x", "x.xxxxxx..xx"),
        ("xx.xxxx..xxx", "xxxxxxxxx..."),
    ],
    ids=["right", "left", "between", "within"],
)
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_padding_may_lie_anywhere_and_have_any_position(kind, rows, filler, setting):
    def run(model):
        real = padding(*rows).bool()
        ids = torch.zeros(2, 12, dtype=torch.long).masked_scatter(real, IDS)
        position_ids = torch.full((2, 12), filler).masked_scatter(real, positions(*PACKED))
        inputs = on(model.device, {"input_ids": ids, "attention_mask": real, "position_ids": position_ids})
        return with_gradients(model, model(**inputs).logits[inputs["attention_mask"]])

    assert_like_eager(kind, setting, run, eager_run=alone)


NOT_DOCUMENTS = {
    "repeated first": [0, 0, 0, 0, 1, 2, 3, 4],
    "repeated later": [0, 1, 2, 2, 2, 3, 4, 5],
    "all equal": [3] * 8,
    "gaps": [0, 1, 5, 6, 9, 20, 21, 22],
    "a step back": [0, 1, 2, 3, 2, 3, 4, 5],
    "reversed": [7, 6, 5, 4, 3, 2, 1, 0],
    "unmasked left padding": [1, 1, 1, 0, 1, 2, 3, 4],
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", NOT_DOCUMENTS)
@pytest.mark.parametrize("kind", ["gemma2", "bert"])
def test_other_positions_follow_eager(kind, name, way):
    inputs = WAYS[way] | {"input_ids": IDS[:, :8], "position_ids": torch.tensor([NOT_DOCUMENTS[name]])}
    inputs |= {"attention_mask": ONES[:, :8]} if "attention_mask" in inputs else {}
    assert_like_eager(kind, CPU, lambda model: with_gradients(model, model(**inputs).logits))


@pytest.mark.parametrize(
    ("row", "starts"),
    [
        ([0, 1, 2, 0, 0, 1], [3, 4]),
        ([0, 0, 1, 0, 1, 2], [1, 3]),
        ([5, 6, 0, 1, 0, 1], [2, 4]),
        ([5, 0, 1, 2, 3, 4], [1]),
        ([0, 1, 1, 1, 0, 1], [4]),
        ([2, 3, 2, 3, 1, 1], [2, 4, 5]),
        ([0, 0.5, 1, 0, 0.5, 1], [3]),
    ],
)
def test_where_documents_start(row, starts):
    pytest.importorskip("transformers")
    from rapt.integrations.transformers.documents import find_starts

    assert find_starts(torch.tensor([row]), None)[0].nonzero()[:, 0].tolist() == starts


@torch.no_grad()
@pytest.mark.parametrize("axes", [3, 4])
def test_multimodal_positions(axes):
    transformers = pytest.importorskip("transformers")
    rapt.integrations.transformers.register()
    # A 2 x 2 image, then two words.
    one = torch.tensor([[0, 1, 2, 3, 4, 5], [0, 0, 0, 0, 2, 3], [0, 0, 1, 1, 2, 3], [0, 1, 0, 1, 2, 3]])[-axes:, None]

    def states(implementation, ids, position_ids):
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
        config = transformers.Qwen2VLTextConfig(**DECODER | {"head_dim": 8, "rope_parameters": rope})
        torch.manual_seed(0)
        model = transformers.Qwen2VLTextModel._from_config(config, attn_implementation=implementation)
        return model(ids, position_ids=position_ids, attention_mask=torch.ones_like(ids)).last_hidden_state

    ids = tokens(2, 6)
    expected = states("eager", ids, one.expand(-1, 2, -1))
    assert error(states("rapt", ids.view(1, 12), one.repeat(1, 1, 2)).view(2, 6, -1), expected) < 5e-5


def new_cache(name, model):
    import transformers

    return getattr(transformers, name)(config=model.config, **{"max_cache_len": 16} if name == "StaticCache" else {})


def in_steps(model, cuts, cache, position_ids, call=None):
    ids, position_ids = IDS.to(model.device), position_ids.to(model.device)
    steps = [slice(a, b) for a, b in zip((0, *cuts), (*cuts, 9), strict=True)]
    calls = [model] + [model if call is None else call] * len(cuts)
    logits = [
        each(ids[:, step], position_ids=position_ids[:, step], past_key_values=cache).logits
        for each, step in zip(calls, steps, strict=True)
    ]
    return torch.cat(logits, 1).flatten(0, 1)


@pytest.mark.parametrize("setting", EXACT)
@pytest.mark.parametrize("cuts", [(), (3, 7), (2, 5), (2, 3, 4, 5, 6, 7, 8)], ids=str)
@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_documents_stay_apart_in_a_cache(kind, cache, cuts, setting):
    model, judge = build(kind, setting), build(kind, setting, "eager")
    past, position_ids = new_cache(cache, model), positions((3, 5, 1), (7, 2))
    with torch.no_grad():
        pieces = IDS.to(setting.device).flatten().split([3, 5, 1, 7, 2])
        expected = torch.cat([judge(piece[None]).logits[0] for piece in pieces])
        assert error(in_steps(model, cuts, past, position_ids), expected) < 5e-5
        if cache == "StaticCache":
            past.reset()
            plain = judge(IDS.to(setting.device)).logits.flatten(0, 1)
            assert error(in_steps(model, cuts, past, positions((9,), (9,))), plain) < 5e-5


@torch.no_grad()
def test_repeated_positions_follow_eager_token_by_token():
    model, repeated = build("llama"), torch.tensor([[0, 0, 0, 0, 1, 2, 2, 3, 4]])
    expected = build("llama", CPU, "eager")(IDS, position_ids=repeated).logits.flatten(0, 1)
    assert error(in_steps(model, range(1, 9), new_cache("DynamicCache", model), repeated), expected) < 5e-5


@torch.no_grad()
def test_a_cache_that_the_model_made_remembers_its_documents():
    model = build("llama")
    cache = model(IDS[:, :5]).past_key_values  # with the model's own positions
    model(IDS[:, 5:8], position_ids=positions((3,)), past_key_values=cache)
    expected = build("llama", CPU, "eager")(IDS[:, 5:]).logits[:, -1:]
    stored = pickle.dumps(cache)
    assert b"rapt.integrations" not in stored
    got = model(IDS[:, 8:], position_ids=torch.tensor([[3]]), past_key_values=pickle.loads(stored)).logits
    assert error(got, expected) < 5e-5

    fewer = copy.deepcopy(cache)
    for layer in fewer.layers:  # behind the cache's back
        layer.batch_select_indices(torch.tensor([1]))
    with pytest.raises(ValueError, match="number of rows has changed"):
        model(IDS[1:, 8:], past_key_values=fewer)
    cache.crop(-4)
    with pytest.raises(ValueError, match="was cropped"):
        model(IDS[:, 8:], past_key_values=cache)


@torch.no_grad()
@pytest.mark.parametrize(
    ("method", "argument", "rows"),
    [
        ("reorder_cache", {"beam_idx": torch.tensor([1, 0])}, [1, 0]),
        ("batch_select_indices", {"indices": torch.tensor([1, 1])}, [1, 1]),
        ("batch_select_indices", {"indices": [1]}, [1]),
        ("batch_repeat_interleave", {"repeats": 2}, [0, 0, 1, 1]),
    ],
)
def test_documents_move_with_a_cache_s_rows(method, argument, rows):
    model, position_ids = build("llama"), positions((3, 6), (6, 3))
    expected = build("llama", CPU, "eager")(IDS, position_ids=position_ids, use_cache=False).logits[rows, 8:]
    cache = model(IDS[:, :8], position_ids=position_ids[:, :8]).past_key_values
    getattr(cache, method)(**argument)
    got = model(IDS[rows, 8:], position_ids=position_ids[rows, 8:], past_key_values=cache).logits
    assert error(got, expected) < 5e-5


@torch.no_grad()
def test_a_compiled_prompt_s_cache_may_be_repeated():
    model, position_ids = build("llama", num_hidden_layers=1), positions((9,))
    cache = new_cache("DynamicCache", model)
    compiled(model)(IDS[:1, :8], position_ids=position_ids[:, :8], past_key_values=cache)
    cache.batch_repeat_interleave(2)
    got = model(IDS[[0, 0], 8:], position_ids=position_ids[:, 8:], past_key_values=cache).logits
    assert error(got, model(IDS[[0, 0]]).logits[:, 8:]) < 5e-5


@torch.no_grad()
def test_a_reset_cache_forgets_its_documents_in_a_graph_too():
    model = build("llama", num_hidden_layers=1)
    cache = new_cache("StaticCache", model)
    model(IDS, position_ids=positions(*PACKED), past_key_values=cache)
    cache.reset()
    got = compiled(model)(IDS, position_ids=positions((9,)), past_key_values=cache).logits
    assert error(got, model(IDS).logits) < 5e-5


@torch.no_grad()
def test_a_cuda_graph_reads_no_record_that_the_next_prompt_frees(monkeypatch):
    model = build("llama")
    from transformers.utils import import_utils

    from rapt.integrations.transformers import documents

    plain, packed = new_cache("StaticCache", model), new_cache("StaticCache", model)
    expected = model(IDS).logits[:, 8:]
    model(IDS[:, :8], position_ids=positions((8,)), past_key_values=plain)
    model(IDS[:, :8], position_ids=positions((3, 5)), past_key_values=packed)
    plain._rapt_documents[0].copy_(torch.tensor([100, 200]))  # as if its memory had been reused
    for module in (import_utils, documents):
        monkeypatch.setattr(module, "is_cuda_stream_capturing", lambda: True, raising=False)
    assert error(model(IDS[:, 8:], position_ids=torch.tensor([[8]]), past_key_values=plain).logits, expected) < 5e-5
    with pytest.raises(ValueError, match="a CUDA graph cannot follow"):
        model(IDS[:, 8:], position_ids=torch.tensor([[5]]), past_key_values=packed)


@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static"}, {"num_beams": 2}, {"use_cache": False}, {"prompt_lookup_num_tokens": 2}],
    ids=str,
)
def test_generation_goes_on_from_the_last_document(options):
    options = options | {
        "do_sample": False,
        "max_new_tokens": 5,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    ours = build("llama").generate(IDS[:1], position_ids=positions((5, 4)), **options)
    eager = build("llama", CPU, "eager").generate(IDS[:1, 5:], **options)
    assert error(torch.stack(ours.logits), torch.stack(eager.logits)) < 5e-5


def test_generation_from_a_right_padded_prompt_without_a_cache():
    """Its new tokens count from 1 again."""

    def run(model):
        options = {"do_sample": False, "max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
        result = model.generate(IDS[:, :5], attention_mask=padding("xxx..", "..xxx"), use_cache=False, **options)
        return {"logits": torch.stack(result.logits)}

    assert_like_eager("llama", CPU, run)


@pytest.mark.parametrize(("kind", "way"), [("llama", "a cache"), ("gpt_bigcode", "ones"), ("distilbert", "no cache")])
@pytest.mark.parametrize("fullgraph", [True, False])
def test_compiled(kind, way, fullgraph):
    def run(model):
        return together(model, call=compiled(model, fullgraph=fullgraph), **WAYS[way])

    assert_like_eager(kind, CPU, run, eager_run=alone, num_hidden_layers=1)


def test_compiled_with_offsets_that_cut_elsewhere():
    offsets = torch.tensor([0, 8, 9, 10, 18], dtype=torch.int32)
    inputs = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "position_ids": positions((3, 6), (7, 2))}

    def run(model):
        return together(model, call=compiled(model), use_cache=False, **inputs)

    assert_like_eager("llama", CPU, run, eager_run=alone, num_hidden_layers=1)


@torch.no_grad()
@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
def test_compiled_steps_go_on_with_the_last_document(cache):
    model, position_ids = build("llama", num_hidden_layers=1), positions((3, 6), (5, 4))
    expected = model(IDS, position_ids=position_ids, use_cache=False).logits.flatten(0, 1)
    assert error(in_steps(model, (8,), new_cache(cache, model), position_ids, compiled(model)), expected) < 5e-5


@torch.no_grad()
@pytest.mark.parametrize(("cut", "lengths"), [(8, (8, 1)), (4, (6, 3))])
def test_a_compiled_step_on_a_static_cache_starts_no_document(cut, lengths):
    model = build("llama", num_hidden_layers=1)
    with pytest.raises(RuntimeError, match="run that step uncompiled"):
        in_steps(model, (cut,), new_cache("StaticCache", model), positions(lengths), compiled(model))


@pytest.mark.parametrize("direct", [False, True])
def test_cross_attention_is_not_cut_even_if_it_has_as_many_keys(direct):
    memory = torch.randn(1, 9, 128, generator=torch.Generator().manual_seed(3))
    crossing = {"encoder_hidden_states": memory, "encoder_attention_mask": ONES[:1], "use_cache": False}

    def run(model):
        call = model.bert.forward if direct else model.bert
        return with_gradients(model, call(IDS[:1], ONES[:1], position_ids=positions((4, 5)), **crossing)[0])

    def each(model):
        return with_gradients(model, torch.cat([model.bert(x, **crossing)[0] for x in IDS[:1].split([4, 5], 1)], 1))

    assert_like_eager("bert", CPU, run, eager_run=each, is_decoder=True, add_cross_attention=True)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_call_that_bypasses_the_hooks(kind):
    body = build(kind, num_hidden_layers=1).base_model
    inputs = {"attention_mask": ONES, "position_ids": positions(*PACKED)}
    expected = torch.cat([body(piece[None])[0][0] for piece in IDS.flatten().split(LENGTHS)])
    assert error(body.forward(IDS, **inputs)[0].flatten(0, 1), expected) < 5e-5
    with pytest.raises(RuntimeError, match=r"call it as model\(\.\.\.\)"):
        compiled(body.forward)(IDS, **inputs)


def test_the_hooks_follow_the_implementation_and_a_copy():
    model = build("distilbert", CPU, "eager")
    expected, mixed = alone(model)["outputs"], together(model, attention_mask=ONES)["outputs"]
    model.set_attn_implementation("rapt")
    for each in (model, copy.deepcopy(model)):
        assert error(together(each, attention_mask=ONES)["outputs"], expected) < 5e-5
        each.set_attn_implementation("eager")
        assert torch.equal(together(each, attention_mask=ONES)["outputs"], mixed)
        assert not any(part._forward_pre_hooks for part in each.modules())


def test_a_failed_call_leaves_nothing_behind():
    from transformers.masking_utils import create_causal_mask

    model = build("llama")
    with pytest.raises(rapt.UnsupportedError):
        together(model, head_gates=0.5)
    mask = create_causal_mask(model.config, torch.empty(2, 9, 0), None, None)
    assert torch.equal(model(IDS, attention_mask=mask).logits, model(IDS).logits)


def test_a_4d_mask_lets_documents_meet():
    mask = torch.full((9, 9), -1e9).triu(1).expand(2, 1, 9, 9)
    assert_like_eager("llama", CPU, lambda model: together(model, attention_mask=mask))


def test_a_model_that_makes_no_mask_refuses_documents():
    model = build("layoutlm")
    assert together(model, position_ids=positions((9,)))["outputs"].isfinite().all()
    assert_like_eager(
        "layoutlm", CPU, lambda m: together(m, cu_seq_lens_q=OFFSETS, cu_seq_lens_k=OFFSETS), eager_run=alone
    )
    with pytest.raises(ValueError, match=r"LayoutLMModel makes no mask.*a row of its own"):
        together(model)


def encoder(kind, **changes):
    transformers = pytest.importorskip("transformers")
    rapt.integrations.transformers.register()
    config = transformers.AutoConfig.for_model(kind, **ENCODER | changes)
    return transformers.AutoModel.from_config(config, attn_implementation="rapt").eval()


def test_offsets_that_never_reach_attention_do_not_excuse_documents():
    with pytest.raises(ValueError, match="cu_seq_lens_q does not reach its attention"):
        encoder("deberta-v2")(IDS, position_ids=positions(*PACKED), cu_seq_lens_q=OFFSETS, cu_seq_lens_k=OFFSETS)


def test_moshi_drops_offsets_but_mixes_no_documents():
    model = encoder("moshi", ffn_dim=32)
    inputs = {"position_ids": positions(*PACKED), "cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS}
    try:
        got = model(IDS, **inputs)[0].flatten(0, 1)
    except ValueError as refusal:  # where it makes no mask
        assert "cu_seq_lens_q does not reach its attention" in str(refusal)
        return
    assert error(got, torch.cat([model(piece[None])[0][0] for piece in IDS.flatten().split(LENGTHS)])) < 5e-5


@pytest.mark.parametrize("kind", ["canine", "convbert", "mobilebert", "nystromformer"])
def test_a_model_that_blends_neighbours_refuses_documents(kind):
    model = encoder(kind, embedding_size=16, num_hash_buckets=64, intra_bottleneck_size=16)
    assert model(IDS, position_ids=positions((9,)))[0].isfinite().all()
    with pytest.raises(ValueError, match="blends neighbouring tokens"):
        model(IDS, position_ids=positions(*PACKED))


TOLD = {
    "seq_idx": torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1, 1]], dtype=torch.int32),
    **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 3, 9], dtype=torch.int32)),
}


@pytest.mark.parametrize("told", [{}, TOLD], ids=["positions alone", "to a fallback that reads no boundaries"])
def test_recurrent_layers_refuse_documents_that_they_would_mix(told):
    model = build("lfm2", layer_types=["conv", "full_attention"], head_dim=8)
    assert model(IDS[:1], position_ids=positions((9,))).logits.isfinite().all()
    with pytest.raises(ValueError, match=r"recurrent layers of Lfm2Model .* causal_conv1d kernel, pass seq_idx"):
        model(IDS[:1], position_ids=positions((3, 6)), **told)


def test_recurrent_layers_take_documents_on_their_kernel(monkeypatch):
    model = build("lfm2", layer_types=["conv", "full_attention"], head_dim=8).model
    on_a_gpu = SimpleNamespace(is_cuda=True)
    for installed, given, mixes in ((True, TOLD, False), (False, TOLD, True), (True, TOLD | {"seq_idx": None}, True)):
        monkeypatch.setattr(mixing, "is_causal_conv1d_available", lambda installed=installed: installed)
        assert (mixing.why_documents_would_mix(model, True, given, on_a_gpu) is not None) == mixes


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["2D mask", "4D mask", "positions", "offsets"])
def test_a_buffer_may_be_refilled_before_the_backward_pass(name, reentrant):
    def gradient(refill):
        model = build("llama").train()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        inputs, other = {
            "2D mask": ({"attention_mask": padding("xx..xxxxx", "xxxxxxxxx").bool()}, True),
            "4D mask": ({"attention_mask": torch.ones(1, 1, 9, 9, dtype=torch.bool).tril()}, True),
            "positions": ({"position_ids": positions((9,), (9,))}, positions(*PACKED)),
            "offsets": (
                dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 4, 9, 18])),
                torch.tensor([0, 9, 12, 18]),
            ),
        }[name]
        loss = model(IDS, **inputs, use_cache=False).logits[:, -1, 0].sum()
        for buffer in inputs.values() if refill else ():
            buffer[:] = other
        loss.backward()
        return model.model.layers[0].self_attn.k_proj.weight.grad

    assert torch.equal(gradient(True), gradient(False))


@torch.no_grad()
@pytest.mark.parametrize("lengths", [(8,), (6, 2)], ids=str)
def test_compiled_gemma_3_keeps_its_image_blocks(lengths):
    transformers = pytest.importorskip("transformers")
    rapt.integrations.transformers.register()
    text = DECODER | {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 3}
    text["layer_types"] = ["sliding_attention", "full_attention"]
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 2}
    ids = torch.tensor([[5, 1, 1, 1, 1, 6, 7, 8]])
    inputs = {"input_ids": ids, "token_type_ids": (ids == 1).long(), "pixel_values": torch.randn(1, 3, 8, 8)}
    inputs["position_ids"] = positions(lengths)

    def gemma(implementation):
        config = transformers.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=1
        )
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()
        torch.nn.init.normal_(model.multi_modal_projector.mm_input_projection_weight)
        return model

    expected, model = gemma("eager")(**inputs, use_cache=False).last_hidden_state, gemma("rapt")
    assert error(model(**inputs, attention_mask=torch.ones_like(ids)).last_hidden_state, expected) < 5e-5
    assert error(compiled(model, fullgraph=False)(**inputs, use_cache=False).last_hidden_state, expected) < 5e-5
