"""DeepSeek-V3.2's sparse MLA, in vLLM's engine and in its layer, and MLA's batch invariance."""

import copy
import itertools
from types import SimpleNamespace

import fp8_pools
import oracle
import pytest
import torch
import transformers
import vllm_on_cpu
from test_vllm import LATENT, SMALL, assert_follows, saved, text
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MLAAttentionSpec

import rapt

PAGE_SIZE, WIDTH, TOPK, HEADS, SCALE = 64, 3, 24, 4, 0.3
SHAPES = LATENT | {"kv_lora_rank": 512}
NAMES = (f"extra.{number}.attn" for number in itertools.count())


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    import vllm_indexer

    path, indexer = tmp_path_factory.mktemp("model"), {"index_topk": TOPK, "index_n_heads": 32}
    dense = {"intermediate_size": 64, "num_key_value_heads": 4, "first_k_dense_replace": 2}
    torch.manual_seed(0)
    model = saved(transformers.DeepseekV32Config(**SMALL, **SHAPES, **dense, **indexer), path)
    with pytest.MonkeyPatch.context() as patch:
        vllm_indexer.install(patch)
        with vllm_on_cpu.engine(path, block_size=PAGE_SIZE, enable_prefix_caching=True) as llm:
            yield model, llm


@pytest.fixture
def config(served):
    with set_current_vllm_config(config := served[1].llm_engine.vllm_config):
        yield config


def test_the_engine_follows_transformers(served):
    (model, llm), shared = served, text(70)
    results = vllm_on_cpu.generate(llm, [text(1), text(17), shared + text(60)], 3)
    results += vllm_on_cpu.generate(llm, [shared + text(9)], 2)
    assert results[-1].num_cached_tokens == PAGE_SIZE
    assert_follows(model, results)


def new_layer(config, cache_dtype="auto", **options):
    """vLLM's, with identities for its products, so that it takes and gives latent rows."""
    cache_config = copy.copy(config.cache_config)
    cache_config.cache_dtype = cache_dtype
    options = {"topk_indices_buffer": torch.empty(48, TOPK, dtype=torch.int32), "use_sparse": True} | options
    layer = MLAAttention(
        HEADS,
        SCALE,
        512,
        64,
        512,
        32,
        512,
        torch.nn.Identity(),
        cache_config=cache_config,
        prefix=next(NAMES),
        **options,
    )
    layer.W_UK_T = layer.W_UV = torch.eye(512, dtype=torch.get_default_dtype()).expand(HEADS, -1, -1)
    return layer


