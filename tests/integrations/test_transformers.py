"""Models with attn_implementation="rapt" against the same with eager attention."""

import itertools

import pytest
import torch
from tiny_models import (
    CPU,
    DECODERS,
    EXACT,
    SETTINGS,
    WINDOW,
    assert_like_eager,
    build,
    error,
    padding,
    positions,
    record,
    release,
    tokens,
    with_gradients,
)

import rapt

PADDINGS = {
    "none": ("xxxxxxxxxxx", "xxxxxxxxxxx", "xxxxxxxxxxx"),
    "right": ("xxxxxxxxxxx", "xxxxxxx....", "xx........."),
    "left": ("...xxxxxxxx", "xxxxxxxxxxx", ".........xx"),
    "both": ("..xxxxxxx..", "...........", "xxxxxxxxx.."),
    "holes": ("xxx..xxxxxx", ".x.x.xxxxx.", "xxxxxxxxxxx"),
}
PACKED = ((3, 7, 1), (9, 2))
GREEDY = {"do_sample": False, "max_new_tokens": 7, "return_dict_in_generate": True, "output_logits": True}


def on_real_tokens(rows, **inputs):
    def run(model):
        real = padding(*rows, device=model.device)
        logits = model(tokens(*real.shape, model.device), attention_mask=real, **inputs).logits
        return with_gradients(model, logits[real.bool()])

    return run


def one_by_one(model):
    """What packing stands for, by no mask of transformers' making."""
    pieces = tokens(2, 11, model.device).flatten().split([length for row in PACKED for length in row])
    return with_gradients(model, torch.cat([model(piece[None]).logits[0] for piece in pieces]))


def packed(**inputs):
    def run(model):
        ids, position_ids = tokens(2, 11, model.device), positions(*PACKED, device=model.device)
        given = {name: x.to(model.device) if torch.is_tensor(x) else x for name, x in inputs.items()}
        return with_gradients(model, model(ids, **{"position_ids": position_ids} | given).logits.flatten(0, 1))

    return run


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("rows", PADDINGS)
@pytest.mark.parametrize("kind", [*DECODERS, "bert"])
def test_logits_and_gradients(kind, rows, setting):
    assert_like_eager(kind, setting, on_real_tokens(PADDINGS[rows]))


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("rows", ["none", "right", "left"])
def test_an_encoder_and_a_decoder_with_position_biases(rows, setting):
    def run(model):
        source = padding(*PADDINGS[rows], device=model.device)
        target = padding("xxxxxx", "xxxx..", "xxxxxx", device=model.device)
        ids = {"input_ids": tokens(3, 11, model.device), "decoder_input_ids": tokens(3, 6, model.device)}
        return with_gradients(model, model(**ids, attention_mask=source, decoder_attention_mask=target).logits)

    assert_like_eager("t5", setting, run)


@pytest.mark.parametrize("rows", ["right", "left"])
def test_cross_attention_without_a_bias_and_an_encoder_s_padding_rows(rows):
    def run(model):
        memory = torch.randn(3, 11, 128, generator=torch.Generator().manual_seed(3))
        real = padding(*PADDINGS[rows])
        if model.config.is_decoder:
            output = model.bert(tokens(3, 4), encoder_hidden_states=memory, encoder_attention_mask=real)
        else:
            output = model.bert(tokens(3, 11), attention_mask=real)
        return with_gradients(model, output.last_hidden_state)

    assert_like_eager("bert", CPU, run, is_decoder=True, add_cross_attention=True)
    assert_like_eager("bert", CPU, run)


@pytest.mark.parametrize("rows", PADDINGS)
def test_a_decoder_made_bidirectional_has_a_two_sided_window(rows):
    assert_like_eager("qwen3", CPU, on_real_tokens(PADDINGS[rows], is_causal=False), sliding_window=3)


def attend(*arguments, is_causal_layer=False, **keywords):
    """As a layer calls it, but with the output in the order of q."""
    from transformers import AttentionInterface

    module = torch.nn.Module()
    module.is_causal = is_causal_layer
    out, weights = AttentionInterface()["rapt"](module, *arguments, **keywords)
    assert weights is None and out.is_contiguous()
    return out.transpose(1, 2)


