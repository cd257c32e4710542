"""A converted transformers model gives what the stock one gives, or says why it cannot."""

import copy
import pickle
import warnings

import pytest
import torch
from dsv4_models import TINY, assert_near, models, prompts, stock_config
from packaging.version import Version

import rapt
from rapt import dsv4

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings(
    "ignore:each row of this padded batch",
    "ignore:`(past_key_values|gradient_checkpointing_enable)` is deprecated",  # the names that every release takes
)
RELEASE = Version(transformers.__version__).release


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


def generate(model, ids, tokens=8, **options):
    options = {"attention_mask": torch.ones_like(ids), "output_logits": True} | options
    result = model.generate(ids, max_new_tokens=tokens, return_dict_in_generate=True, **options)
    return result.sequences[:, ids.shape[1] :], torch.stack(result.logits, 1)


def assert_same_generation(got, expected):
    assert torch.equal(got[0], expected[0])
    assert_near(got[1], expected[1], 1e-3)


def test_a_batch_generates_the_same_tokens_while_its_pool_grows(place):
    """It also passes the positions that the config states, as the stock model does."""
    stock, model = models(place, max_position_embeddings=255)
    ids = prompts(2, 250, place=place)
    expected = generate(stock, ids, 12)
    assert len(expected[0].unique()) > 6
    assert_same_generation(generate(model, ids, 12), expected)


def test_each_left_padded_row_generates_what_it_would_alone(place):
    stock, model = models(place)
    ids, padding = prompts(3, 126, place=place), (0, 5, 125)
    mask = (torch.arange(126) >= torch.tensor(padding)[:, None]).long().to(place)
    alone = [generate(stock, ids[row : row + 1, skipped:]) for row, skipped in enumerate(padding)]
    expected = [torch.cat(parts) for parts in zip(*alone, strict=True)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same_generation(generate(model, ids * mask, attention_mask=mask), expected)
    warned = any("the stock model's differs" in str(each.message) for each in caught)
    # What the warning and the docs say of the stock model.
    same = torch.allclose(generate(stock, ids * mask, 1, attention_mask=mask)[1][1], expected[1][1, :1], atol=0.01)
    assert warned == (not same) == (RELEASE < (5, 26))


def test_left_padding_matches_the_stock_batch_where_that_compresses_nothing():
    stock, model = models(compress_ratios=[0, 0, 0])
    ids, mask = prompts(2, 30), (torch.arange(30) >= torch.tensor([[0], [7]])).long()
    assert_same_generation(generate(model, ids, attention_mask=mask), generate(stock, ids, attention_mask=mask))


@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        {"use_cache": False, "num_beams": 2},
        {"do_sample": True, "num_return_sequences": 2},
        {"prefill_chunk_size": 17},
    ],
    ids=str,
)
def test_other_ways_to_generate(options):
    ids, results = prompts(1, 40), []
    for model in models():
        torch.manual_seed(1)
        results.append(generate(model, ids, 3, **options))
    assert_same_generation(*results)


def test_a_callers_cache_is_filled_in_place_and_can_be_copied_and_reset():
    stock, model = models()
    ids, cache = prompts(2, 60), transformers.DynamicCache()
    with torch.inference_mode():
        expected = stock(ids).logits
        model(ids[:, :41], past_key_values=cache)
    with torch.no_grad():
        for past in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
            logits = [model(part, past_key_values=past).logits for part in ids[:, 41:].split(10, 1)]
            assert_near(torch.cat(logits, 1), expected[:, 41:], 1e-3)
            assert past.get_seq_length() == 60
        cache.reset()
        assert_near(model(ids[:1], past_key_values=cache).logits, expected[:1], 1e-3)


@torch.no_grad()
def test_the_model_takes_its_cache_by_position_and_by_each_name():
    stock, model = (each.model for each in models())
    ids = prompts(1, 30)
    calls = [lambda *xs: model(xs[0], None, None, xs[1]), lambda x, past: model(x, past_key_values=past)]
    if RELEASE >= (5, 24):
        calls.append(lambda x, past: model(x, cache=past))
    for call in calls:
        past = transformers.DynamicCache()
        got = torch.cat([call(part, past).last_hidden_state for part in ids.split(20, 1)], 1)
        assert_near(got, stock(ids).last_hidden_state, 1e-3)
        assert past.get_seq_length() == 30


@torch.no_grad()
def test_a_compiled_model_continues_its_cache():
    stock, model = models(num_hidden_layers=1, compress_ratios=[4])
    ids, past, compiled = prompts(1, 41), transformers.DynamicCache(), torch.compile(model, backend="eager")
    got = torch.cat([compiled(part, past_key_values=past).logits for part in ids.split(40, 1)], 1)
    assert_near(got, stock(ids).logits, 1e-3)


