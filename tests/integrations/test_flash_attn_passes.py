"""The separate forward and backward passes of both versions, called as ring attention libraries call them."""

import math

import calls
import gradients
import pytest
import torch
from calls import Geometry
from checks import assert_right, assert_same_bits

import rapt
from rapt.integrations.flash_attn import flash_attn_interface as fa2
from rapt.integrations.flash_attn_3 import flash_attn_interface as fa3

RAGGED = [(1, 1), (37, 37), (0, 5), (3, 70), (20, 9), (2, 0)]
THEIRS = {"softmax_scale": 0.1, "window_size_left": 25, "window_size_right": -1, "softcap": 9.0}
OURS = {"scale": 0.1, "causal": True, "window": (25, -1), "softcap": 9.0}
VERSION_2 = {"dropout_p": 0.0, "causal": True, "alibi_slopes": None, **THEIRS}


def layer(call):
    return tuple(call.arguments[name] for name in "qkv")


def offsets(call):
    if "layout" in call.arguments:
        return {}
    given = call.arguments
    return {
        "cu_seqlens_q": given["q_offsets"],
        "cu_seqlens_k": given["kv_offsets"],
        "max_seqlen_q": 0,
        "max_seqlen_k": 0,
    }


def forward_2(q, k, v, **given):
    forward = fa2._wrapped_flash_attn_varlen_forward if q.ndim == 3 else fa2._wrapped_flash_attn_forward
    return forward(q, k, v, **VERSION_2 | {"return_softmax": False} | given)


def backward_2(dout, q, k, v, out, lse, **given):
    backward = fa2._wrapped_flash_attn_varlen_backward if q.ndim == 3 else fa2._wrapped_flash_attn_backward
    return backward(dout, q, k, v, out, lse, **VERSION_2 | {"deterministic": False} | given)


def forward_3(q, k, v, **given):
    return fa3._flash_attn_forward(q, k, v, **THEIRS | {"causal": True} | given)


def backward_3(*tensors, **given):
    return fa3._flash_attn_backward(*tensors, **THEIRS | {"is_causal": True} | given)


def buffers(q, k, v):
    return {f"d{name}": torch.full_like(x, math.nan) for name, x in zip("qkv", (q, k, v), strict=True)}


both_versions = pytest.mark.parametrize(("forward", "backward"), [(forward_2, backward_2), (forward_3, backward_3)])


@both_versions
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("sharpness", [2.0, 30.0])
def test_both_passes_match_the_oracle(forward, backward, packed, sharpness):
    sequences = calls.random_sequences(RAGGED if packed else [(20, 9)] * 2, "cpu", sharpness=sharpness)
    call = (calls.varlen if packed else calls.dense)(sequences)
    out, their_lse, *_ = forward(*layer(call), **offsets(call))
    assert (their_lse == (math.inf if forward is forward_2 else -math.inf)).any()
    lse = their_lse.masked_fill(their_lse == math.inf, -math.inf).transpose(-1, -2)
    assert_right(call, out, lse, **OURS)
    dout, grads = torch.randn_like(out), buffers(*layer(call))
    backward(dout, *layer(call), out, their_lse, **grads, **offsets(call))
    done = gradients.Pass(out, lse, dout, None, {name[1]: grad for name, grad in grads.items()})
    gradients.assert_right(call, done, **OURS)


@both_versions
def test_parts_of_the_keys_get_their_share_of_the_gradient(forward, backward):
    q, k, v = (x.requires_grad_() for x in torch.randn(3, 2, 12, 2, 16))
    plain = {"window_size_left": -1, "softcap": 0.0}
    out = rapt.attention(q, k, v, scale=0.1)
    dout = torch.randn_like(out)
    expected = torch.autograd.grad(out, (q, k, v), dout)
    with torch.no_grad():
        halves = [slice(0, 5), slice(5, 12)]
        parts = [forward(q, k[:, keys], v[:, keys], causal=False, **plain)[:2] for keys in halves]
        out, lse = rapt.merge([part for part, _ in parts], [lse.mT for _, lse in parts])
        dq, dk, dv = torch.zeros(3, *q.shape)
        plain["causal" if backward is backward_2 else "is_causal"] = False
        for keys in halves:
            own = torch.empty_like(q)
            backward(dout, q, k[:, keys], v[:, keys], out, lse.mT, dq=own, dk=dk[:, keys], dv=dv[:, keys], **plain)
            dq += own
    torch.testing.assert_close((dq, dk, dv), expected)


