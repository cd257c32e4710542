"""Rapt as PyTorch's flash attention. On a CPU the same kernels are registered for that device's dispatch key."""

import inspect
import itertools
from typing import NamedTuple

import oracle
import pytest
import torch
from torch.nn import attention, functional
from torch.nn.attention import varlen
from torch.nn.attention.varlen import AuxRequest, varlen_attn

import rapt
from rapt.integrations.pytorch import flash_ops, varlen_ops
from rapt.ops.unpaged import ATTENTION

aten = torch.ops.aten
Q_OFFSETS, KV_OFFSETS = [0, 5, 5, 14], [0, 8, 11, 20]
IS_NEWER = "block_table" in inspect.signature(varlen_attn).parameters
GROUPED = {"enable_gqa": True} if IS_NEWER else {}


class Active(NamedTuple):
    device: str
    dtype: torch.dtype
    ran: list

    def random(self, *shape):
        return torch.randn(shape, device=self.device, dtype=self.dtype, requires_grad=True)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def packed(self):
        return self.random(14, 4, 64), self.random(20, 2, 64), self.random(20, 2, 64)

    def dense(self, queries=9, keys=12):
        """Each is [batch, heads, tokens, dim], stored token by token."""
        return [self.random(2, *axes, 64).transpose(1, 2) for axes in ((queries, 4), (keys, 2), (keys, 2))]


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cpu", id="interpreted", marks=pytest.mark.interpreter),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def anywhere(request, monkeypatch):
    yield from activate(request.param, monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def active(request, monkeypatch):
    yield from activate(request.param, monkeypatch)


def activate(device, monkeypatch):
    ran = []

    def noting(name, run):
        return lambda *arguments: ran.append(name) or run(*arguments)

    for name, operation in (("forward", ATTENTION), ("backward", ATTENTION.backward)):
        monkeypatch.setattr(operation, "run", noting(name, operation.run))
    if device == "cpu":
        override = flash_ops.Override("CPU")
        yield Active(device, torch.float32, ran)
        override.remove()
    else:
        rapt.integrations.pytorch.register()
        attention.activate_flash_attention_impl("rapt")
        yield Active(device, torch.float16, ran)
        attention.restore_flash_attention_impl()


def assert_near(got, exact):
    for x, y in zip(got, exact, strict=True):
        assert x.shape == y.shape
        assert (x.double() - y).norm() <= (1e-5 if got[0].dtype == torch.float32 else 3e-3) * y.norm()


def doubles(tensors):
    return [x.detach().double().requires_grad_() for x in tensors]


def exact_dense(q, k, v, **options):
    """In and out [batch, heads, tokens, dim], with an LSE of [batch, heads, tokens]."""
    results = [oracle.attend(*(x.transpose(0, 1) for x in entry), **options) for entry in zip(q, k, v, strict=True)]
    return [torch.stack(part).transpose(1, 2) for part in zip(*results, strict=True)]


def exact_packed(q, k, v, kv_lens=None, **options):
    """The LSE is [heads, tokens]."""
    results = []
    for index, (rows, keys) in enumerate(zip(*map(itertools.pairwise, (Q_OFFSETS, KV_OFFSETS)), strict=True)):
        used = slice(keys[0], keys[1] if kv_lens is None else keys[0] + kv_lens[index])
        results.append(oracle.attend(q[slice(*rows)], k[used], v[used], **options))
    out, lse = (torch.cat(part) for part in zip(*results, strict=True))
    return out, lse.T


def check_both_passes(results, tensors, exact, **options):
    inputs = doubles(tensors)
    expected = exact(*inputs, **options)
    grad = torch.randn_like(results[0])
    assert_near(results, expected[: len(results)])
    assert_near(torch.autograd.grad(results[0], tensors, grad), torch.autograd.grad(expected[0], inputs, grad.double()))


def test_registering_changes_nothing_until_it_is_activated():
    def overridden():
        dumps = [torch._C._dispatch_dump(f"aten::{name}") for name in flash_ops.KERNELS if hasattr(aten, name)]
        return [any(line.startswith("CUDA:") and "flash_ops" in line for line in d.splitlines()) for d in dumps]

    rapt.integrations.pytorch.register()
    assert "rapt" in attention.list_flash_attention_impls() and not any(overridden())
    attention.activate_flash_attention_impl("rapt")
    try:
        assert attention.current_flash_attention_impl() == "rapt" and len(overridden()) >= 4 and all(overridden())
    finally:
        attention.restore_flash_attention_impl()
    assert not any(overridden())


@pytest.mark.parametrize("causal", [False, True])
def test_the_sdpa_operator_is_causal_bottom_right(active, causal):
    tensors = active.dense()
    results = aten._scaled_dot_product_flash_attention(*tensors, is_causal=causal, scale=0.2)
    assert results[4:6] == (9, 12)
    check_both_passes(results[:2], tensors, exact_dense, causal=causal, scale=0.2)
    assert active.ran == ["forward", "backward"]


def test_the_dense_operator_takes_a_window(active):
    tensors = active.dense()
    arguments = *(x.transpose(1, 2) for x in tensors), None, None, 9, 12, 0.0, False, False
    out, lse, *_ = aten._flash_attention_forward(*arguments, window_size_left=3, window_size_right=1)
    check_both_passes((out.transpose(1, 2), lse), tensors, exact_dense, window=(3, 1))


def run_varlen(active, window):
    tensors, offsets = active.packed(), (active.ints(Q_OFFSETS), active.ints(KV_OFFSETS))
    options = {"window_size": window, "scale": 0.2, "return_aux": AuxRequest(lse=True), **GROUPED}
    results = varlen_attn(*tensors, *offsets, 9, 9, **options)
    check_both_passes(results, tensors, exact_packed, window=window, scale=0.2)
    assert active.ran == ["forward", "backward"]


def test_varlen_attn_causal(anywhere):
    run_varlen(anywhere, (-1, 0))


@pytest.mark.parametrize("window", [(-1, -1), (2, 0), (1, 2)])
def test_varlen_attn_with_other_windows(active, window):
    run_varlen(active, window)


def test_varlen_attn_runs_rapt_where_pytorch_would_pick_cudnn(active, monkeypatch, caplog):
    for name in ("_should_use_cudnn", "_can_use_cudnn"):  # before torch 2.14 the first says no, and is alone
        monkeypatch.setattr(varlen, name, lambda *_: True, raising=False)
    with caplog.at_level("INFO", varlen.log.name):
        monkeypatch.setattr(varlen.log, "handlers", [caplog.handler])
        run_varlen(active, (-1, -1))
    assert "backend for varlen_attn" not in caplog.text  # PyTorch's kernels log their choice, and on a CPU it is flash


def test_varlen_attn_compiles(active):
    tensors, offsets = active.packed(), (active.ints(Q_OFFSETS), active.ints(KV_OFFSETS))
    attend = torch.compile(lambda *xs: varlen_attn(*xs, 9, 9, **GROUPED), fullgraph=True, backend="aot_eager")
    check_both_passes([attend(*tensors, *offsets)], tensors, exact_packed)
    assert active.ran == ["forward", "backward"]


def test_varlen_attn_refuses_a_gradient_of_its_lse():
    with pytest.raises(rapt.UnsupportedError, match="LSE has no gradient"):
        varlen_ops.varlen_backward(*[None] * 12, grad_lse=torch.ones(1))


def test_varlen_attn_keeps_its_kernels_if_ours_lack_an_argument(monkeypatch):
    assert len(varlen_ops.varlen_kernels()) == 2 + IS_NEWER
    monkeypatch.setattr(varlen_ops, "varlen_backward", lambda grad_out, query: None)
    assert varlen_ops.varlen_kernels() == {}


@pytest.mark.skipif(not IS_NEWER, reason="needs a newer torch than 2.11")
@torch.no_grad()
def test_varlen_attn_over_pages_and_into_a_buffer(active):
    q, k, v = active.packed()
    lens, table = active.ints(KV_OFFSETS).diff(), active.ints(KV_OFFSETS[:-1])[:, None] + active.ints(range(9))
    arguments = q, k[:, None], v[:, None], active.ints(Q_OFFSETS), None, 9, 9
    options = {"seqused_k": lens, "block_table": table, "num_splits": 1, "return_aux": AuxRequest(lse=True), **GROUPED}
    out = torch.empty_like(q)
    assert_near(varlen_attn(*arguments, **options), exact_packed(q, k, v))
    assert_near((out, varlen.varlen_attn_out(out, *arguments, **options)[1]), exact_packed(q, k, v))


def test_results_are_as_the_meta_functions_promise(active):
    """A compiled graph is laid out by these, and asserts the strides."""

    def compare(op, *arguments):
        results = op(*arguments)
        fakes = op(*(torch.empty_like(x, device="meta") if torch.is_tensor(x) else x for x in arguments))
        for got, fake in zip(results, fakes, strict=True):
            if torch.is_tensor(fake):
                assert (got.shape, got.stride(), got.dtype) == (fake.shape, fake.stride(), fake.dtype)
        return results

    dense, packed = active.dense(), active.packed()
    with torch.no_grad():
        out, lse, *_, state, unused, _ = compare(aten._scaled_dot_product_flash_attention, *dense, 0.1)
        rest = None, None, 9, 12, 0.1, False, state, unused
        compare(aten._scaled_dot_product_flash_attention_backward, out, *dense, out, lse, *rest)
        for tensors, offsets in (
            ([x.contiguous().transpose(1, 2) for x in dense], (None, None)),
            (packed, (active.ints(Q_OFFSETS), active.ints(KV_OFFSETS))),
        ):
            out, lse, state, unused, _ = compare(
                aten._flash_attention_forward, *tensors, *offsets, 9, 12, 0.0, True, False
            )
            compare(aten._flash_attention_backward, out, *tensors, out, lse, *offsets, 9, 12, 0.0, True, state, unused)


def test_the_backward_pass_drops_what_the_forward_pass_did(active):
    tensors = active.dense()
    outs = []
    for attend in (
        lambda: aten._scaled_dot_product_flash_attention(*tensors, 0.3)[0],
        lambda: rapt.attention(*tensors, layout="bhsd", dropout_p=0.3),
    ):
        torch.manual_seed(5)
        outs.append(attend())
    assert not torch.equal(outs[0], aten._scaled_dot_product_flash_attention(*tensors, 0.3)[0])
    grad = torch.randn_like(outs[0])
    ours, direct = ((out, *torch.autograd.grad(out, tensors, grad)) for out in outs)
    assert_near(ours, [x.double() for x in direct])


def test_the_backward_operator_takes_a_merged_result(active):
    """As ring attention runs it: once for each part of the keys."""
    q, k, v = tensors = active.dense()
    grad = torch.randn_like(q)
    with torch.no_grad():
        parts = list(zip(k.split(7, 2), v.split(7, 2), strict=True))
        results = [aten._scaled_dot_product_flash_attention(q, *part) for part in parts]
        out, lse = rapt.merge([r[0] for r in results], [r[1] for r in results])
        shares = [
            aten._scaled_dot_product_flash_attention_backward(grad, q, *part, out, lse, *r[2:6], 0.0, False, *r[6:8])
            for part, r in zip(parts, results, strict=True)
        ]
    dq, dk, dv = zip(*shares, strict=True)
    inputs = doubles(tensors)
    assert_near(
        (sum(dq), torch.cat(dk, 2), torch.cat(dv, 2)),
        torch.autograd.grad(exact_dense(*inputs)[0], inputs, grad.double()),
    )


def test_lengths_and_slopes_are_for_inference(active):
    tensors, lens = active.packed(), [6, 0, 9]
    slopes = rapt.alibi_slopes(4, device=active.device)
    arguments = *tensors, active.ints(Q_OFFSETS), active.ints(KV_OFFSETS), 9, 9, 0.0, True, False
    with torch.no_grad():
        results = aten._flash_attention_forward(*arguments, seqused_k=active.ints(lens), alibi_slopes=slopes)
    assert_near(results[:2], exact_packed(*tensors, lens, causal=True, alibi_slopes=slopes))
    for name, value in (("seqused_k", active.ints(lens)), ("alibi_slopes", slopes)):
        with pytest.raises(rapt.UnsupportedError, match=f"{name} was given while a gradient is recorded"):
            aten._flash_attention_forward(*arguments, **{name: value})
    with pytest.raises(rapt.UnsupportedError, match="return_debug_mask"):
        aten._flash_attention_forward(*arguments[:-1], True)


@torch.no_grad()
def test_the_arguments_of_newer_releases(active):
    q, k, v = active.packed()
    q_offsets, kv_offsets = active.ints(Q_OFFSETS), active.ints(KV_OFFSETS)
    expected, rest = exact_packed(q, k, v, causal=True), (9, 9, 0.0, True, False)

    table, pools = active.ints([[2], [0], [1]]), torch.zeros(2, 3, 16, 2, 64).to(q)
    for page, (start, end) in zip((2, 0, 1), itertools.pairwise(KV_OFFSETS), strict=True):
        pools[:, page, : end - start] = torch.stack([k[start:end], v[start:end]])
    out, paged = torch.empty_like(q), {"block_table": table, "seqused_k": kv_offsets.diff(), "num_splits": 4}
    lse = flash_ops.flash_forward_into(out, q, *pools, q_offsets, None, *rest, **paged)
    assert_near((out, lse), expected)

    together = flash_ops.flash_forward(q, k, v, q_offsets, kv_offsets, *rest, num_splits=1)
    alone = flash_ops.flash_forward(q[:5], k[:8], v[:8], q_offsets[:2], kv_offsets[:2], *rest, num_splits=1)
    assert_near(together[:2], expected)
    assert torch.equal(together[0][:5], alone[0])
    with pytest.raises(rapt.UnsupportedError, match="take no dropout"):
        flash_ops.flash_forward(q, k, v, q_offsets, kv_offsets, 9, 9, 0.1, True, False, num_splits=1)


@pytest.mark.gpu
@pytest.mark.parametrize("active", ["cuda"], indirect=True)
@pytest.mark.parametrize("compiled", [False, True])
def test_sdpa_itself_runs_rapt(active, compiled):
    def attend(*tensors):
        return functional.scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True)

    tensors = active.dense(200, 200)
    with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
        out = (torch.compile(attend, fullgraph=True) if compiled else attend)(*tensors)
    check_both_passes([out], tensors, exact_dense, causal=True)
    assert active.ran == ["forward", "backward"]
