"""Up to a million keys at page size 16, from a pool of few pages that the table names again and again."""

import math

import calls
import oracle
import pytest
import torch
from checks import run

import rapt

pytestmark = pytest.mark.gpu

PAGE_SIZE = 16
STRETCHES = NEEDLES = 64


def haystack(keys, device):
    """Returns a decode call of one request, and its right output and LSE.

    Page p's values are 1 in column p and 0 elsewhere, so that column of the output is the weight of that page. The
    first pages fill one stretch of the table each. The others are needles, named once and with scores that give each
    as much weight as a stretch: one table entry missed, repeated or misplaced then shows.
    """
    heads, kv_heads, dim, _, dtype = calls.SERVING
    entries = keys // PAGE_SIZE
    table = torch.arange(entries) * STRETCHES // entries
    powers_of_2 = [2**bit + step for bit in range(5, entries.bit_length() - 1) for step in (-1, 0)]
    places = list(dict.fromkeys([0, entries - 1, *powers_of_2, *torch.randperm(entries)[:NEEDLES].tolist()]))[:NEEDLES]
    table[places] = STRETCHES + torch.arange(NEEDLES)

    q = torch.zeros(1, heads, dim, dtype=dtype, device=device)
    q[..., 0] = dim**0.5
    k_cache, v_cache = torch.zeros(2, STRETCHES + NEEDLES, PAGE_SIZE, kv_heads, dim, dtype=dtype, device=device)
    k_cache[STRETCHES:, :, :, 0] = math.log(entries / STRETCHES) + torch.randn(NEEDLES, 1, kv_heads, device=device)
    v_cache[:] = torch.eye(dim, device=device)[:, None, None]

    repeats = table.bincount().repeat_interleave(PAGE_SIZE).to(device)
    expected = oracle.attend(q, k_cache.flatten(0, 1), v_cache.flatten(0, 1), bias=repeats.double().log())
    arguments = {"q": q, "k_cache": k_cache, "v_cache": v_cache}
    arguments |= {"page_table": table.int().to(device)[None], "kv_lens": calls.ints([keys], device)}
    return calls.Call(rapt.paged_attention, arguments, [], []), expected


@pytest.mark.parametrize("keys", [128_000, 262_144, 524_288, 1_048_576])
def test_split_many_ways_and_not_at_all(gpu_backend, keys):
    call, (expected, expected_lse) = haystack(keys, gpu_backend.device)
    processors = torch.cuda.get_device_properties(gpu_backend.device).multi_processor_count
    # One request is split among all workers. With a whole number of equal tiles for each worker nothing is, whether
    # a processor holds one worker or up to four.
    for requests in (1, *(workers * processors // calls.SERVING.kv_heads for workers in (1, 3, 4))):
        many = {name: call.arguments[name].repeat_interleave(requests, 0) for name in ("q", "page_table", "kv_lens")}
        out, lse = run(gpu_backend, call.replace(**many), causal=True)
        torch.testing.assert_close(out.double(), expected.expand_as(out), rtol=2 * torch.finfo(out.dtype).eps, atol=0)
        torch.testing.assert_close(lse.double(), expected_lse.expand_as(lse), rtol=oracle.LSE_TOLERANCE, atol=0)
