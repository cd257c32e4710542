"""The FlashMLA drop-in against the fp64 oracle, and on a Hopper GPU beside the original, if that is installed."""

import importlib
import inspect
import math

import bounds
import fp8_pools
import oracle
import pytest
import torch
from checks import assert_same_bits
from offline import absent_gpu

import rapt
from rapt.integrations import flash_mla
from rapt.integrations.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

BF16 = torch.bfloat16
META = get_mla_metadata()[0]


def sinks_for(heads, device):
    """The third is so large that the keys' LSE could not be recovered from one that includes it."""
    return torch.cat((torch.tensor([math.inf, -math.inf, 40.0]), 3 + torch.randn(heads - 3))).to(device)


def lists(*shape, rows, device):
    return torch.randint(rows, shape).masked_fill(torch.rand(shape) < 0.1, -1).to(device, torch.int32)


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_token(out, lse, q, keys, sinks=None, **options):
    """`keys` is [rows, dim]."""
    tensors = q[None], keys[:, None], keys[:, None, : out.shape[-1]]
    expected = oracle.attend(*tensors, **options)[1][0].float()
    torch.testing.assert_close(lse, expected.masked_fill(expected.isinf(), math.inf), rtol=1e-3, atol=1e-3)
    if sinks is not None:
        assert not out[0].any()
        out, tensors, options = out[1:], (q[None, 1:], *tensors[1:]), options | {"sinks": sinks[1:]}
    oracle.assert_matches(out[None], None, *tensors, **options)


def prefill(device, dim=576, heads=5, width=40, cut=True):
    indices = lists(3, 1, width, rows=60, device=device)
    indices[0, 0, 1], indices[2] = 60, -1
    return {
        "q": 2 * torch.randn(3, heads, dim).to(device, BF16),
        "kv": torch.randn(60, 1, dim).to(device, BF16),
        "indices": indices,
        "sm_scale": 0.07,
        "attn_sink": sinks_for(heads, device),
        "topk_length": ints([width, 7, 3], device) if cut else None,
    }


@pytest.mark.parametrize("cut", [False, True])
def test_sparse_prefill(device, cut):
    call = prefill(device, cut=cut)
    given = call["q"].new_empty(3, 5, 512) if cut else None
    out, max_logits, lse = flash_mla_sparse_fwd(**call, out=given)
    assert given is None or out is given
    for token, listed in enumerate(call["indices"][:, 0]):
        listed = listed[: call["topk_length"][token]] if cut else listed
        q, keys = call["q"][token], call["kv"][listed[(listed >= 0) & (listed < 60)], 0]
        assert_token(out[token], lse[token], q, keys, call["attn_sink"], scale=0.07)
        scores = torch.cat((q.double() @ keys.double().T * 0.07, q.new_full((5, 1), -math.inf)), 1)
        torch.testing.assert_close(max_logits[token], scores.amax(1).float(), rtol=1e-4, atol=1e-4)


def decode(device, kv_format, heads=4, width=20, page_size=8):
    """The arguments, and the rows of each pool. V4's calls have all that V3.2's lack."""
    dim, is_v4 = fp8_pools.DIMS[kv_format], kv_format == "dsv4"

    def pool(size):
        rows = torch.randn(128, dim).to(device, BF16)
        packed, rows = fp8_pools.pool_of(rows, kv_format, size, -size * 584 % 576 if is_v4 else 656)
        return packed.unsqueeze(2).view(fp8_pools.FP8), rows

    pools = [pool(page_size), pool(2)]
    call = {"q": 2 * torch.randn(3, 2, heads, dim).to(device, BF16), "k_cache": pools[0][0], "head_dim_v": 512}
    call |= {"block_table": None, "cache_seqlens": None, "is_fp8_kvcache": True}
    call["indices"] = lists(3, 2, width, rows=128, device=device)
    if is_v4:
        call |= {
            "extra_k_cache": pools[1][0],
            "extra_indices_in_kvcache": lists(3, 2, 2 * width, rows=128, device=device),
        }
        call |= {"topk_length": ints([width, 0, 3], device), "extra_topk_length": ints([1, 0, 2 * width], device)}
        call["attn_sink"] = sinks_for(heads, device)
    return call, [rows for _, rows in pools]


