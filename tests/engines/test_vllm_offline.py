"""Which kernels vLLM's layers launch on an H100. Nothing is interpreted here, so this file has a process of its own."""

import random
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import CUDAGraphMode

from rapt.integrations._step_plans import StepPlans
from rapt.integrations.vllm import context_parallel
from rapt.integrations.vllm.attention import RaptImpl
from rapt.integrations.vllm.metadata import RaptMetadataBuilder
from rapt.integrations.vllm.mla import RaptMLAImpl, RaptMLAPrefill
from rapt.integrations.vllm.sparse_mla import RaptSparseMLABackend, RaptSparseMLAImpl, RaptSparseMLAMetadataBuilder
from rapt.integrations.vllm.startup import compile_latent_ahead
from rapt.problem.hardware import TARGETS
from rapt.runtime import compiling
from rapt.tuning.absent import absent_gpu

pytestmark = pytest.mark.offline
BF16, WIDTH, WORKSPACE = torch.bfloat16, 1024, 2**14
# Heads and KV heads of one rank, and the head dim.
RANKS = {
    "Llama 3 8B": (32, 8, 128, {}),
    "Llama 3 70B on 8": (8, 1, 128, {}),
    "Qwen 2.5 7B on 4": (7, 1, 128, {}),
    "Qwen 2.5 32B on 4": (10, 2, 128, {}),
    "Phi-3 mini": (32, 32, 96, {}),
    "Gemma 2 9B on 2": (8, 4, 256, {"sliding_window": 4096, "logits_soft_cap": 50.0}),
    "Gemma 3 27B on 4, with images": (8, 4, 128, {"sliding_window": 1024}),
    "gpt-oss on 2": (32, 4, 64, {"sliding_window": 128, "sinks": torch.zeros(32, dtype=BF16)}),
    "BERT": (12, 12, 64, {"attn_type": "encoder_only"}),
    "Llama 3 8B in FP8": (32, 8, 128, {"kv_cache_dtype": "fp8"}),
    "Llama 3 8B in FP8, queries too": (32, 8, 128, {"kv_cache_dtype": "fp8"}),
    "Llama 3 8B, invariant": (32, 8, 128, {}),
    "Qwen 3 235B on 8, with context parallelism": (8, 1, 128, {}),
}


def started(heads, kv_heads, dim, options, has_images, ranks):
    impl, one = RaptImpl(heads, dim, dim**-0.5, kv_heads, **options), torch.tensor(1.0)
    impl.dcp_world_size = ranks
    shapes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_size": dim, "head_size_v": dim}
    images = {"use_mm_prefix": has_images, "mm_prefix_clamp_sliding_window": False}
    layer = SimpleNamespace(
        impl=impl, has_sink="sinks" in options, _q_scale=one, _k_scale=one, _v_scale=one, **shapes, **images
    )
    config = SimpleNamespace(
        model_config=SimpleNamespace(
            dtype=BF16, max_model_len=16 * WIDTH, rswa_window=None, is_mm_prefix_lm=has_images
        ),
        compilation_config=SimpleNamespace(
            static_forward_context={"layer": layer}, cudagraph_mode=CUDAGraphMode.FULL_AND_PIECEWISE
        ),
        scheduler_config=SimpleNamespace(max_num_seqs=256, max_num_batched_tokens=8192),
        parallel_config=SimpleNamespace(dcp_comm_backend="ag_rs", cp_kv_cache_interleave_size=1),
        speculative_config=None,
    )
    spec = SimpleNamespace(block_size=16, dtype=torch.uint8 if "kv_cache_dtype" in options else BF16)
    return layer, RaptMetadataBuilder(spec, ["layer"], config, torch.device("cpu"))


def step_sizes(pick, most=8192):
    """Requests and tokens. `most` bounds a request's tokens, and all of them if it is large."""
    requests, longest = pick.choice([1, 2, 3, 16, 17, 100, 256]), min(pick.choice([1, 1, 2, 4, 31, 200, 8192]), most)
    return requests, requests if longest == 1 else pick.randint(requests + 1, min(requests * longest, max(most, 512)))


def common_metadata(requests, tokens, **fields):
    return SimpleNamespace(
        **{"num_reqs": requests, "num_actual_tokens": tokens, "max_query_len": tokens - requests + 1, **fields},
        max_seq_len=9000,
        query_start_loc=torch.zeros(257, dtype=torch.int32),
        seq_lens=torch.zeros(256, dtype=torch.int32),
        block_table_tensor=torch.empty(256, WIDTH, dtype=torch.int32),
        slot_mapping=torch.empty(tokens, dtype=torch.int64),
    )


