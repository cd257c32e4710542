"""vLLM's own layers and metadata on Rapt, against the oracle: what no tiny model reaches on a CPU."""

import copy
import itertools
from contextlib import contextmanager

import calls
import oracle
import pytest
import torch
import transformers
import vllm_on_cpu
import vllm_ranks
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, CrossAttention, EncoderOnlyAttention
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata

import rapt
from rapt.integrations.vllm import context_parallel
from rapt.integrations.vllm.attention import RaptImpl
from rapt.integrations.vllm.backend import RaptBackend

PAGE_SIZE, PAGES, WIDTH = 16, 49, 12
GEOMETRY = calls.Geometry(4, 2, 32, dtype=torch.float32)
RANK = GEOMETRY._replace(heads=2, kv_heads=1)
MIXED = [(1, 70), (30, 30), (3, 17), (12, 150)]
NAMES = (f"extra.{number}.attn" for number in itertools.count())


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=64)).save_pretrained(path)
    with vllm_on_cpu.engine(path) as llm, set_current_vllm_config(llm.llm_engine.vllm_config):
        yield llm.llm_engine.vllm_config


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


class Layer:
    """With its builder, and a cache whose axes are stored in the given order."""

    def __init__(self, config, kind=Attention, geometry=GEOMETRY, cache_dtype="auto", order=(0, 2, 1, 3), **options):
        self.config, self.name, (heads, kv_heads, dim, _, dtype) = config, next(NAMES), geometry
        cache_config = copy.copy(config.cache_config)
        cache_config.cache_dtype = cache_dtype
        with default_dtype(dtype):
            self.module = kind(
                heads, dim, dim**-0.5, num_kv_heads=kv_heads, cache_config=cache_config, prefix=self.name, **options
            )
        stored = dtype if cache_dtype == "auto" else torch.uint8
        spec = vllm_on_cpu.cache_spec(block_size=PAGE_SIZE, num_kv_heads=kv_heads, head_size=dim, dtype=stored)
        self.builder = self.module.attn_backend.get_builder_cls()(spec, [self.name], config, torch.device("cpu"))
        shape = PAGES, kv_heads, PAGE_SIZE, 2 * dim
        self.module.kv_cache = torch.empty_permuted(shape, order, dtype=stored).fill_(3)
        self.table = (1 + torch.randperm(PAGES - 1, dtype=torch.int32)).view(-1, WIDTH)

    def slots(self, spans):
        places = [(row, at) for row, span in enumerate(spans) for at in span]
        return torch.tensor(
            [self.table[row, at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for row, at in places]
        ).long()

    def metadata(self, lengths, padding=0, **fields):
        """`padding` adds empty requests and unused tokens, as a graph has."""
        counts, lens = (torch.tensor([*own, *[0] * padding], dtype=torch.int32) for own in zip(*lengths, strict=True))
        offsets = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
        slots = torch.cat([self.slots([range(keys - new, keys) for new, keys in lengths]), torch.full((padding,), -1)])
        table = torch.cat([self.table[: len(lengths)], self.table.new_zeros(padding, WIDTH)])
        sizes = len(lens), len(slots), int(counts.max()), int(lens.max())
        common = CommonAttentionMetadata(
            offsets, offsets, lens, *sizes, table, slots, seq_lens_cpu_upper_bound=lens, **fields
        )
        return self.builder.build(0, common)

    def forward(self, metadata, q, k, v):
        with set_forward_context({self.name: metadata}, self.config, slot_mapping={self.name: metadata.slot_mapping}):
            return self.module(*(x if x is None else x.flatten(1) for x in (q, k, v))).view(q.shape)

    def step(self, sequences, padding=0, **fields):
        """Caches the older keys, then runs the new tokens. Returns each request's output."""
        older = [(k[: len(k) - len(q)], v[: len(k) - len(q)]) for q, k, v in sequences]
        slots = self.slots([range(len(k)) for k, _ in older])
        rows = (torch.cat(own) for own in zip(*older, strict=True))
        self.module.impl.do_kv_cache_update(self.module, *rows, self.module.kv_cache, slots)
        metadata = self.metadata([(len(q), len(k)) for q, k, _ in sequences], padding, **fields)
        new = [(q, k[-len(q) :], v[-len(q) :]) for q, k, v in sequences]
        # Piecewise graphs pad the tensors further than the metadata says.
        tensors = [
            torch.cat([*own, own[0].new_full((padding + 2, *own[0].shape[1:]), torch.nan)])
            for own in zip(*new, strict=True)
        ]
        counts = [len(q) for q, _, _ in sequences]
        return self.forward(metadata, *tensors)[: sum(counts)].split(counts)


def sequences(lengths=MIXED, geometry=GEOMETRY):
    return calls.random_sequences(lengths, "cpu", geometry)


def assert_all_match(outs, requests, **options):
    for out, (q, k, v) in zip(outs, requests, strict=True):
        oracle.assert_matches(out, None, q, k, v, **options)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 1, 2, 3)], ids=["NHD", "HND"])
