"""dQ, dK and dV for every way to store a batch: layouts, lengths, gaps, the edges of tiles and empty sequences."""

import math

import calls
import gradients
import pytest
import torch
from calls import Geometry
from checks import assert_right, assert_rows_are, assert_same_bits
from torch.autograd import forward_ad

import rapt

pytestmark = pytest.mark.training

EMPTIES = [(0, 7), (5, 5), (3, 0), (0, 0)]


def test_layouts(native_backend):
    sequences = calls.random_sequences([(48, 80)] * 3, native_backend.device)
    for layout in ("bshd", "bhsd", "sbhd"):
        call = calls.dense(sequences, layout)
        done = gradients.check(native_backend, call, causal=True)
        assert_right(call, done.out, done.lse, causal=True)


def test_lengths_mark_right_padding(backend):
    sequences = calls.ragged(backend, calls.lean(backend))
    gradients.check(backend, calls.dense(sequences, "bhsd", pad=0), causal=True)
    gradients.check(backend, calls.dense(sequences, "sbhd", pad=3), through_lse=True)


@pytest.mark.parametrize("given", ["q_lens", "kv_lens"])
def test_lengths_of_one_side_only(cpu_backend, given):
    lengths = [(n, 40) if given == "q_lens" else (40, n) for n in (40, 0, 17)]
    call = calls.dense(calls.random_sequences(lengths, "cpu", calls.PAIR), pad=0)
    gradients.check(cpu_backend, call.replace(**{"kv_lens" if given == "q_lens" else "q_lens": None}), causal=True)


@pytest.mark.parametrize("causal", [False, True])
def test_tile_edges(backend, causal):
    lengths = [(63, 65), (64, 64), (129, 127)]
    if not backend.interpreted:
        lengths += (
            [(65, 63), (1, 127), (129, 1), (33, 129)]
            + [(n, n) for n in (1, 127, 128, 129, 255, 256, 257)]
            + [(127, 257), (257, 128), (128, 641)]
        )
    for pair in lengths:
        sequences = calls.random_sequences(
            [pair] * (1 if backend.interpreted else 2), backend.device, calls.lean(backend)
        )
        gradients.check(backend, calls.dense(sequences), causal=causal)


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences(backend, causal):
    gradients.check(
        backend, calls.varlen(calls.ragged(backend, calls.lean(backend))), causal=causal, through_lse=causal
    )


def test_rows_outside_the_offsets_get_zeros(backend):
    sequences = calls.random_sequences([(3, 3), (5, 5)], backend.device, calls.lean(backend))
    for head, tail in ((0, 2), (7, 0), (130, 300)):
        gradients.check(backend, calls.varlen(sequences, head=head, tail=tail), causal=True)


def test_gaps_get_zeros(cpu_backend):
    sequences = calls.random_sequences([(5, 70), (0, 0), (9, 3)], "cpu", calls.PAIR)
    for gap in (1, 140):
        gradients.check(cpu_backend, calls.varlen(sequences, gap=gap, head=1, tail=2), causal=True, through_lse=True)


@pytest.mark.parametrize("geometry", [calls.SERVING, Geometry(6, 2, 256, dtype=torch.bfloat16)], ids=["128", "256"])
def test_keys_without_queries_and_the_reverse_in_wide_heads(backend, geometry):
    gradients.check(backend, calls.varlen(calls.random_sequences(EMPTIES, backend.device, geometry)), causal=True)


def test_empty_sequences(native_backend):
    for lengths in (EMPTIES, [(0, 4), (1, 9), (0, 2), (1, 20)], [(0, 3), (0, 0)]):
        gradients.check(
            native_backend, calls.varlen(calls.random_sequences(lengths, native_backend.device), tail=2), causal=True
        )


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 7), (2, 0, 7), (2, 5, 0), (0, 0, 0)])
def test_empty_tensors(cpu_backend, batch, queries, keys):
    q, k, v = (torch.ones(batch, rows, heads, 64).half() for rows, heads in ((queries, 4), (keys, 2), (keys, 2)))
    call = calls.Call(
        rapt.attention,
        {"q": q, "k": k, "v": v, "layout": "bshd"},
        [calls.Sequence(*entry) for entry in zip(q, k, v, strict=True)],
        [entry * queries for entry in range(batch)],
    )
    for name, grad in gradients.run(cpu_backend, call, causal=True).grads.items():
        assert_same_bits(grad.abs(), torch.zeros_like(call.arguments[name]))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_neighbouring_sequences_never_leak_in(backend, poison):
    sequences = calls.random_sequences(
        [(4, 4), (21, 21), (30, 90), (3, 70), (9, 9)], backend.device, calls.lean(backend)
    )
    for index in (0, 2, 4):
        for tensor in sequences[index]:
            tensor.fill_(poison)
    call = calls.varlen(sequences)

    def poisoned(gradient):
        for rows in call.split(gradient)[::2]:
            rows.fill_(poison)
        return gradient

    gradients.assert_right(call, gradients.run(backend, call, restride=poisoned), only=[1, 3])