@pytest.mark.parametrize("kv_format", fp8_pools.DIMS)
def test_sparse_decode(device, kv_format):
    call, pools = decode(device, kv_format)
    with bounds.enforced():
        out, lse = flash_mla_with_kvcache(**call, tile_scheduler_metadata=META)
    assert (out.shape, lse.shape) == ((3, 2, 4, 512), (3, 4, 2))
    names = ("indices", "topk_length"), ("extra_indices_in_kvcache", "extra_topk_length")
    for request, token in torch.cartesian_prod(torch.arange(3), torch.arange(2)).tolist():
        keys = []
        for rows, (name, length) in zip(pools, names, strict=True):
            if name in call:
                listed = call[name][request, token, : call[length][request] if length in call else None]
                keys.append(rows[listed[listed >= 0]])
        own = out[request, token], lse[request, :, token], call["q"][request, token]
        assert_token(*own, torch.cat(keys), call.get("attn_sink"))


def test_an_index_past_the_first_pool_does_not_reach_the_second(device):
    call, _ = decode(device, "dsv4", width=4)
    results = []
    for index in (-1, 128):
        call["indices"][0, :, 0] = index
        call["topk_length"][0] = 4 if index < 0 else 2**31 - 1
        results.append(flash_mla_with_kvcache(**call, tile_scheduler_metadata=META, enable_batch_invariant=True))
    assert_same_bits(*results, "results")


def test_sparse_decode_with_a_sink_has_the_gradients_of_sparse_attention():
    q, kv, sinks = (torch.randn(shape, requires_grad=True) for shape in ((2, 1, 3, 16), (2, 4, 1, 16), 3))
    indices = ints([[[0, 5, 2]], [[-1, -1, -1]]], "cpu")
    call = {"softmax_scale": 1.0, "indices": indices, "attn_sink": sinks}
    ours = flash_mla_with_kvcache(q, kv, None, None, 16, META, **call)[0][:, 0]
    plain = rapt.sparse_attention(q[:, 0], kv[:, :, 0], indices[:, 0], scale=1.0, sinks=sinks)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), (q, kv, sinks)) for out in (ours, plain)))
    with pytest.raises(rapt.UnsupportedError, match="out was given, but an input requires grad"):
        flash_mla_with_kvcache(q.detach(), kv.detach(), None, None, 16, META, **call, out=torch.empty_like(q))


def dense(device, tokens, heads=4, page_size=16):
    return {
        "q": 2 * torch.randn(2, tokens, heads, 576).to(device, BF16),
        "k_cache": torch.randn(6, page_size, 1, 576).to(device, BF16),
        "block_table": torch.randperm(6).view(2, 3).to(device, torch.int32),
        "cache_seqlens": ints([2 * page_size + 3, 1], device),
        "head_dim_v": 512,
        "softmax_scale": 0.07,
    }


@pytest.mark.parametrize(("tokens", "causal"), [(1, False), (2, True), (2, False)])
def test_dense_decode(device, tokens, causal):
    call = dense(device, tokens)
    given = call["q"].new_empty(2, tokens, 4, 512)
    out, lse = flash_mla_with_kvcache(**call, tile_scheduler_metadata=META, causal=causal, out=given)
    assert out is given and lse.is_contiguous()
    for request, length in enumerate(call["cache_seqlens"].tolist()):
        keys = call["k_cache"][call["block_table"][request]].flatten(0, 2)
        for token in range(tokens):
            seen = keys[: length - causal * (tokens - 1 - token)]
            assert_token(out[request, token], lse[request, :, token], call["q"][request, token], seen, scale=0.07)