@pytest.mark.parametrize("setting", EXACT)
@pytest.mark.parametrize("rows", PADDINGS)
def test_padding_rows_see_what_the_mask_says_and_nothing_of_another_entry(rows, setting):
    from transformers import masking_utils as masks

    rapt.integrations.transformers.register()
    q, k, v = torch.randn(3, 3, 2, 14, 64, device=setting.device)
    functions = [masks.causal_mask_function, masks.sliding_window_causal_mask_function(3)]
    functions += [masks.bidirectional_mask_function, masks.sliding_window_bidirectional_mask_function(2)]
    for function, past, keys in itertools.product(functions, (0, 7), (11, 14)):
        step = {"batch_size": 3, "q_length": 11 - past, "kv_length": keys, "q_offset": past, "device": q.device}
        step |= {"mask_function": function, "attention_mask": padding(*PADDINGS[rows], device=q.device).bool()}
        tensors = q[:, :, past:11], k[:, :, :keys], v[:, :, :keys]
        visible = masks.sdpa_mask(**step, allow_is_causal_skip=False)
        weights = (tensors[0] @ tensors[1].mT / 8).masked_fill(~visible, -torch.inf).softmax(-1).nan_to_num()
        assert error(attend(*tensors, masks.AttentionMaskInterface()["rapt"](**step)), weights @ tensors[2]) < 1e-5


def test_an_encoder_whose_layers_claim_to_be_causal_is_not():
    """As are those of Phi-4's image encoder."""

    def run(model):
        for layer in model.bert.encoder.layer:
            layer.attention.self.is_causal = True
        return {"logits": model(tokens(2, 11)).logits.detach()}

    assert_like_eager("bert", CPU, run)


def test_a_mask_that_hides_nothing_fits_any_number_of_tokens():
    from transformers.masking_utils import create_bidirectional_mask

    mask = create_bidirectional_mask(build("bert").config, torch.empty(2, 5, 0), None)
    q, k, v = torch.randn(3, 2, 2, 9, 16)
    assert torch.equal(attend(q, k, v, mask), attend(q, k, v, None))


@pytest.mark.parametrize(
    ("chains", "call"), [([1, 1, 0, 0, 0, -1, -1], "varlen_attention"), ([0, 0, 1, 1, 0, 0, -1], "attention")]
)
def test_tokens_of_one_chain_meet_wherever_they_lie(chains, call, monkeypatch):
    def run(model):
        labels = torch.tensor([[0] * 7, chains])
        return {"logits": model(tokens(2, 7), sequence_id=labels).logits.detach()}

    calls = record(monkeypatch)
    assert_like_eager("esmc", CPU, run)
    assert {made.fn.__name__ for made in calls} == {call}