def test_many_short_sequences(gpu_backend):
    lengths = [*torch.randint(0, 40, (599, 2)).tolist(), (70, 90)]
    call = calls.varlen(calls.random_sequences(lengths, gpu_backend.device), tail=1)
    done = gradients.run(gpu_backend, call, causal=True)
    gradients.assert_right(call, done, only=[*range(0, 600, 37), 599], causal=True)


INCOMING_FORMS = {
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sliced": lambda x: calls.embedded(x, pad=16),
    "misaligned": lambda x: calls.embedded(x, offset=1, pad=1),
    "of a sum over tokens": lambda x: x[:, :1].expand(x.shape),
    "of a sum": lambda x: x.new_ones(()).expand(x.shape),
}


def test_incoming_gradients_of_any_strides(native_backend):
    call = calls.dense(calls.random_sequences([(33, 33)] * 2, native_backend.device, Geometry(4, 1)))
    for restride in INCOMING_FORMS.values():
        gradients.check(native_backend, call, through_lse=True, restride=restride)


def test_tensors_whose_values_are_not_in_memory(backend):
    """A kernel would miss the sign of a lazy negation, and read a lazy zero or a wrapper at address 0."""
    call = calls.dense(calls.random_sequences([(16, 16)], backend.device, calls.lean(backend)))
    lazy = call.arguments | {"v": torch._neg_view(-call.arguments["v"])}
    assert_right(call, *call.fn(**lazy, pipeline=backend.name, return_lse=True))
    gradients.check(backend, call, restride=lambda gradient: torch._neg_view(-gradient))

    def lazy_zeros(gradient):
        return torch._efficientzerotensor(gradient.shape, dtype=gradient.dtype, device=gradient.device)

    assert all((grad == 0).all() for grad in gradients.run(backend, call, restride=lazy_zeros).grads.values())


@pytest.mark.parametrize("hidden_by", ["band", "mask", "bias"])
def test_nan_coming_into_a_row_that_sees_no_key_goes_no_further(backend, hidden_by):
    call = calls.dense(calls.random_sequences([(48, 32)], backend.device, calls.lean(backend)))
    seen = torch.ones(48, 32, dtype=torch.bool, device=backend.device).tril(-16)
    options = {"band": {"causal": True}, "mask": {"mask": seen}, "bias": {"bias": seen.half().log()}}[hidden_by]

    def poisoned(gradient):
        gradient[:, :16] = math.nan
        return gradient

    done = gradients.run(backend, call, restride=poisoned, **options)
    gradients.assert_right(call, done._replace(out_grad=done.out_grad.nan_to_num(0)), **options)


def test_misaligned_inputs(cpu_backend):
    call = calls.dense(calls.random_sequences([(40, 40)], "cpu", Geometry(2, 2)))
    views = {name: calls.embedded(call.arguments[name], offset=1, pad=1) for name in "qkv"}
    gradients.check(cpu_backend, call.replace(**views), causal=True)


def test_a_loss_on_the_lse_alone(backend):
    q, k, v = (
        torch.full((1, rows, heads, 64), value, dtype=torch.float16, device=backend.device, requires_grad=True)
        for rows, heads, value in ((16, 4, 0.0), (4, 2, 1.0), (4, 2, 3.0))
    )
    _, lse = rapt.attention(q, k, v, return_lse=True, pipeline=backend.name)
    lse.sum().backward()
    for tensor, value in ((q, 0.125), (k, 0), (v, 0)):
        assert_rows_are(tensor.grad, value)


@pytest.mark.parametrize("wanted", "qkv")
def test_one_gradient_alone(wanted):
    call = calls.dense(calls.random_sequences([(9, 20)], "cpu"))
    leaves = gradients.leaves_of(call.arguments)
    done = gradients.backpropagate(call, *call.fn(**call.arguments | leaves, return_lse=True), leaves)
    out = call.fn(**call.arguments | {wanted: leaves[wanted]})
    assert_same_bits(torch.autograd.grad(out, leaves[wanted], done.out_grad)[0], done.grads[wanted])