def serve(layer, builder, pick):
    """A step of any size, with q, k and v as views of one projection. No tensor's contents matter."""
    builder.vllm_config.compilation_config.cudagraph_mode = pick.choice([CUDAGraphMode.FULL, CUDAGraphMode.NONE])
    ranges = {0: [(3, 258), (300, 555)][: pick.randint(0, 2)]} if layer.use_mm_prefix else None
    step = common_metadata(*step_sizes(pick), causal=layer.impl.has_cache, mm_req_doc_ranges=ranges)
    heads = layer.num_heads, layer.num_kv_heads, layer.num_kv_heads
    q, k, v = torch.empty(step.num_actual_tokens, sum(heads), layer.head_size, dtype=BF16).split(heads, 1)
    q = q.to(torch.float8_e4m3fn) if layer.impl.supports_quant_query_input else q
    cache = torch.empty(100, 16, heads[1], 2 * layer.head_size, dtype=builder.kv_cache_spec.dtype).transpose(1, 2)
    layer.impl.do_kv_cache_update(layer, k, v, cache, step.slot_mapping)
    layer.impl.forward(layer, q, k, v, cache, builder.build(0, step), torch.empty(q.shape, dtype=BF16))


def assert_compiled_ahead(start, serve, steps):
    """`serve` takes what `start` returns, and a random generator. Returns the names of the kernels that it launched."""
    pick = random.Random(0)
    # `absent_gpu` tells launches apart in one thread only.
    with mock.patch.object(compiling, "_MOST_THREADS", 1), absent_gpu(TARGETS["sm90"], lambda _: False) as launches:
        started = start()
        compiled = {launch.key for launch in launches}
        launches.clear()
        for _ in range(steps):
            serve(started, pick)
    assert launches and {launch.name for launch in launches if launch.key not in compiled} == set()
    return " ".join({launch.name for launch in launches})


@pytest.mark.parametrize("name", RANKS)
def test_serving_launches_only_kernels_that_the_start_compiled(name, monkeypatch):
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", "invariant" in name)
    monkeypatch.setattr("rapt.integrations.vllm.attention._wants_fp8_queries", lambda _: "queries" in name)
    ranks = 2 if "context" in name else 1
    group = SimpleNamespace(world_size=ranks, rank_in_group=0, all_gather=lambda q, dim: torch.cat([q] * ranks, dim))
    monkeypatch.setattr(context_parallel, "get_dcp_group", lambda: group)
    monkeypatch.setattr(context_parallel, "dcp_reduction", lambda _: own_heads)
    start = partial(started, *RANKS[name], has_images="images" in name, ranks=ranks)
    assert ".hopper." in assert_compiled_ahead(start, lambda own, pick: serve(*own, pick), 40)


def own_heads(out, lse, group, return_lse):
    """As vLLM's reduction lays them out, on the last rank."""
    return out.chunk(group.world_size, 1)[-1].contiguous(), lse.chunk(group.world_size, 1)[-1]


def latent_builder(layer, most_tokens=8192, most_requests=256, dtype=BF16, block_size=16):
    vars(layer).update(kv_lora_rank=512, head_size=576, qk_nope_head_dim=128, qk_head_dim=192, v_head_dim=128)
    config = SimpleNamespace(
        model_config=SimpleNamespace(dtype=BF16, max_model_len=16 * WIDTH),
        compilation_config=SimpleNamespace(static_forward_context={"layer": layer}),
        scheduler_config=SimpleNamespace(max_num_seqs=most_requests, max_num_batched_tokens=most_tokens),
        parallel_config=SimpleNamespace(decode_context_parallel_size=1),
    )
    spec = SimpleNamespace(block_size=block_size, head_size=576, dtype=dtype)
    return SimpleNamespace(
        vllm_config=config, kv_cache_spec=spec, device=torch.device("cpu"), chunked_prefill_workspace_size=WORKSPACE
    )


@pytest.mark.parametrize(("heads", "most_tokens", "most_requests"), [(16, 2048, 64), (32, 256, 8)])
def test_mla_prefills_only_with_kernels_that_the_start_compiled(heads, most_tokens, most_requests):
    layer = SimpleNamespace(num_heads=heads, impl=SimpleNamespace(forward_mqa=lambda *_: None, is_invariant=False))
    attend = partial(RaptMLAPrefill.attend, SimpleNamespace(scale=0.1))
    layer.prefill_backend = SimpleNamespace(attend=attend)

    def prefill(_, pick):
        causal, return_lse = pick.choice([(True, False), (True, True), (False, True)])
        tokens, bounds = pick.randint(16, most_tokens), pick.choice([2, 3, 6, 9])
        # vLLM cuts each chunk's offsets from one tensor, so they start anywhere.
        offsets = [torch.zeros(12, dtype=torch.int32)[pick.randrange(4) :][:bounds] for _ in "qk"]
        keys = tokens if causal else pick.randint(1, WORKSPACE)
        q, k, v = (torch.empty(n, heads, dim, dtype=BF16) for n, dim in [(tokens, 192), (keys, 192), (keys, 256)])
        attend(q, k, v[..., 128:], *offsets, causal=causal, return_lse=return_lse)

    builder = latent_builder(layer, most_tokens, most_requests)
    assert_compiled_ahead(partial(compile_latent_ahead, builder, ["layer"]), prefill, 200)


