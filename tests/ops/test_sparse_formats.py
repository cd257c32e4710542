"""Sparse attention over DeepSeek's FP8 rows, a paged extra_kv, and batch invariance."""

import bounds
import fp8_pools
import pytest
import sparse_calls
import torch
from checks import assert_same_bits
from fp8_pools import DIMS, ROW_BYTES, attend, check, random_call
from offline import absent_gpu
from torch.nn.functional import pad

import rapt
from rapt.dispatch.example_inputs import make_sparse_operands
from rapt.problem.hardware import TARGETS
from rapt.problem.sparse import SparseProblem
from rapt.reference.sparse import attend_sparse

each_format = pytest.mark.parametrize("kv_format", DIMS)
LENGTHS = [70, 0, 3]


@each_format
@pytest.mark.parametrize(
    "storage",
    [
        {"page_size": 8, "padding": 48, "extra": 2},
        {"page_size": 3, "padding": 4, "ragged": False, "dtype": torch.float16},  # not aligned to 16 bytes
        {"page_size": 1, "extra": "plain", "dtype": torch.float32, "index_dtype": torch.int64},
    ],
    ids=["paged-extra", "odd-pages", "plain-extra"],
)
def test_rows_are_read_in_place(general_backend, kv_format, storage):
    calls = random_call(LENGTHS, general_backend.device, kv_format, **storage)
    check(general_backend, calls, sinks=torch.randn(4, device=general_backend.device), v_dim=512)


def test_any_fp32_scale_and_the_bf16_columns_as_values(general_backend):
    check(general_backend, random_call(LENGTHS, general_backend.device, "dsv32", powers_of_two=False), softcap=5.0)


def test_a_long_peaked_list(general_backend):
    calls = random_call([900], general_backend.device, "dsv4", page_size=64, rows=256, ragged=False)
    check(general_backend, calls, scale=0.4)


def test_bad_indices_name_no_row(general_backend):
    call, _ = random_call([9], general_backend.device, "dsv4", extra=2, ragged=False)
    indices = call.arguments["indices"]
    bad = torch.cat((indices, indices.new_tensor([[96, -7, 2**31 - 1]])), 1)
    with bounds.enforced():
        got = attend(call, general_backend.name, indices=bad)
    assert_same_bits(got, attend(call, general_backend.name, indices=pad(indices, (0, 3), value=-1)), "results")


def test_a_paged_extra_kv_in_the_dtype_of_q(backend):
    size = {} if backend.interpreted else {"dim": 512, "heads": 64, "dtype": torch.bfloat16}
    call = sparse_calls.random_call(LENGTHS, backend.device, page_size=6, extra_rows=24, **size)
    call = call.replace(extra_kv=pad(call.arguments["extra_kv"].unflatten(0, (-1, 4)), (0, 0, 0, 1))[:, :4])
    sparse_calls.check(backend, call)
    sparse_calls.check_gradients(backend, call, invariant=True)


def assert_invariant(backend, call):
    """Alone, the first token's list is long enough to be split. With the others, it has offsets and no padding."""
    options = {"invariant": True, "sinks": torch.randn(call.arguments["q"].shape[1], device=backend.device)}
    together, edges = attend(call, backend.name, **options), call.arguments["offsets"].tolist()
    for token in range(len(edges) - 1):
        indices = pad(call.arguments["indices"][None, edges[token] : edges[token + 1]], (0, 37), value=-1)
        own = {"q": call.arguments["q"][token : token + 1], "indices": indices, "offsets": None}
        alone = attend(call, backend.name, **options, **own)
        assert_same_bits(alone, [result[token : token + 1] for result in together], f"token {token}")
    return together, options["sinks"]


def test_invariance(backend):
    size = {"dim": 512, "heads": 64} if backend.on_gpu else {}
    call = sparse_calls.random_call([900, 5, 150], backend.device, **size)
    results, sinks = assert_invariant(backend, call)
    sparse_calls.assert_right(call.replace(sinks=sinks), *results)


def test_invariance_over_fp8_rows(general_backend):
    assert_invariant(general_backend, random_call([520, 5], general_backend.device, "dsv4")[0])


def test_it_compiles_into_one_graph():
    call, _ = random_call(LENGTHS, "cpu", "dsv4", padding=16, extra=2)
    compiled = torch.compile(lambda given: rapt.sparse_attention(**given), fullgraph=True, backend="aot_eager")
    assert compiled(call.arguments).equal(attend(call)[0])


