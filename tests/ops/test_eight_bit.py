"""`quantize`, and FP8 queries, keys and values."""

import math

import bounds
import calls
import interpreter
import oracle
import pytest
import torch
from calls import FP8, PAIR, Geometry, Sequence
from checks import assert_same_bits
from torch.utils.flop_counter import FlopCounterMode

import rapt

# Relative L2 errors at a score deviation of 2.
BOUNDS = {"qk": 0.02, "qkv": 0.04}
modes = pytest.mark.parametrize("mode", BOUNDS)


@pytest.fixture
def backend(backend):
    with interpreter.two_workers(backend):
        yield backend


@pytest.fixture
def general_backend(general_backend):
    with interpreter.two_workers(general_backend):
        yield general_backend


def error(found, exact):
    return float((found.double() - exact).norm() / exact.norm())


def run(backend, call, **options):
    return call.fn(**call.arguments, **options, return_lse=True, pipeline=backend.name)


def check(backend, call, bound, lse_bound=0.1, quantize=None, **options):
    """Returns the error, and checks the LSE, keyless rows and padding too."""
    out, lse = run(backend, call.replace(quantize=quantize) if quantize else call, **options)
    exact = [oracle.attend(*sequence, **options) for sequence in call.sequences]
    exact_out, exact_lse = (torch.cat(parts) for parts in zip(*exact, strict=True))
    own = torch.cat(call.split(out))
    found = error(own, exact_out)
    assert found < bound
    torch.testing.assert_close(torch.cat(call.split(lse)).double(), exact_lse, atol=lse_bound, rtol=0)
    assert not own[exact_lse == -math.inf].any()
    assert out.count_nonzero() == own.count_nonzero()
    return found


def one(backend, queries, keys, geometry=PAIR):
    return calls.random_sequences([(queries, keys)], backend.device, geometry)[0]


@modes
def test_ragged_batches_are_rounded_and_close(backend, mode):
    sequences = calls.random_sequences([(70, 270), (0, 5), (2, 0), (20, 9), (1, 1)], backend.device, PAIR)
    assert (
        check(backend, calls.varlen(sequences, gap=3, head=2, tail=4), BOUNDS[mode], quantize=mode, causal=True) > 4e-3
    )


@pytest.mark.parametrize(
    ("mode", "geometry", "options"),
    [
        ("qkv", Geometry(2, 2, 80, 48, torch.bfloat16), {"window": (100, 3), "softcap": 5.0}),
        ("qk", Geometry(3, 1, 16, 128, torch.bfloat16), {"causal": True, "align": "top_left", "scale": -0.25}),
        ("qkv", Geometry(1, 1, 256), {}),
    ],
)
def test_dims_and_options_see_the_true_scores(backend, mode, geometry, options):
    if backend.name == "hopper" and "scale" in options:  # it takes only a positive one
        options = options | {"scale": -options["scale"]}
    sequences = calls.random_sequences([(30, 200), (9, 40)], backend.device, geometry)
    for _, k, _ in sequences:
        k += torch.randn_like(k[0])
    sinks = torch.full([geometry.heads], 4.0, device=backend.device)
    check(backend, calls.dense(sequences, "bhsd", pad=2), BOUNDS[mode], quantize=mode, sinks=sinks, **options)


def test_hidden_blocks(backend):
    q, k, v = one(backend, 70, 400)
    mask = torch.rand(70, 400, device=backend.device) < 0.5
    mask[:, 128:256] = mask[3] = False
    block_mask = rapt.BlockMask.from_dense(mask)
    out = run(backend, calls.dense([Sequence(q, k, v + 1)]), quantize="qkv", block_mask=block_mask)[0][0]
    assert error(out, oracle.attend(q, k, v + 1, mask=mask)[0]) < BOUNDS["qkv"]
    assert not out[3].any()


def test_other_sequences_and_unseen_keys_affect_no_scale(backend):
    own, other = calls.random_sequences([(20, 200), (5, 33)], backend.device, PAIR)
    before = run(backend, calls.varlen([other, own], gap=2, fill=0), quantize="qkv", window=(50, 0))
    own.k[:130] = own.v[:130] = math.nan
    after = run(
        backend, calls.varlen([Sequence(*(1000 * x for x in other)), own], gap=2), quantize="qkv", window=(50, 0)
    )
    assert_same_bits([x[7:] for x in before], [x[7:] for x in after])