OFFSETS = torch.tensor([0, 3, 10, 11, 20, 22], dtype=torch.int32)
CU_SEQ_LENS = {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS, "max_length_q": 9, "max_length_k": 9}
PACKINGS = {
    "positions": {"use_cache": False},
    "positions with a cache": {"use_cache": True},
    "positions from 2": {"use_cache": True, "position_ids": positions(*PACKED) + 2},
    "offsets": {"position_ids": None, **CU_SEQ_LENS},
    "both": {"use_cache": False, **CU_SEQ_LENS},
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
def test_packed_sequences_are_as_if_alone(kind, packing, setting):
    assert_like_eager(kind, setting, packed(**PACKINGS[packing]), eager_run=one_by_one)


def test_offsets_cut_further_what_a_mask_or_positions_allow():
    causal = torch.ones(11, 11, dtype=torch.bool).tril().expand(2, 1, 11, 11)
    assert_like_eager("llama", CPU, packed(attention_mask=causal, **CU_SEQ_LENS), eager_run=one_by_one)
    some = OFFSETS[[0, 2, 3, 5]]
    halves = packed(position_ids=positions((3, 8), (9, 2)), use_cache=False, cu_seq_lens_q=some, cu_seq_lens_k=some)
    assert_like_eager("llama", CPU, halves, eager_run=one_by_one)


@torch.no_grad()
@pytest.mark.parametrize("name", ["position_ids", "cu_seq_lens"])
def test_a_mask_that_is_kept_remembers_no_step_s_packing(name):
    from transformers.masking_utils import create_causal_mask

    model = build("llama", num_hidden_layers=1)
    halves = positions((5, 6)) if name == "cu_seq_lens" else None

    def new_mask():
        return create_causal_mask(model.config, torch.empty(1, 11, 0), None, None, halves)

    def logits(mask, packing):
        names = ["position_ids"] if name == "position_ids" else ["cu_seq_lens_q", "cu_seq_lens_k"]
        return model(tokens(1, 11), attention_mask=mask, **dict.fromkeys(names, packing)).logits

    kept = new_mask()
    first, second, third = (
        positions((cut, 11 - cut)) if name == "position_ids" else torch.tensor([0, cut, 11]) for cut in (2, 4, 8)
    )
    logits(kept, first)
    assert torch.equal(logits(kept, second), logits(new_mask(), second))
    assert torch.equal(logits(kept, second.copy_(third)), logits(new_mask(), third))


@pytest.mark.parametrize("rows", ["none", "left"])
def test_chunked_attention(rows):
    changes = {"attention_chunk_size": 4, "no_rope_layers": [1, 0]}
    assert_like_eager("llama4_text", CPU, on_real_tokens(PADDINGS[rows]), **changes)


def generate(model, rows, **options):
    real = padding(*rows, device=model.device)
    return model.generate(tokens(*real.shape, model.device), attention_mask=real, **GREEDY | options)


@pytest.mark.parametrize("setting", EXACT)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("rows", [("xxx",), ("..xx", "xxxx"), ("xxxxxxx", "....xxx"), ("xxx.", "xxxx")], ids=" ".join)
@pytest.mark.parametrize("kind", [*DECODERS, "t5"])
def test_generate_gives_the_same_tokens(kind, rows, cache, setting):
    options = {"cache_implementation": cache, "disable_compile": True}
    ours, eager = (generate(build(kind, setting, name), rows, **options) for name in ("rapt", "eager"))
    assert torch.equal(ours.sequences, eager.sequences)
    assert error(torch.stack(ours.logits), torch.stack(eager.logits)) < 5e-5


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"prefill_chunk_size": 2}, {"prompt_lookup_num_tokens": 3}], ids=min
)
def test_other_ways_to_generate_and_to_go_on_from_their_cache(options):
    def run(model):
        real = padding("..xxxxxx")
        first = model.generate(tokens(1, 4).repeat(1, 2), attention_mask=real, **GREEDY | options)
        if "prefill_chunk_size" not in options:  # transformers cannot go on from the others' sliding caches
            return {"logits": torch.stack(first.logits)}
        ids, real = torch.cat([first.sequences, tokens(1, 3)], 1), torch.cat([real, padding("xxxxxxx.xx")], 1)
        second = model.generate(ids, attention_mask=real, past_key_values=first.past_key_values, **GREEDY)
        return {"logits": torch.stack(second.logits)}

    assert_like_eager("gemma2", CPU, run)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_a_prompt_in_chunks_then_single_tokens(kind, cache, setting):
    import transformers

    @torch.no_grad()
    def run(model):
        real = padding(*PADDINGS["left"], device=model.device)
        ids, size = tokens(3, 11, model.device), {"max_cache_len": 16} if cache == "StaticCache" else {}
        past = getattr(transformers, cache)(config=model.config, **size)
        cuts = (0, 2), (2, 3), (3, 7), (7, 10), (10, 11)
        logits = [model(ids[:, a:b], attention_mask=real[:, :b], past_key_values=past).logits for a, b in cuts]
        return {"logits": torch.cat(logits, 1)[real.bool()]}

    assert_like_eager(kind, setting, run)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("boolean", [True, False])
def test_a_custom_mask_replaces_causality(boolean, setting):
    visible = torch.rand(2, 1, 9, 9) < 0.5
    visible[..., 0] = True

    def run(model, boolean=boolean):
        additive = torch.where(visible, 0 if boolean is None else -torch.arange(9) / 8, torch.finfo(model.dtype).min)
        mask = visible if boolean else additive.to(model.dtype)
        return with_gradients(model, model(tokens(2, 9, model.device), attention_mask=mask.to(model.device)).logits)

    assert_like_eager("llama", setting, run, eager_run=lambda model: run(model, None if boolean else False))


