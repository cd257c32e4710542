"""Which kernels vLLM's layers launch on an H100. Nothing is interpreted here, so this file has a process of its own."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from vllm.config import CUDAGraphMode

import rapt
from rapt.integrations.vllm.attention import RaptImpl
from rapt.integrations.vllm.metadata import RaptMetadataBuilder
from rapt.integrations.vllm.startup import compile_latent_ahead
from rapt.problem.hardware import TARGETS
from rapt.runtime import compiling
from rapt.tuning.absent import absent_gpu

pytestmark = pytest.mark.offline
BF16 = torch.bfloat16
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
}


def started(heads, kv_heads, dim, options, has_images):
    impl, one = RaptImpl(heads, dim, dim**-0.5, kv_heads, **options), torch.tensor(1.0)
    shapes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_size": dim, "head_size_v": dim}
    images = {"use_mm_prefix": has_images, "mm_prefix_clamp_sliding_window": False}
    layer = SimpleNamespace(impl=impl, has_sink="sinks" in options, _k_scale=one, _v_scale=one, **shapes, **images)
    config = SimpleNamespace(
        model_config=SimpleNamespace(dtype=BF16, rswa_window=None, is_mm_prefix_lm=has_images),
        compilation_config=SimpleNamespace(
            static_forward_context={"layer": layer}, cudagraph_mode=CUDAGraphMode.FULL_AND_PIECEWISE
        ),
        scheduler_config=SimpleNamespace(max_num_seqs=256, max_num_batched_tokens=8192),
        speculative_config=None,
    )
    spec = SimpleNamespace(block_size=16, dtype=torch.uint8 if "kv_cache_dtype" in options else BF16)
    return layer, RaptMetadataBuilder(spec, ["layer"], config, torch.device("cpu"))


def serve(layer, builder, pick):
    """A step of any size, with q, k and v as views of one projection. No tensor's contents matter."""
    requests, longest = pick.choice([1, 2, 3, 16, 17, 100, 256]), pick.choice([1, 1, 2, 4, 31, 200, 8192])
    tokens = requests if longest == 1 else pick.randint(requests + 1, min(requests * longest, 8192))
    heads = layer.num_heads, layer.num_kv_heads, layer.num_kv_heads
    q, k, v = torch.empty(tokens, sum(heads), layer.head_size, dtype=BF16).split(heads, 1)
    cache = torch.empty(100, 16, heads[1], 2 * layer.head_size, dtype=builder.kv_cache_spec.dtype).transpose(1, 2)
    step = SimpleNamespace(
        **{"num_reqs": requests, "num_actual_tokens": tokens, "max_query_len": longest, "max_seq_len": 9000},
        query_start_loc=torch.zeros(257, dtype=torch.int32),
        seq_lens=torch.zeros(256, dtype=torch.int32),
        block_table_tensor=torch.empty(256, 1024, dtype=torch.int32),
        slot_mapping=torch.empty(tokens, dtype=torch.int64),
        causal=layer.impl.has_cache,
        mm_req_doc_ranges={0: [(3, 258), (300, 555)][: pick.randint(0, 2)]} if layer.use_mm_prefix else None,
    )
    layer.impl.do_kv_cache_update(layer, k, v, cache, step.slot_mapping)
    layer.impl.forward(layer, q, k, v, cache, builder.build(0, step), torch.empty(q.shape, dtype=BF16))


@pytest.mark.parametrize("name", RANKS)
def test_serving_launches_only_kernels_that_the_start_compiled(name, monkeypatch):
    monkeypatch.setattr(compiling, "_MOST_THREADS", 1)  # `absent_gpu` tells launches apart in one thread only
    pick = random.Random(0)
    with absent_gpu(TARGETS["sm90"], wanted=lambda launch: False) as launches:
        layer, builder = started(*RANKS[name], has_images="images" in name)
        compiled = {launch.key for launch in launches}
        launches.clear()
        for _ in range(40):
            serve(layer, builder, pick)
    assert {launch.name for launch in launches if launch.key not in compiled} == set()
    assert any(".hopper." in launch.name for launch in launches)


@pytest.mark.parametrize(("heads", "most_tokens", "most_requests"), [(16, 2048, 64), (32, 256, 8)])
def test_mla_prefills_only_with_kernels_that_the_start_compiled(heads, most_tokens, most_requests, monkeypatch):
    monkeypatch.setattr(compiling, "_MOST_THREADS", 1)
    attend, pick, workspace = partial(rapt.varlen_attention, scale=0.1), random.Random(0), 2**14
    layer = SimpleNamespace(num_heads=heads, kv_lora_rank=512, qk_nope_head_dim=128, qk_head_dim=192, v_head_dim=128)
    layer.impl, layer.prefill_backend = SimpleNamespace(forward_mqa=lambda *_: None), SimpleNamespace(attend=attend)
    config = SimpleNamespace(
        model_config=SimpleNamespace(dtype=BF16),
        compilation_config=SimpleNamespace(static_forward_context={"layer": layer}),
        scheduler_config=SimpleNamespace(max_num_seqs=most_requests, max_num_batched_tokens=most_tokens),
        parallel_config=SimpleNamespace(decode_context_parallel_size=1),
    )
    spec = SimpleNamespace(block_size=16, head_size=576, dtype=BF16)
    builder = SimpleNamespace(vllm_config=config, kv_cache_spec=spec, device=torch.device("cpu"))
    builder.chunked_prefill_workspace_size = workspace
    with absent_gpu(TARGETS["sm90"], wanted=lambda launch: False) as launches:
        compile_latent_ahead(builder, ["layer"])
        compiled = {launch.key for launch in launches}
        launches.clear()
        for _ in range(200):
            causal, return_lse = pick.choice([(True, False), (True, True), (False, True)])
            tokens, offsets = pick.randint(16, most_tokens), torch.zeros(pick.choice([2, 3, 6, 9]), dtype=torch.int32)
            keys = tokens if causal else pick.randint(1, workspace)
            q, k, v = (torch.empty(n, heads, dim, dtype=BF16) for n, dim in [(tokens, 192), (keys, 192), (keys, 256)])
            attend(q, k, v[..., 128:], offsets, offsets, causal=causal, return_lse=return_lse)
    assert {launch.name for launch in launches if launch.key not in compiled} == set()