def test_generating_between_training_steps_with_checkpointing_on():
    stock, model = models()
    model.train().gradient_checkpointing_enable()
    ids = prompts(1, 40)
    assert_same_generation(generate(model, ids, 3), generate(stock, ids, 3))
    with pytest.raises(rapt.UnsupportedError, match="gradient checkpointing runs without a cache"):
        model(ids, past_key_values=transformers.DynamicCache())


def test_a_release_with_no_way_in_is_named(monkeypatch):
    from rapt.dsv4.converted import releases

    versions = f"this is transformers {transformers.__version__}, and convert_model is known to work on 5.17 to 5.27"
    stock, model = models()
    del stock.model.layers[1].self_attn.compressor.indexer.scorer
    with pytest.raises(rapt.UnsupportedError, match=f"layer 1's self_attn is not laid out.*scorer.*{versions}"):
        dsv4.convert_model(stock)
    assert type(stock.model.layers[0].self_attn).__name__ == "DeepseekV4Attention"
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {name: kwargs[name] for name in kwargs.keys() & {"hidden_states"}}),
        with_kwargs=True,
    )
    with pytest.raises(rapt.UnsupportedError, match=f"did not hand its keyword arguments on.*{versions}"):
        model(prompts(1, 5))
    monkeypatch.setattr(transformers.DeepseekV4Model, "forward", lambda self, input_ids, state: None)
    with pytest.raises(rapt.UnsupportedError, match=f"does not take attention_mask.*{versions}"):
        releases.forward_parameters()


@pytest.mark.training
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_nan_gradient_of_padding_stays_out_of_the_layer(place, use_cache):
    """Padding is the only kind of row without keys, since a token sees itself."""
    _, model = models(place, compress_rate_hca=16)
    ids, mask = prompts(3, 50, place=place), torch.ones(3, 50, dtype=torch.bool, device=place)
    mask[0, :6] = mask[1, 41:] = mask[2] = False
    calls = []
    for layer in model.model.layers:
        layer.input_layernorm.register_forward_hook(lambda module, args, out: calls.append([out]))
        layer.self_attn.register_forward_hook(lambda module, args, out: calls[-1].extend((module, out[0])))
    model(ids, attention_mask=mask, use_cache=use_cache)
    assert len(calls) == 3
    for x, layer, out in calls:
        incoming = torch.randn_like(out)
        got, expected = (
            torch.autograd.grad(
                out,
                (x, *layer.parameters()),
                incoming.masked_fill(~mask[..., None], filler),
                retain_graph=True,
                materialize_grads=True,
            )
            for filler in (torch.nan, 0)
        )
        for a, b in zip(got, expected, strict=True):
            assert (a - b).norm() <= 1e-4 * b.norm()


@torch.no_grad()
def test_a_refused_token_leaves_the_cache_whole():
    stock, model = models()
    ids = prompts(1, 30)
    past = model(ids[:, :20]).past_key_values
    with pytest.raises(IndexError):
        model(torch.tensor([[10**6]]), past_key_values=past)
    assert_near(model(ids[:, 20:], past_key_values=past).logits, stock(ids).logits[:, 20:], 1e-3)


@torch.no_grad()
def test_a_cache_that_a_failure_left_half_filled_says_so():
    _, model = models()
    ids = prompts(1, 30)
    past = model(ids[:, :20]).past_key_values
    with model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(ids[:, 20:], past_key_values=past)
    with pytest.raises(ValueError, match="half filled; start with a new one"):
        model(ids[:, 20:], past_key_values=past)


def test_parameters_and_checkpoints_stay_as_they_are(tmp_path):
    model, _ = models()
    parameters, state = dict(model.named_parameters()), model.state_dict()
    assert dsv4.convert_model(dsv4.convert_model(model)) is model
    assert [(name, id(each)) for name, each in model.named_parameters()] == [(n, id(p)) for n, p in parameters.items()]
    assert [(n, t.data_ptr()) for n, t in model.state_dict().items()] == [(n, t.data_ptr()) for n, t in state.items()]
    model.save_pretrained(tmp_path)
    loaded, ids = type(model).from_pretrained(tmp_path), prompts(1, 50)
    with torch.no_grad():
        assert_near(model(ids).logits, loaded(ids).logits, 1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_checkpoint_loaded_in_16_bits(place, dtype, tmp_path):
    """Some parameters then stay in fp32. Rounding changes a few tokens' entries and experts, hence the median."""
    stock, _ = models(compress_rate_hca=16)
    stock.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype, experts_implementation="eager")
    dsv4.convert_model(model).to(place)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype, torch.float32}
    ids = prompts(2, 44, place=place)
    with torch.no_grad():
        expected, prefill = stock(ids.cpu()).logits, model(ids[:, :41])
        served = torch.cat((prefill.logits, model(ids[:, 41:], past_key_values=prefill.past_key_values).logits), 1)
    trained = model(ids, labels=ids)
    trained.loss.backward()
    assert model.model.layers[1].self_attn.compressor.gate_proj.weight.grad.norm() > 0
    for logits in (served, trained.logits):
        assert logits.dtype == dtype
        errors = (logits.cpu() - expected).norm(dim=2) / expected.norm(dim=2)
        assert errors.isfinite().all() and errors.median() < 5 * torch.finfo(dtype).eps


