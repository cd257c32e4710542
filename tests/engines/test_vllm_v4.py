"""vLLM's DeepSeek-V4 layer from its queries to its output, with its own metadata and list kernels. The rest is CUDA."""

import itertools
from types import SimpleNamespace

import fp8_pools
import oracle
import pytest
import torch
import vllm_on_cpu
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import MLAAttentionSpec

import rapt
import rapt.integrations.vllm

HEADS, WINDOW, TOPK, SCALE = 4, 8, 128, 0.2
SPEC = {"block_size": 64, "num_kv_heads": 1, "head_size": 512, "dtype": torch.uint8}


def layer_class(backend, model="deepseek_v4"):
    rapt.integrations.vllm.register()
    module = __import__(f"vllm.models.{model}.nvidia.model", fromlist=["*"])
    return module._select_dsv4_attn_cls(SimpleNamespace(attention_config=SimpleNamespace(backend=backend)))


def test_only_an_engine_that_selects_rapt_gets_it(monkeypatch):
    ours = layer_class(AttentionBackendEnum.CUSTOM)
    from vllm.models.deepseek_v4.nvidia import flashmla
    from vllm.v1.attention.ops.flashmla import flash_mla_with_kvcache

    theirs = flashmla.DeepseekV4FlashMLAAttention
    assert ours is not theirs and issubclass(ours, theirs)
    assert layer_class(None) is layer_class(AttentionBackendEnum.FLASHMLA_SPARSE) is theirs
    assert theirs._forward_decode.__globals__["flash_mla_with_kvcache"] is flash_mla_with_kvcache
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
    with pytest.raises(rapt.UnsupportedError, match="not batch-invariant"):
        layer_class(AttentionBackendEnum.CUSTOM)
    monkeypatch.setattr("vllm.__version__", "0.31.0")
    assert layer_class(None) is theirs
    with pytest.raises(rapt.UnsupportedError, match=r"0\.31\.0"):
        layer_class(AttentionBackendEnum.CUSTOM)


@pytest.mark.skipif(vllm_on_cpu.IS_OLDEST, reason="it has no such model")
def test_v41_is_refused():
    with pytest.raises(rapt.UnsupportedError, match=r"V4\.1"):
        layer_class(AttentionBackendEnum.CUSTOM, "deepseek_v41")


def pool(requests):
    """Of one page for each request, in another order and padded. Returns it, its table and each request's rows."""
    table = torch.randperm(requests, dtype=torch.int32)[:, None]
    cache, rows = fp8_pools.pool_of(torch.randn(requests * 64, 512).bfloat16(), "dsv4", 64, padding=64)
    return cache, table, rows.unflatten(0, (requests, 64))[table[:, 0]]


@pytest.mark.parametrize("ratio", [1, 4])
def test_a_mixed_step(ratio, monkeypatch):
    kind = layer_class(AttentionBackendEnum.CUSTOM)
    from vllm.v1.attention.backends.mla import sparse_swa
    from vllm.v1.worker import workspace

    monkeypatch.setattr(sparse_swa, "get_mla_metadata", lambda: (object(), None))
    monkeypatch.setattr(workspace, "_manager", workspace.WorkspaceManager(torch.device("cpu")))
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    lengths = [(1, 50), (1, 2), (4, 14)]
    (window, window_table, window_rows), (entries, table, entry_rows) = pool(3), pool(3)
    model = SimpleNamespace(sliding_window=WINDOW, compress_ratios=[ratio])
    config = SimpleNamespace(
        model_config=SimpleNamespace(hf_config=model, max_model_len=64),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=8, max_num_seqs=4),
        speculative_config=None,
    )
    builder = sparse_swa.DeepseekSparseSWAMetadataBuilder(MLAAttentionSpec(**SPEC), [], config, torch.device("cpu"))
    offsets = torch.tensor([0, *itertools.accumulate(new for new, _ in lengths)], dtype=torch.int32)
    lens = torch.tensor([keys for _, keys in lengths], dtype=torch.int32)
    places = [(request, at) for request, (new, keys) in enumerate(lengths) for at in range(keys - new, keys)]
    slots = torch.tensor([window_table[request, 0] * 64 + at for request, at in places]).long()
    step = CommonAttentionMetadata(
        offsets, offsets, lens, 3, 6, 4, 50, window_table, slots, seq_lens_cpu_upper_bound=lens
    )
    picks = torch.full((8, TOPK), -1, dtype=torch.int32)
    for own, (_, at) in zip(picks, places, strict=False):
        own[: (at + 1) // 4] = torch.randperm((at + 1) // 4)

    layer = kind.__new__(kind)
    vars(layer).update(prefix="layer", compress_ratio=ratio, window_size=WINDOW, scale=SCALE, max_image_tokens=0)
    vars(layer).update(max_model_len=64, max_num_batched_tokens=8, kv_cache=entries, topk_indices_buffer=picks)
    sinks = torch.tensor([3.0, 0.0, 6.0, -torch.inf])  # as vLLM pads them
    vars(layer).update(attn_sink=sinks, swa_cache_layer=SimpleNamespace(prefix="swa", kv_cache=window, block_size=64))
    metadata = {"swa": builder.build(0, step)}
    if ratio > 1:
        metadata["layer"] = SimpleNamespace(block_size=256, block_table=table)
    q, out = torch.randn(2, 6, HEADS, 512).bfloat16()
    for own in None, metadata:  # as the engine starts, and then serves
        monkeypatch.setattr("vllm.forward_context._forward_context", SimpleNamespace(attn_metadata=own))
        layer.forward_mqa(q, None, torch.tensor([at for _, at in places]), out)

    for own_out, own_q, (request, at) in zip(out[:, None], q[:, None], places, strict=True):
        seen = (
            window_rows[request, max(at + 1 - WINDOW, 0) : at + 1],
            entry_rows[request, : (at + 1) // 4 * (ratio > 1)],
        )
        rows = torch.cat(seen)[:, None]
        oracle.assert_matches(own_out, None, own_q, rows, rows, scale=SCALE, sinks=sinks)
