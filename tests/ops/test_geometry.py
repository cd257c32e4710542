"""Group sizes, head dims and dtypes."""

import calls
import interpreter
import pytest
import torch
from calls import Geometry
from checks import assert_rows_are, check, run


def short_batch(backend, geometry):
    lengths = [(1, 70), (33, 65)] if backend.interpreted else [(1, 700), (65, 65), (3, 129), (150, 300)]
    return calls.random_sequences(lengths, backend.device, geometry)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "store"),
    [(6, 2, calls.dense), (10, 2, calls.dense), (28, 4, calls.paged), (71, 1, calls.dense), (128, 1, calls.paged)],
)
def test_group_sizes(backend, heads, kv_heads, store):
    for pair in [(3, 40)] if backend.interpreted else [(3, 700), (45, 45), (130, 200)]:
        sequences = calls.random_sequences([pair] * 2, backend.device, Geometry(heads, kv_heads))
        check(backend, store(sequences), causal=True)

    for _, _, v in sequences:
        v[:] = 1 + torch.arange(kv_heads, device=backend.device)[:, None]
    out, _ = run(backend, store(sequences), causal=True)
    assert_rows_are(out.movedim(-2, 0), [head // (heads // kv_heads) + 1 for head in range(heads)])


@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (40, 8), (24, 4), (71, 1), (128, 1)])
def test_decode_with_the_groups_of_real_models(backend, heads, kv_heads):
    (sequence,) = calls.random_sequences([(1, 20)], backend.device, Geometry(heads, kv_heads))
    sequence.v[:] = 1 + torch.arange(kv_heads, device=backend.device)[:, None]
    with interpreter.two_workers(backend):
        out, _ = run(backend, calls.paged([sequence], decode=True), causal=True)
    assert_rows_are(out[0], [head // (heads // kv_heads) + 1 for head in range(heads)])


@pytest.mark.parametrize(("dim", "v_dim"), [(80, 80), (96, 96), (192, 128), (576, 512)])
def test_decode_with_other_head_dims(general_backend, dim, v_dim):
    sequences = calls.random_sequences([(1, 65)], general_backend.device, Geometry(2, 1, dim, v_dim))
    call = calls.paged(sequences, decode=True)
    padded = {name: calls.embedded(call.arguments[name], pad=16) for name in ("q", "k_cache", "v_cache")}
    with interpreter.two_workers(general_backend):
        check(general_backend, call.replace(**padded), causal=True)


def test_odd_group_decode(backend):
    check(backend, calls.paged(calls.decodes(backend, Geometry(14, 2)), decode=True), causal=True)


def test_dim_128(backend):
    check(backend, calls.paged(calls.ragged(backend, calls.SERVING)), causal=True)


def test_dim_256(backend):
    sequences = short_batch(backend, Geometry(dim=256, dtype=torch.bfloat16))
    check(backend, calls.paged(sequences), causal=True)
    check(backend, calls.dense(sequences[-1:]))


@pytest.mark.parametrize(("dim", "v_dim"), [(8, 8), (80, 80), (96, 96), (192, 128), (64, 128), (512, 512)])
def test_other_head_dims(general_backend, dim, v_dim):
    call = calls.varlen(short_batch(general_backend, Geometry(dim=dim, v_dim=v_dim)))
    # NaN lies just past each row, where a block of the next power of two would reach.
    padded = {name: calls.embedded(call.arguments[name], pad=16) for name in "qkv"}
    check(general_backend, call.replace(**padded), causal=True)


@pytest.mark.parametrize("decode", [False, True])
def test_latent_attention_reads_values_from_the_key_cache(general_backend, decode):
    geometry = Geometry(16, 1, 576, dtype=torch.bfloat16)
    lengths = [(1, 70), (1, 600)] if decode else [(1, 70), (5, 33)]
    sequences = calls.random_sequences(lengths, general_backend.device, geometry)
    check(general_backend, calls.latent(sequences, 64, decode=decode), causal=True, scale=192**-0.5)


def test_largest_head_dims_with_values_of_their_own(general_backend):
    call = calls.dense(calls.random_sequences([(65, 65)], general_backend.device, Geometry(2, 1, 576, 512)))
    check(general_backend, call, causal=True)


def test_fp32(general_backend):
    sequences = calls.ragged(general_backend, Geometry(dtype=torch.float32))
    check(general_backend, calls.varlen(sequences), causal=True)
    sinks = torch.randn(4, device=general_backend.device)
    check(general_backend, calls.paged(sequences), window=(40, 2), softcap=30.0, sinks=sinks)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_torch_back_end_on_every_device(torch_backend, dtype):
    sequences = calls.ragged(torch_backend, Geometry(6, 2, 48, 32, dtype))
    sinks = torch.randn(6, device=torch_backend.device)
    for call in (calls.dense(sequences, pad=1), calls.varlen(sequences, gap=1), calls.paged(sequences, 5, tail=1)):
        check(torch_backend, call, causal=True, sinks=sinks)
