"""Head dims that the Hopper kernels pad or slice, and a bias: emulated, and on a GPU."""

import math

import calls
import checks
import gradients
import pytest
import torch
from calls import Geometry
from replays import forget_replays

import rapt
from rapt.kernels.hopper.backward import config as hopper_backward


def among_nan(call):
    """q, k and v as the first columns of wider rows, which the padding must not take in."""

    def widen(tensor):
        return torch.nn.functional.pad(tensor, (0, 64), value=math.nan)[..., : tensor.shape[-1]]

    return call.replace(**{name: widen(call.arguments[name]) for name in "qkv"})


@pytest.mark.parametrize(("dim", "v_dim"), [(80, 80), (192, 128), (40, 136), (320, 264)])
def test_split_keys_at_padded_dims(hopper, dim, v_dim):
    lengths = [(3, 3000 if hopper.on_gpu else 500), (70, 70)]
    sequences = calls.random_sequences(lengths, hopper.device, Geometry(2, 1, dim, v_dim))
    checks.check(hopper, among_nan(calls.varlen(sequences, gap=1)), causal=True)


@pytest.mark.parametrize(("dim", "v_dim", "invariant"), [(184, 96, True), (512, 512, False)])
def test_pages_at_padded_dims(hopper, dim, v_dim, invariant):
    lengths = [(20, 5000 if hopper.on_gpu else 1100 if invariant else 100), (1, 17)]
    sequences = calls.random_sequences(lengths, hopper.device, Geometry(2, 1, dim, v_dim))
    checks.check(hopper, calls.paged(sequences), causal=True, invariant=invariant)


@pytest.mark.parametrize(("dim", "v_dim", "heads"), [(80, 72, 3), (192, 128, 1)])
def test_gradients_at_padded_dims(hopper, dim, v_dim, heads):
    lengths = [(700, 900) if hopper.on_gpu else (70, 130), (5, 3)]
    sequences = calls.random_sequences(lengths, hopper.device, Geometry(heads, 1, dim, v_dim))
    gradients.check(hopper, among_nan(calls.varlen(sequences)), causal=True)


@pytest.mark.parametrize(
    ("dim", "v_dim", "options"),
    [
        (64, 64, {"window": (70, 0), "deterministic": True}),
        (136, 72, {"window": (70, 0), "deterministic": True}),
        (192, 128, {"softcap": 5.0}),
    ],
)
def test_gradients_of_blocks_with_no_step_one_or_many(hopper, dim, v_dim, options):
    lengths = [(1500, 1900) if hopper.on_gpu else (140, 150), (3, 300), (0, 5)]
    dtype = torch.bfloat16 if hopper.on_gpu else torch.float16
    sequences = calls.random_sequences(lengths, hopper.device, Geometry(2, 1, dim, v_dim, dtype))
    gradients.check(hopper, among_nan(calls.varlen(sequences)), **options)


@pytest.mark.parametrize(("dim", "v_dim"), [(64, 64), (192, 128)])
def test_gradients_of_a_group_in_uneven_shares(hopper, monkeypatch, dim, v_dim):
    monkeypatch.setattr(hopper_backward, "_steps", lambda problem, hardware, keys, shares: abs(shares - 2))
    sequences = calls.random_sequences([(61, 67)], hopper.device, Geometry(6, 2, dim, v_dim))
    gradients.check(hopper, calls.dense(sequences), deterministic=True)


def on_programs(monkeypatch, programs):
    monkeypatch.setattr(hopper_backward, "_programs", lambda *_: programs)


@pytest.mark.parametrize(("dim", "v_dim"), [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_one_program_takes_whole_partial_and_stepless_blocks_in_turn(hopper, monkeypatch, dim, v_dim):
    """The window leaves blocks that no query sees, and the short keys leave a query tile that no block visits."""
    on_programs(monkeypatch, 1)
    lengths = [(3, 256), (70, 5), (0, 128), (70, 130), *[(700, 900), (1000, 300)] * hopper.on_gpu]
    sequences = calls.random_sequences(lengths, hopper.device, Geometry(1, 1, dim, v_dim))
    gradients.check(hopper, calls.varlen(sequences), window=(90, 0))


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_fixed_order_gives_the_same_bits_however_many_programs_run(monkeypatch):
    """Of 1,000 programs, most start only when the others have ended."""
    q, k, v, out_grad = torch.randn(4, 3, 2100, 12, 128, dtype=torch.bfloat16, device="cuda")
    found = []
    for programs in 1, 7, 1000:
        on_programs(monkeypatch, programs)
        forget_replays()
        leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
        out = rapt.attention(*leaves, causal=True, deterministic=True, pipeline="hopper")
        found.append(torch.stack(torch.autograd.grad(out, leaves, out_grad)))
    assert found[0].isfinite().all() and torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])


