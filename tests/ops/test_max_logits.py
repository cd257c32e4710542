"""`return_max_logits`: each head's largest visible score."""

import math

import calls
import conftest
import pytest
import torch
from calls import Geometry
from checks import assert_same_bits

import rapt


@pytest.fixture(
    params=[conftest.TORCH, conftest.INTERPRETER, conftest.PORTABLE, conftest.EMULATED_FORWARD, conftest.HOPPER_FORWARD]
)
def backend(request):
    with conftest.emulating(request.param):
        yield request.param


def largest(sequences, causal=False, softcap=None, bias=0, **_):
    found = []
    for q, k, _ in sequences:
        k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
        scores = torch.einsum("ihd,jhd->hij", q.double(), k.double()) * q.shape[-1] ** -0.5
        scores = (scores if softcap is None else softcap * (scores / softcap).tanh()) + bias
        seen = torch.ones_like(scores, dtype=torch.bool).tril(len(k) - len(q) if causal else len(k))
        found.append(scores.masked_fill(~seen, -math.inf).flatten(1))
    return torch.cat(found, 1).amax(1).float()


def check(backend, call, **options):
    *results, maxima = call.fn(
        **call.arguments, **options, return_lse=True, return_max_logits=True, pipeline=backend.name
    )
    # The Hopper kernel's tanh is the hardware's.
    torch.testing.assert_close(
        maxima, largest(call.sequences, **options), rtol=1e-3 if "softcap" in options else 1e-5, atol=0
    )
    assert_same_bits(results, call.fn(**call.arguments, **options, return_lse=True, pipeline=backend.name))


def test_padding_hidden_keys_and_sinks_do_not_count(backend):
    lengths = [(140, 300), (0, 9), (3, 1), (2, 30_000 if backend.on_gpu else 1500)]
    sequences = calls.random_sequences(lengths, backend.device, Geometry(8, 2, 128), sharpness=4)
    sequences[0].k[-1] = 3 * sequences[0].q[0, :2]  # which the first row does not see
    check(backend, calls.varlen(sequences, gap=3), causal=True, sinks=torch.full([8], 900.0, device=backend.device))


@pytest.mark.parametrize("option", ["softcap", "bias"])
def test_scores_that_are_all_negative(backend, option):
    sequences = calls.random_sequences([(136, 264)] * (70 if backend.on_gpu else 2), backend.device, Geometry(2, 2))
    call = calls.dense([calls.Sequence(q.abs(), -k.abs(), v) for q, k, v in sequences], "sbhd")
    check(
        backend, call, **{option: 5.0 if option == "softcap" else -torch.rand(136, 264, device=backend.device).half()}
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_score_or_an_overlong_request_shows(backend):
    call = calls.dense(calls.random_sequences([(3, 9)], backend.device, Geometry(2, 2)), pad=0)
    call.arguments["k"][0, 4, 0, 1] = math.nan
    for keys, expected in ((9, [True, False]), (10, [True, True])):
        arguments = call.replace(kv_lens=calls.ints([keys], backend.device)).arguments
        assert call.fn(**arguments, return_max_logits=True, pipeline=backend.name)[1].isnan().tolist() == expected


@pytest.mark.parametrize("tracer", ["export", "fx"])
def test_a_traced_program_takes_any_number_of_rows(tracer):
    class Layer(torch.nn.Module):
        def forward(self, x, chosen):
            return rapt.attention(x[:, chosen], x, x, return_max_logits=True)

    x, chosen = torch.randn(2, 9, 2, 16), torch.arange(9) > 4
    program = torch.fx.symbolic_trace(Layer()) if tracer == "fx" else torch.export.export(Layer(), (x, chosen)).module()
    for own in (~chosen, torch.zeros_like(chosen)):
        assert_same_bits(program(x, own), Layer()(x, own))


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_it_leaves_gradients_alone_and_has_none(native_backend, mode):
    def attend(qkv, **options):
        return rapt.packed_attention(qkv, layout="bs3hd", deterministic=True, pipeline=native_backend.name, **options)

    own = torch.compile(attend, fullgraph=True, backend="aot_eager") if mode == "compiled" else attend
    for _ in range(4):  # the last are replays
        qkv = torch.randn(2, 20, 3, 4, 64, device=native_backend.device).half().requires_grad_()
        out, maxima = own(qkv, return_max_logits=True)
        assert not maxima.requires_grad
        torch.testing.assert_close(maxima, largest(entry.unbind(1) for entry in qkv.detach()))
        expected = torch.autograd.grad(attend(qkv).sum(), qkv)
        torch.testing.assert_close(torch.autograd.grad(out.sum(), qkv), expected, atol=4e-3, rtol=0)


def test_under_vmap_and_over_jagged_tensors():
    q, k = torch.randn(2, 3, 1, 9, 2, 16)
    mapped = torch.vmap(lambda q, k: rapt.attention(q, k, k, return_max_logits=True)[1])(q, k)
    torch.testing.assert_close(mapped, torch.stack([largest([(a[0], b[0], None)]) for a, b in zip(q, k, strict=True)]))
    parts = [q[0, 0], k[0, 0, :4]]
    x = torch.nested.nested_tensor(parts, layout=torch.jagged)
    for y, layout in ((x, "bshd"), (x.transpose(1, 2), "bhsd")):
        found = rapt.attention(y, y, y, layout=layout, return_max_logits=True)[1]
        torch.testing.assert_close(found, largest([(part, part, None) for part in parts]))


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_visible_score(queries, keys):
    q, k = torch.ones(1, queries, 2, 16), torch.ones(1, keys, 2, 16)
    assert rapt.attention(q, k, k, return_max_logits=True)[1].tolist() == [-math.inf] * 2


def test_a_rank_without_rows_adds_nothing_to_the_maximum():
    from torch.distributed import destroy_process_group, init_process_group
    from torch.distributed.tensor import Partial, Shard, distribute_tensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    init_process_group("fake", store=FakeStore(), rank=2, world_size=3)
    try:
        x = distribute_tensor(torch.ones(2, 4, 2, 16), init_device_mesh("cpu", (3,)), [Shard(0)], src_data_rank=None)
        maxima = rapt.attention(x, x, x, return_max_logits=True)[1]
    finally:
        destroy_process_group()
    assert maxima.placements == (Partial("max"),) and maxima.to_local().tolist() == [-math.inf] * 2


def test_it_is_a_flag_of_calls_with_gradients():
    call = calls.paged(calls.random_sequences([(1, 3)], "cpu"))
    with pytest.raises(TypeError, match="return_max_logits"):
        rapt.paged_attention(**call.arguments, return_max_logits=True)
    with pytest.raises(TypeError, match="return_max_logits"):
        rapt.attention(*torch.ones(3, 1, 2, 1, 16), return_max_logits=1)
    q = torch.empty(1, 128, 2, 64, dtype=torch.float16, device="meta")
    assert rapt.explain(rapt.attention, q, q, q, return_max_logits=True, target="sm90").pipeline == "hopper.forward"