@pytest.mark.parametrize("lengths", [MIXED, [(1, 70), (1, 1)], [(3, 70), (3, 19)]], ids=["mixed", "decode", "drafts"])
def test_a_padded_step_with_sinks_in_a_window(config, order, lengths):
    sinks, requests = torch.randn(4) + 2, sequences(lengths)
    layer = Layer(config, order=order, sinks=sinks, per_layer_sliding_window=16)
    assert_all_match(layer.step(requests, padding=2), requests, causal=True, window=(15, 0), sinks=sinks)


@pytest.mark.parametrize(("name", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_an_fp8_cache_with_the_layers_scales(config, name, dtype):
    layer, requests = Layer(config, cache_dtype=name), sequences()
    layer.module._k_scale, layer.module._v_scale = torch.tensor(0.25), torch.tensor([0.5, 0.125])
    scales = 0.25, layer.module._v_scale[:, None]
    rounded = [(q, *((x / s).to(dtype).float() * s for x, s in zip(kv, scales, strict=True))) for q, *kv in requests]
    assert_all_match(layer.step(requests), rounded, causal=True)


def test_fp8_queries_are_taken_when_asked_for(config, monkeypatch):
    geometry = GEOMETRY._replace(dtype=torch.bfloat16)
    assert Layer(config, cache_dtype="fp8").module.query_quant is None
    monkeypatch.setattr(config, "additional_config", {"rapt_fp8_queries": True})
    assert Layer(config, cache_dtype="fp8_e5m2").module.query_quant is None
    layer, requests, scales = (
        Layer(config, geometry=geometry, cache_dtype="fp8"),
        sequences(MIXED, geometry),
        (4, 0.5, 2),
    )
    layer.module._q_scale, layer.module._k_scale, layer.module._v_scale = torch.tensor(scales)
    for out, request in zip(layer.step(requests), requests, strict=True):
        rounded = [(x / scale).to(calls.FP8).float() * scale for x, scale in zip(request, scales, strict=True)]
        exact = oracle.attend(*rounded, causal=True)[0]
        assert (out - exact).norm() < 0.03 * exact.norm()
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
    with pytest.raises(rapt.UnsupportedError, match="rapt_fp8_queries"):
        Layer(config, cache_dtype="fp8")


def test_causal_for_each_request_has_a_window_on_both_sides(config):
    flags, requests = torch.tensor([1, 0, 1, 0], dtype=torch.int32), sequences()
    outs = Layer(config, per_layer_sliding_window=8).step(requests, causal=flags)
    for out, request, flag in zip(outs, requests, flags, strict=True):
        oracle.assert_matches(out, None, *request, causal=bool(flag), window=(7, 7))


@pytest.mark.parametrize(("window", "is_clamped"), [(None, False), (6, False), (6, True)])
def test_an_images_tokens_see_each_other(config, window, is_clamped):
    layer = Layer(config, per_layer_sliding_window=window, mm_prefix_clamp_sliding_window=is_clamped)
    layer.module.use_mm_prefix = True
    ranges, requests = {1: [(2, 13), (20, 29)], 2: [], 3: [(5, 30), (130, 145)]}, sequences()
    outs = layer.step(requests, mm_req_doc_ranges=ranges)
    for index, (out, (q, k, v)) in enumerate(zip(outs, requests, strict=True)):
        behind = torch.arange(len(k))[:, None] - torch.arange(len(k))
        mask = (behind >= 0) & (behind < (window or len(k)))
        for first, last in ranges.get(index, ()):
            mask[first : last + 1, first : last + 1] = True
        oracle.assert_matches(out, None, q, k, v, mask=(mask & (behind < window) if is_clamped else mask)[-len(q) :])


def test_gemma_4_can_keep_a_layer_causal(config):
    layer, (request,) = Layer(config), sequences([(9, 9)])
    layer.module.use_mm_prefix = True
    metadata = layer.metadata([(9, 9)], mm_req_doc_ranges={0: [(1, 7)]})
    assert metadata.mm_prefix_range_tensor is not None
    metadata.mm_prefix_range_tensor = None  # as that model does in 0.26
    oracle.assert_matches(layer.forward(metadata, *request), None, *request, causal=True)


def test_an_encoders_window_is_on_both_sides(config):
    requests = sequences([(30, 30), (1, 1), (9, 9)])
    assert_all_match(
        Layer(config, EncoderOnlyAttention, per_layer_sliding_window=5).step(requests), requests, window=(4, 4)
    )


def test_cross_attention_writes_the_encoders_keys_once(config):
    layer, requests = Layer(config, CrossAttention), sequences([(3, 40), (3, 21)])
    encoded = torch.tensor([40, 21], dtype=torch.int32)
    fields = {"encoder_seq_lens": encoded, "encoder_seq_lens_cpu": encoded.numpy()}
    q, k, v = (torch.cat(own) for own in zip(*requests, strict=True))
    assert_all_match(layer.forward(layer.metadata([(3, 3)] * 2, **fields), q, k, v).split(3), requests)
    decoded = layer.forward(layer.metadata([(1, 4)] * 2, **fields), q[::3], None, None)
    assert_all_match(decoded.split(1), [(q[:1], k, v) for q, k, v in requests])


def test_the_invariant_mode_gives_a_token_the_same_bits_in_any_step(config, monkeypatch):
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
    layer, requests = Layer(config), sequences()
    together, (q, k, v) = layer.step(requests), requests[-1]
    assert torch.equal(together[-1][-1:], layer.step([(q[-1:], k, v)])[0])
    assert Layer(config, EncoderOnlyAttention).module.impl._options["invariant"]


def test_a_graph_for_mixed_steps_may_be_captured_on_decodes(config, monkeypatch):
    """The metadata object then meets other contents in its buffers, unseen by the host."""
    monkeypatch.setattr(config.compilation_config, "cudagraph_mode", CUDAGraphMode.FULL)
    layer, (request,) = Layer(config), sequences([(4, 4)])
    assert layer.builder.get_cudagraph_support(config, None) is AttentionCGSupport.ALWAYS
    captured, replayed = layer.metadata([(1, 9)] * 4), layer.metadata([(4, 4), (0, 0), (0, 0), (0, 0)])
    layer.forward(captured, *request)
    for name in ("query_start_loc", "seq_lens", "slot_mapping"):
        getattr(captured, name).data.copy_(getattr(replayed, name))
    oracle.assert_matches(layer.forward(captured, *request), None, *request, causal=True)


def rank_layer(config, monkeypatch, group, geometry=RANK, **options):
    def as_rank(impl, *arguments, initialise=RaptImpl.__init__, **keywords):
        impl.dcp_world_size = group.world_size
        initialise(impl, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(RaptImpl, "__init__", as_rank)
        patch.setattr(context_parallel, "get_dcp_group", lambda: group)
        return Layer(config, geometry=geometry, **options)


@pytest.mark.parametrize(
    ("interleave", "lengths"),
    [(1, [(1, 70), (3, 3), (2, 3)]), (16, [(1, 50), (1, 1), (1, 9)])],
    ids=["mixed", "decode"],
)
def test_two_ranks_share_out_a_kv_heads_keys(config, monkeypatch, interleave, lengths):
    """In each step, some request has no older key on a rank. vLLM's own kernel merges the ranks' parts."""
    monkeypatch.setattr(config.parallel_config, "cp_kv_cache_interleave_size", interleave)
    ranks, sinks, requests = vllm_ranks.Ranks(2), torch.randn(4) + 2, sequences(lengths, GEOMETRY._replace(kv_heads=1))
    requests = [(4 * q, k, v) for q, k, v in requests]
    options = [{"sinks": own, "logits_soft_cap": 9.0} for own in sinks.chunk(2)]
    layers = [rank_layer(config, monkeypatch, group, **own) for group, own in zip(ranks.groups, options, strict=True)]

    def step(rank):
        layer, module = layers[rank], layers[rank].module
        kept = [[x[torch.arange(len(x)) // interleave % 2 == rank] for x in kv] for _, *kv in requests]
        slots = layer.slots([range(len(k)) for k, _ in kept])
        module.impl.do_kv_cache_update(module, *map(torch.cat, zip(*kept, strict=True)), module.kv_cache, slots)
        # As for a draft's next step: the lengths change in place, under metadata that was built before.
        metadata = layer.metadata([(new, new) for new, _ in lengths], padding=1)
        metadata.seq_lens[:-1] = torch.tensor([keys for _, keys in lengths])
        layer.builder.update_draft_decode_metadata(metadata)
        new = [(q.chunk(2, 1)[rank], k[-len(q) :], v[-len(q) :]) for q, k, v in requests]
        q, k, v = (torch.cat([*own, torch.full_like(own[0][:1], torch.nan)]) for own in zip(*new, strict=True))
        return module.impl.forward(module, q, k, v, module.kv_cache, metadata, torch.empty_like(q))[:-1]

    outs = torch.cat(ranks.run(step), 1).split([new for new, _ in lengths])
    assert_all_match(outs, requests, causal=True, sinks=sinks, softcap=9.0, peaked=True)


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("a sliding window", {"per_layer_sliding_window": 8}),
        ("ALiBi", {"alibi_slopes": [0.5, 0.25]}),
        ("more than one KV head", {"geometry": GEOMETRY}),
    ],
)
def test_what_context_parallelism_lacks_is_refused(config, monkeypatch, reason, options):
    with pytest.raises(rapt.UnsupportedError, match=reason):
        rank_layer(config, monkeypatch, vllm_ranks.Ranks(2).groups[0], **options)


def test_what_rapt_refuses_is_refused_at_the_start(config):
    with pytest.raises(ValueError, match="sinks"):
        Layer(config, sinks=torch.zeros(3))
    with pytest.raises(ValueError, match="kv_cache_dtype not supported"):
        Layer(config, cache_dtype="int8_per_token_head")


def test_another_plugin_keeps_the_name():
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    ours = AttentionBackendEnum.CUSTOM.get_path()
    try:
        register_backend(AttentionBackendEnum.CUSTOM, "another.Backend")
        rapt.integrations.vllm.register()
        assert AttentionBackendEnum.CUSTOM.get_path() == "another.Backend"
    finally:
        register_backend(AttentionBackendEnum.CUSTOM, ours)


@pytest.mark.skipif(not vllm_on_cpu.IS_OLDEST, reason="later releases lay the cache out themselves")
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_the_cache_is_laid_out_as_vllms_own_for_kv_connectors(layout, monkeypatch):
    from vllm.v1.attention.backends import triton_attn, utils

    for module in (utils, triton_attn):
        monkeypatch.setattr(module, "get_kv_cache_layout", lambda: layout)
    theirs = triton_attn.TritonAttentionBackend
    assert RaptBackend.get_kv_cache_shape(9, 16, 2, 64) == theirs.get_kv_cache_shape(9, 16, 2, 64)
    assert all(RaptBackend.get_kv_cache_stride_order(own) == theirs.get_kv_cache_stride_order(own) for own in (0, 1))
