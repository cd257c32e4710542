"""Sizes at which a 32-bit offset wraps or a grid axis overflows."""

import calls
import pytest
import torch
from calls import SERVING
from checks import assert_rows_are, check, run

import rapt

pytestmark = pytest.mark.gpu

# With --dist loadgroup these run in one process, one after another.
large = pytest.mark.xdist_group("large")


@pytest.fixture(autouse=True)
def _give_memory_back():
    yield
    torch.cuda.empty_cache()


@large
def test_pages_past_2_to_the_31(gpu_backend):
    """Each cache has 4.3 GiB. The pages lie at byte 2^31, at element 2^31, and at the end."""
    device = gpu_backend.device
    k_cache, v_cache = (torch.zeros(140000, 16, 8, 128, dtype=torch.bfloat16, device=device) for _ in "kv")
    table, kv_lens = calls.ints([[65536, 0], [131072, 0], [139999, 0]], device), calls.ints([16] * 3, device)
    for value, page in enumerate(table[:, 0].tolist(), start=1):
        v_cache[page] = value
    arguments = {"k_cache": k_cache, "v_cache": v_cache, "page_table": table, "kv_lens": kv_lens}
    call = calls.Call(rapt.paged_attention, {"q": k_cache.new_zeros(3, 32, 128), **arguments}, [], [])
    assert_rows_are(run(gpu_backend, call, causal=True)[0], [1, 2, 3])

    new = k_cache.new_full((3, 8, 128), 19)
    rapt.append_kv(new, new, **arguments)
    assert_rows_are(run(gpu_backend, call, causal=True)[0], [(15 * value + 19) / 16 for value in (1, 2, 3)])


@large
def test_batch_entries_past_2_to_the_31(gpu_backend):
    """Small views, whose strides fit int32 while their last entry's offset does not."""
    call = calls.dense(calls.random_sequences([(144, 144)] * 3, gpu_backend.device, SERVING))
    storage = call.arguments["q"].new_empty(2**31 + 2**22)
    views = {}
    for index, (name, like) in enumerate((("q", "q"), ("k", "k"), ("v", "v"), ("out", "q"))):
        tensor = call.arguments[like]
        views[name] = storage.as_strided(tensor.shape, (2**30, *tensor.stride()[1:]), index * 2**20).copy_(tensor)
    out = views.pop("out").fill_(torch.nan)
    check(gpu_backend, call.replace(**views), causal=True, out=out)


@large
def test_packed_tokens_past_2_to_the_31(gpu_backend):
    call = calls.varlen(calls.random_sequences([(200, 200), (100, 100)], gpu_backend.device))
    storage = call.arguments["q"].new_empty(300, 2**23)
    views = {}
    for index, (name, like) in enumerate((("q", "q"), ("k", "k"), ("v", "v"), ("out", "q"))):
        tensor = call.arguments[like]
        views[name] = storage.as_strided(tensor.shape, (2**23, *tensor.stride()[1:]), index * 2**12).copy_(tensor)
    out = views.pop("out").fill_(torch.nan)
    check(gpu_backend, call.replace(**views), causal=True, out=out)


@pytest.mark.parametrize("kind", ["dense", "varlen", "paged"])
@pytest.mark.parametrize(("batch", "kv_heads"), [(65537, 2), (8193, 8)])
def test_more_requests_or_heads_than_a_grid_s_later_axes_hold(gpu_backend, kind, batch, kv_heads):
    device = gpu_backend.device
    values = torch.arange(batch, device=device) % 251
    q = torch.zeros(batch, 2 * kv_heads, 64, dtype=torch.float16, device=device)
    v = values.half()[:, None, None].repeat(1, kv_heads, 64)
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=device)
    if kind == "dense":
        fn, arguments = rapt.attention, {"q": q[:, None], "k": v[:, None], "v": v[:, None]}
    elif kind == "varlen":
        fn, arguments = rapt.varlen_attention, {"q": q, "k": v, "v": v, "q_offsets": offsets, "kv_offsets": offsets}
    else:
        cache = v[:251, None].repeat(1, 16, 1, 1)
        fn, arguments = rapt.paged_attention, {"q": q, "k_cache": cache, "v_cache": cache}
        arguments |= {"page_table": values.int()[:, None], "kv_lens": torch.ones_like(offsets[1:])}
    out, lse = run(gpu_backend, calls.Call(fn, arguments, [], []), causal=True)
    assert_rows_are(out, values)
    assert_rows_are(lse, 0)


def test_append_and_merge_for_65537_requests():
    values = torch.arange(65537, device="cuda") % 251
    rows = values.half()[:, None, None].repeat(1, 2, 64)
    caches = rows.new_zeros(2, len(rows), 1, 2, 64).unbind()
    table = torch.arange(len(rows), dtype=torch.int32, device="cuda")[:, None]
    rapt.append_kv(rows, 3 * rows, *caches, table, torch.ones_like(table[:, 0]))
    out, _ = rapt.merge(caches, [torch.zeros(len(rows), 1, 2, device="cuda")] * 2)
    assert_rows_are(out, 2 * values)