@pytest.mark.parametrize(("heads", "dtype", "is_invariant"), [(128, torch.float8_e4m3fn, False), (16, BF16, True)])
def test_mla_decodes_only_with_kernels_that_the_start_compiled(heads, dtype, is_invariant, monkeypatch):
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", is_invariant)
    impl = SimpleNamespace(scale=0.1, kv_lora_rank=512, is_invariant=is_invariant, need_to_return_lse_for_decode=False)
    impl.forward_mqa = partial(RaptMLAImpl.forward_mqa, impl)
    layer = SimpleNamespace(num_heads=heads, impl=impl, prefill_backend=None, _k_scale=torch.tensor(1.0))

    def decode(_, pick):
        requests, tokens = step_sizes(pick, 8192 if is_invariant else 4)
        offsets = None if tokens == requests else torch.zeros(requests + 1, dtype=torch.int32)
        table, lens = torch.empty(requests, WIDTH, dtype=torch.int32), torch.zeros(requests, dtype=torch.int32)
        q = torch.empty(tokens, heads, 512, dtype=BF16), torch.empty(tokens, heads, 192, dtype=BF16)[..., 128:]
        step = SimpleNamespace(plans=StepPlans(table, lens, q_offsets=offsets, causal=True))
        impl.forward_mqa(q, torch.empty(100, 16, 576, dtype=dtype), step, layer)

    assert_compiled_ahead(partial(compile_latent_ahead, latent_builder(layer, dtype=dtype), ["layer"]), decode, 20)


@pytest.mark.parametrize(("cache_dtype", "dtype", "width"), [("auto", BF16, 576), ("fp8_ds_mla", torch.uint8, 656)])
def test_sparse_mla_launches_only_kernels_that_the_start_compiled(cache_dtype, dtype, width):
    shapes = {"num_heads": 16, "head_size": 576, "kv_lora_rank": 512, "kv_cache_dtype": cache_dtype}
    impl = RaptSparseMLAImpl(**shapes, scale=0.1, topk_indices_buffer=torch.empty(1024, 2048, dtype=torch.int32))
    layer = SimpleNamespace(**shapes, impl=impl, attn_backend=RaptSparseMLABackend)
    like = latent_builder(layer, 1024, dtype=dtype, block_size=64)

    def attend(builder, pick):
        step = common_metadata(*step_sizes(pick, 1024))
        q = torch.empty(step.num_actual_tokens, 16, 576, dtype=BF16)
        impl.forward_mqa(q, torch.empty(100, 64, width, dtype=dtype), builder.build(0, step), layer)

    start = partial(RaptSparseMLAMetadataBuilder, like.kv_cache_spec, ["layer"], like.vllm_config, like.device)
    assert "sparse" in assert_compiled_ahead(start, attend, 20)


@pytest.mark.parametrize("extra_page_size", [None, 2])
def test_deepseek_v4_launches_only_kernels_that_the_start_compiled(extra_page_size):
    from rapt.integrations.vllm import deepseek_v4

    def pool(page_size):
        return torch.empty(100, 576 * 65, dtype=torch.uint8)[:, : page_size * 584].unflatten(1, (page_size, 1, 584))

    def attend(_, pick):
        tokens, width = step_sizes(pick, 512)[1], pick.choice([128, 512, 640, 8192])
        (q, out), lengths = torch.empty(2, tokens, 1, 64, 512, dtype=BF16), torch.empty(tokens, dtype=torch.int32)
        window, picks = (torch.empty(tokens, 1, 8192, dtype=torch.int32)[..., :own] for own in (128, width))
        shared = {"topk_length": lengths, "attn_sink": torch.empty(64)}
        kv = torch.empty(pick.randint(1, 999), 1, 512, dtype=BF16)
        deepseek_v4._prefill(q=q[:, 0], kv=kv, indices=picks.contiguous(), sm_scale=0.1, out=out[:, 0], **shared)
        if extra_page_size:
            shared |= {"extra_k_cache": pool(extra_page_size), "extra_indices_in_kvcache": picks}
            shared["extra_topk_length"] = lengths
        shared |= dict.fromkeys(("block_table", "cache_seqlens", "tile_scheduler_metadata"))
        shared |= {"head_dim_v": 512, "softmax_scale": 0.1, "is_fp8_kvcache": True}
        deepseek_v4._decode(q=q, k_cache=pool(64), indices=window.contiguous(), out=out, **shared)

    start = partial(deepseek_v4.compile_ahead, 64, BF16, torch.device("cpu"), 0.1, 64, extra_page_size)
    assert ".hopper." in assert_compiled_ahead(start, attend, 8)