def test_keys_that_a_key_mask_hides_affect_no_scale(backend):
    sequence, mask = one(backend, 20, 100), torch.arange(100, device=backend.device) % 3 > 0
    before = run(backend, calls.dense([sequence]), quantize="qkv", mask=mask)
    sequence.k[~mask] = sequence.v[~mask] = 6e4
    assert_same_bits(before, run(backend, calls.dense([sequence]), quantize="qkv", mask=mask))


def test_means_are_those_of_the_keys_that_a_key_mask_shows(backend):
    """These few start a block, and so round as they do alone."""
    q, k, v = one(backend, 8, 4300)
    k[..., 3] += 100
    mask = torch.zeros(4300, dtype=torch.bool, device=backend.device)
    mask[4096:4108] = True
    found = run(backend, calls.dense([Sequence(q, k, v + 20)]), quantize="qkv", mask=mask)
    alone = run(backend, calls.dense([Sequence(q, k[mask], v[mask] + 20)]), quantize="qkv")
    torch.testing.assert_close(found, alone, atol=0, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_inputs_that_are_not_finite_show(backend, bad):
    q, k, v = one(backend, 4, 128, Geometry(4, 4))
    q[1, 0, 5] = k[3, 1, 5] = v[3, 2, 5] = bad  # no mean is taken over key 3
    is_bad = ~run(backend, calls.dense([Sequence(q, k, v)]), quantize="qkv")[0][0, ..., 5].isfinite()
    assert is_bad.tolist() == [[row == 1, True, True, False] for row in range(4)]


def test_zeros_and_overlong_requests(backend):
    call = calls.dense([Sequence(*(0 * x for x in one(backend, 3, 9)))] * 2, pad=0)
    out, lse = run(backend, call.replace(kv_lens=calls.ints([9, 10], backend.device)), quantize="qkv")
    assert not out[0].any() and out[1].isnan().all()
    torch.testing.assert_close(lse[0], torch.full_like(lse[0], math.log(9)))


def test_outlier_channels(backend):
    q, k, v = one(backend, 32, 256)
    k[..., 3] += 100
    q[..., 3] /= 4
    q[..., 7] += 20
    k[..., 7] /= 10
    check(backend, calls.dense([Sequence(q, k, v)]), 0.03, 0.15, quantize="qk")


def test_keys_far_under_a_sink_still_count(backend):
    """The sink has no value, so the output is made only of weights of e**-15. Those of its own block round to 0."""
    keys, block = 16384 if backend.on_gpu else 1024, 256 if backend.name == "hopper" else 128
    q, k, v = one(backend, 16, keys, PAIR._replace(dtype=torch.bfloat16))
    q /= 4
    q[..., 0], k[..., 0], k[0], v[0] = 8, 0, 0, 0
    k[0, :, 0] = 15
    v[1:] += 0.5
    check(backend, calls.dense([Sequence(q, k, v)]), 0.04 + block / keys, quantize="qkv")


def test_a_sink_without_a_value_takes_no_error_from_the_others_mean(general_backend):
    q, k, v = one(general_backend, 16, 256)
    v[1:] += 5
    v[0] = 0
    bias = torch.tensor([15.0] + [0] * 255, device=q.device)
    check(general_backend, calls.dense([Sequence(q, k, v)]), BOUNDS["qkv"], quantize="qkv", bias=bias)


def test_values_that_share_a_mean_keep_their_differences(backend):
    q, k, v = one(backend, 32, 256)
    out = run(backend, calls.dense([Sequence(q, k, v + 20)]), quantize="qkv")[0][0]
    assert error(out - 20, oracle.attend(q, k, v + 20)[0] - 20) < 0.05


def test_the_values_magnitude_changes_no_rounding(backend):
    q, k, v = one(backend, 8, 100, Geometry(3, 3, dtype=torch.bfloat16))
    factors = torch.tensor([2.0**-80, 1, 2.0**70], device=backend.device).bfloat16()[:, None]
    outs = [run(backend, calls.dense([Sequence(q, k, (v + 20) * own)]), quantize="qkv")[0] for own in (1, factors)]
    assert_same_bits([outs[0] * factors], outs[1:])


def test_long_keys(backend):
    sequence = one(backend, 8, 2048 if backend.interpreted else 1 << 17, Geometry(1, 1, 32))
    check(backend, calls.dense([sequence]), 0.05, quantize="qkv")


def in_fp8(call, scales):
    """Stores each sequence as it is, and scales the values that it stands for. `scales` is [3, batch, kv_heads]."""

    def true(x, scale):
        return x.to(FP8).double() * scale.repeat_interleave(x.shape[1] // len(scale))[:, None]

    sequences = [Sequence(*map(true, own, scales[:, index])) for index, own in enumerate(call.sequences)]
    stored = {name: x.to(FP8) for name, x in call.arguments.items() if name in ("q", "k", "v", "k_cache", "v_cache")}
    return call._replace(sequences=sequences).replace(**stored, q_scale=scales[0], k_scale=scales[1], v_scale=scales[2])


@pytest.mark.parametrize(
    "store", [lambda x: calls.dense(x, pad=1), calls.varlen, calls.paged], ids=["dense", "varlen", "paged"]
)
def test_fp8_inputs(backend, store):
    sequences = calls.random_sequences([(20, 150), (2, 0), (1, 17)], backend.device, Geometry(4, 2, 80))
    scales = 0.5 + torch.rand(3, 3, 2, device=backend.device)
    scales[1], scales[2] = 0.75, scales[2, 0].clone()
    call = in_fp8(store(sequences), scales).replace(k_scale=0.75, v_scale=scales[2, 0])
    check(backend, call, 0.02, 0.01, causal=True)


def test_a_plan_takes_fp8_queries_with_each_layers_own_scales(backend):
    sequences = calls.random_sequences([(20, 150), (2, 0), (1, 17)], backend.device, Geometry(4, 2, 80))
    stored, plan = calls.paged(sequences), None
    for _ in range(3):  # the last is a replay
        call = in_fp8(stored, 0.5 + torch.rand(3, 3, 2, device=backend.device))
        step = {name: x for name, x in call.arguments.items() if name in ("page_table", "kv_lens", "q_offsets")}
        layer = {name: x for name, x in call.arguments.items() if name not in step}
        plan = plan or rapt.plan_paged(**step, causal=True, pipeline=backend.name)
        assert_same_bits(plan.run(**layer, return_lse=True), run(backend, call, causal=True))
    with pytest.raises(ValueError, match=r"but the plan was made for torch\.float8_e4m3fn"):
        plan.run(**layer | {"q": layer["q"].bfloat16()})


def test_fp8_inputs_give_bf16_or_the_dtype_of_out():
    q = torch.randn(1, 5, 2, 16).to(FP8)
    out = rapt.attention(q, q, q, out=torch.empty(q.shape))
    assert_same_bits([rapt.attention(q, q, q)], [out.bfloat16()])
    assert not torch.equal(out, out.bfloat16().float())
    with pytest.raises(ValueError, match="out overlaps v_scale"):
        rapt.attention(q, q, q, out=out, v_scale=out[0, 0, 0, :2])


def test_fp8_queries_in_two_parts_under_autocast():
    call = in_fp8(calls.paged(calls.random_sequences([(2, 9)], "cpu")), torch.ones(3, 1, 2))
    q, q_rope = call.arguments["q"].chunk(2, -1)
    with torch.autocast("cpu"):
        out = call.fn(**call.replace(q=q, q_rope=q_rope).arguments)
    assert_same_bits([out], [call.fn(**call.arguments)])


def test_a_lent_workspace_may_be_dirty(backend):
    call = calls.varlen(calls.random_sequences([(3, 130), (2, 0)], backend.device, PAIR))
    size = rapt.explain(call.fn, **call.arguments, quantize="qkv", pipeline=backend.name).workspace_bytes
    workspace = torch.full([size], 255, dtype=torch.uint8, device=backend.device)
    check(backend, call.replace(workspace=workspace), 0.06, quantize="qkv")


@pytest.mark.interpreter
def test_bad_offsets_touch_no_other_memory():
    call = calls.varlen(calls.random_sequences([(3, 130), (2, 9), (1, 1)], "cpu", Geometry(1, 1)))
    bad = {"q_offsets": calls.ints([0, 3, -9, 2**31 - 1], "cpu"), "kv_offsets": calls.ints([0, 130, 5, 999], "cpu")}
    with bounds.enforced():
        out = call.fn(**call.arguments | bad, quantize="qkv", pipeline="portable")
    assert out[3:].isnan().all()


Q = torch.ones(1, 4, 2, 16, dtype=torch.float16)


@pytest.mark.parametrize(
    ("q", "options", "kind", "words"),
    [
        (Q, {"quantize": "v"}, ValueError, "quantize is 'v'"),
        (Q, {"quantize": True}, TypeError, "quantize is True"),
        (Q.float(), {"quantize": "qk"}, TypeError, "with quantize it must be"),
        (Q.to(FP8), {"quantize": "qk"}, TypeError, "with quantize it must be"),
        (Q.repeat(1, 1, 1, 32), {"quantize": "qk"}, rapt.UnsupportedError, "quantize takes up to 256"),
        (Q, {"quantize": "qk", "dropout_p": 0.1}, rapt.UnsupportedError, "dropout_p"),
        (Q, {"quantize": "qk", "invariant": True}, rapt.UnsupportedError, "invariant=True"),
        (Q, {"quantize": "qk", "return_max_logits": True}, rapt.UnsupportedError, "return_max_logits"),
        (Q.clone().requires_grad_(), {"quantize": "qk"}, rapt.UnsupportedError, "q requires grad.*quantize"),
        (Q, {"quantize": "qk", "sinks": torch.ones(2).requires_grad_()}, rapt.UnsupportedError, "sinks requires grad"),
        (Q, {"quantize": "qk", "pipeline": "hopper.whole_k"}, rapt.UnsupportedError, "takes no call with quantize"),
        (Q, {"k_scale": 2.0}, ValueError, "k_scale was given with q of dtype"),
        (Q.to(FP8), {"q_scale": 0.0}, ValueError, "q_scale is 0"),
        (Q.to(FP8), {"v_scale": torch.ones(3)}, ValueError, "v_scale has shape"),
        (Q.to(FP8), {"pipeline": "hopper.whole_k"}, rapt.UnsupportedError, "takes no FP8 queries"),
    ],
)
def test_refusals(q, options, kind, words):
    with pytest.raises(kind, match=words):
        rapt.attention(q, q, q, **options)
    with pytest.raises(kind, match=words):
        rapt.explain(rapt.attention, q, q, q, **options, target="sm90")


def test_refusals_of_paged_calls():
    call = calls.paged(calls.random_sequences([(1, 3)], "cpu"))
    with pytest.raises(TypeError, match="quantize"):
        call.fn(**call.arguments, quantize="qk")
    with pytest.raises(ValueError, match="q_scale was given"):
        call.fn(**call.arguments, q_scale=2.0)
    with pytest.raises(ValueError, match="q_scale was given"):
        rapt.plan_paged(**call.arguments).run(*list(call.arguments.values())[:3], q_scale=2.0)
    for dtype in (torch.float8_e5m2, torch.float16):
        caches = {name: call.arguments[name].to(dtype) for name in ("k_cache", "v_cache")}
        with pytest.raises(TypeError, match="with FP8 queries"):
            call.fn(**call.replace(q=call.arguments["q"].to(FP8), **caches).arguments)


def test_none_is_the_plain_call():
    q = torch.randn(1, 9, 2, 16, requires_grad=True)
    out = rapt.attention(q, q, q, quantize=None, q_scale=None)
    assert out.requires_grad and torch.equal(out, rapt.attention(q, q, q))


def test_under_transforms_and_on_other_layouts():
    def attend(q, x):
        return rapt.attention(q, q, q, quantize="qkv"), rapt.attention(x, x, x, k_scale=0.5)

    q = torch.randn(2, 9, 2, 16).bfloat16()
    expected = attend(q, q.to(FP8))
    assert_same_bits(torch.compile(attend, fullgraph=True, backend="aot_eager")(q, q.to(FP8)), expected)
    with torch.autocast("cpu"), FlopCounterMode(display=False) as counter:
        assert_same_bits(attend(q.float(), q.to(FP8)), expected)
    assert counter.get_total_flops() == 2 * 4 * q.numel() * 9
    x = torch.nested.nested_tensor(list(q), layout=torch.jagged)
    assert torch.equal(rapt.attention(x, x, x, quantize="qkv").values(), expected[0].flatten(0, 1))
    assert torch.equal(rapt.packed_attention(torch.stack([q] * 3, 2), layout="bs3hd", quantize="qkv"), expected[0])
