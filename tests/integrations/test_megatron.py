"""Rapt in a tiny GPT of the real megatron-core, on a CPU, against Megatron's own attention."""

import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import rapt

pytest.importorskip("megatron.core")

from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig, dot_product_attention
from megatron.core.transformer.enums import AttnMaskType

from rapt.integrations.megatron import DotProductAttention

PAGE = Path(__file__).parents[2] / "docs/drop-ins.md"
TOKENS = 12
CAUSAL_MASK = torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool).triu(1)  # True hides


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    yield
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def forks(monkeypatch):
    """Stands in for the GPU that Megatron assumes, and counts the forks of its random state."""
    entered, ones = [], torch.ones

    @contextmanager
    def fork(*_):
        entered.append(1)
        yield

    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    monkeypatch.setattr(torch, "ones", lambda *a, **k: ones(*a, **k | {"device": "cpu"}))
    monkeypatch.setattr(tensor_parallel.get_cuda_rng_tracker(), "fork", fork)
    return entered


def configuration(**settings):
    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2}
    plain = {"attention_dropout": 0.0, "hidden_dropout": 0.0, "use_cpu_initialization": True}
    return TransformerConfig(**sizes | plain | {"init_method_std": 0.4} | settings)  # peaked scores


def gpt(spec, **settings):
    torch.manual_seed(0)
    return GPTModel(configuration(**settings), spec, vocab_size=40, max_sequence_length=TOKENS)


def documented_spec():
    (example,) = re.findall(r"^```py\n(from megatron.*?)^```$", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    exec(example, namespace := {})
    return namespace["spec"]


def step(model, *args, **kwargs):
    logits = model(*args, **kwargs)
    return logits, *torch.autograd.grad(logits.square().mean(), list(model.parameters()))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"apply_query_key_layer_scaling": True, "softmax_scale": 0.2},
        {"window_size": (3, 0), "window_attn_skip_freq": 2, "softmax_type": "learnable"},
        {"softmax_type": "off-by-one"},
        {"attn_logit_softcapping": 2.0, "apply_query_key_layer_scaling": True},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_a_gpt_trains_as_on_megatrons_attention(settings):
    if not settings.keys() <= TransformerConfig.__dataclass_fields__.keys():
        pytest.skip("this megatron-core lacks the setting")
    theirs, ours = gpt(get_gpt_layer_local_spec(), **settings), gpt(documented_spec(), **settings)
    assert all(type(layer.self_attention.core_attention) is DotProductAttention for layer in ours.decoder.layers)
    ours.load_state_dict(theirs.state_dict())
    ids, positions = torch.randint(40, (2, TOKENS)), torch.arange(TOKENS).expand(2, -1)
    assert_close(step(ours, ids, positions, None), step(theirs, ids, positions, CAUSAL_MASK), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("padded", [False, True])
def test_packed_documents_do_not_see_each_other(padded):
    theirs, ours = gpt(get_gpt_layer_local_spec()), gpt(documented_spec())
    ids, positions = torch.randint(40, (1, TOKENS)), torch.arange(TOKENS)[None]
    document = (positions[0] >= 5).int()
    mask = CAUSAL_MASK | (document[:, None] != document)
    stored, real = (torch.tensor(x, dtype=torch.int32) for x in ([0, 5, 12], [0, 3, 9] if padded else [0, 5, 12]))
    packing = PackedSeqParams("thd", real, real, *[stored if padded else None] * 2, 7, 7)
    rows = [0, 1, 2, *range(5, 11)] if padded else slice(None)
    expected = theirs(ids, positions, mask)[:, rows]
    assert_close(ours(ids, positions, None, packed_seq_params=packing)[:, rows], expected, atol=1e-4, rtol=1e-4)
    assert_close(ours(ids, positions, mask)[:, rows], expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(rapt.UnsupportedError, match="attention_mask"):
        ours(ids, positions, mask, packed_seq_params=packing)


def module(kind=DotProductAttention, mask_type=AttnMaskType.causal, **settings):
    return kind(configuration(**settings), 1, mask_type, "self")


def layer(queries=TOKENS):
    return 3 * torch.randn(queries, 2, 4, 8), *torch.randn(2, TOKENS, 2, 2, 8)


def test_padded_cross_attention_and_a_decode_step():
    theirs = module(dot_product_attention.DotProductAttention, AttnMaskType.padding)
    tensors, hidden = layer(5), (torch.arange(TOKENS) >= torch.tensor([[TOKENS], [7]]))[:, None, None]
    for mask in (hidden, (torch.zeros(2, 1, 1, 5, dtype=torch.bool), hidden)):
        assert_close(module(mask_type=AttnMaskType.padding)(*tensors, mask), theirs(*tensors, hidden))
    assert_close(module()(*tensors, None, attn_mask_type=AttnMaskType.no_mask), theirs(*tensors, None))


def test_latent_attention_and_a_bias():
    (q, k, v), bias = layer(), torch.randn(1, 4, TOKENS, TOKENS)
    ours = DotProductAttention(
        configuration(), 1, AttnMaskType.causal, "self", softmax_scale=0.2, k_channels=8, v_channels=4
    )
    heads_first = (x.permute(1, 2, 0, 3) for x in (q, k, v[..., :4]))
    hidden = bias.masked_fill(CAUSAL_MASK, -torch.inf)
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, hidden, scale=0.2, enable_gqa=True)
    assert_close(ours(q, k, v[..., :4], None, attention_bias=bias), expected.permute(2, 0, 1, 3).flatten(2))


def test_dropout_draws_from_the_ranks_own_random_state_and_only_in_training(forks):
    tensors, dropping = layer(), module(attention_dropout=0.5)
    expected = module()(*tensors, None)
    assert not torch.allclose(dropping(*tensors, None), expected) and len(forks) == 1
    assert torch.equal(dropping.eval()(*tensors, None), expected)


@pytest.mark.parametrize(("name", "value"), [("context_parallel_size", 2), ("log_max_attention_logit", True)])
def test_what_it_cannot_do_is_refused(name, value):
    config = configuration()
    setattr(config, name, value)
    with pytest.raises(rapt.UnsupportedError, match=name):
        DotProductAttention(config, 1, AttnMaskType.causal, "self")