@pytest.mark.parametrize(("cache_dtype", "dtype"), [("auto", torch.bfloat16), ("fp8_ds_mla", torch.float32)])
def test_the_layer_as_a_graph_runs_it(config, cache_dtype, dtype):
    """One metadata object meets every step, through its buffers. Pages are padded, and unused rows are NaN."""
    picks, is_fp8 = torch.empty(48, TOPK, dtype=torch.int32), cache_dtype != "auto"
    layer = new_layer(config, cache_dtype, topk_indices_buffer=picks)
    layer.W_UK_T = layer.W_UV = layer.W_UV.to(dtype)
    spec = SimpleNamespace(block_size=PAGE_SIZE, dtype=torch.uint8 if is_fp8 else torch.float32)
    builder = layer.attn_backend.get_builder_cls()(spec, [layer.layer_name], config, torch.device("cpu"))
    table = torch.randperm(4 * WIDTH, dtype=torch.int32).view(4, WIDTH)
    offsets, lens, slots = torch.arange(5, dtype=torch.int32), torch.ones(4, dtype=torch.int32), torch.full((20,), -1)

    def build():
        return builder.build(0, CommonAttentionMetadata(offsets, offsets, lens, 4, 20, 20, 192, table, slots))

    captured = build()
    for lengths in [(18, 18)], [(1, 150), (1, 1), (1, 65)], [(1, 70), (3, 130), (9, 9), (7, 192)]:
        shape = len(table.flatten()), PAGE_SIZE + 1, 656 if is_fp8 else 576
        layer.kv_cache = (torch.full(shape, 255).byte() if is_fp8 else torch.full(shape, torch.nan, dtype=dtype))[:, 1:]
        q, new_rows, token, expected = torch.randn(20, HEADS, 576).to(dtype), torch.zeros(20, 576).to(dtype), 0, []
        slots.fill_(-1), picks.fill_(-1), lens.zero_()
        for request, (new, keys) in enumerate(lengths):
            rows = torch.randn(keys, 576).to(dtype)
            places = (table[request, :, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()[:keys]
            older = (
                rows[:, :512],
                rows[:, None, 512:],
                layer.kv_cache,
                places.masked_fill(torch.arange(keys) >= keys - new, -1),
            )
            layer.impl.do_kv_cache_update(*older, cache_dtype, layer._k_scale)
            seen = fp8_pools.pool_of(rows, "dsv32", 1, powers_of_two=False)[1] if is_fp8 else rows
            for position in range(keys - new, keys):
                own = torch.randperm(position + 1)[: TOPK - 2]
                picks[token, torch.randperm(TOPK)[: len(own)]] = own.int()
                new_rows[token], slots[token], token = rows[position], places[position], token + 1
                expected.append(seen[own, None])
            offsets[request + 1 :], lens[request] = token, keys
        build()
        with set_forward_context({layer.layer_name: captured}, config, slot_mapping={layer.layer_name: slots}):
            out = layer(q, new_rows[:, :512], new_rows[:, None, 512:], (20, HEADS * 512)).view(20, 1, HEADS, 512)
        for own_out, own_q, rows in zip(out, q[:, None], expected, strict=False):
            oracle.assert_matches(own_out, None, own_q, rows, rows[..., :512], scale=SCALE, peaked=True)


def test_a_draft_reads_the_buffer_that_its_indexer_is_given_later(config):
    indexer = SimpleNamespace(topk_indices_buffer=torch.zeros(4, TOPK, dtype=torch.int32))
    layer = new_layer(config, indexer=indexer)
    indexer.topk_indices_buffer = targets = torch.ones(4, TOPK, dtype=torch.int32)
    assert layer.impl.topk_indices_buffer is targets


def test_what_it_lacks_is_refused(config, monkeypatch):
    with pytest.raises(ValueError, match="set kv_cache_dtype to fp8_ds_mla"):
        new_layer(config, "fp8")
    with pytest.raises(rapt.UnsupportedError, match="sinks"):
        new_layer(config, sinks=torch.zeros(HEADS))
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
    with pytest.raises(ValueError, match="indexer are not batch-invariant"):
        new_layer(config)


def test_invariant_mla_gives_a_token_the_same_bits_in_any_step(config, monkeypatch):
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
    monkeypatch.setattr(config.attention_config, "mla_prefill_backend", None)
    layer, table = new_layer(config, use_sparse=False), torch.randperm(2 * WIDTH, dtype=torch.int32).view(2, WIDTH)
    spec = MLAAttentionSpec(block_size=PAGE_SIZE, num_kv_heads=1, head_size=576, dtype=torch.float32)
    builder = layer.attn_backend.get_builder_cls()(spec, [layer.layer_name], config, torch.device("cpu"))
    layer.kv_cache = torch.full((2 * WIDTH, PAGE_SIZE, 576), torch.nan)
    q, rows = torch.randn(2, 40, HEADS, 576), torch.randn(2, 40, 576)

    def step(*spans):
        """Returns the first request's output."""
        request, position = torch.tensor([(own, at) for own, span in enumerate(spans) for at in span]).T
        offsets = torch.tensor([0, *itertools.accumulate(map(len, spans))], dtype=torch.int32)
        lens, slots = torch.tensor([own.stop for own in spans]).int(), table[request, 0].long() * PAGE_SIZE + position
        sizes = len(spans), len(slots), max(map(len, spans)), 40
        common = CommonAttentionMetadata(offsets, offsets, lens, *sizes, table, slots, seq_lens_cpu_upper_bound=lens)
        name, new = layer.layer_name, rows[request, position]
        with set_forward_context({name: builder.build(0, common)}, config, slot_mapping={name: slots}):
            out = layer(q[request, position], new[:, :512], new[:, None, 512:], (len(slots), HEADS * 512))
        return out[: len(spans[0])].unflatten(1, (HEADS, 512))

    whole = step(range(40))
    oracle.assert_matches(whole, None, q[0], rows[0, :, None], rows[0, :, None, :512], causal=True, scale=SCALE)
    chunks = step(range(13), range(20)), step(range(13, 38), range(20, 21)), step(range(38, 39), range(21, 40))
    assert torch.equal(torch.cat([*chunks, step(range(39, 40))]), whole)
