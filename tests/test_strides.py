"""Views: every tensor is read and written by its own strides, wherever it starts."""

import math

import calls
import torch
from checks import check


def test_views_of_packed_qkv(backend):
    # With three heads, or three tokens, a wrong guess at the packed axis still has the right size.
    for tokens in (3, 48):
        call = calls.dense(calls.random_sequences([(tokens, tokens)] * 2, backend.device, calls.Geometry(3, 3)))
        for axis in (2, 3):
            views = torch.stack([call.arguments[name] for name in "qkv"], dim=axis).unbind(axis)
            check(backend, call.replace(**dict(zip("qkv", views, strict=True))), causal=True)


def test_each_tensor_has_its_own_strides(backend):
    call = calls.varlen(calls.ragged(backend))
    q, k, v = (call.arguments[name] for name in "qkv")
    views = {
        "q": q.transpose(0, 1).contiguous().transpose(0, 1),
        "k": calls.embedded(k, offset=8, pad=16),
        "v": v.repeat_interleave(2, dim=0)[::2],
    }
    check(backend, call.replace(**views), causal=True)


def test_strided_output_leaves_the_memory_between_its_rows(backend):
    call = calls.paged(calls.ragged(backend), tail=3)
    storage = call.arguments["q"].new_full((4, len(call.arguments["q"]), 2, 64), 7)
    out = storage[:, :, 1].transpose(0, 1).fill_(math.nan)
    check(backend, call, causal=True, out=out)
    assert (storage[:, :, 0] == 7).all()


def test_keys_broadcast_over_the_batch(general_backend):
    first, second = calls.random_sequences([(48, 80)] * 2, general_backend.device)
    call = calls.dense([first, second._replace(k=first.k, v=first.v)])
    shared = {name: call.arguments[name][:1].expand(2, -1, -1, -1) for name in "kv"}
    check(general_backend, call.replace(**shared), causal=True)


def test_the_stride_of_an_axis_of_size_1_means_nothing(backend):
    call = calls.dense(calls.random_sequences([(48, 80)], backend.device))
    views = {name: (x := call.arguments[name]).as_strided(x.shape, (3, *x.stride()[1:])) for name in "qkv"}
    check(backend, call.replace(**views), causal=True)


def test_misaligned_tensors(general_backend):
    call = calls.dense(calls.random_sequences([(128, 128)], general_backend.device))
    for placement in ({"offset": 1}, {"pad": 1}):
        views = {name: calls.embedded(call.arguments[name], **placement) for name in "qkv"}
        out = calls.embedded(torch.full_like(call.arguments["q"], math.nan), **placement)
        check(general_backend, call.replace(**views), causal=True, out=out)


def test_stride_along_the_head_dim(general_backend):
    call = calls.paged(calls.random_sequences([(1, 50), (20, 70)], general_backend.device))
    views = {name: call.arguments[name].mT.contiguous().mT for name in ("q", "k_cache", "v_cache")}
    out = torch.full_like(views["q"], math.nan)
    check(general_backend, call.replace(**views), causal=True, out=out)


def test_strided_sinks_slopes_and_tree_mask(general_backend):
    device = general_backend.device
    call = calls.paged(calls.random_sequences([(4, 50), (6, 20)], device))
    options = {"sinks": torch.randn(4, 3, device=device)[:, 1], "alibi_slopes": torch.rand(4, 2, device=device).T}
    check(general_backend, call, causal=True, **options)
    check(general_backend, call, tree_mask=(torch.rand(6, 10, device=device) < 0.5).T)