def test_a_row_that_a_float_mask_hides_wholly_is_like_one_that_a_boolean_mask_does():
    model, visible = build("llama"), torch.ones(1, 1, 6, 6, dtype=torch.bool).tril(-2)
    masks = visible, torch.where(visible, 0, torch.finfo(torch.float32).min)
    boolean, additive = (with_gradients(model, model(tokens(1, 6), attention_mask=mask).logits) for mask in masks)
    torch.testing.assert_close(additive, boolean)


OVERLAYS = {
    "or": {"or_mask_function": lambda batch, head, q, kv: kv < 4},
    "and": {"and_mask_function": lambda batch, head, q, kv: (q - kv) % 2 == 0},
    "blocks": {"block_sequence_ids": torch.tensor([-1, -1, -1, -1, 0, 0, 0, -1, 1, 1, -1]).expand(3, -1)},
}


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_overlays_on_the_causal_mask(overlay):
    from transformers.masking_utils import create_causal_mask

    def run(model):
        real = padding(*PADDINGS["left"])
        mask = create_causal_mask(model.config, torch.empty(3, 11, 0), real, None, **OVERLAYS[overlay])
        return with_gradients(model, model(tokens(3, 11), attention_mask=mask).logits[real.bool()])

    assert_like_eager("llama", CPU, run)


def hide_first_key(mask):
    mask[:, :, 1:, 0] = torch.finfo(mask.dtype).min
    return mask


@pytest.mark.parametrize(
    "change",
    [
        hide_first_key,
        lambda mask: mask - torch.arange(11) / 4,
        lambda mask: torch.arange(11) / 4 + mask,
        lambda mask: torch.where(mask == 0, torch.eye(11), -1e4),
        lambda mask: torch.cat([mask[:1], mask[:1], mask[2:]]),
        lambda mask: mask.to(torch.float32).clone().masked_fill_(torch.eye(11).roll(-1, 1).tril().bool(), -1e4),
    ],
)
def test_a_model_may_compute_with_its_mask(change):
    from transformers.masking_utils import create_causal_mask

    def run(model):
        mask = create_causal_mask(model.config, torch.empty(3, 11, 0), padding(*PADDINGS["right"]), None)
        return {"logits": model(tokens(3, 11), attention_mask=change(mask)).logits.detach()}

    assert_like_eager("llama", CPU, run)


def test_the_mask_follows_a_layer_to_another_device():
    from transformers.masking_utils import create_causal_mask

    mask = create_causal_mask(build("llama").config, torch.empty(3, 11, 0), padding(*PADDINGS["left"]), None)
    moved = mask.to("meta", non_blocking=True)
    assert mask.to(torch.device("cpu")) is mask and mask.to("meta") is moved
    assert moved.route.kv_lens.is_meta and mask.additive is None
    assert moved[:1].is_meta


LATENT = {"num_key_value_heads": 4, "q_lora_rank": 16, "n_routed_experts": 2, "num_experts_per_tok": 2}
SPARSE = {
    "deepseek_v32": LATENT
    | {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16, "head_dim": 8}
    | {"index_topk": 3, "index_head_dim": 16, "index_n_heads": 8, "first_k_dense_replace": 2},
    "deepseek_v4": LATENT
    | {"num_key_value_heads": 1, "sliding_window": 4, "moe_intermediate_size": 16, "o_groups": 2, "o_lora_rank": 16}
    | {"index_topk": 2, "index_head_dim": 16, "index_n_heads": 8, "mlp_layer_types": ["moe"] * 2}
    | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]}
    | {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}},
}


@pytest.mark.parametrize("kind", SPARSE)
def test_sparse_models_keep_their_selection(kind):
    def run(model):
        return on_real_tokens(PADDINGS["right"])(model) | {"steps": torch.stack(generate(model, ["xxxxxxxxx"]).logits)}

    assert_like_eager(kind, CPU, run, **SPARSE[kind])


