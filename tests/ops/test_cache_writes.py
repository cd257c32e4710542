"""`rapt.append_kv` writes each request's last rows, `rapt.write_kv` writes by slot, and neither writes more."""

import calls
import pytest
import torch
from checks import Guarded, assert_same_bits

import rapt

ERASED = 3.0


def new_rows(call):
    """The k and v of each request's new tokens, laid out as q is. Rows that no request owns hold NaN."""
    tokens = len(call.arguments["q"])
    rows = []
    for which in (1, 2):
        new = torch.cat([sequence[which][len(sequence.k) - len(sequence.q) :] for sequence in call.sequences])
        rows.append(torch.cat([new, new.new_full((tokens - len(new), *new.shape[1:]), torch.nan)]))
    return rows


def before_the_step(call, cache):
    """A copy of `cache` from which the new tokens are missing."""
    older, page_size = cache.float().cpu(), cache.shape[1]
    for pages, (q, k, _) in zip(call.arguments["page_table"].tolist(), call.sequences, strict=True):
        for position in range(len(k) - len(q), len(k)):
            older[pages[position // page_size], position % page_size] = ERASED
    return older.to(cache)


def metadata(call):
    return {name: call.arguments.get(name) for name in ("page_table", "kv_lens", "q_offsets")}


def slots(call):
    page_size, listed = call.arguments["k_cache"].shape[1], []
    for pages, (q, k, _) in zip(call.arguments["page_table"].tolist(), call.sequences, strict=True):
        listed += [pages[at // page_size] * page_size + at % page_size for at in range(len(k) - len(q), len(k))]
    return calls.ints(listed + [-1] * (len(call.arguments["q"]) - len(listed)), call.arguments["q"].device)


def assert_appends(call, expected, view=lambda cache: cache, **scales):
    for write, places in ((rapt.append_kv, metadata(call)), (rapt.write_kv, {"slots": slots(call)})):
        caches = [view(before_the_step(call, expected.arguments[name])) for name in ("k_cache", "v_cache")]
        write(*new_rows(call), *caches, **places, **scales)
        assert_same_bits(caches, [expected.arguments["k_cache"], expected.arguments["v_cache"]], write.__name__)


MIXED = [(1, 1), (37, 37), (0, 5), (3, 17), (20, 90), (0, 0)]


@pytest.mark.parametrize("page_size", [1, 16, 48])
def test_mixed_prefill_and_decode(device, page_size):
    call = calls.paged(calls.random_sequences(MIXED, device), page_size, tail=3, fill=9)
    assert_appends(call, call)


def test_decode(device):
    call = calls.paged(calls.random_sequences([(1, 1), (1, 16), (1, 17)], device), decode=True, fill=9)
    assert_appends(call, call)


def test_cache_views_and_a_value_dim_of_its_own(device):
    call = calls.paged(calls.random_sequences(MIXED, device, calls.Geometry(3, 3, 96, 40)), fill=9)
    assert_appends(call, call, view=lambda cache: cache.transpose(1, 2).contiguous().transpose(1, 2))


@pytest.mark.parametrize("per_head", [False, True])
def test_quantises_to_nearest_and_saturates(device, per_head):
    # Dividing by a power of two is exact, which leaves one right answer. 2^-8 takes many values past 448.
    k_scale, v_scale = (2.0**-8, 4.0)
    if per_head:
        k_scale, v_scale = torch.tensor([[2.0**-8, 0.5], [4.0, 2.0**-5]], device=device)
    call = calls.paged(calls.random_sequences(MIXED, device), fill=9)
    assert_appends(call, calls.quantised(call, k_scale, v_scale), k_scale=k_scale, v_scale=v_scale)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_fp16_value_is_rounded_as_pytorch_rounds_it(device, dtype):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(torch.float16).view(64, 2, 512)
    caches = torch.zeros(2, 4, 16, 2, 512, device=device).to(dtype)
    rapt.write_kv(values, values, *caches, torch.arange(64, device=device), v_scale=256.0)
    for cache, scale in zip(caches, (1, 256), strict=True):
        expected = (values.float() / scale).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
        torch.testing.assert_close(cache.flatten(0, 1).float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def test_slots_outside_the_cache_are_dropped(device, monkeypatch):
    places = torch.tensor([-1, 24, 5, -(2**40), 2**32 + 3, 23, 2**62], device=device).repeat_interleave(2)[::2]
    rows = torch.arange(1.0, 8.0, device=device).view(7, 1, 1).expand(7, 2, 16)
    caches = [Guarded.copy_of(torch.zeros(3, 8, 2, 16, device=device)) for _ in "kv"]
    rapt.write_kv(rows, rows, *(cache.tensor for cache in caches), places)
    expected = torch.zeros(24, 2, 16, device=device)
    expected[5], expected[23] = 3, 6
    assert all(cache.is_intact() and torch.equal(cache.tensor.flatten(0, 1), expected) for cache in caches)
    monkeypatch.setenv("RAPT_CHECK", "1")
    with pytest.raises(ValueError, match=r"slots\[1\] is 24.*24 rows"):
        rapt.write_kv(rows, rows, *(cache.tensor for cache in caches), places)


def test_a_latent_row_is_written_by_slot(device):
    rows, cache = torch.randn(2, 1, 576, device=device), torch.zeros(2, 4, 1, 576, device=device)
    rapt.write_kv(rows, rows[..., :512], cache, cache[..., :512], calls.ints([6, 1], device))
    assert torch.equal(cache.flatten(0, 1)[[6, 1]], rows) and cache.any(-1).sum() == 2


@pytest.mark.parametrize("places", [torch.zeros(3), torch.zeros(2, dtype=torch.int32), [0, 1, 2]])
def test_bad_slots(places):
    with pytest.raises((ValueError, TypeError), match="slots"):
        rapt.write_kv(*torch.zeros(2, 3, 1, 8), *torch.zeros(2, 2, 4, 1, 8), places)


def test_padded_request_writes_nothing(device):
    call = calls.paged(calls.random_sequences([(1, 0), (1, 0)], device), decode=True, fill=9)
    caches = [call.arguments[name].clone() for name in ("k_cache", "v_cache")]
    new = caches[0].new_ones(2, 2, 64)
    rapt.append_kv(new, new, *caches, **metadata(call))
    assert all((cache == 9).all() for cache in caches)


def test_bad_metadata_writes_nothing_outside_the_caches(device):
    call = calls.paged(calls.random_sequences([(2, 2), (20, 20)], device), fill=9)
    table, pages = call.arguments["page_table"], len(call.arguments["k_cache"])
    for fault in (
        {"page_table": torch.full_like(table, -1)},
        {"page_table": torch.full_like(table, pages)},
        {"page_table": torch.full_like(table, 2**31 - 1)},
        {"kv_lens": calls.ints([-5, 2**31 - 1], device)},
        {"kv_lens": calls.ints([1, 3], device)},
        {"q_offsets": calls.ints([-9, 30, 4], device)},
    ):
        caches = [Guarded.copy_of(call.arguments[name]) for name in ("k_cache", "v_cache")]
        rapt.append_kv(*new_rows(call), *(cache.tensor for cache in caches), **metadata(call) | fault)
        assert all(cache.is_intact() for cache in caches), fault


def test_bad_arguments():
    call = calls.paged(calls.random_sequences(MIXED, "cpu"))
    k, v = new_rows(call)
    good = {"k": k, "v": v, **{name: call.arguments[name] for name in ("k_cache", "v_cache")}, **metadata(call)}
    for name, value in (
        ("k", k[:, :1]),
        ("v", v[:-1]),
        ("v", v[..., :32]),
        ("kv_lens", good["kv_lens"][:-1]),
        ("k_scale", 0.5),
    ):
        with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
            rapt.append_kv(**good | {name: value})