def test_the_random_state_carries_dropout_to_the_backward_pass():
    q, k, v = (x.requires_grad_() for x in torch.randn(3, 2, 12, 2, 16))
    given = {"dropout_p": 0.4, "alibi_slopes": torch.rand(2)}
    out, lse, _, state = forward_2(q, k, v, **given)
    assert not torch.allclose(out, forward_2(q, k, v, **given)[0])
    dout, grads = torch.randn_like(out), buffers(q, k, v)
    backward_2(dout, q, k, v, out, lse, rng_state=state, **grads, **given)
    torch.testing.assert_close(tuple(grads.values()), torch.autograd.grad(out, (q, k, v), dout))
    with pytest.raises(TypeError, match="rng_state"):
        backward_2(dout, q, k, v, out, lse, **grads, **given)


def test_the_passes_compile_as_one_graph_and_a_buffer_may_be_left_out():
    def both(q, k, v, dout):
        out, lse, *_ = forward_2(q, k, v)
        dq, dk = torch.empty_like(q), torch.empty_like(k)
        backward_2(dout, q, k, v, out, lse, dq=dq, dk=dk, dv=None)
        return out, dq, dk

    tensors = torch.randn(4, 2, 12, 2, 16).unbind()
    assert_same_bits(torch.compile(both, backend="eager", fullgraph=True)(*tensors), both(*tensors))


@pytest.mark.parametrize(("forward", "table"), [(forward_2, "block_table"), (forward_3, "page_table")])
def test_a_forward_pass_over_a_paged_cache(forward, table):
    call = calls.paged(calls.random_sequences(RAGGED[:4], "cpu"))
    q, k, v, pages, kv_lens, q_offsets = call.arguments.values()
    lengths = {"cu_seqlens_q": q_offsets, "cu_seqlens_k": None, "max_seqlen_q": 37, "max_seqlen_k": 70}
    out, lse, *_ = forward(q, k, v, seqused_k=kv_lens, **lengths, **{table: pages})
    assert_right(call, out, lse.T, **OURS)


def test_version_3_appends_and_writes_out():
    call = calls.dense(calls.random_sequences([(2, 9)] * 2, "cpu", Geometry(dtype=torch.float32)))
    q, k, v = layer(call)
    caches, out = [x.index_fill(1, torch.tensor([7, 8]), math.nan) for x in (k, v)], torch.empty_like(q)
    new = {"k_new": k[:, 7:], "v_new": v[:, 7:], "seqused_k": torch.tensor([7, 7])}
    found, lse, *_ = forward_3(q, *caches, out_=out, **new)
    assert found is out
    assert_right(call, out, lse.mT, **OURS)
    assert_same_bits(caches, (k, v))


def test_refusals_name_their_cause():
    call = calls.varlen(calls.random_sequences(RAGGED, "cpu"))
    out, lse, *_ = forward_2(*layer(call), **offsets(call))
    for forward, name, value in (
        (forward_2, "return_softmax", True),
        (forward_2, "leftpad_k", torch.zeros(6, dtype=torch.int32)),
    ):
        with pytest.raises(rapt.UnsupportedError, match=name):
            forward(*layer(call), **offsets(call), **{name: value})
    with pytest.raises(rapt.UnsupportedError, match="cu_seqlens_k"):
        forward_3(*layer(call), **offsets(call), leftpad_k=torch.zeros(6, dtype=torch.int32))
    grads = buffers(*layer(call))
    with pytest.raises(ValueError, match="dk has shape"):
        backward_2(out, *layer(call), out, lse, **grads | {"dk": grads["dk"][1:]}, **offsets(call))
    with pytest.raises(ValueError, match="softmax_lse has shape"):
        backward_2(out, *layer(call), out, lse.T, **grads, **offsets(call))
