"""On Hopper the drop-ins multiply FP8 inputs as they are. Their own tests hold the widened route to the oracle."""

import calls
import flashinfer_steps
import pytest
import torch
from calls import FP8
from dropins import use_fp8_products
from flash_steps import CASES, Step

from rapt.integrations import flash_attn_3 as fa3
from rapt.integrations import vllm_flash_attn

LENGTHS = [(5, 140), (0, 4), (9, 30)]


def stored(store, device):
    arguments = store(calls.random_sequences(LENGTHS, device)).arguments
    return {name: x.to(FP8) if x.is_floating_point() else x for name, x in arguments.items()}


def descales(device):
    return {f"{name}_descale": 2.0 ** torch.randint(-1, 1, (len(LENGTHS), 2), device=device) for name in "qkv"}


def flash_varlen(device):
    tensors = map(stored(calls.varlen, device).get, ("q", "k", "v", "q_offsets", "kv_offsets"))
    return fa3.flash_attn_varlen_func(*tensors, 9, 140, causal=True, **descales(device))


def flash_cache(device):
    return fa3.flash_attn_with_kvcache(**Step(CASES["fp8"], device).arguments)[0]


def vllm_paged(device):
    given = stored(calls.paged, device)
    out = torch.empty_like(given["q"], dtype=torch.bfloat16)
    tensors = given["q"], given["k_cache"], given["v_cache"], 9, given["q_offsets"], 140, None, given["kv_lens"]
    vllm_flash_attn.flash_attn_varlen_func(
        *tensors, block_table=given["page_table"], out=out, fa_version=3, **descales(device)
    )
    return out


def flashinfer_paged(device):
    call, kind = calls.paged(calls.random_sequences(LENGTHS, device)), flashinfer_steps.PREFILL
    q, caches = flashinfer_steps.layer(call)
    wrapper = flashinfer_steps.planned(kind, call, q_data_type=FP8, o_data_type=torch.float16)
    scales = {"q_scale": 0.5, "k_scale": torch.tensor([2.0, 0.5], device=device), "v_scale": 4.0}
    return wrapper.run(q.to(FP8), tuple(cache.to(FP8) for cache in caches), **scales)


def flashinfer_ragged(device):
    given = stored(calls.varlen, device)
    wrapper = flashinfer_steps.wrapper_for("BatchPrefillWithRaggedKVCacheWrapper", device)
    wrapper.plan(given["q_offsets"], given["kv_offsets"], 4, 2, 64, q_data_type=FP8, o_data_type=torch.float16)
    return wrapper.run(*map(given.get, "qkv"), q_scale=2, k_scale=0.25, v_scale=0.5)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hopper])])
@pytest.mark.parametrize("attend", [flash_varlen, flash_cache, vllm_paged, flashinfer_paged, flashinfer_ragged])
def test_only_the_weights_rounding_tells_them_from_widened_ones(attend, where, monkeypatch):
    if where == "cpu":
        use_fp8_products(monkeypatch, True)
    torch.manual_seed(0)
    found = attend(where)
    use_fp8_products(monkeypatch, False)
    torch.manual_seed(0)
    widened = attend(where)
    assert found.dtype == widened.dtype
    assert 0.004 < (found.float() - widened).norm() / widened.float().norm() < 0.035