@pytest.mark.training
def test_a_gradient_that_enters_a_frozen_model_by_a_hook():
    ids, shift, gradients = prompts(1, 20), torch.zeros(TINY["hidden_size"], requires_grad=True), []
    for model in models():
        model.requires_grad_(False).model.embed_tokens.register_forward_hook(lambda module, inputs, out: out + shift)
        result = model(ids)
        gradients += torch.autograd.grad(result.logits.square().mean(), shift)
    assert_near(*gradients, 1e-3)
    with pytest.raises(rapt.UnsupportedError, match="gradients cannot reach"):
        model(ids, past_key_values=result.past_key_values)


@pytest.mark.training
@pytest.mark.parametrize("checkpointing", [False, True])
def test_fine_tuning_on_a_padded_batch(checkpointing):
    stock, model = (each.train() for each in models(compress_rate_hca=16))
    if checkpointing:
        model.gradient_checkpointing_enable()
    ids, spans = prompts(3, 50), [slice(0, 50), slice(0, 41), slice(6, 50)]
    mask = torch.zeros_like(ids)
    for row, span in enumerate(spans):
        mask[row, span] = 1
        stock(ids[row : row + 1, span]).logits.square().sum().backward()
    result = model(ids, attention_mask=mask)
    result.logits[mask.bool()].square().sum().backward()
    for (name, got), expected in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert (got.grad is None) == (expected.grad is None), name
        assert got.grad is None or (got.grad - expected.grad).norm() <= 1e-3 * expected.grad.norm() + 1e-4, name
    if not checkpointing:
        with torch.no_grad():
            longer = torch.cat((mask, mask[:, :1] * 0 + 1), 1)
            logits = model(ids[:, :1], attention_mask=longer, past_key_values=result.past_key_values).logits
            assert_near(logits[1], stock(torch.cat((ids[1:2, :41], ids[1:2, :1]), 1)).logits[0, -1:], 1e-3)


def test_what_cannot_be_honoured_is_refused():
    stock, model = models()
    ids = prompts(1, 10)
    with torch.no_grad():
        own, foreign = model(ids).past_key_values, stock(ids).past_key_values
    hiding = torch.ones(1, 20).index_fill(1, torch.tensor(3), 0)
    refused = {
        "beam search": lambda: generate(model, ids, num_beams=2),
        "padding mask of shape": lambda: model(ids, attention_mask=torch.zeros(1, 1, 10, 10)),
        r"position_ids\[0, 5\] is 0": lambda: model(ids, position_ids=torch.arange(10)[None] % 5),
        "output_attentions": lambda: model(ids, output_attentions=True),
        "is_causal": lambda: model(ids, is_causal=False),
        "cu_seq_lens_q": lambda: model(ids, cu_seq_lens_q=torch.tensor([0, 4, 10])),
        "attention_dropout": lambda: models(attention_dropout=0.1)[1].train()(ids),
        "offloading of weights": lambda: copy.deepcopy(model).to("meta")(ids),
        "must be a DynamicCache": lambda: model(ids, past_key_values=transformers.Cache(layers=[])),
        "stock model's tokens": lambda: model(ids, past_key_values=foreign),
        "only such a model": lambda: stock(ids, past_key_values=own),
        "gradients cannot reach": lambda: model(ids, past_key_values=own),
        "must begin with the mask": lambda: model(ids, past_key_values=own, attention_mask=hiding),
        "crop": lambda: own.crop(-1),
        "within a call of its model": lambda: model.model.forward(ids),
    }
    for message, call in refused.items():
        with pytest.raises(rapt.UnsupportedError, match=message):
            call()
    assert own.get_seq_length() == 10
    with pytest.raises(ValueError, match=r"(?i)assisted|crop"):
        generate(model, ids.repeat(1, 2), prompt_lookup_num_tokens=3)
    with pytest.raises(ValueError, match="the batch has 2 rows"):
        model(prompts(2, 1), past_key_values=own)
    with pytest.raises(TypeError, match="model is of type Linear"):
        dsv4.convert_model(torch.nn.Linear(1, 1))


def test_the_default_config_is_the_flash_models():
    ratios = [0, 0, *[4, 128] * 20, 4]
    assert (
        dsv4.Config.from_transformers(stock_config({}, num_hidden_layers=43, compress_ratios=ratios)) == dsv4.Config()
    )
    scaled = stock_config()
    scaled.rope_parameters["compress"]["attention_factor"] = 1.2
    with pytest.raises(rapt.UnsupportedError, match="attention_factor"):
        dsv4.Config.from_transformers(scaled)