def test_gradients_of_single_and_closing_lanes(hopper):
    batch, length = (40, 1100) if hopper.on_gpu else (5, 130)
    sequences = calls.random_sequences(
        [(length if hopper.on_gpu else 9, length)] * batch, hopper.device, Geometry(1, 1)
    )
    gradients.check(hopper, calls.dense(sequences), causal=True, deterministic=True)


def test_gradients_of_a_packed_batch_whose_last_lanes_close(hopper, monkeypatch):
    configs, real = [], hopper_backward.HopperBwdConfig
    monkeypatch.setattr(hopper_backward, "HopperBwdConfig", lambda *own: configs.append(real(*own)) or configs[-1])
    forget_replays()
    lengths, heads = ([3000, 70, 1500, 900] * 4, 8) if hopper.on_gpu else ([130, 9] * 3, 3)
    sequences = calls.random_sequences(
        [(n if hopper.on_gpu else 9, n) for n in lengths], hopper.device, Geometry(heads, heads)
    )
    gradients.check(hopper, calls.varlen(sequences), causal=True)
    assert 1 < configs[-1].closing < heads


@pytest.mark.parametrize(
    ("dim", "shape", "options"),
    [(128, (1, 1), {}), (64, (2, 4), {"causal": True, "softcap": 5.0}), (256, (1, 4), {"window": (150, 9)})],
)
def test_bias(hopper, dim, shape, options):
    queries, keys = (700, 1003) if hopper.on_gpu else (130, 203)
    lengths = [(queries, keys), (queries, keys) if dim == 128 else (9, keys - 30)]
    sequences = calls.random_sequences(lengths, hopper.device, Geometry(4, 2, dim))
    rows = torch.full((*shape, queries, keys + 5), math.nan, dtype=torch.float16, device=hopper.device)
    bias = rows[..., :keys].normal_(std=3)
    bias[..., 1, :] = -math.inf
    bias[..., 2, : keys // 2] = torch.finfo(bias.dtype).min
    checks.check(hopper, calls.dense(sequences, pad=None if dim == 128 else 0), bias=bias, **options)


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_least_bias_on_a_whole_row_leaves_the_mean():
    q, k, v = torch.randn(3, 1, 304, 2, 128, dtype=torch.bfloat16, device="cuda")
    bias = torch.full((304, 304), torch.finfo(q.dtype).min, dtype=q.dtype, device="cuda")
    out = rapt.attention(q, k, v, bias=bias, pipeline="hopper.forward")
    torch.testing.assert_close(out, v.float().mean(1, keepdim=True).expand_as(out).to(out.dtype))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((512, 512), torch.float32), ((512, 509), torch.bfloat16), ((1, 512), torch.bfloat16)]
)
def test_a_bias_that_tma_cannot_bring_goes_to_portable(shape, dtype):
    q, k = (torch.empty(4, rows, 16, 128, dtype=torch.bfloat16, device="meta") for rows in (512, shape[1]))
    report = rapt.explain(rapt.attention, q, k, k, bias=torch.empty(shape, dtype=dtype, device="meta"), target="sm90")
    assert report.pipeline == "portable.forward"
    assert "needs a bias of q's dtype" in report.rejected["hopper.forward"]


def explain(queries, keys, heads, kv_heads, **options):
    q, k = (
        torch.empty(1, *sizes, 128, dtype=torch.bfloat16, device="meta")
        for sizes in ((queries, heads), (keys, kv_heads))
    )
    return rapt.explain(rapt.attention, q, k, k, target="sm90", **options)


@pytest.mark.parametrize(("queries", "heads"), [(2, 32), (64, 8)])
def test_few_queries_on_many_keys_are_split(queries, heads):
    report = explain(queries, 1 << 17, heads, 8)
    assert report.pipeline == "hopper.forward" and report.workspace_bytes > 0


@pytest.mark.parametrize(("kv_heads", "options"), [(8, {}), (8, {"causal": True}), (4, {"window": (1024, 0)})])
def test_a_long_backward_pass_takes_no_scratch_for_shares(kv_heads, options):
    grouped, plain = (explain(1 << 16, 1 << 16, 32, own, **options) for own in (kv_heads, 32))
    assert grouped.backward_workspace_bytes == plain.backward_workspace_bytes


def test_an_invariant_call_is_never_sliced():
    call = calls.paged(calls.random_sequences([(3, 40)], "cpu", Geometry(v_dim=512)))
    assert rapt.explain(call.fn, **call.arguments, invariant=True, target="sm90").pipeline == "portable.forward"