def test_the_sparse_calls_compile_into_one_graph():
    def both(decoding, prefilling):
        return *flash_mla_with_kvcache(**decoding, tile_scheduler_metadata=META), *flash_mla_sparse_fwd(**prefilling)

    calls = decode("cpu", "dsv4")[0], prefill("cpu")
    assert_same_bits(torch.compile(both, fullgraph=True, backend="aot_eager")(*calls), both(*calls), "results")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"tile_scheduler_metadata": torch.zeros(1)}, TypeError, "tile_scheduler_metadata is of type Tensor"),
        ({"num_splits": torch.zeros(1)}, rapt.UnsupportedError, "num_splits was given"),
        ({"causal": True}, rapt.UnsupportedError, "causal is True"),
        ({"is_fp8_kvcache": False}, TypeError, "k_cache has dtype"),
        ({"k_cache": torch.zeros(2, 8, 1, 528, dtype=torch.uint8)}, rapt.UnsupportedError, "rows of 528 bytes"),
        ({"k_cache": torch.zeros(2, 8, 2, 584, dtype=torch.uint8)}, ValueError, "one KV head"),
        ({"extra_k_cache": None}, rapt.UnsupportedError, "extra_indices_in_kvcache was given"),
        ({"extra_indices_in_kvcache": None}, TypeError, "extra_indices_in_kvcache is"),
        ({"indices": None}, rapt.UnsupportedError, "attn_sink was given, but indices is None"),
        ({"indices": torch.zeros(6, 20, dtype=torch.int32)}, ValueError, "indices has shape"),
        ({"topk_length": torch.zeros(6, dtype=torch.int32)}, ValueError, "topk_length has shape"),
        ({"out": torch.zeros(2, 3, 4, 512, dtype=BF16).transpose(0, 1)}, ValueError, "out has strides"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=message):
        flash_mla_with_kvcache(**decode("cpu", "dsv4")[0] | {"tile_scheduler_metadata": META} | changes)


@pytest.mark.offline
@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_the_kernels_compile(target):
    calls = decode("cpu", "dsv4")[0], prefill("cpu")
    with absent_gpu(target) as launches:
        flash_mla_with_kvcache(**calls[0], tile_scheduler_metadata=META, enable_batch_invariant=True)
        flash_mla_sparse_fwd(**calls[1])
    attention = "hopper_sparse" if target == "sm90" else "sparse_forward"
    assert [launch.kernel.name for launch in launches] == ["join_kernel", attention] * 2


@pytest.fixture
def original():
    for name in ("flash_mla", "vllm.third_party.flashmla.flash_mla_interface"):
        try:
            return importlib.import_module(name)
        except ImportError:
            continue
    pytest.skip("needs FlashMLA, or vLLM's build of it")


def assert_alike(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        tolerance = 4e-2 if own.dtype == BF16 else 2e-3
        torch.testing.assert_close(own, other, rtol=tolerance, atol=tolerance)


@pytest.mark.gpu
@pytest.mark.hopper
class TestBesideTheOriginal:
    @pytest.mark.parametrize("name", ["flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"])
    def test_signature(self, original, name):
        ours, theirs = (
            [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]
            for function in (getattr(flash_mla, name), getattr(original, name))
        )
        assert ours[: len(theirs)] == theirs

    @pytest.mark.parametrize("dim", [512, 576])
    def test_sparse_prefill(self, original, dim):
        call = prefill("cuda", dim, heads=64, width=256)
        assert_alike(flash_mla_sparse_fwd(**call), original.flash_mla_sparse_fwd(**call))

    @pytest.mark.parametrize("kv_format", fp8_pools.DIMS)
    @pytest.mark.parametrize("rapt_writes", [True, False])
    def test_sparse_decode(self, original, kv_format, rapt_writes):
        """FlashMLA writes no rows: the other pool is packed as it documents, without Rapt's code."""
        call, (rows, _) = decode("cuda", kv_format, heads=64, width=128, page_size=64)
        if rapt_writes:
            pool = call["k_cache"][:, :, 0].view(torch.uint8)
            rapt.dsv4.write_rows(rows, pool, torch.randperm(len(rows), device="cuda"), kv_format=kv_format)
        theirs = original.flash_mla_with_kvcache(**call, tile_scheduler_metadata=original.get_mla_metadata()[0])
        assert_alike(flash_mla_with_kvcache(**call, tile_scheduler_metadata=META), theirs)

    @pytest.mark.parametrize("tokens", [1, 2])
    def test_dense_decode(self, original, tokens):
        call = dense("cuda", tokens, heads=128, page_size=64) | {"causal": True}
        call["cache_seqlens"][1] = 2
        theirs = original.flash_mla_with_kvcache(**call, tile_scheduler_metadata=original.get_mla_metadata()[0])
        assert_alike(flash_mla_with_kvcache(**call, tile_scheduler_metadata=META), theirs)