@pytest.mark.parametrize(("name", "packing"), [("position_ids", positions(*PACKED)), ("cu_seq_lens", OFFSETS)])
def test_deepseek_v4_refuses_packing(name, packing):
    names = [name] if name == "position_ids" else ["cu_seq_lens_q", "cu_seq_lens_k"]
    ids, packing = (tokens(2, 11), packing) if name == "position_ids" else (tokens(1, 22), packing)
    with pytest.raises(ValueError, match="a row of its own"):
        build("deepseek_v4", **SPARSE["deepseek_v4"])(ids, **dict.fromkeys(names, packing), use_cache=False)


def test_an_indexer_never_chooses_among_another_document_s_keys():
    run = packed(attention_mask=torch.ones(2, 11, dtype=torch.long))
    try:
        assert_like_eager("deepseek_v32", CPU, run, eager_run=one_by_one, **SPARSE["deepseek_v32"])
    except ValueError as refusal:  # newer releases make no mask for it
        assert "cu_seq_lens" in str(refusal) and release() > (5, 17)


@pytest.mark.parametrize("setting", SETTINGS)
def test_dropout_applies_in_training_only_and_is_recomputed_by_checkpointing(setting, monkeypatch):
    calls = record(monkeypatch)
    model = build("llama", setting, attention_dropout=0.5)

    def step(seed):
        torch.manual_seed(seed)
        return on_real_tokens(PADDINGS["left"], use_cache=False)(model)

    assert torch.equal(step(0)["outputs"], step(1)["outputs"])
    model.train()
    first = step(0)
    assert [call.kwargs["dropout_p"] for call in calls[-4:]] == [0, 0, 0.5, 0.5]
    assert error(step(1)["outputs"], first["outputs"].float()) > 0.1
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert error(step(0)["gradients"], first["gradients"].float()) <= 4 * torch.finfo(setting.dtype).eps


@pytest.mark.parametrize(
    ("module_is_causal", "keywords", "window"),
    [
        (True, {}, (None, 0)),
        (True, {"is_causal": False}, (None, None)),
        (False, {"sliding_window": WINDOW}, (None, None)),  # DiffusionGemma's decoder sees all of its canvas
        (False, {"is_causal": True, "sliding_window": WINDOW}, (WINDOW - 1, 0)),
    ],
)
def test_without_a_mask_the_keywords_decide(module_is_causal, keywords, window):
    rapt.integrations.transformers.register()
    q, (k, v) = torch.randn(2, 4, 9, 16), torch.randn(2, 2, 2, 12, 16)
    out = attend(q, k, v, None, is_causal_layer=module_is_causal, scaling=0.3, **keywords)
    torch.testing.assert_close(out, rapt.attention(q, k, v, layout="bhsd", window=window, scale=0.3))


@pytest.mark.parametrize(
    ("inputs", "kind", "message"),
    [
        ({"output_attentions": True}, rapt.UnsupportedError, 'attn_implementation="eager"'),
        ({"block_indices": torch.zeros(1)}, rapt.UnsupportedError, "block-sparse"),
        ({"head_gates": 0.5}, rapt.UnsupportedError, r"register\(ignore=\['head_gates'\]\)"),
        ({"cu_seq_lens_q": OFFSETS}, TypeError, "cu_seq_lens_k is None"),
        ({"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS[:3]}, ValueError, "cu_seq_lens_k has 2"),
        ({"attention_mask": torch.ones(2, 1, 11, 11, dtype=torch.long)}, TypeError, "attention_mask has dtype"),
        ({"attention_mask": torch.zeros(2, 1, 11, 12)}, ValueError, r"attention_mask has shape \[2, 1, 11, 12\]"),
    ],
)
def test_what_cannot_be_honoured_is_refused(inputs, kind, message):
    with pytest.raises(kind, match=message):
        build("llama")(tokens(2, 11), **inputs)


def test_a_keyword_can_be_declared_harmless():
    model = build("llama")
    rapt.integrations.transformers.register(ignore=["sample_ids"])
    assert torch.equal(model(tokens(1, 3), sample_ids=[7]).logits, model(tokens(1, 3)).logits)
    with pytest.raises(TypeError, match="ignore is 'sample_ids'"):
        rapt.integrations.transformers.register(ignore="sample_ids")
