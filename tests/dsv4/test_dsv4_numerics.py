"""numerics="deepseek", against transformers' layer with DeepSeek's roundings put in by the tests' own code."""

import copy
from dataclasses import replace

import pytest
import torch
from dsv4_models import (
    KINDS,
    TINY,
    Server,
    assert_mostly_near,
    dirty_cache,
    models,
    own_layer,
    pair,
    prompts,
    stock_config,
    stock_output,
)
from offline import absent_gpu

from rapt import dsv4
from rapt.dsv4 import serving
from rapt.dsv4.launch import launch
from rapt.problem.dsv4.records import NormRope, Vectors

SIZES = TINY | {"head_dim": 80, "index_head_dim": 64}
BF16 = torch.bfloat16
# The values of e2m1, those with an even mantissa first, so that they win ties.
FP4 = torch.tensor([0, 1, 2, 4, 0.5, 1.5, 3, 6], dtype=torch.float64)


def scaled(x, group, top, least):
    groups = x.double().unflatten(-1, (-1, group))
    scales = (groups.abs().amax(-1, keepdim=True).clamp(min=least) / top).log2().ceil().exp2()
    return groups / scales, scales


def in_fp8(x, rotary=16):
    groups, scales = scaled(x[..., :-rotary], 64, 448, 1e-4)
    kept = (groups.float().to(torch.float8_e4m3fn).double() * scales).flatten(-2)
    return torch.cat((kept.to(x.dtype), x[..., -rotary:]), -1)


def in_fp4(x):
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]], dtype=torch.float64), matrix)
    groups, scales = scaled((x.double() @ matrix / len(matrix) ** 0.5).to(x.dtype), 32, 6, 6 * 2.0**-126)
    return (FP4[(groups.abs()[..., None] - FP4).abs().argmin(-1)] * groups.sign() * scales).flatten(-2).to(x.dtype)


def as_deepseek(layer):
    other = dsv4.Attention(replace(layer.config, numerics="deepseek"), layer.layer_idx, dtype=layer.sinks.dtype)
    other.load_state_dict(layer.state_dict())
    return other


@pytest.mark.parametrize(("rounding", "dim", "expected"), [("fp8", 144, in_fp8), ("fp4", 64, in_fp4)])
def test_the_roundings_are_exact(device, rounding, dim, expected):
    """Small integers have an exact transform, and bring many ties."""
    x = (torch.randint(-20, 21, (4, 3, dim)) * torch.tensor([2.0**-30, 1, 0, 2.0**9])[:, None, None]).to(BF16)
    got = x.to(device, copy=True)
    launch(NormRope((Vectors(got, rounding=rounding),), torch.empty(4, 2, 8, device=device), 1e-6))
    assert got.cpu().equal(expected(x)) and not got.cpu().equal(x)


@pytest.mark.parametrize(("rounding", "dim", "value", "kept"), [("fp8", 80, 65504, 61440), ("fp4", 64, 8000, 49152)])
def test_no_rounding_overflows_fp16(device, rounding, dim, value, kept):
    """The transform of a constant is 8 times as large in its first column."""
    x = torch.full((1, 1, dim), value, dtype=torch.float16, device=device)
    launch(NormRope((Vectors(x, rounding=rounding),), torch.empty(1, 2, 8, device=device), 1e-6))
    assert x.isfinite().all() and x[0, 0, 0] == kept


@pytest.mark.parametrize("kind", KINDS)
def test_whole_sequences_and_their_gradients(kind, monkeypatch):
    modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    rotate = modeling.apply_rotary_pos_emb

    def rotate_and_round(x, *args, **kwargs):
        """The indexer's vectors have a width of their own, and attention's rows have one head."""
        x = rotate(x, *args, **kwargs)
        if x.shape[-1] == SIZES["index_head_dim"]:
            return in_fp4(x)
        return x + (in_fp8(x) - x).detach() if x.shape[1] == 1 else x

    monkeypatch.setattr(modeling, "apply_rotary_pos_emb", rotate_and_round)
    stock, plain = pair(kind, stock_config(SIZES))
    x, incoming = torch.randn(2, 140, 48, requires_grad=True), torch.randn(2, 140, 48)
    got, expected = as_deepseek(plain)(x), stock_output(stock, x)
    assert_mostly_near(got, expected)
    assert_mostly_near(*(torch.autograd.grad(out, x, incoming)[0] for out in (got, expected)), 1e-3)
    assert (plain(x) - expected).norm() > 3e-3 * expected.norm()


