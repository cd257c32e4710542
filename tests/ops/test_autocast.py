"""Under autocast, cache writes and `explain` follow the table in docs/training.md."""

import pytest
import torch

import rapt


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("cache_dtype", [torch.float16, torch.float8_e4m3fn])
def test_latent_values_stay_a_view_of_the_keys(cache_dtype, compiled):
    k, cache = torch.randn(1, 1, 48), torch.zeros(2, 16, 1, 48, dtype=cache_dtype)
    table, lens = torch.tensor([[1]]), torch.tensor([4])

    def append(k, cache):
        with torch.autocast("cpu", torch.bfloat16):
            rapt.append_kv(k, k[..., :32], cache, cache[..., :32], table, lens)

    (torch.compile(append, backend="eager", fullgraph=True) if compiled else append)(k, cache)
    expected = torch.zeros(cache.shape)
    expected[1, 3] = (k if cache_dtype == torch.float16 else k.bfloat16()).to(cache_dtype).float()
    assert torch.equal(cache.float(), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert rapt.explain(rapt.append_kv, k, k[..., :32], cache, cache[..., :32], table, lens).workspace_bytes == 0
        with pytest.raises(ValueError, match="v has memory of its own"):
            rapt.append_kv(k, k[..., :32].clone(), cache, cache[..., :32], table, lens)


def test_keys_and_values_of_different_dtypes_both_take_the_cache_s():
    k, v, caches = torch.randn(1, 1, 8), torch.randn(1, 1, 8).bfloat16(), torch.zeros(2, 1, 1, 1, 8).half()
    with torch.autocast("cpu", torch.bfloat16):
        rapt.append_kv(k, v, *caches, torch.tensor([[0]]), torch.tensor([1]))
    assert torch.equal(caches[:, 0], torch.stack([k.half(), v.half()]))


def test_meta_tensors_are_explained_as_the_real_ones(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    q, k = torch.zeros(1, 8, 16, 128), torch.zeros(1, 8192, 2, 128)
    with torch.autocast("cpu", torch.bfloat16):
        real, meta = (rapt.explain(rapt.attention, q.to(d), k.to(d), k.to(d), target="sm90") for d in ("cpu", "meta"))
    assert meta == real and meta.pipeline.startswith("hopper.")
