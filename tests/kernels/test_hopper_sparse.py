"""The Hopper sparse kernel over DeepSeek's FP8 rows: emulated, and on a GPU."""

import bounds
import fp8_pools
import pytest
import sparse_calls
import torch
from checks import assert_same_bits
from conftest import Backend
from fp8_pools import attend, check, random_call

from rapt.integrations.flash_mla import flash_mla_sparse_fwd
from rapt.kernels.passes import sparse_split

# Few forms, since each is a kernel to compile.
STORAGE = {
    "dsv4": {"page_size": 8, "padding": 48, "extra": 2},
    "dsv32": {"page_size": 3, "padding": 16, "ragged": False, "powers_of_two": False, "index_dtype": torch.int64},
}
each_format = pytest.mark.parametrize("kv_format", STORAGE)


@pytest.fixture
def sparse(hopper):
    with bounds.enforced():
        yield hopper._replace(name="hopper")


def calls_of(backend, lengths, kv_format, **sizes):
    sizes = {"heads": 70, "dtype": torch.bfloat16} | sizes if backend.on_gpu else {"heads": 3, "dtype": torch.float16}
    calls = random_call(lengths, backend.device, kv_format, **STORAGE[kv_format], **sizes)
    sinks = torch.randn(sizes["heads"], device=backend.device)
    return [call.replace(v_dim=512, sinks=sinks) for call in calls]


@each_format
def test_several_tokens_a_worker(sparse, kv_format):
    check(sparse, calls_of(sparse, [70, 0, 3, 64, 1] + [130, 65, 0] * 70 * sparse.on_gpu, kv_format))


@pytest.mark.parametrize("lengths", [[5], [5, 9], [5, 9, 0, 70]])
def test_the_first_two_blocks(sparse, lengths, monkeypatch):
    """Their codes are copied before any is summed. A worker may have no more, and they may be of two tokens."""
    monkeypatch.setattr(sparse_split, "share_out", lambda *_: (1, 0))
    check(sparse, calls_of(sparse, lengths, "dsv4"))


def test_a_split_peaked_list(sparse):
    check(sparse, calls_of(sparse, [3, 5000 if sparse.on_gpu else 600], "dsv4"), scale=0.4)


@pytest.mark.gpu
@pytest.mark.hopper
class TestOnTheCard:
    @pytest.fixture
    def sparse(self):
        return Backend("hopper", torch.device("cuda"))

    def test_fp16_queries_and_a_soft_cap(self, sparse):
        check(sparse, calls_of(sparse, [200, 0, 3], "dsv32", dtype=torch.float16), softcap=5.0)

    @each_format
    def test_every_code_under_extreme_scales(self, sparse, kv_format):
        """A token with one row, and no sink to speak of, returns that row."""
        call, _ = calls_of(sparse, [1] * 72, kv_format)
        groups, scales, rope = fp8_pools.quantise(torch.randn(72, fp8_pools.DIMS[kv_format]), kv_format)
        codes = torch.arange(groups.numel()).remainder(255).view(groups.shape)
        groups = codes.masked_fill(codes == 127, 0).byte().view(fp8_pools.FP8)
        scales = (torch.rand(scales.shape) * 200 - 100).exp2()
        scales = scales.log2().round().exp2() if kv_format == "dsv4" else scales
        storage = STORAGE[kv_format]
        kv = fp8_pools.pack(groups.cuda(), scales.cuda(), rope.cuda(), kv_format, storage["page_size"], 16)
        order = torch.arange(73, dtype=call.arguments["indices"].dtype, device="cuda")
        lists = (
            {"indices": order[:72], "offsets": order} if "offsets" in call.arguments else {"indices": order[:72, None]}
        )
        quiet = {"q": call.arguments["q"] * 0, "sinks": call.arguments["sinks"] - 1000}
        out, _ = attend(call, "hopper", kv=kv, **lists, **quiet)
        rows = fp8_pools.dequantise(groups, scales, rope)[:, None, :512].bfloat16()
        assert out.cpu().equal(rows.expand_as(out))

    @each_format
    def test_bad_indices_name_no_row(self, sparse, kv_format):
        call, _ = calls_of(sparse, [99], kv_format)
        indices = call.arguments["indices"]
        bad = indices.new_tensor([96, -7, torch.iinfo(indices.dtype).max, torch.iinfo(indices.dtype).min])
        results = []
        for entries in (bad, -1):
            indices[..., 60:64] = entries
            results.append(attend(call, "hopper"))
        assert_same_bits(*results, "results")

    def test_invariance(self, sparse):
        call, _ = calls_of(sparse, [3000, 5, 150], "dsv4")
        together, offsets = attend(call, "hopper", invariant=True), call.arguments["offsets"]
        for token in range(3):
            own = {"q": call.arguments["q"][token : token + 1], "offsets": offsets[token : token + 2].clone()}
            alone = attend(call, "hopper", invariant=True, **own)
            assert_same_bits(alone, [result[token : token + 1] for result in together], f"token {token}")


def test_key_stats(sparse):
    """FlashMLA's prefill returns each head's largest score, and its LSE without the sink."""
    sizes = {"heads": 70, "dtype": torch.bfloat16} if sparse.on_gpu else {"heads": 3}
    call = sparse_calls.random_call([130, 0, 2], sparse.device, dim=512, ragged=False, **sizes)
    q, kv, indices = (call.arguments[name] for name in ("q", "kv", "indices"))
    sinks = 30 + torch.randn(sizes["heads"], device=sparse.device)
    out, largest, lse = flash_mla_sparse_fwd(q, kv[:, None], indices[:, None], 0.1, attn_sink=sinks)
    scores = (q.double() @ kv[indices].double().mT * 0.1).masked_fill(indices[:, None] < 0, -torch.inf)
    torch.testing.assert_close(largest, scores.amax(2).float(), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(lse, scores.logsumexp(2).float().nan_to_num(neginf=torch.inf), rtol=1e-4, atol=1e-4)
    assert out.equal(attend(call, "hopper", scale=0.1, sinks=sinks, invariant=True)[0])