@pytest.mark.parametrize(("kind", "kv_format"), [("csa", None), ("hca", None), ("csa", "dsv4")])
@torch.no_grad()
def test_a_cache_gives_what_whole_sequences_do(general_backend, kind, kv_format):
    sizes = SIZES | {"index_topk": 2, "sliding_window": 4, "hca_ratio": 8, "numerics": "deepseek"}
    sizes |= {"head_dim": 512, "qk_rope_head_dim": 64} if kv_format else {}
    layer = own_layer(kind, general_backend.device, sizes=sizes)
    text = torch.randn(17, 48, device=general_backend.device)
    server = Server(layer, dirty_cache(layer, max_sequences=1, max_length=20, kv_format=kv_format))
    sequence = server.add(text)
    server.step({sequence: 14})
    server.step({sequence: 3})
    # The format keeps the rotated columns in bf16.
    assert_mostly_near(server.output(sequence), layer(text[None])[0], 2e-3 if kv_format else 2e-5)


@torch.no_grad()
def test_the_compressor_s_projections_are_not_rounded(general_backend):
    layer = own_layer("hca", general_backend.device, BF16, SIZES, numerics="deepseek")
    x, cache = torch.randn(2, 48).to(general_backend.device, BF16), dirty_cache(layer, max_sequences=1, max_length=2)
    layer(x, cache.step({cache.add(): 2}))
    exact = x.double() @ layer.compressor.kv_proj.weight.double().T
    torch.testing.assert_close(cache._states[0].compressors[0].kv_state[0, :2], exact.float())


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_a_converted_model_trains_and_decodes(dtype):
    pytest.importorskip("transformers")
    stock, plain = models(head_dim=80, index_head_dim=64)
    model = dsv4.convert_model(copy.deepcopy(stock).to(dtype), numerics="deepseek")
    ids = prompts(1, 50)
    whole = model(ids, use_cache=False).logits
    assert torch.autograd.grad(whole.sum(), model.model.layers[1].self_attn.compressor.kv_proj.weight)[0].any()
    past = model(ids[:, :40]).past_key_values
    with torch.no_grad():
        later = model(ids[:, 40:], past_key_values=past).logits
    if dtype == torch.float32:
        assert_mostly_near(later, whole[:, 40:], 1e-4)
        assert not torch.allclose(whole, plain(ids).logits, atol=1e-3)
    with pytest.raises(ValueError, match="the model was converted with 'deepseek'"):
        dsv4.convert_model(model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"numerics": "fp8"}, "numerics is 'fp8'"),
        ({"head_dim": 64}, "head_dim - qk_rope_head_dim is 48"),
        ({"index_head_dim": 96}, "index_head_dim is 96"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        dsv4.Config(**SIZES | {"numerics": "deepseek"} | changes)


@torch.no_grad()
def test_how_many_picks_change(monkeypatch):
    """The Flash model's indexer with random weights, for the last tokens of 8,192. The docs quote what this prints."""
    sizes = {"hidden_size": 64, "num_attention_heads": 1, "q_lora_rank": 64, "o_groups": 1, "o_lora_rank": 8}
    layer, text, select = (
        own_layer("csa", dtype=BF16, sizes=sizes),
        torch.randn(8192, 64).to(BF16),
        serving.select_entries,
    )

    def picks(layer, kv_format=None):
        cache, found = dirty_cache(layer, max_sequences=1, max_length=len(text), kv_format=kv_format), []
        (earlier, last), sequence = text.to(layer.sinks.dtype).split((len(text) - 64, 64)), cache.add()
        _, kv, *gates = serving._project_input(layer, earlier)
        serving.keep_tokens(layer, earlier, cache.step({sequence: len(earlier)}), kv, gates)
        monkeypatch.setattr(serving, "select_entries", lambda *a, **k: found.append(select(*a, **k)) or found[0])
        layer(last, cache.step({sequence: len(last)}))
        return found[0]

    usual, others = picks(layer), (picks(copy.deepcopy(layer).float()), picks(layer, "dsv4"), picks(as_deepseek(layer)))
    fp32, fp8, deepseek = ((other[..., None] != usual[:, None]).all(2).float().mean() for other in others)
    print(f"Of 512 picks in 2,048 entries, fp32 changes {fp32:.1%}, FP8 pools {fp8:.1%} and DeepSeek's {deepseek:.1%}")
    assert fp32 < fp8 < 0.04 < deepseek < 0.2


@pytest.mark.offline
@pytest.mark.parametrize("target", ["sm90", "gfx942"])
@torch.no_grad()
def test_the_kernels_compile_at_the_flash_model_s_sizes(target, monkeypatch):
    monkeypatch.setattr(serving, "sparse_attention", lambda q, *_, **__: torch.empty_like(q))
    layer = own_layer(
        "csa", dtype=BF16, sizes={"hidden_size": 16, "q_lora_rank": 16, "o_lora_rank": 2}, numerics="deepseek"
    )
    cache = dirty_cache(layer, max_sequences=1, max_length=4096, kv_format="dsv4")
    with absent_gpu(target, lambda each: each.function in ("compress_kernel", "norm_rope_kernel")) as launches:
        layer(torch.zeros(1, 16, dtype=BF16), cache.reserve_step(1))
    compiled = [each for each in launches if each.kernel is not None]
    assert len(compiled) == 4 and (target != "sm90" or all(each.spilled_bytes <= 32 for each in compiled))