Q, POOL = torch.zeros(3, 2, 512, dtype=torch.bfloat16), torch.zeros(5, 4, 584, dtype=torch.uint8)
VALID = {"q": Q, "kv": POOL, "indices": torch.zeros(3, 4, dtype=torch.int32), "kv_format": "dsv4"}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kv_format": "fp8"}, ValueError, "kv_format is 'fp8'; it must be one of 'dsv32', 'dsv4'"),
        ({"kv_format": 4}, TypeError, "kv_format is 4"),
        ({"kv_format": None}, TypeError, "kv_format must name its format"),
        ({"kv_format": "dsv32"}, ValueError, "q has head dim 512; with kv_format='dsv32' it must be 576"),
        ({"kv": Q[0]}, TypeError, "kv has dtype torch.bfloat16; with kv_format='dsv4' it must be torch.uint8"),
        ({"kv": POOL.new_zeros(5, 4, 656)}, ValueError, r"it must be \[pages, page_size, 584\]"),
        ({"kv": POOL[0]}, ValueError, r"kv has shape \[4, 584\]"),
        ({"kv": POOL[:, ::2]}, ValueError, "each page must be contiguous"),
        ({"kv": POOL.new_zeros(5, 4, 592)[..., :584]}, ValueError, "each page must be contiguous"),
        ({"kv": POOL[:1].expand(5, 4, 584)}, ValueError, "pages of 4 rows overlap"),
        ({"kv": POOL.new_zeros(5, 1, 585)[..., :584]}, ValueError, "start at a multiple of 4 bytes"),
        ({"kv": POOL.flatten()[2:586].view(1, 1, 584)}, ValueError, "starts 2 bytes past"),
        ({"extra_kv": POOL.new_zeros(5, 4, 656)}, ValueError, "extra_kv has shape"),
        ({"extra_kv": Q[0].half()}, TypeError, "extra_kv has dtype torch.float16"),
        ({"invariant": 1}, TypeError, "invariant is 1"),
        ({"q": Q.clone().requires_grad_()}, rapt.UnsupportedError, "kv_format='dsv4' has no backward pass"),
        ({"sinks": torch.zeros(2, requires_grad=True)}, rapt.UnsupportedError, "no backward pass"),
    ],
)
def test_refusals(changes, error, message):
    for call in (rapt.sparse_attention, lambda **given: rapt.explain(rapt.sparse_attention, **given)):
        with pytest.raises(error, match=message):
            call(**VALID | changes)


@each_format
def test_the_self_check_s_inputs_come_in_the_format(kv_format):
    problem = SparseProblem(torch.bfloat16, 3, 2, DIMS[kv_format], 512, 40, 9, False, 0.05)
    outputs = []
    for asked in (problem, problem._replace(kv_format=kv_format)):
        operands = make_sparse_operands(asked, torch.device("cpu"))
        attend_sparse(asked, operands)
        outputs.append(operands.out.float())
    assert 0 < (outputs[1] - outputs[0]).norm() < 0.1 * outputs[0].norm()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({}, None), ({"extra_kv": Q[0]}, "extra_kv in q's dtype"), ({"kv": POOL.new_zeros(5, 3, 584)}, "aligned")],
)
def test_which_pools_the_hopper_kernel_takes(changes, reason):
    report = rapt.explain(rapt.sparse_attention, **VALID | changes, target="sm90")
    assert (report.pipeline, report.backward_pipeline) == ("portable.sparse" if reason else "hopper.sparse", None)
    assert reason is None or reason in report.rejected["hopper.sparse"]


@pytest.mark.offline
@pytest.mark.parametrize(
    ("target", "kv_format", "dtype", "plain_extra"),
    [
        ("sm90", "dsv32", torch.bfloat16, False),
        ("sm90", "dsv4", torch.bfloat16, True),
        ("sm80", "dsv32", torch.bfloat16, True),
        ("sm86", "dsv32", torch.float16, True),
        ("gfx942", "dsv4", torch.bfloat16, False),
        ("gfx942", "dsv32", torch.float32, True),
    ],
)
def test_the_kernel_compiles_and_fits(target, kv_format, dtype, plain_extra):
    q = torch.empty(256, 64, DIMS[kv_format], dtype=dtype, device="meta")
    kv = q.new_empty((9, 64, ROW_BYTES[kv_format]), dtype=fp8_pools.BYTE)
    extra_kv, indices = q[0] if plain_extra else kv[:, :2], q.new_empty((256, 640), dtype=torch.int32)
    with absent_gpu(target) as launches:
        options = {"v_dim": 512, "kv_format": kv_format, "invariant": True, "pipeline": "portable"}
        rapt.sparse_attention(q, kv, indices, extra_kv=extra_kv, **options)
    (launch,) = launches
    assert launch.shared_bytes <= TARGETS[target].shared_bytes
    if target == "sm90":
        assert "wgmma" in launch.kernel.asm["ptx"] and "cvt.rn.f16x2.e4m3x2" in launch.kernel.asm["ptx"]