def test_backward_changes_nothing_that_it_is_given(native_backend):
    call = calls.dense(calls.random_sequences([(48, 80)], native_backend.device))
    leaves = gradients.leaves_of(call.arguments)
    out, lse = call.fn(**call.arguments | leaves, return_lse=True, pipeline=native_backend.name)
    given = gradients.incoming(call, out), gradients.incoming(call, lse)
    watched = [tensor.detach() for tensor in (*leaves.values(), out, lse, *given)]
    before = [tensor.clone() for tensor in watched]
    torch.autograd.backward((out, lse), given)
    assert_same_bits(watched, before)


def test_the_judge_sees_one_wrong_row_a_small_bias_and_a_stray_value():
    call = calls.varlen(calls.random_sequences([(300, 300), (4, 0)], "cpu"), tail=1)
    leaves = gradients.leaves_of(call.arguments)
    done = gradients.backpropagate(call, *call.fn(**call.arguments | leaves, return_lse=True), leaves)
    gradients.assert_right(call, done)
    damages = [(name, rows, factor, 0) for name in "qkv" for rows, factor in (((150, 0), 1.1), (..., 1.01))]
    for name, rows, factor, offset in [*damages, ("q", 301, 1, 1e-6), ("k", 300, 1, 1e-6), ("v", 0, math.nan, 0)]:
        grad = done.grads[name].clone()
        grad[rows] = grad[rows] * factor + offset
        with pytest.raises(AssertionError, match=f"d{name}"):
            gradients.assert_right(call, done._replace(grads=done.grads | {name: grad}))


def test_forward_mode_is_refused():
    q = torch.randn(1, 4, 2, 16)
    with forward_ad.dual_level(), pytest.raises(rapt.UnsupportedError, match="forward-mode"):
        rapt.attention(forward_ad.make_dual(q, q), q, q)


def test_autograd_notices_an_overwritten_output(kernel_device):
    call = calls.dense(calls.random_sequences([(5, 5)], kernel_device))
    out = torch.ones_like(call.arguments["q"])
    loss = (out * torch.ones_like(out, requires_grad=True)).sum()
    call.fn(**call.arguments, out=out, return_lse=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_one_stacked_tensor_has_one_length():
    qkv, lens = torch.randn(2, 9, 3, 2, 16), torch.tensor([4, 9], dtype=torch.int32)
    qkv[0, 4:] = math.nan
    expected = rapt.attention(*qkv.unbind(2), q_lens=lens, kv_lens=lens)
    assert_same_bits(rapt.packed_attention(qkv, layout="bs3hd", q_lens=lens), expected)


@pytest.mark.parametrize(("shape", "kv_heads"), [((8192, 2, 32, 128), 32), ((1, 40_000, 71, 128), 1)])
def test_backward_scratch_stays_near_the_size_of_the_queries(shape, kv_heads):
    q, kv = (torch.empty(*shape[:2], n, 128, dtype=torch.bfloat16, device="meta") for n in (shape[2], kv_heads))
    assert rapt.explain(rapt.attention, q, kv, kv, target="sm90").backward_workspace_bytes <= 2.2 * q.nbytes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("k_offset", "v_offset"), [(30, 0), (0, 30), (4, 4), (8, 100), (30, 30)])
def test_offsets_that_all_keys_or_values_share(native_backend, dtype, k_offset, v_offset):
    device = native_backend.device
    (sequence,) = calls.random_sequences([(200, 600)], device, calls.Geometry(dtype=dtype), sharpness=1)
    sequence.k.add_(k_offset * torch.randn(64, device=device))
    sequence.v.add_(v_offset * torch.randn(64, device=device))
    call = calls.dense([sequence])
    done = gradients.run(native_backend, call)
    assert_right(call, done.out, None)
    gradients.assert_right(call, done, cancelling=True)


@pytest.mark.parametrize("nats", [9, 14, 20])
def test_saturated_rows(native_backend, nats):
    (sequence,) = calls.random_sequences([(200, 600)], native_backend.device, calls.SERVING, sharpness=1)
    call = calls.dense([calls.saturate(sequence, nats)])
    gradients.assert_right(call, gradients.run(native_backend, call), cancelling=True)
