"""Views: every tensor is read and written by its own strides, wherever it starts."""

import math

import bounds
import calls
import gradients
import pytest
import torch
from checks import assert_rows_are, check

import rapt


def test_views_of_packed_qkv(unpaged_backend):
    # With three heads, or three tokens, a wrong guess at the packed axis still has the right size.
    for tokens in (3, 48):
        call = calls.dense(calls.random_sequences([(tokens, tokens)] * 2, unpaged_backend.device, calls.Geometry(3, 3)))
        for axis in (2, 3):
            views = torch.stack([call.arguments[name] for name in "qkv"], dim=axis).unbind(axis)
            check(unpaged_backend, call.replace(**dict(zip("qkv", views, strict=True))), causal=True)


def test_each_tensor_has_its_own_strides(unpaged_backend):
    call = calls.varlen(calls.ragged(unpaged_backend))
    q, k, v = (call.arguments[name] for name in "qkv")
    views = {
        "q": q.transpose(0, 1).contiguous().transpose(0, 1),
        "k": calls.embedded(k, offset=8, pad=16),
        "v": v.repeat_interleave(2, dim=0)[::2],
    }
    check(unpaged_backend, call.replace(**views), causal=True)


def test_strided_output_leaves_the_memory_between_its_rows(unpaged_backend):
    call = calls.paged(calls.ragged(unpaged_backend), tail=3)
    storage = call.arguments["q"].new_full((4, len(call.arguments["q"]), 2, 64), 7)
    out = storage[:, :, 1].transpose(0, 1).fill_(math.nan)
    check(unpaged_backend, call, causal=True, out=out)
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


def far_apart(tensors):
    """Views of one storage whose entries along axis 0 start 2^30 elements apart. A CPU maps only what is touched."""
    storage = torch.empty(2**31 + len(tensors) * 2**16, dtype=torch.float16, device=tensors[0].device)
    strides = ((2**30, *tensor.stride()[1:]) for tensor in tensors)
    return [storage.as_strided(x.shape, next(strides), index * 2**16).copy_(x) for index, x in enumerate(tensors)]


@pytest.mark.xdist_group("large")
def test_gradients_of_batch_entries_past_2_to_the_31(kernel_backend):
    call = calls.dense(calls.random_sequences([(16, 32)] * 3, kernel_backend.device, calls.lean(kernel_backend)))
    q, k, v = (call.arguments[name] for name in "qkv")
    *views, out_grad, bias = far_apart([q, k, v, q, torch.randn(3, 1, 16, 32).to(q)])
    options = {} if kernel_backend.name == "hopper" else {"bias": bias}
    call = call.replace(**dict(zip("qkv", views, strict=True)))
    with bounds.enforced():
        # Through `data`, or autograd would take the write for a change of q, k and v.
        gradients.check(kernel_backend, call, restride=out_grad.data.copy_, **options)


@pytest.mark.xdist_group("large")
def test_append_and_merge_past_2_to_the_31(kernel_device):
    rows = torch.arange(1, 4, device=kernel_device).half()[:, None, None].repeat(1, 2, 64)
    empty = rows.new_zeros(3, 1, 2, 64)
    k, v, k_cache, v_cache, out = far_apart([rows, 3 * rows, empty, empty, empty])
    table, kv_lens = calls.ints([[2], [0], [1]], kernel_device), calls.ints([1] * 3, kernel_device)
    with bounds.enforced():
        rapt.append_kv(k, v, k_cache, v_cache, table, kv_lens)
        rapt.merge([k_cache, v_cache], [torch.zeros(3, 1, 2, device=kernel_device)] * 2, out=out)
    assert_rows_are(out, [4, 6, 2])
