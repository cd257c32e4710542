"""A request that does not fit its table, cache or tensor gives NaN in its own rows, and harms no other."""

import calls
import checks
import pytest
import sparse_calls
import torch

import rapt

LENGTHS = [(20, 32), (3, 17), (70, 9)]


def assert_only_nan_in(backend, call, request, **options):
    out, lse = checks.run(backend, call, **options)
    assert call.split(out)[request].isnan().all() and call.split(lse)[request].isnan().all()
    checks.assert_right(call, out, lse, only=set(range(len(call.sequences))) - {request}, **options)


@pytest.mark.parametrize("length", [33, 2**31 - 1])
@pytest.mark.parametrize("decode", [False, True], ids=["mixed", "decode"])
def test_a_request_longer_than_its_table(backend, decode, length):
    sequences = calls.random_sequences([(1 if decode else q, k) for q, k in LENGTHS], backend.device)
    call = calls.paged(sequences, decode=decode, width=2)
    checks.check(backend, call, causal=True)  # the first fills its table exactly
    call.arguments["kv_lens"][0] = length
    assert_only_nan_in(backend, call, 0, causal=True)


@pytest.mark.parametrize("options", [{"sinks": True}, {"invariant": True}, {"window": (5, 0)}], ids=list)
def test_no_option_hides_it(backend, options):
    call = calls.paged(calls.random_sequences(LENGTHS, backend.device), width=2)
    call.arguments["kv_lens"][1] = 33
    if "sinks" in options:
        options = {"sinks": torch.randn(4, device=backend.device)}
    assert_only_nan_in(backend, call, 1, **options)


def test_more_new_tokens_than_a_tree_mask_has_columns(backend):
    call = calls.paged(calls.random_sequences([(9, 32), (8, 17)], backend.device))
    tree_mask = torch.ones(17, 8, dtype=torch.bool, device=backend.device)
    assert_only_nan_in(backend, call, 0, causal=True, tree_mask=tree_mask)


@pytest.mark.parametrize("length", [20, 3000], ids=["whole", "split"])
def test_a_sparse_list_past_the_indices(backend, length):
    sizes = {"heads": 64, "dim": 512} if backend.on_gpu else {"heads": 4, "dim": 16}
    call = sparse_calls.random_call([5, 0, length], backend.device, **sizes)
    sound = sparse_calls.run(backend, call)
    call.arguments["offsets"][-1] = len(call.arguments["indices"]) + 1
    for found, expected in zip(sparse_calls.run(backend, call), sound, strict=True):
        assert found[2].isnan().all()
        checks.assert_same_bits(found[:2], expected[:2])


def test_a_latent_cache(native_backend):
    geometry = calls.Geometry(16, 1, 576, 512, torch.bfloat16)
    sequences = calls.random_sequences([(1, 100), (1, 128)], native_backend.device, geometry)
    call = calls.latent(sequences, 64, decode=True, width=2)
    call.arguments["kv_lens"][0] = 129
    assert_only_nan_in(native_backend, call, 0)


def test_a_table_from_compressed_rows_that_is_too_narrow():
    csr = [torch.tensor(values) for values in ([0, 3, 4], [0, 1, 2, 3], [1, 16])]
    cache = torch.randn(4, 16, 1, 8)
    metadata = rapt.page_table_from_csr(*csr, page_size=16, max_pages=2)
    out = rapt.paged_attention(torch.randn(2, 1, 8), cache, cache, *metadata)
    assert out[0].isnan().all() and out[1].isfinite().all()


@pytest.mark.parametrize(("name", "stored"), [("kv_lens", 32), ("q_lens", 70)])
def test_dense_lengths_past_the_tensor(unpaged_backend, name, stored):
    call = calls.dense(calls.random_sequences(LENGTHS, unpaged_backend.device), pad=0)
    call.arguments[name][2] = stored + 1
    assert_only_nan_in(unpaged_backend, call, 2, causal=True)


@pytest.mark.parametrize("name", ["q_offsets", "kv_offsets"])
def test_offsets_past_the_tensor(unpaged_backend, name):
    call = calls.varlen(calls.random_sequences(LENGTHS, unpaged_backend.device))
    call.arguments[name][-1] += 1
    assert_only_nan_in(unpaged_backend, call, 2, causal=True)


def test_a_length_past_its_slot(unpaged_backend):
    call = calls.varlen(calls.random_sequences(LENGTHS, unpaged_backend.device), gap=0)
    call.arguments["kv_lens"][0] += 1
    assert_only_nan_in(unpaged_backend, call, 0, causal=True)


def test_its_gradients_show_it_too(native_backend):
    call = calls.varlen(calls.random_sequences(LENGTHS, native_backend.device), gap=0)
    call.arguments["kv_lens"][0] += 1
    q, k = (call.arguments[name].requires_grad_() for name in "qk")
    out = call.fn(**call.arguments, pipeline=native_backend.name)
    d_q, d_k = torch.autograd.grad(out, (q, k), torch.randn_like(out))
    assert d_q[:20].isnan().all() and d_k[:32].isnan().all()
    assert d_q[20:].isfinite().all() and d_k[32:].isfinite().all()
